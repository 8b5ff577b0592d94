//! Reads the body of a completion request. Fields that it does not know are passed over.

use hipgraph::model::{Message, Request};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::failure::Failure;
use super::fields::Fields;
use super::state::Model;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// OpenAI's default for `/v1/completions`. A chat goes on until its context is full.
const DEFAULT_TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Text,
}

/// How the client wants its answer.
#[derive(Clone, Copy)]
pub struct Format {
    pub api: Api,
    pub logprobs: bool,
    pub stream: bool,
    /// Whether a stream ends with the token counts.
    pub include_usage: bool,
}

/// A request that the decoder will take.
pub struct Completion {
    pub request: Request,
    pub stops: Vec<String>,
    pub format: Format,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> From<OneOrMany<T>> for Vec<T> {
    fn from(items: OneOrMany<T>) -> Self {
        match items {
            OneOrMany::One(item) => vec![item],
            OneOrMany::Many(items) => items,
        }
    }
}

impl Completion {
    pub fn parse(api: Api, body: &[u8], model: &Model) -> Result<Self, Failure> {
        let fields = &mut Fields::of_body(body)?;
        fields.refuse_unsupported()?;
        let mut request = model.defaults.clone();
        read_sampling(fields, &mut request)?;
        request.max_tokens = read_max_tokens(api, fields)?;
        request.stop_at_end_token = !fields.flag("ignore_eos")?;
        let top_logprobs = read_logprobs(api, fields)?;
        request.top_logprobs = top_logprobs.unwrap_or(0);
        let stops = read_stops(fields)?;
        let options = fields
            .take("stream_options", "an object")?
            .unwrap_or(Map::new().into());
        let format = Format {
            api,
            logprobs: top_logprobs.is_some(),
            stream: fields.flag("stream")?,
            include_usage: Fields::nested(options, "stream_options".into())?
                .flag("include_usage")?,
        };

        let (input, prompt) = match api {
            Api::Chat => ("messages", read_chat(fields, model)?),
            Api::Text => ("prompt", read_prompt(fields, model)?),
        };
        let (tokens, limit) = (prompt.len(), model.context_tokens);
        if tokens > limit {
            let message = format!(
                "the prompt has {tokens} tokens, but the maximum context length is {limit} tokens; shorten it"
            );
            return Err(Failure::of_field("context_length_exceeded", input, message));
        }
        request.prompt = prompt;
        request
            .check(&model.config)
            .map_err(|error| Failure::of_request(error, input))?;
        Ok(Self {
            request,
            stops,
            format,
        })
    }
}

fn read_sampling(fields: &mut Fields, request: &mut Request) -> Result<(), Failure> {
    for (key, setting) in [
        ("temperature", &mut request.temperature),
        ("top_p", &mut request.top_p),
        ("min_p", &mut request.min_p),
        ("repetition_penalty", &mut request.repetition_penalty),
        ("presence_penalty", &mut request.presence_penalty),
        ("frequency_penalty", &mut request.frequency_penalty),
    ] {
        *setting = fields.take(key, "a number")?.unwrap_or(*setting);
    }
    // OpenAI takes 0, for the likeliest token alone.
    if request.top_p == 0.0 {
        request.top_p = f32::MIN_POSITIVE;
    }
    request.top_k = match fields.take_minus_one("top_k") {
        true => 0,
        false => fields.count("top_k")?.unwrap_or(request.top_k),
    };
    fields.take_minus_one("seed");
    let seed: Option<i128> = fields.take("seed", "a whole number")?;
    request.seed = seed.map_or_else(crate::random, |seed| seed as u64);
    Ok(())
}

fn read_max_tokens(api: Api, fields: &mut Fields) -> Result<usize, Failure> {
    for key in ["max_completion_tokens", "max_tokens"] {
        if fields.take_minus_one(key) {
            return Ok(usize::MAX);
        }
        match fields.count(key)? {
            Some(0) => return Err(Failure::invalid(key, "at least 1")),
            Some(tokens) => return Ok(tokens),
            None => {}
        }
    }
    Ok(if api == Api::Text {
        DEFAULT_TEXT_TOKENS
    } else {
        usize::MAX
    })
}

/// If log-probabilities are wanted, how many of the likeliest tokens to list with each.
fn read_logprobs(api: Api, fields: &mut Fields) -> Result<Option<usize>, Failure> {
    let key = if api == Api::Chat {
        "top_logprobs"
    } else {
        "logprobs"
    };
    let listed = fields.count(key)?;
    if listed > Some(20) {
        return Err(Failure::invalid(key, "a number from 0 to 20"));
    }
    match api {
        Api::Text => Ok(listed),
        Api::Chat if fields.flag("logprobs")? => Ok(listed.or(Some(0))),
        Api::Chat if listed > Some(0) => {
            Err(Failure::invalid("logprobs", "true to use `top_logprobs`"))
        }
        Api::Chat => Ok(None),
    }
}

fn read_stops(fields: &mut Fields) -> Result<Vec<String>, Failure> {
    let expected =
        &format!("a string or up to {MAX_STOPS} strings, of up to {MAX_STOP_BYTES} bytes each");
    let stops: Option<OneOrMany<String>> = fields.take("stop", expected)?;
    let mut stops = stops.map_or(Vec::new(), Vec::from);
    stops.retain(|stop| !stop.is_empty());
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(Failure::invalid("stop", expected));
    }
    Ok(stops)
}

