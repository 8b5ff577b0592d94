//! The methods of Python's `str` for which minijinja's `pycompat` gives other text.

use minijinja::value::from_args;
use minijinja::{State, Value};
use minijinja_contrib::pycompat;

use super::Result;

/// Python's methods. As in transformers' sandbox, none changes a list or a dictionary.
pub(super) fn call_method(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value> {
    Ok(match (value.as_str(), name, args) {
        (Some(text), "strip" | "lstrip" | "rstrip", _) => {
            let (chars,) = from_args(args)?;
            strip(text, name, chars).into()
        }
        (Some(text), "split", []) => text.split(is_space).filter(|it| !it.is_empty()).collect(),
        (Some(text), "splitlines", _) => {
            let (keep_ends,): (Option<bool>,) = from_args(args)?;
            lines(text, keep_ends.unwrap_or(false)).collect()
        }
        (Some(text), "title", []) => title(text).into(),
        _ => pycompat::unknown_method_callback(state, value, name, args)?,
    })
}

/// What the `method` named `strip`, `lstrip` or `rstrip` leaves of `text`.
pub(super) fn strip<'a>(text: &'a str, method: &str, chars: Option<&str>) -> &'a str {
    let unwanted = |c| chars.map_or(is_space(c), |chars| chars.contains(c));
    match method {
        "lstrip" => text.trim_start_matches(unwanted),
        "rstrip" => text.trim_end_matches(unwanted),
        _ => text.trim_matches(unwanted),
    }
}

/// Python also counts the four ASCII separators as white space.
fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

/// Python's `splitlines`.
pub(super) fn lines(mut text: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    let ends_line =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let mut line = text.split_inclusive(ends_line).next()?;
        let bare = line.strip_suffix(ends_line).unwrap_or(line);
        if text[bare.len()..].starts_with("\r\n") {
            line = &text[..line.len() + 1];
        }
        text = &text[line.len()..];
        Some(if keep_ends { line } else { bare })
    })
}

/// Unlike the `title` filter, this starts a word after anything that is not a letter.
fn title(text: &str) -> String {
    let previous = std::iter::once(' ').chain(text.chars());
    let recase =
        |(c, previous): (char, char)| match previous.is_lowercase() || previous.is_uppercase() {
            true => c.to_lowercase().to_string(),
            false => c.to_uppercase().to_string(),
        };
    text.chars().zip(previous).map(recase).collect()
}
