//! Keeps the numbers of a schema where llguidance is exact.

use serde_json::Value;

/// Larger integers are not exact as `f64`, in which llguidance computes.
pub(super) const MAX_EXACT: f64 = ((1u64 << 53) - 1) as f64;

/// How far inside a whole number an exclusive bound is put.
const MARGIN: f64 = 1e-9;

/// The bound `key` of `schema` as llguidance can enforce it, or `None` if it allows only numbers that
/// are not exact.
pub(super) fn bound(schema: &Value, key: &str) -> Option<Value> {
    let (inclusive, inward) = match key {
        "minimum" | "exclusiveMinimum" => ("minimum", 1.0),
        _ => ("maximum", -1.0),
    };
    // In draft 4, an exclusive bound is a flag on the inclusive one.
    let value = match &schema[key] {
        Value::Bool(true) => &schema[inclusive],
        value => value,
    };
    let Some(number) = value.as_f64() else {
        return Some(false.into());
    };
    // As if it were a lower bound.
    let lower = number * inward;
    if lower < -MAX_EXACT {
        return Some((-MAX_EXACT * inward).into());
    }
    // llguidance 1.9 allows 1 as a number above 1 and up to 1.5, and -0 as one below 0.
    if key != inclusive && lower >= 0.0 && lower.fract() == 0.0 && lower < MAX_EXACT / 2.0 {
        return Some(((lower + MARGIN).max(lower.next_up()) * inward).into());
    }
    (lower <= MAX_EXACT).then(|| value.clone())
}

/// The digits of a `multipleOf` as a whole number, times ten for each that is after the point.
/// llguidance computes with that in 32 bits.
pub(super) fn divisor_size(divisor: f64) -> f64 {
    let decimals = (divisor.to_string().split_once('.')).map_or(0, |(_, it)| it.len());
    (divisor * 100f64.powi(decimals as i32)).round()
}
