//! The filters and tests of Jinja2 that minijinja lacks, or gives another meaning.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, ErrorKind, State, Value, filters as builtin};

use super::arguments::{Arguments, bind, indent_text};
use super::namespace::Namespace;
use super::{Result, charge_bytes, failure, strings};

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_test("mapping", is_mapping);
    environment.add_test("sequence", is_sequence);
    environment.add_test("iterable", |value: &Value| {
        is_sequence(value) || value.kind() == ValueKind::Iterable
    });
    environment.add_test("callable", is_callable);

    environment.add_filter("default", default);
    environment.add_filter("d", default);
    environment.add_filter("escape", escape);
    environment.add_filter("e", escape);
    environment.add_filter("int", int);
    environment.add_filter("float", float);
    environment.add_filter("trim", trim);
    environment.add_filter("center", center);
    environment.add_filter("indent", indent);
    environment.add_filter("truncate", truncate);
    environment.add_filter("wordcount", word_count);

    for (name, filter) in [
        ("list", Value::from_function(builtin::list)),
        ("join", Value::from_function(builtin::join)),
        ("sort", Value::from_function(builtin::sort)),
        ("unique", Value::from_function(builtin::unique)),
    ] {
        add_with_input(environment, name, filter, refuse_none);
    }
    for (name, filter) in [
        ("map", Value::from_function(builtin::map)),
        ("select", Value::from_function(builtin::select)),
        ("reject", Value::from_function(builtin::reject)),
        ("selectattr", Value::from_function(builtin::selectattr)),
        ("rejectattr", Value::from_function(builtin::rejectattr)),
    ] {
        add_with_input(environment, name, filter, empty_if_false);
    }
}

/// Adds one of minijinja's own filters, with `prepare` applied to its input.
fn add_with_input(
    environment: &mut Environment,
    name: &'static str,
    filter: Value,
    prepare: fn(Value) -> Result<Value>,
) {
    environment.add_filter(
        name,
        move |state: &mut State, input: Value, args: Arguments| {
            filter.call(state, &[vec![prepare(input)?], args.into_values()].concat())
        },
    );
}

pub(super) fn refuse_none(items: Value) -> Result<Value> {
    match items.is_none() {
        true => Err(failure("none is not iterable")),
        false => Ok(items),
    }
}

fn empty_if_false(items: Value) -> Result<Value> {
    Ok(if items.is_true() {
        items
    } else {
        Vec::<Value>::new().into()
    })
}

/// minijinja's macro is a dictionary of facts about it, and only its text tells it from others.
fn is_macro(value: &Value) -> bool {
    value.kind() == ValueKind::Map
        && value.get_attr("caller").is_ok_and(|it| !it.is_undefined())
        && value.to_string().starts_with("<macro ")
}

fn is_mapping(value: &Value) -> bool {
    value.kind() == ValueKind::Map && !is_macro(value)
}

/// Whatever has a length and items, as Jinja2's undefined value does too.
fn is_sequence(value: &Value) -> bool {
    use ValueKind::{Iterable, Seq, String, Undefined};
    match value.kind() {
        Seq | String | Undefined => true,
        Iterable => value.len().is_some(),
        _ => is_mapping(value),
    }
}

fn is_callable(value: &Value) -> bool {
    let is_function =
        value.kind() == ValueKind::Plain && value.downcast_object_ref::<Namespace>().is_none();
    is_function || is_macro(value) || value.is_undefined()
}

fn or(argument: Value, default: impl Into<Value>) -> Value {
    if argument.is_undefined() {
        default.into()
    } else {
        argument
    }
}

fn default(value: Value, args: Arguments) -> Result<Value> {
    let args = args.into_values();
    let [default, if_false] = bind(&args, ["default_value", "boolean"])?;
    Ok(
        match value.is_undefined() || if_false.is_true() && !value.is_true() {
            true if args.is_empty() => "".into(),
            true => default,
            false => value,
        },
    )
}

fn escape(value: Value) -> Value {
    if value.is_safe() {
        return value;
    }
    let entities = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('\'', "&#39;"),
        ('"', "&#34;"),
    ];
    let replace = |text: String, (c, entity)| text.replace::<char>(c, entity);
    Value::from_safe_string(entities.into_iter().fold(value.to_string(), replace))
}

/// What `int` and `float` convert. They give their default for anything else that is no number.
fn numeral(value: Value) -> Result<Value> {
    match value.as_str() {
        Some(text) => Ok(text.trim().into()),
        None if value.is_undefined() => Err(ErrorKind::UndefinedError.into()),
        None => Ok(value),
    }
}

fn no_named_arguments() -> Kwargs {
    std::iter::empty::<(&str, Value)>().collect()
}

fn int(state: &State, value: Value, args: Arguments) -> Result<Value> {
    let [default, base] = bind(&args.into_values(), ["default", "base"])?;
    let (default, base) = (or(default, 0), or(base, 10).try_into()?);
    builtin::int(
        state,
        &numeral(value)?,
        Some(default),
        Some(base),
        no_named_arguments(),
    )
}

fn float(state: &State, value: Value, args: Arguments) -> Result<Value> {
    let [default] = bind(&args.into_values(), ["default"])?;
    builtin::float(
        state,
        &numeral(value)?,
        Some(or(default, 0.0)),
        no_named_arguments(),
    )
}

fn trim(state: &mut State, value: &Value, args: Arguments) -> Result<Value> {
    let chars = bind(&args.into_values(), ["chars"])?;
    strings::call_method(state, &value.to_string().into(), "strip", &chars)
}

fn center(state: &mut State, value: &Value, args: Arguments) -> Result<Value> {
    let [width] = bind(&args.into_values(), ["width"])?;
    strings::call_method(state, &value.to_string().into(), "center", &[or(width, 80)])
}

fn indent(state: &State, value: &Value, args: Arguments) -> Result<String> {
    let [width, first, blank] = bind(&args.into_values(), ["width", "first", "blank"])?;
    let indent = indent_text(state, &or(width, 4))?;
    let mut indented = String::new();
    // The added line ending keeps a last line that is empty.
    for (index, line) in strings::lines(&format!("{value}\n"), false).enumerate() {
        let is_indented = match index {
            0 => first.is_true(),
            _ => blank.is_true() || !line.is_empty(),
        };
        charge_bytes(state, indent.len())?;
        indented += if index > 0 { "\n" } else { "" };
        indented += if is_indented { &indent } else { "" };
        indented += line;
    }
    Ok(indented)
}

fn truncate(text: &str, args: Arguments) -> Result<String> {
    let args = bind(
        &args.into_values(),
        ["length", "killwords", "end", "leeway"],
    )?;
    let (length, cuts_words, end, leeway): (Option<usize>, Value, Option<&str>, Option<usize>) =
        from_args(&args)?;
    let (length, end) = (length.unwrap_or(255), end.unwrap_or("..."));
    let room = length.checked_sub(end.chars().count());
    let room = room.ok_or_else(|| failure("the `length` of `truncate` cannot hold its `end`"))?;
    if text.chars().count() <= length.saturating_add(leeway.unwrap_or(5)) {
        return Ok(text.into());
    }
    let kept: String = text.chars().take(room).collect();
    Ok(match kept.rsplit_once(' ') {
        Some((whole_words, _)) if !cuts_words.is_true() => format!("{whole_words}{end}"),
        _ => kept + end,
    })
}

fn word_count(value: &Value) -> usize {
    let text = value.to_string();
    let runs = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    runs.filter(|run| !run.is_empty()).count()
}
