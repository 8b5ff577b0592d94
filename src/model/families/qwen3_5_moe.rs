//! Sparse Qwen3.5: in place of every MLP, experts and one more that all rows share.

use serde_json::json;

use super::qwen3_5;
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::layers::{Activation, Architecture, Operation};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    multimodal_type: Some("qwen3_5_moe"),
    gguf_name: "qwen35moe",
    defaults: || {
        let mut defaults = (qwen3_5::FAMILY.defaults)();
        for (key, value) in [
            ("hidden_size", 2048),
            ("num_hidden_layers", 40),
            ("num_key_value_heads", 2),
            ("intermediate_size", 512),
            ("moe_intermediate_size", 512),
            ("shared_expert_intermediate_size", 512),
            ("num_experts", 256),
            ("num_experts_per_tok", 8),
        ] {
            defaults[key] = json!(value);
        }
        defaults
    },
    describe,
    ..qwen3_5::FAMILY
};

fn describe(config: &Config) -> Result<Architecture> {
    let mut model = (qwen3_5::FAMILY.describe)(config)?;
    let width = config.width("moe_intermediate_size")?;
    let mut experts = config.experts("num_experts_per_tok", width, Activation::Silu)?;
    experts.shared_width = Some(config.width("shared_expert_intermediate_size")?);
    for layer in model.layers.iter_mut().chain(&mut model.draft_head) {
        layer[1].operation = Operation::Experts(experts);
    }
    Ok(model)
}
