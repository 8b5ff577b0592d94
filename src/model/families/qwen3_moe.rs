//! Sparse Qwen3: experts in place of the MLP, in every layer or in some.

use std::collections::BTreeSet;

use serde_json::json;

use super::{llama, qwen3};
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::formats::json::Size;
use crate::model::layers::experts::Weighing;
use crate::model::layers::{Architecture, Operation};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    gguf_name: "qwen3moe",
    gguf_keys: &[
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
    ],
    complete_gguf: |settings| settings["norm_topk_prob"] = true.into(),
    defaults: || {
        json!({
            "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144,
            "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
            "max_position_embeddings": 32_768, "rope_theta": 1e4, "sliding_window": 4096,
            "num_experts": 128, "num_local_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768, "decoder_sparse_step": 1,
        })
    },
    tensor_name: |stored| llama::tensor_name(stored).map(llama::with_suffix),
    describe,
    ..qwen3::FAMILY
};

fn describe(config: &Config) -> Result<Architecture> {
    let slides = config.optional("use_sliding_window")? == Some(true);
    let windows = config
        .windows(|_| slides)?
        .into_iter()
        .map(|it| it.filter(|_| slides));
    let mut model = qwen3::with_windows(config, &Vec::from_iter(windows))?;
    let activation = config.mlp("hidden_act")?.activation;
    let mut experts = config.experts(
        "num_experts_per_tok",
        config.width("moe_intermediate_size")?,
        activation,
    )?;
    if config.optional("norm_topk_prob")? != Some(true) {
        experts.router.weighing = Weighing::SoftmaxOfAll;
    }
    let dense: Vec<Size> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let dense = BTreeSet::from_iter(dense.into_iter().map(|Size(layer)| layer));
    let step = config.size("decoder_sparse_step")?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if (index + 1).is_multiple_of(step) && !dense.contains(&index) {
            layer[1].operation = Operation::Experts(experts);
        }
    }
    Ok(model)
}
