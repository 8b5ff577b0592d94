//! Python's `format % values`.
//!
//! This picks the value for each conversion. minijinja's `format` filter lays it out.

use minijinja::value::ValueKind;
use minijinja::{State, Value};

use super::{Result, failure};

pub(super) fn format(state: &mut State, format: &str, values: &Value) -> Result<Value> {
    let mut positional = match values.is_tuple() {
        true => values.try_iter()?.collect(),
        false => vec![values.clone()],
    }
    .into_iter();
    let (mut layout, mut chosen) = (String::new(), Vec::new());
    let mut rest = format;
    while let Some((text, spec)) = rest.split_once('%') {
        let (key, spec) = match spec.strip_prefix('(').and_then(|it| it.split_once(')')) {
            Some((key, spec)) => (Some(key), spec),
            None => (None, spec),
        };
        let after_flags =
            spec.trim_start_matches(|c: char| c.is_ascii_digit() || "#-+ .".contains(c));
        let flags = &spec[..spec.len() - after_flags.len()];
        let mut chars = after_flags.chars();
        let conversion = chars
            .next()
            .ok_or_else(|| failure("the format ends in `%`"))?;
        rest = chars.as_str();
        layout += &format!("{text}%{flags}");
        layout.push(if conversion == 'r' { 's' } else { conversion });
        if conversion == '%' {
            continue;
        }
        let value = match key {
            Some(key) => values.get_attr(key).ok().filter(|it| !it.is_undefined()),
            None => positional.next(),
        };
        let value = value.ok_or_else(|| failure("`%` has too few values for its format"))?;
        chosen.push(match conversion {
            'r' => format!("{value:?}").into(),
            's' => value.to_string().into(),
            'd' | 'i' if value.is_number() => state.apply_filter("int", &[value])?,
            _ => value,
        });
    }
    // Python takes a list or a dictionary as a source of keys, which may go unused.
    let has_keys = matches!(values.kind(), ValueKind::Map | ValueKind::Seq) && !values.is_tuple();
    if positional.next().is_some() && !has_keys {
        return Err(failure("`%` has too many values for its format"));
    }
    chosen.insert(0, (layout + rest).into());
    state.apply_filter("format", &chosen)
}
