//! SmolLM3: Llama with no rope in every fourth layer.

use serde_json::json;

use super::llama;
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::formats::json::Size;
use crate::model::layers::Architecture;
use crate::model::layers::rope::Scaling;

pub(super) const FAMILY: Family = Family {
    model_type: "smollm3",
    gguf_name: "smollm3",
    gguf_keys: &[("attention.rope_pattern", "no_rope_layers")],
    defaults: || {
        json!({
            "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 11_008,
            "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
            "max_position_embeddings": 32_768, "rope_theta": 2e6, "eos_token_id": 128_001,
            "tie_word_embeddings": true, "no_rope_layer_interval": 4,
        })
    },
    describe,
    ..llama::FAMILY
};

fn describe(config: &Config) -> Result<Architecture> {
    // Despite its name, the list has 1 for a layer that has rope.
    let listed = config.per_layer::<Size>("no_rope_layers")?;
    let interval = config.size("no_rope_layer_interval")?;
    let lacks_rope = |layer: usize| match &listed {
        Some(listed) => listed[layer].0 == 0,
        None => (layer + 1).is_multiple_of(interval),
    };
    let has_windows = config.optional("use_sliding_window")? == Some(true);
    let windows = config.windows(|layer| has_windows && lacks_rope(layer))?;
    let usual = config.attention(config.biases()?, config.rope()?);
    let mlp = config.mlp("hidden_act")?;
    config.stack(|layer| {
        let mut attention = usual.clone();
        attention.window = windows[layer];
        if lacks_rope(layer) {
            attention.rope.scaling = Scaling::Still;
        }
        llama::layer(attention, mlp)
    })
}
