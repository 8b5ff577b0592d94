//! The settings of well-known models, for timing random weights.

use std::path::Path;

use serde_json::json;

use super::{gemma4, gpt_oss, llama, qwen3_5, qwen3_5_moe, qwen3_moe};
use crate::model::config::Config;
use crate::model::error::{Error, Result};
use crate::model::formats::json::Settings;

impl Config {
    /// The names that [`Config::shape`] knows.
    pub const SHAPES: [&str; 8] = [
        "smollm2-135m",
        "llama-3.2-1b",
        "llama-3.1-8b",
        "qwen3-30b-a3b",
        "gemma4-26b-a4b",
        "gpt-oss-20b",
        "qwen3.8-27b",
        "qwen3.6-35b-a3b",
    ];

    /// The configuration of a well-known model, with no end tokens, for timing random weights.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownShape`] if `name` is not in [`Config::SHAPES`].
    pub fn shape(name: &str) -> Result<Config> {
        let llama3_rope = |factor| {
            json!({
                "rope_type": "llama3", "rope_theta": 5e5, "factor": factor, "low_freq_factor": 1,
                "high_freq_factor": 4, "original_max_position_embeddings": 8192,
            })
        };
        let (family, settings) = match name {
            "smollm2-135m" => (
                &llama::FAMILY,
                json!({
                    "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536,
                    "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
                    "max_position_embeddings": 8192, "rope_theta": 1e5,
                    "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
                }),
            ),
            "llama-3.2-1b" => (
                &llama::FAMILY,
                json!({
                    "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192,
                    "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8,
                    "max_position_embeddings": 131_072, "rope_parameters": llama3_rope(32),
                    "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
                }),
            ),
            "llama-3.1-8b" => (
                &llama::FAMILY,
                json!({
                    "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336,
                    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
                    "max_position_embeddings": 131_072, "rope_parameters": llama3_rope(8),
                    "rms_norm_eps": 1e-5,
                }),
            ),
            "qwen3-30b-a3b" => (
                &qwen3_moe::FAMILY,
                json!({
                    "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": true,
                    "max_position_embeddings": 40_960, "rope_theta": 1e6,
                }),
            ),
            "gemma4-26b-a4b" => (
                &gemma4::FAMILY,
                json!({
                    "hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16,
                    "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": true,
                    "max_position_embeddings": 262_144, "sliding_window": 1024,
                    "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30,
                    "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8,
                    "moe_intermediate_size": 704,
                }),
            ),
            "gpt-oss-20b" => (
                &gpt_oss::FAMILY,
                json!({
                    "num_hidden_layers": 24, "num_local_experts": 32,
                    "quantization_config": {"quant_method": "mxfp4"},
                }),
            ),
            "qwen3.8-27b" => (
                &qwen3_5::FAMILY,
                json!({
                    "hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 64,
                    "num_attention_heads": 24, "linear_num_value_heads": 48,
                    "mtp_num_hidden_layers": 1,
                    "max_position_embeddings": 262_144, "rope_theta": 1e7,
                }),
            ),
            "qwen3.6-35b-a3b" => (
                &qwen3_5_moe::FAMILY,
                json!({
                    "max_position_embeddings": 262_144, "rope_theta": 1e7,
                    "mtp_num_hidden_layers": 1,
                }),
            ),
            _ => {
                let (name, known) = (name.into(), &Self::SHAPES);
                return Err(Error::UnknownShape { name, known });
            }
        };
        Self::new(family, Settings::of(Path::new(name), settings))
    }
}
