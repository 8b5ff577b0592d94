//! Reads a request's JSON into types. A field that is null is the same as an absent one.
//!
//! Each type's error ends the sentence "`field` must be".

use std::fmt::Display;

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::failure::Failure;

/// Signed or not, and `7.0` does as well as `7`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Seed(pub i128);

impl TryFrom<Value> for Seed {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        // Past 2^53, a float may not be the number that was sent.
        let is_exact = |it: &f64| it.fract() == 0.0 && it.abs() < 2f64.powi(53);
        let seed = (value.as_number().and_then(|it| it.as_i128()))
            .or(value.as_f64().filter(is_exact).map(|it| it as i128));
        seed.map(Self).ok_or("a whole number")
    }
}

/// `64.0` does as well as `64`, since some writers of JSON have one number type.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Count(pub usize);

impl TryFrom<Value> for Count {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let count = value.as_f64().filter(|it| *it >= 0.0 && it.fract() == 0.0);
        Ok(Self(
            count.ok_or("a whole number that is not negative")? as usize
        ))
    }
}

/// A count, or `None` for -1, which other servers read as "no limit".
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Limit(pub Option<usize>);

impl TryFrom<Value> for Limit {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value.as_f64() {
            Some(-1.0) => Ok(Self(None)),
            _ => Count::try_from(value).map(|Count(it)| Self(Some(it))),
        }
    }
}

/// Reads UTF-8, or UTF-16 with a byte-order mark, as an editor may have saved it.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Failure> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(invalid_body("is not Unicode text"));
    }
    let mut json = serde_json::Deserializer::from_str(&text);
    let body = serde_path_to_error::deserialize(&mut json).map_err(explain)?;
    (json.end()).map_err(|cause| invalid_body(format_args!("is not JSON: {cause}")))?;
    Ok(body)
}

fn invalid_body(problem: impl Display) -> Failure {
    let message = format!("the body {problem}; send a JSON object in UTF-8");
    Failure::new(StatusCode::BAD_REQUEST, "invalid_body", message)
}

/// serde's own message quotes the value, which may be megabytes long, and ends with its place.
fn explain(error: serde_path_to_error::Error<serde_json::Error>) -> Failure {
    let field = error.path().to_string();
    let message = error.inner().to_string();
    let problem = message
        .rsplit_once(" at line ")
        .map_or(&*message, |it| it.0);
    match problem.rsplit(", expected ").next().unwrap_or_default() {
        _ if !error.inner().is_data() => invalid_body(format_args!("is not JSON: {message}")),
        _ if problem.starts_with("duplicate") => invalid_body(format_args!("has a {problem}")),
        _ if field == "." => invalid_body("is not an object"),
        "a sequence" => Failure::invalid(&field, "a list"),
        "a map" => Failure::invalid(&field, "an object"),
        expected => Failure::invalid(&field, expected),
    }
}
