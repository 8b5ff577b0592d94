//! The JSON of a request, as types. A field that is null is the same as an absent one.
//!
//! Each type's error ends the sentence "`field` must be".

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::serve::body::{Count, Limit};
use crate::serve::other_fields::OtherFields;

/// The fields of both APIs.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Body {
    pub messages: Option<Vec<Message>>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
    pub reasoning_effort: Option<String>,
    pub tools: Option<Vec<Tool>>,
    pub tool_choice: Option<Value>,
    pub parallel_tool_calls: Option<bool>,
    pub continue_final_message: Option<bool>,
    pub add_generation_prompt: Option<bool>,
    pub prompt: Option<Prompts>,
    pub echo: Option<bool>,

    pub response_format: Option<ResponseFormat>,
    /// These two are llama.cpp's.
    pub json_schema: Option<Value>,
    pub grammar: Option<String>,
    /// vLLM's.
    pub structured_outputs: Option<StructuredOutputs>,

    pub max_completion_tokens: Option<Limit>,
    pub max_tokens: Option<Limit>,
    /// llama.cpp's name for it.
    pub n_predict: Option<Limit>,
    pub stop: Option<Stop>,
    pub ignore_eos: Option<bool>,

    pub n: Option<Count>,
    pub logit_bias: Option<Value>,

    pub logprobs: Option<Logprobs>,
    pub top_logprobs: Option<Count>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    /// These two are llama.cpp's.
    pub timings_per_token: Option<bool>,
    pub verbose: Option<bool>,

    pub user: Option<Value>,
    /// OpenAI's newer name for `user`.
    pub safety_identifier: Option<String>,
    pub cache_salt: Option<String>,

    /// With the seed and the settings of sampling, until those are taken out.
    #[serde(flatten)]
    pub others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Message {
    pub role: Option<String>,
    pub content: Option<Content>,
    pub name: Option<String>,
    pub reasoning_content: Option<String>,
    /// vLLM's name for it.
    pub reasoning: Option<String>,
    pub tool_calls: Option<Vec<Tool>>,
    pub tool_call_id: Option<String>,
    /// Whether the reply goes on with this message, as at DeepSeek and Mistral.
    pub prefix: Option<bool>,
    #[serde(flatten)]
    pub others: OtherFields,
}

/// A tool or a call of one.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Tool {
    pub id: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub function: Option<Box<Function>>,
    #[serde(flatten)]
    pub others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Function {
    pub name: Option<String>,
    pub description: Option<String>,
    pub parameters: Option<Value>,
    pub strict: Option<bool>,
    /// Of a call.
    pub arguments: Option<Value>,
    #[serde(flatten)]
    pub others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct ResponseFormat {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub json_schema: Option<NamedSchema>,
    /// Where llama.cpp also takes it.
    pub schema: Option<Value>,
    #[serde(flatten)]
    pub others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct NamedSchema {
    pub schema: Option<Value>,
    #[serde(flatten)]
    pub others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct StructuredOutputs {
    pub json: Option<Value>,
    pub json_object: Option<bool>,
    pub regex: Option<String>,
    pub choice: Option<Vec<String>>,
    pub grammar: Option<String>,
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
pub enum Prompts {
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
}

impl TryFrom<Box<RawValue>> for Prompts {
    type Error = &'static str;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        let json = json.get();
        (serde_json::from_str(json).map(|text| Self::Texts(vec![text])))
            .or_else(|_| serde_json::from_str(json).map(|ids| Self::Tokens(vec![ids])))
            .or_else(|_| serde_json::from_str(json).map(Self::Texts))
            .or_else(|_| serde_json::from_str(json).map(Self::Tokens))
            .or(Err("a string or a list of token ids, or a list of either"))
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
