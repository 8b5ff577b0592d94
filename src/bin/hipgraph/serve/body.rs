//! The JSON of a completion request, as types. A field that is null is the same as an absent one.
//!
//! Each type's error ends the sentence "`field` must be".

use std::fmt::Display;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::failure::Failure;
use super::other_fields::OtherFields;

/// The fields of both APIs.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Body {
    pub messages: Option<Vec<Message>>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
    pub reasoning_effort: Option<String>,
    pub prompt: Option<Prompt>,

    pub max_completion_tokens: Option<Limit>,
    pub max_tokens: Option<Limit>,
    /// llama.cpp's name for it.
    pub n_predict: Option<Limit>,
    pub stop: Option<Stop>,
    pub ignore_eos: Option<bool>,

    pub seed: Option<Seed>,

    pub logprobs: Option<Logprobs>,
    pub top_logprobs: Option<Count>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,

    pub user: Option<Value>,
    /// OpenAI's newer name for `user`.
    pub safety_identifier: Option<String>,
    pub cache_salt: Option<String>,

    /// With the settings of sampling, until those are taken out.
    #[serde(flatten)]
    pub others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Message {
    pub role: Option<String>,
    pub content: Option<Content>,
    pub name: Option<String>,
    #[serde(flatten)]
    pub others: OtherFields,
}

#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

/// `untagged` would first copy a long list, at several times its size.
impl TryFrom<Box<RawValue>> for Content {
    type Error = &'static str;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        (serde_json::from_str(json.get()).map(Self::Text))
            .or_else(|_| serde_json::from_str(json.get()).map(Self::Parts))
            .or(Err("a string or a list of text parts"))
    }
}

#[derive(Deserialize)]
pub struct Part {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub text: Option<String>,
    #[serde(flatten)]
    pub others: OtherFields,
}

#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub enum Prompt {
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
}

impl TryFrom<Box<RawValue>> for Prompt {
    type Error = &'static str;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        let json = json.get();
        (serde_json::from_str(json).map(|text| Self::Texts(vec![text])))
            .or_else(|_| serde_json::from_str(json).map(|ids| Self::Tokens(vec![ids])))
            .or_else(|_| serde_json::from_str(json).map(Self::Texts))
            .or_else(|_| serde_json::from_str(json).map(Self::Tokens))
            .or(Err("a string or a list of token ids"))
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
pub enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(
    untagged,
    expecting = "true or false in a chat, and otherwise a number"
)]
pub enum Logprobs {
    Wanted(bool),
    Listed(Count),
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
    #[serde(flatten)]
    pub others: OtherFields,
}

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

impl Body {
    /// Reads UTF-8, or UTF-16 with a byte-order mark, as an editor may have saved it.
    pub fn parse(bytes: &[u8]) -> Result<Self, Failure> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed {
            return Err(invalid_body("is not Unicode text"));
        }
        let mut json = serde_json::Deserializer::from_str(&text);
        let body = serde_path_to_error::deserialize(&mut json).map_err(explain)?;
        (json.end()).map_err(|cause| invalid_body(format_args!("is not JSON: {cause}")))?;
        Ok(body)
    }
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
