//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and windows on request.

use serde_json::{Value, json};

use super::llama;
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::layers::Architecture;
use crate::model::layers::attention::Biases;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen2",
    gguf_name: "qwen2",
    gguf_pairs_are_adjacent: false,
    defaults,
    describe,
    ..llama::FAMILY
};

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "max_position_embeddings": 32_768, "rope_theta": 1e4,
        "sliding_window": 4096, "max_window_layers": 28,
    })
}

fn describe(config: &Config) -> Result<Architecture> {
    let biases = Biases {
        qkv: true,
        output: false,
    };
    let attention = config.attention(biases, config.rope()?);
    llama::with_windows(config, &attention, &windows(config)?)
}

pub(super) fn windows(config: &Config) -> Result<Vec<Option<usize>>> {
    let is_on = config.optional("use_sliding_window")? == Some(true);
    let first = config.size("max_window_layers")?;
    let windows = config.windows(|layer| is_on && layer >= first)?.into_iter();
    Ok(windows.map(|it| it.filter(|_| is_on)).collect())
}
