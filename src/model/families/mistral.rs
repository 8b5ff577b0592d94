//! Mistral 7B and Nemo: Llama with no biases, and perhaps a sliding window.

use serde_json::json;

use super::llama;
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::layers::Architecture;
use crate::model::layers::attention::Biases;

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    defaults: || {
        json!({
            "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "max_position_embeddings": 131_072, "rope_theta": 1e4, "eos_token_id": 2,
            "sliding_window": 4096,
        })
    },
    describe,
    ..llama::FAMILY
};

fn describe(config: &Config) -> Result<Architecture> {
    let attention = config.attention(Biases::default(), config.rope()?);
    llama::with_windows(config, &attention, &config.windows(|_| true)?)
}
