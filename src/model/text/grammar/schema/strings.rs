//! The `format`s of strings, and the common `pattern`s that need rewriting.

use serde_json::{Map, Value, json};

/// A day that exists, from the year 1000. llguidance's own has a 29 February in every year.
const DATE: &str = concat!(
    r"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    r"|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29)",
);
/// llguidance's own has a leap second in every minute.
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";

/// Patterns with look-ahead, which llguidance lacks, and the same without it.
const LOOK_AHEADS: [(&str, &str); 2] = [
    // zod's `z.email()`.
    (
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$",
    ),
    // pydantic's `Decimal`.
    (
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^[+-]?(\d+\.?\d*|\.\d+)$",
    ),
];

/// Rewrites the `pattern` of `schema`, and takes its `format` out. It gives a schema that enforces
/// that format, if there is need. The error is the name of an unknown format.
pub(super) fn rewrite(schema: &mut Map<String, Value>) -> Result<Option<Value>, String> {
    if let Some(pattern) = schema.get_mut("pattern")
        && let Some((_, plain)) = LOOK_AHEADS.iter().find(|(known, _)| pattern == known)
    {
        *pattern = json!(plain);
    }
    let Some(format) = schema.shift_remove("format") else {
        return Ok(None);
    };
    let may_be_string = match schema.get("type") {
        Some(Value::Array(types)) => types.contains(&json!("string")),
        Some(name) => name == "string",
        None => true,
    };
    let pattern = |regex: &str| json!({"pattern": format!("^{regex}$")});
    let meaning = match format.as_str().unwrap_or_default() {
        // Such as `int32`. Formats apply only to strings.
        _ if !may_be_string => return Ok(None),
        "date" => pattern(DATE),
        "time" => pattern(TIME),
        "date-time" => pattern(&format!("{DATE}T{TIME}")),
        "hostname" => {
            pattern(r"([a-zA-Z0-9]([a-zA-Z0-9-]{0,29}[a-zA-Z0-9])?\.){0,6}[a-zA-Z]{1,32}")
        }
        "duration" | "email" | "ipv4" | "ipv6" | "uri" | "uuid" => json!({"format": format}),
        name @ ("uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8") => {
            let version = &name["uuid".len()..];
            let hex = "[0-9a-f]";
            pattern(&format!(
                "{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-[89ab]{hex}{{3}}-{hex}{{12}}"
            ))
        }
        // Any string is one of these.
        "binary" | "password" | "path" | "file-path" | "directory-path" => return Ok(None),
        // zod has many formats of its own, and gives the pattern of each.
        _ if schema.contains_key("pattern") => return Ok(None),
        name => return Err(name.into()),
    };
    Ok(Some(meaning))
}
