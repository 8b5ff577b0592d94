//! The `tojson` of transformers, which is Python's `json.dumps` and escapes nothing for HTML.

use minijinja::value::{ValueKind, from_args};
use minijinja::{State, Value};

use super::arguments::{Arguments, bind, indent_text, pairs};
use super::{Result, charge_bytes, failure, repeat};

struct JsonWriter<'a> {
    state: &'a State<'a, 'a>,
    ensure_ascii: bool,
    /// `None` keeps everything on one line.
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

pub(super) fn to_json(state: &State, value: &Value, args: Arguments) -> Result<String> {
    let names = ["ensure_ascii", "indent", "separators", "sort_keys"];
    let [ensure_ascii, indent, separators, sort_keys] = bind(&args.into_values(), names)?;
    let given = |value: Value| (!value.is_none() && !value.is_undefined()).then_some(value);
    let indent = given(indent)
        .map(|it| indent_text(state, &it))
        .transpose()?;
    let (item_separator, key_separator) = match given(separators) {
        Some(pair) => from_args::<(&str, &str)>(&Vec::from_iter(pair.try_iter()?))
            .map(|(item, key)| (item.into(), key.into()))
            .map_err(|_| failure("the `separators` of `tojson` must be two strings"))?,
        None if indent.is_some() => (",".into(), ": ".into()),
        None => (", ".into(), ": ".into()),
    };
    let writer = JsonWriter {
        state,
        ensure_ascii: ensure_ascii.is_true(),
        indent,
        item_separator,
        key_separator,
        sort_keys: sort_keys.is_true(),
    };
    writer.value(value, 0)
}

impl JsonWriter<'_> {
    fn value(&self, value: &Value, depth: usize) -> Result<String> {
        match value.kind() {
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
                Ok(format!("[{}]", self.join(items, depth)?))
            }
            ValueKind::Map => {
                let mut entries: Vec<_> = pairs(value).collect();
                if self.sort_keys {
                    entries.sort_by(|(a, _), (b, _)| a.cmp(b));
                }
                let entries = entries.iter().map(|(key, value)| {
                    let key = match key.as_str() {
                        Some(key) => self.string(key)?,
                        None => self.string(&scalar(key)?)?,
                    };
                    Ok(key + &self.key_separator + &self.value(value, depth + 1)?)
                });
                Ok(format!("{{{}}}", self.join(entries, depth)?))
            }
            _ => scalar(value),
        }
    }

    /// What stands between the brackets of a list or a dictionary.
    fn join(&self, items: impl Iterator<Item = Result<String>>, depth: usize) -> Result<String> {
        let new_line = |depth| match &self.indent {
            Some(indent) => repeat(self.state, indent, depth).map(|it| format!("\n{it}")),
            None => Ok(String::new()),
        };
        let mut json = String::new();
        for item in items {
            let separator = if json.is_empty() {
                ""
            } else {
                &self.item_separator
            };
            let item = [separator, &new_line(depth + 1)?, &item?].concat();
            charge_bytes(self.state, item.len())?;
            json += &item;
        }
        if !json.is_empty() {
            json += &new_line(depth)?;
        }
        Ok(json)
    }

    fn string(&self, text: &str) -> Result<String> {
        let json = serde_json::to_string(text).map_err(failure)?;
        if !self.ensure_ascii {
            return Ok(json);
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ b' '..=b'~') => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        Ok(json.encode_utf16().map(escape).collect())
    }
}

fn scalar(value: &Value) -> Result<String> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => f64::try_from(value.clone()).map(float),
        ValueKind::Plain => Err(failure(format!("{value} has no form in JSON"))),
        kind => Err(failure(format!("{kind} has no form in JSON here"))),
    }
}

/// Rust's `{:?}` turns to an exponent where Python does, but gives it no sign or leading zero.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e') {
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(exponent) => format!("{digits}e-{exponent:0>2}"),
            None => format!("{digits}e+{exponent}"),
        },
        None => text,
    }
}