fn read_prompt(fields: &mut Fields, model: &Model) -> Result<Vec<u32>, Failure> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Prompt {
        Text(String),
        Tokens(Vec<u32>),
    }
    let prompts: OneOrMany<Prompt> = fields.require("prompt", "a string or a list of token ids")?;
    match <[Prompt; 1]>::try_from(Vec::from(prompts)) {
        Ok([Prompt::Text(text)]) => {
            (model.tokenizer.encode(&text)).map_err(|error| Failure::of_request(error, "prompt"))
        }
        Ok([Prompt::Tokens(tokens)]) => Ok(tokens),
        Err(_) => Err(Failure::unsupported(
            "prompt",
            "a second `prompt` in one request",
        )),
    }
}

fn read_chat(fields: &mut Fields, model: &Model) -> Result<Vec<u32>, Failure> {
    let variables: Option<Map<_, _>> = fields.take("chat_template_kwargs", "an object")?;
    let messages: Vec<Value> = fields.require("messages", "a list of messages")?;
    if messages.is_empty() {
        return Err(Failure::invalid(
            "messages",
            "a list of at least one message",
        ));
    }
    let read = |(at, value)| read_message(Fields::nested(value, format!("messages[{at}]"))?);
    let messages: Vec<Message> = messages
        .into_iter()
        .enumerate()
        .map(read)
        .collect::<Result<_, _>>()?;
    let tokens = model.tokenizer.encode_chat_with(&messages, &variables);
    tokens.map_err(|error| Failure::of_request(error, "messages"))
}

fn read_message(mut fields: Fields) -> Result<Message, Failure> {
    for key in ["tool_calls", "function_call", "audio"] {
        fields.refuse(key, &[])?;
    }
    let roles = "system, developer, user or assistant";
    let role: String = fields.require("role", roles)?;
    let message: fn(String) -> Message = match &*role {
        "system" | "developer" => Message::system,
        "user" => Message::user,
        "assistant" => Message::assistant,
        "tool" | "function" => {
            return Err(Failure::unsupported(
                &fields.name("role"),
                &format!("a `{role}` message"),
            ));
        }
        _ => return Err(Failure::invalid(&fields.name("role"), roles)),
    };
    let (name, expected) = (fields.name("content"), "a string or a list of text parts");
    let read = |(at, part)| read_part(Fields::nested(part, format!("{name}[{at}]"))?);
    match fields.take("content", expected)? {
        Some(Value::String(text)) => Ok(message(text)),
        Some(Value::Array(parts)) => {
            let texts: Result<Vec<_>, _> = parts.into_iter().enumerate().map(read).collect();
            Ok(message(texts?.join("\n")))
        }
        None if role == "assistant" => Ok(message(String::new())),
        _ => Err(Failure::invalid(&name, expected)),
    }
}

fn read_part(mut fields: Fields) -> Result<String, Failure> {
    let kind: String = fields.require("type", "\"text\"")?;
    if kind != "text" {
        return Err(Failure::unsupported(
            &fields.name("type"),
            &format!("a content part of type `{kind:.40}`"),
        ));
    }
    fields.require("text", "a string")
}
