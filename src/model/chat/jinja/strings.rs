//! The methods of Python's `str` that minijinja's `pycompat` lacks, or has only in part.
//!
//! Positions and widths count characters, as Python's do.

use minijinja::value::{Tuple, from_args};
use minijinja::{State, Value};
use minijinja_contrib::pycompat;

use super::arguments::bind;
use super::{Result, charge_bytes, failure, repeat};

pub(super) fn call_method(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value> {
    let text = value.as_str().unwrap_or_default();
    let no_args = || from_args::<()>(args);
    Ok(match name {
        "split" | "rsplit" => split(text, name == "rsplit", args)?,
        "splitlines" => {
            let [keep_ends] = bind(args, ["keepends"])?;
            lines(text, keep_ends.is_true()).collect()
        }
        "partition" | "rpartition" => partition(text, name == "rpartition", args)?,
        "strip" | "lstrip" | "rstrip" => {
            let (chars,): (Option<&str>,) = from_args(args)?;
            let unwanted = |c| chars.map_or(is_space(c), |chars| chars.contains(c));
            match name {
                "lstrip" => text.trim_start_matches(unwanted).into(),
                "rstrip" => text.trim_end_matches(unwanted).into(),
                _ => text.trim_matches(unwanted).into(),
            }
        }
        "removeprefix" => {
            let (prefix,): (&str,) = from_args(args)?;
            text.strip_prefix(prefix).unwrap_or(text).into()
        }
        "removesuffix" => {
            let (suffix,): (&str,) = from_args(args)?;
            text.strip_suffix(suffix).unwrap_or(text).into()
        }
        "find" | "rfind" | "index" | "rindex" => find(text, name, args)?,
        "count" | "startswith" | "endswith" => {
            let (wanted, start, end): (Value, _, _) = from_args(args)?;
            match between(text, start, end) {
                Some((_, part)) => {
                    pycompat::unknown_method_callback(state, &part.into(), name, &[wanted])?
                }
                None if name == "count" => 0.into(),
                None => false.into(),
            }
        }
        "ljust" | "rjust" | "center" => pad(state, text, name, args)?,
        "zfill" => {
            let (width,): (i64,) = from_args(args)?;
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            [sign, &repeat(state, "0", shortfall(text, width))?, digits]
                .concat()
                .into()
        }
        "expandtabs" => expand_tabs(state, text, args)?,
        "title" => no_args().map(|()| title(text))?.into(),
        "istitle" => no_args()
            .map(|()| text.contains(is_cased) && title(text) == text)?
            .into(),
        "swapcase" => {
            let swap = |c: char| recase(c, !c.is_uppercase());
            no_args()
                .map(|()| text.chars().map(swap).collect::<String>())?
                .into()
        }
        "format" => {
            widths(text).try_for_each(|width| charge_bytes(state, width))?;
            pycompat::unknown_method_callback(state, value, name, args)?
        }
        _ => pycompat::unknown_method_callback(state, value, name, args)?,
    })
}

/// The numbers in a format's `{:...}` fields, each of which can ask for that much text.
fn widths(format: &str) -> impl Iterator<Item = usize> {
    let fields = format.split('{').skip(1);
    let layouts = fields.filter_map(|field| field.split_once('}')?.0.split_once(':'));
    let digits = layouts.flat_map(|(_, layout)| layout.split(|c: char| !c.is_ascii_digit()));
    digits.filter_map(|digits| digits.parse().ok())
}

/// Python also counts the four ASCII separators as white space.
fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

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

fn split(text: &str, from_right: bool, args: &[Value]) -> Result<Value> {
    let args = bind(args, ["sep", "maxsplit"])?;
    let (separator, max_splits): (Option<&str>, Option<i64>) = from_args(&args)?;
    let max_splits = max_splits.and_then(|it| usize::try_from(it).ok());
    let max_parts = max_splits.map_or(usize::MAX, |splits| splits + 1);
    let mut parts = match separator.map(refuse_empty).transpose()? {
        Some(separator) if from_right => text.rsplitn(max_parts, separator).collect(),
        Some(separator) => text.splitn(max_parts, separator).collect(),
        None => words(text, from_right, max_parts),
    };
    if from_right {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

/// Splits at runs of white space. The last of `max_parts` is all that remains.
fn words(mut rest: &str, from_right: bool, max_parts: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        let word_and_rest = if from_right {
            rest = rest.trim_end_matches(is_space);
            rest.rsplit_once(is_space).map(|(rest, word)| (word, rest))
        } else {
            rest = rest.trim_start_matches(is_space);
            rest.split_once(is_space)
        };
        match word_and_rest.filter(|_| words.len() + 1 < max_parts) {
            Some((word, remainder)) => {
                words.push(word);
                rest = remainder;
            }
            None => {
                words.extend(Some(rest).filter(|rest| !rest.is_empty()));
                return words;
            }
        }
    }
}

fn partition(text: &str, from_right: bool, args: &[Value]) -> Result<Value> {
    let (separator,): (&str,) = from_args(args)?;
    let separator = refuse_empty(separator)?;
    let around = |(before, after)| [before, separator, after];
    let parts = match from_right {
        true => text.rsplit_once(separator).map_or(["", "", text], around),
        false => text.split_once(separator).map_or([text, "", ""], around),
    };
    Ok(Tuple::from(parts.map(Value::from)).into())
}

fn refuse_empty(separator: &str) -> Result<&str> {
    match separator {
        "" => Err(failure("the separator is empty")),
        _ => Ok(separator),
    }
}

fn find(text: &str, name: &str, args: &[Value]) -> Result<Value> {
    let (wanted, start, end): (&str, _, _) = from_args(args)?;
    let position = between(text, start, end).and_then(|(start, part)| {
        let offset = match name {
            "rfind" | "rindex" => part.rfind(wanted)?,
            _ => part.find(wanted)?,
        };
        Some(start + part[..offset].chars().count())
    });
    match (position, name) {
        (Some(position), _) => Ok(position.into()),
        (None, "find" | "rfind") => Ok((-1).into()),
        (None, _) => Err(failure(format!("`{name}` did not find the text"))),
    }
}

/// `text[start:end]` and its position, or `None` if it starts after its end.
fn between(text: &str, start: Option<i64>, end: Option<i64>) -> Option<(usize, &str)> {
    let length = text.chars().count();
    let from_start = |index: i64| match index {
        ..0 => (length as i64 + index).max(0) as usize,
        _ => index as usize,
    };
    let start = start.map_or(0, from_start);
    let end = end.map_or(length, from_start).min(length);
    let offset = |index| text.char_indices().nth(index).map_or(text.len(), |it| it.0);
    (start <= end).then(|| (start, &text[offset(start)..offset(end)]))
}

fn shortfall(text: &str, width: i64) -> usize {
    (width.max(0) as usize).saturating_sub(text.chars().count())
}

fn pad(state: &State, text: &str, name: &str, args: &[Value]) -> Result<Value> {
    let (width, fill): (i64, Option<char>) = from_args(args)?;
    let (padding, fill) = (shortfall(text, width), fill.unwrap_or(' ').to_string());
    let left = match name {
        "ljust" => 0,
        "rjust" => padding,
        // An odd one out goes to the left if the width is odd too.
        _ if width % 2 == 1 => padding.div_ceil(2),
        _ => padding / 2,
    };
    Ok((repeat(state, &fill, left)? + text + &repeat(state, &fill, padding - left)?).into())
}

fn expand_tabs(state: &State, text: &str, args: &[Value]) -> Result<Value> {
    let (tab_width,): (Option<usize>,) = from_args(&bind(args, ["tabsize"])?)?;
    let tab_width = tab_width.unwrap_or(8);
    let (mut expanded, mut column) = (String::new(), 0_usize);
    for c in text.chars() {
        if c == '\t' {
            let spaces = tab_width - column.checked_rem(tab_width).unwrap_or(0);
            expanded += &repeat(state, " ", spaces)?;
        } else {
            expanded.push(c);
        }
        column = if matches!(c, '\t' | '\n' | '\r') {
            0
        } else {
            column + 1
        };
    }
    Ok(expanded.into())
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

fn recase(c: char, upper: bool) -> String {
    match upper {
        true => c.to_uppercase().collect(),
        false => c.to_lowercase().collect(),
    }
}

/// Unlike the `title` filter, this starts a word after anything that is not a letter.
fn title(text: &str) -> String {
    let previous = std::iter::once(' ').chain(text.chars());
    let recased = |(c, previous)| recase(c, !is_cased(previous));
    text.chars().zip(previous).map(recased).collect()
}
