//! Finds the `oneOf`s whose options exclude each other, so that they mean the same as `anyOf`.
//!
//! llguidance does so too, but it neither compares numbers nor follows a `$ref`, and pydantic's
//! tagged unions need that.

use std::collections::HashSet;

use serde_json::Value;

/// How many required properties are tried as the tag.
const MAX_TAGS: usize = 64;

/// What a `$ref` points to, if that is in `root`.
pub(super) fn target<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    let pointer = reference.as_str()?.strip_prefix('#')?;
    let decoded = percent_encoding::percent_decode_str(pointer).decode_utf8();
    root.pointer(&decoded.ok()?)
}

/// Whether `options` list different constants, or are objects with a required property that does.
pub(super) fn is_exclusive(root: &Value, options: &Value) -> bool {
    fn resolved<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
        target(root, &schema["$ref"]).unwrap_or(schema)
    }
    let options = options.as_array().into_iter().flatten();
    let options = Vec::from_iter(options.map(|it| resolved(root, it)));
    let is_tag = |name: &str| {
        let has_tag = |it: &&Value| it["type"] == "object" && required(it).any(|it| it == name);
        let tags = options
            .iter()
            .map(|it| resolved(root, &it["properties"][name]));
        options.iter().all(has_tag) && have_different_constants(tags)
    };
    options.first().is_some_and(|first| {
        have_different_constants(options.iter().copied()) || required(first).any(is_tag)
    })
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    let names = schema["required"].as_array().into_iter().flatten();
    names.take(MAX_TAGS).filter_map(Value::as_str)
}

fn have_different_constants<'a>(mut schemas: impl Iterator<Item = &'a Value>) -> bool {
    let mut seen = HashSet::new();
    let mut is_new = |constant: &Value| match constant {
        Value::Array(_) | Value::Object(_) => false,
        // 1 and 1.0 are the same value, and so are 0 and -0.
        Value::Number(number) => seen.insert(Value::from(number.as_f64().map(|it| it + 0.0))),
        _ => seen.insert(constant.clone()),
    };
    schemas.all(|schema| match schema.get("const") {
        Some(constant) => is_new(constant),
        None => (schema["enum"].as_array()).is_some_and(|it| it.iter().all(&mut is_new)),
    })
}
