//! The tiny checkpoints in `tests/fixtures`, and checks that many tests make of them.

use std::fmt::Debug;

use hipgraph::model::{Message, Result};

pub use crate::scratch::{Scratch, path, read_json};

pub const NAMES: [&str; 6] = ["llama", "llama3", "mistral", "qwen2", "qwen3", "gemma3"];

/// The shard of `llama3` that holds the embedding.
pub fn a_shard() -> String {
    let index = read_json(&path("llama3/model.safetensors.index.json"));
    index["weight_map"]["model.embed_tokens.weight"]
        .as_str()
        .unwrap()
        .into()
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T, impl ToString>, words: &[&str]) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
}

/// What `template` makes of one message, less any special tokens.
pub fn rendered(template: &str) -> Result<String> {
    let tokenizer = Scratch::of("llama")
        .write("chat_template.jinja", template)
        .tokenizer()?;
    tokenizer.decode(&tokenizer.encode_chat(&[Message::user("<é>")])?)
}
