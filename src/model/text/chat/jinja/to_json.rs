//! The `tojson` of transformers, which is Python's `json.dumps` and escapes nothing for HTML.

use minijinja::Value;
use minijinja::value::{Kwargs, ValueKind};

use super::{Result, failure, pairs};

struct JsonWriter {
    ensure_ascii: bool,
    /// `None` keeps everything on one line.
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

pub(super) fn to_json(value: &Value, named: Kwargs) -> Result<String> {
    let indent = match named.get::<Option<Value>>("indent")? {
        Some(text) if text.as_str().is_some() => Some(text.to_string()),
        Some(spaces) => Some(" ".repeat(i64::try_from(spaces)?.max(0) as usize)),
        None => None,
    };
    let [item_separator, key_separator] = match named.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair
            .try_into()
            .map_err(|_| failure("the `separators` of `tojson` must be two strings"))?,
        None if indent.is_some() => [",".into(), ": ".into()],
        None => [", ".into(), ": ".into()],
    };
    let flag = |name| {
        named
            .get(name)
            .map(|it: Option<Value>| it.is_some_and(|it| it.is_true()))
    };
    let writer = JsonWriter {
        ensure_ascii: flag("ensure_ascii")?,
        indent,
        item_separator,
        key_separator,
        sort_keys: flag("sort_keys")?,
    };
    named.assert_all_used()?;
    writer.value(value, 0)
}

impl JsonWriter {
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
        let items = items.collect::<Result<Vec<_>>>()?;
        Ok(match &self.indent {
            Some(indent) if !items.is_empty() => {
                let outer = format!("\n{}", indent.repeat(depth));
                let inner = format!("{outer}{indent}");
                let items = items.join(&format!("{}{inner}", self.item_separator));
                format!("{inner}{items}{outer}")
            }
            _ => items.join(&self.item_separator),
        })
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
        kind => Err(failure(format!("{kind} has no form in JSON here"))),
    }
}

/// Rust's `{:?}` turns to an exponent where Python does, but gives it no sign or leading zero.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e') {
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(exponent) => format!("{digits}e-{exponent:0>2}"),
            None => format!("{digits}e+{exponent}"),
        },
        None => text,
    }
}
