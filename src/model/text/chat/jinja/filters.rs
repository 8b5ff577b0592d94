//! The filters, tests and functions to which minijinja gives another meaning than Jinja2.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, State, Value, escape_formatter, filters, functions};

use super::{Result, failure, strings, to_json};

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    // These spell quotes differently, and an error is better than a prompt that is nearly right.
    environment.remove_filter("escape");
    environment.remove_filter("e");
    environment.add_function("dict", dict);
    environment.add_filter("indent", indent);
    environment.add_filter("trim", |value: &Value, chars: Option<&str>| {
        Value::from(strings::strip(
            &spell_float(value).to_string(),
            "strip",
            chars,
        ))
    });
    environment.add_filter("string", |state: &State, value: &Value| {
        filters::string(state, &spell_float(value))
    });
    environment
        .set_formatter(|out, state, value| escape_formatter(out, state, &spell_float(value)));
}

/// Whatever has items, as Jinja2's undefined value does and none does not.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
}

/// Python's `dict` also takes a list of pairs.
fn dict(items: Option<Value>, named: Kwargs) -> Result<Value> {
    let pair = |item: Value| match item.len() {
        Some(2) => Ok((item.get_item_by_index(0)?, item.get_item_by_index(1)?)),
        _ => Err(failure("each item of a `dict` must be a key and a value")),
    };
    let items = match items {
        Some(list) if list.kind() != ValueKind::Map => {
            let pairs: Result<Vec<_>> = list.try_iter()?.map(pair).collect();
            Some(Value::from_pairs(pairs?))
        }
        items => items,
    };
    functions::dict(items, named)
}

/// minijinja's own drops a final line ending, and knows fewer kinds of them.
fn indent(
    value: &Value,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    named: Kwargs,
) -> Result<String> {
    let spaces = " ".repeat(width.or(named.get("width")?).unwrap_or(4));
    let indents_first = first.or(named.get("first")?).unwrap_or(false);
    let indents_blank = blank.or(named.get("blank")?).unwrap_or(false);
    named.assert_all_used()?;
    // The added line ending keeps a last line that is empty.
    let text = format!("{value}\n");
    let lines = strings::lines(&text, false)
        .enumerate()
        .map(|(index, line)| {
            let is_indented = match index {
                0 => indents_first,
                _ => indents_blank || !line.is_empty(),
            };
            [if is_indented { &spaces } else { "" }, line].concat()
        });
    Ok(Vec::from_iter(lines).join("\n"))
}

/// Python prints a tool's default of 0.00001 as `1e-05`. Other values stay as they are.
fn spell_float(value: &Value) -> Value {
    match f64::try_from(value.clone()) {
        Ok(number) if value.is_number() && !value.is_integer() && number.is_finite() => {
            to_json::float(number).into()
        }
        _ => value.clone(),
    }
}
