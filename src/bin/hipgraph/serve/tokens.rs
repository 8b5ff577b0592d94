//! The URLs that need only the tokenizer. Each takes llama.cpp's form and vLLM's.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::Api;
use super::body;
use super::failure::Failure;
use super::openai::ChatCompletions;
use super::other_fields::{Harmless, OtherFields};
use super::state::Model;

/// Tokenizing takes over a hundred times a text's size in memory.
const MAX_TEXT_BYTES: usize = 1 << 20;
const MAX_TOKENS: usize = 1 << 20;

const HARMLESS: Harmless = Harmless {
    always: &["model"],
    when: &[
        ("parse_special", &["true"]),
        ("return_token_strs", &["false"]),
    ],
};

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Tokenize {
    /// llama.cpp's text, which by default gets no begin token.
    content: Option<String>,
    /// vLLM's, which does.
    prompt: Option<String>,
    messages: Option<IgnoredAny>,
    #[serde(alias = "add_special")]
    add_special_tokens: Option<bool>,
    with_pieces: Option<bool>,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Detokenize {
    tokens: Option<Vec<u32>>,
    #[serde(flatten)]
    others: OtherFields,
}

pub fn tokenize(bytes: &[u8], model: &'static Model) -> Result<Value, Failure> {
    let given: Tokenize = body::parse(bytes)?;
    let encode = |field, text: String, adds_by_default| {
        HARMLESS.check("", &given.others)?;
        if text.len() > MAX_TEXT_BYTES {
            return Err(Failure::invalid(field, "at most 1 MiB"));
        }
        let tokens = match given.add_special_tokens.unwrap_or(adds_by_default) {
            true => model.tokenizer.encode(&text),
            false => model.tokenizer.encode_bare(&text),
        };
        tokens.map_err(|error| Failure::of_request(error, field))
    };
    let tokens = match (given.content, given.prompt, given.messages) {
        (Some(text), None, None) => encode("content", text, false)?,
        (None, Some(text), None) => encode("prompt", text, true)?,
        (None, None, Some(_)) => chat_tokens(bytes, model)?,
        _ => {
            let expected = "a string, unless there is just one of `prompt` and `messages`";
            return Err(Failure::invalid("content", expected));
        }
    };
    let entry = |&id: &u32| {
        if given.with_pieces != Some(true) {
            return Ok(json!(id));
        }
        let bytes = model.tokenizer.token_bytes(id)?;
        let piece = str::from_utf8(&bytes).map_or_else(|_| json!(bytes), Value::from);
        Ok(json!({"id": id, "piece": piece}))
    };
    let mut object = json!({"count": tokens.len(), "max_model_len": model.context_tokens});
    object["tokens"] = tokens.iter().map(entry).collect::<Result<_, Failure>>()?;
    Ok(object)
}

pub fn detokenize(bytes: &[u8], model: &'static Model) -> Result<Value, Failure> {
    let given: Detokenize = body::parse(bytes)?;
    HARMLESS.check("", &given.others)?;
    let tokens = given
        .tokens
        .filter(|it| it.len() <= MAX_TOKENS)
        .ok_or_else(|| {
            Failure::invalid("tokens", &format!("a list of up to {MAX_TOKENS} token ids"))
        })?;
    let text = (model.spell(&tokens)).map_err(|error| Failure::of_request(error, "tokens"))?;
    Ok(json!({"content": text, "prompt": text}))
}

pub fn apply_template(bytes: &[u8], model: &'static Model) -> Result<Value, Failure> {
    Ok(json!({"prompt": model.spell(&chat_tokens(bytes, model)?)?}))
}

/// What lm-eval asks before it leaves tokenizing to the server.
pub fn info(model: &Model) -> Value {
    let named = |name| (name, model.tokenizer.named_token(name));
    Value::from_iter(["bos_token", "eos_token", "pad_token"].map(named))
}

fn chat_tokens(bytes: &[u8], model: &'static Model) -> Result<Vec<u32>, Failure> {
    let (task, _) = ChatCompletions::read(bytes, model)?;
    task.tokens(model)
}
