//! gpt-oss: attention with sinks, a short window in every other layer, and experts with biases.

use serde_json::json;

use super::llama;
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::formats::json::Positive;
use crate::model::layers::rope::Scaling;
use crate::model::layers::{Activation, Architecture, Block, Name, Operation};

pub(super) const FAMILY: Family = Family {
    model_type: "gpt_oss",
    multimodal_type: None,
    gguf_name: "gpt-oss",
    gguf_pairs_are_adjacent: false,
    gguf_keys: &[
        ("expert_count", "num_local_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "intermediate_size"),
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ],
    // Most files were written before the converter kept this key.
    complete_gguf: |it| match it["rope_scaling"].as_object_mut() {
        Some(yarn) if yarn["truncate"].is_null() => yarn["truncate"] = false.into(),
        Some(_) => {}
        None => it["rope_scaling"] = json!({"rope_type": "default"}),
    },
    defaults: || {
        json!({
            "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880,
            "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
            "head_dim": 64, "max_position_embeddings": 131_072, "rope_theta": 1.5e5,
            "sliding_window": 128, "sliding_window_pattern": 2, "rms_norm_eps": 1e-5,
            "attention_bias": true, "num_experts": 128, "num_local_experts": 128,
            "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
            "quantization_config": null,
        })
    },
    tensor_name: |stored| llama::tensor_name(stored).map(llama::with_suffix),
    describe,
};

/// The rope of a model that names none.
const USUAL_YARN: Scaling = Scaling::Yarn {
    factor: 32.0,
    original_context_tokens: 4096.0,
    turns: [32.0, 1.0],
    truncate: false,
    magnitude: 1.0 + 0.5 * std::f64::consts::LN_2,
};

fn describe(config: &Config) -> Result<Architecture> {
    let (json, key) = (config.settings(), "quantization_config");
    if json.get(key).is_some() && !config.has_mxfp4_experts() {
        return Err(json.unsupported(&[key], "use the model's MXFP4 or unquantised weights"));
    }
    let mut attention = config.attention(config.biases()?, config.rope()?);
    attention.has_sinks = true;
    if json
        .get("rope_parameters")
        .or(json.get("rope_scaling"))
        .is_none()
    {
        attention.rope.scaling = USUAL_YARN;
    }
    let pattern = config.size("sliding_window_pattern")?;
    let windows = config.windows(|layer| !(layer + 1).is_multiple_of(pattern))?;

    let number = |key| config.required(key).map(|Positive(it)| it as f32);
    let activation = Activation::Clamped {
        slope: number("swiglu_alpha")?,
        limit: number("swiglu_limit")?,
    };
    let mut experts =
        config.experts("num_experts_per_tok", config.intermediate_size, activation)?;
    (experts.has_biases, experts.is_interleaved) = (true, true);
    experts.names.router = "mlp.router";
    config.stack(|layer| {
        let mut attention = attention.clone();
        attention.window = windows[layer];
        let norm = Name("post_attention_layernorm", "post_attention_norm");
        [
            Block::attention(Name("input_layernorm", "attn_norm"), attention),
            Block::new(norm, Operation::Experts(experts)),
        ]
    })
}
