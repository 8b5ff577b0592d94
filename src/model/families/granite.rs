//! Dense Granite 3 and 4: Llama with four multipliers.

use serde_json::json;

use super::llama;
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::formats::json::Positive;
use crate::model::layers::Architecture;
use crate::model::layers::rope::Scaling;

/// The multipliers come first, and the keys that only a mixture has last.
pub(super) const GGUF_KEYS: &[(&str, &str)] = &[
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("rope.scaling.finetuned", "gguf_has_rope"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
];

pub(super) const FAMILY: Family = Family {
    model_type: "granite",
    gguf_name: "granite",
    gguf_keys: GGUF_KEYS.split_at(5).0,
    // There a multiplier that is absent or 0 is none, and attention then has its usual scale.
    complete_gguf: |settings| {
        for (_, key) in &GGUF_KEYS[..4] {
            settings[key] = json!(Some(&settings[key]).filter(|it| **it != 0.0));
        }
    },
    defaults: || {
        let mut defaults = (llama::FAMILY.defaults)();
        defaults["attention_multiplier"] = 1.into();
        defaults
    },
    describe,
    ..llama::FAMILY
};

fn describe(config: &Config) -> Result<Architecture> {
    let mut attention = config.attention(config.biases()?, config.rope()?);
    if let Some(Positive(scale)) = config.optional("attention_multiplier")? {
        attention.scale = scale as f32;
    }
    if config.optional("gguf_has_rope")? == Some(false) {
        attention.rope.scaling = Scaling::Still;
    }
    let mut model = llama::without_windows(config, attention)?;
    model.embedding_scale = config.multiplier("embedding_multiplier")?;
    model.logit_scale = config.multiplier("logits_scaling")?.recip();
    let scale = config.multiplier("residual_multiplier")?;
    (model.layers.iter_mut().flatten()).for_each(|block| block.scale = scale);
    Ok(model)
}
