//! The dialect of Jinja that transformers gives to chat templates.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// Stops a template that would run for ever. A real one spends about a hundred on a message.
const MAX_INSTRUCTIONS: u64 = 5_000_000;
const MAX_INDENT: usize = 64;

pub(super) fn render(source: &str, variables: Value) -> Result<String, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", to_json);
    // Python's Jinja reads every line ending as a line feed.
    let source = without_generation_tags(&source.replace("\r\n", "\n"));
    environment.render_named_str("template", &source, variables)
}

/// `{% generation %}` only marks text for training. It becomes a block that is always taken,
/// which treats the white space around it the same way.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map(|(tag, _)| tag);
        match tag.map(|tag| tag.trim_matches(['-', '+']).trim()) {
            Some(word @ "generation") => part.replacen(word, "if true", 1),
            Some(word @ "endgeneration") => part.replacen(word, "endif", 1),
            _ => part.into(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn raise_exception(message: &str) -> Result<String, Error> {
    Err(failure(message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
}

/// Python's `json.dumps`. Jinja's own filter would escape `<`, `&` and `'` for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let ensure_ascii: Option<bool> = options.get("ensure_ascii")?;
    options.assert_all_used()?;
    let json = match indent {
        Some(MAX_INDENT..) => return Err(failure("the indent of `tojson` is too large")),
        Some(width) => write_json(value, PrettyFormatter::with_indent(&b" ".repeat(width)))?,
        None => write_json(value, Spaced)?,
    };
    if ensure_ascii != Some(true) {
        return Ok(json);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(json.encode_utf16().map(escape).collect())
}

fn write_json(value: &Value, formatter: impl Formatter) -> Result<String, Error> {
    let mut json = Vec::new();
    value
        .serialize(&mut Serializer::with_formatter(&mut json, formatter))
        .map_err(failure)?;
    String::from_utf8(json).map_err(failure)
}

/// JSON on one line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
