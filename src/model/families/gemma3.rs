//! Gemma 3's text. Five layers in six have a window and a rope of their own, and each block has a
//! norm after it too. So no product reads the residual, which passes f16's range, unnormalised.

use serde_json::json;

use super::llama;
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::formats::json::Positive;
use crate::model::layers::attention::Attention;
use crate::model::layers::{Architecture, Block, Name};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    multimodal_type: Some("gemma3"),
    gguf_name: "gemma3",
    gguf_pairs_are_adjacent: false,
    gguf_keys: &[
        ("rope.freq_base_swa", "rope_local_base_freq"),
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ],
    // The file has no scale for attention. llama.cpp knows the 27B, whose scale differs, by its depth.
    complete_gguf: |it| {
        it["query_pre_attn_scalar"] = json!((it["num_hidden_layers"] == 62).then_some(168));
        if it["sliding_window"].is_null() {
            it["sliding_window_pattern"] = 1.into();
        }
    },
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
            "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "query_pre_attn_scalar": 256, "max_position_embeddings": 131_072,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4, "hidden_activation": "gelu_pytorch_tanh",
            "sliding_window": 4096, "sliding_window_pattern": 6,
            "tie_word_embeddings": true, "eos_token_id": 1,
        })
    },
    tensor_name: |stored| {
        let is_vision = stored.contains("vision_tower.") || stored.contains("modal_projector.");
        llama::tensor_name(&stored.replacen("language_model.", "", 1)).filter(|_| !is_vision)
    },
    describe,
};

fn describe(config: &Config) -> Result<Architecture> {
    let windows = windows(config)?;
    let ropes = config.ropes_by_layer_type("rope_local_base_freq")?;
    let scalar: Option<Positive> = config.optional("query_pre_attn_scalar")?;
    let biases = config.biases()?;
    let mut model = stack(config, |layer| {
        let rope = &ropes[usize::from(windows[layer].is_some())];
        let mut attention = config.attention(biases, rope.clone());
        attention.scale = scalar.map_or(attention.scale, |it| it.0.sqrt().recip() as f32);
        attention.window = windows[layer];
        attention
    })?;
    model.gains_lack_one = true;
    Ok(model)
}

pub(super) fn windows(config: &Config) -> Result<Vec<Option<usize>>> {
    let pattern = config.size("sliding_window_pattern")?;
    if pattern != 1 && config.optional_size("sliding_window")?.is_none() {
        let expected = "a positive whole number";
        return Err(config.settings().invalid(&["sliding_window"], expected));
    }
    config.windows(|layer| !(layer + 1).is_multiple_of(pattern))
}

/// Gemma's norms and MLP around each layer's `attention`.
pub(super) fn stack(
    config: &Config,
    attention: impl Fn(usize) -> Attention,
) -> Result<Architecture> {
    let mlp = config.mlp("hidden_activation")?;
    let mut model = config.stack(|layer| {
        let mut attention = attention(layer);
        attention.head_norms = true;
        [
            Block::attention(Name("input_layernorm", "attn_norm"), attention)
                .then(Name("post_attention_layernorm", "post_attention_norm")),
            Block::mlp(Name("pre_feedforward_layernorm", "ffn_norm"), mlp)
                .then(Name("post_feedforward_layernorm", "post_ffw_norm")),
        ]
    })?;
    model.embedding_scale = (config.hidden_size as f32).sqrt();
    Ok(model)
}
