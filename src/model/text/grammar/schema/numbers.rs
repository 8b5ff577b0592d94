//! Keeps the numbers of a schema where llguidance is exact.

use serde_json::{Value, json};

/// Larger integers are not exact as `f64`, in which llguidance computes.
const MAX_EXACT: i64 = (1 << 53) - 1;

/// A lower or upper bound, drawn in to where integers are exact. It is `None` if that leaves none.
pub(super) fn bound(key: &str, value: &Value) -> Option<Value> {
    let Some(number) = value.as_f64().filter(|_| !is_exact(value)) else {
        return Some(value.clone());
    };
    let is_lower = key.ends_with("inimum");
    (is_lower == (number < 0.0)).then(|| json!(if is_lower { -MAX_EXACT } else { MAX_EXACT }))
}

pub(super) fn is_exact(value: &Value) -> bool {
    match value {
        Value::Number(number) => number
            .as_f64()
            .is_some_and(|it| it.abs() <= MAX_EXACT as f64),
        Value::Array(items) => items.iter().all(is_exact),
        Value::Object(members) => members.values().all(is_exact),
        _ => true,
    }
}
