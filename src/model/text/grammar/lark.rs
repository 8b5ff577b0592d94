//! Checks a Lark grammar before llguidance reads it, and prepares the JSON schemas in it.

use serde_json::{Deserializer, Value};

use super::refusal::{check_bytes, invalid, shown};
use super::schema;
use crate::model::error::Result;

/// The most rules, groups and `~` together. Each can be a level of the compiler's recursion.
pub(super) const MAX_PARTS: usize = 20_000;
/// The most names, strings and regexes. If all are optional, parsing takes the square of that.
const MAX_SYMBOLS: usize = 50_000;

/// A regex as a Lark terminal.
pub(super) fn regex(regex: &str) -> Result<String> {
    check_bytes(regex.len())?;
    let backslashes = regex.bytes().rev().take_while(|&it| it == b'\\');
    if backslashes.count() % 2 == 1 {
        return Err(invalid("the regex ends in a lone backslash"));
    }
    Ok(match regex {
        "" => "\"\"".into(),
        // As in JavaScript, `\d` and `\w` are ASCII.
        _ => format!("/{}/", llguidance::regex_to_lark(regex, "dw")),
    })
}

/// `text`, with each schema after `%json` as [`schema::prepare`] gives it, and each token's name
/// replaced by its id. Its braces are balanced, so it cannot reach out of a `%lark { }` around it.
pub(super) fn prepare(text: &str, token_id: impl Fn(&str) -> Option<u32>) -> Result<String> {
    check_bytes(text.len())?;
    let mut prepared = String::new();
    let mut rest = text;
    let mut parts = 0;
    let mut symbols = 0;
    let mut open_braces = 0;
    while let Some(first) = rest.chars().next() {
        if let Some(after) = rest.strip_prefix("%json") {
            let mut values = Deserializer::from_str(after).into_iter::<Value>();
            let value = values.next().transpose();
            let value = value.map_err(|cause| invalid(format!("`%json` has no JSON: {cause}")))?;
            prepared += &format!("%json {}", schema::prepare(&value.unwrap_or_default())?);
            rest = &after[values.byte_offset()..];
            continue;
        }
        let bytes = match first {
            _ if first == '#' || rest.starts_with("//") => rest.find('\n').unwrap_or(rest.len()),
            '"' | '/' => quoted_bytes(rest, first),
            '<' => rest.find('>').map_or(rest.len(), |at| at + 1),
            _ if is_name_letter(first) => rest.find(|it| !is_name_letter(it)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        match first {
            ':' | '(' | '[' | '~' => parts += 1,
            '{' => open_braces += 1,
            '}' if open_braces == 0 => return Err(invalid("the grammar has a `}` with no `{`")),
            '}' => open_braces -= 1,
            '"' | '/' | '<' => symbols += 1,
            _ => symbols += usize::from(is_name_letter(first)),
        }
        let (word, after) = rest.split_at(bytes);
        if word == "temperature" && after.trim_start().starts_with('=') {
            return Err(invalid(
                "`temperature=` is not supported; set the request's temperature",
            ));
        }
        if first == '<' && !word.starts_with("<[") {
            let unknown = || invalid(format!("the vocabulary has no token `{}`", shown(word)));
            prepared += &format!("<[{}]>", token_id(word).ok_or_else(unknown)?);
        } else {
            prepared += word;
        }
        rest = after;
    }
    if open_braces > 0 {
        return Err(invalid("the grammar has a `{` with no `}`"));
    }
    if parts > MAX_PARTS {
        return Err(invalid(format!(
            "the grammar has more than {MAX_PARTS} rules and groups"
        )));
    }
    if symbols > MAX_SYMBOLS {
        return Err(invalid(format!(
            "the grammar has more than {MAX_SYMBOLS} names, strings and regexes"
        )));
    }
    Ok(prepared)
}

pub(super) fn is_name_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "-_".contains(letter)
}

/// The length of the string or regex at the start of `text`, with both its quotes.
fn quoted_bytes(text: &str, quote: char) -> usize {
    let mut letters = text.char_indices().skip(1);
    while let Some((at, letter)) = letters.next() {
        if letter == quote {
            return at + 1;
        }
        if letter == '\\' {
            letters.next();
        }
    }
    text.len()
}
