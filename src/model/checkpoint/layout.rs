//! The names and shapes of the tensors that a configuration calls for.

use std::collections::BTreeMap;

use crate::model::config::Config;

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

/// Every tensor that the decoder reads. A matrix is `[outputs, inputs]`.
pub(super) fn shapes(config: &Config) -> BTreeMap<String, Vec<usize>> {
    let hidden = config.hidden_size;
    let queries = config.heads * config.head_size;
    let keys = config.kv_heads * config.head_size;
    let mlp = config.intermediate_size;

    let mut shapes = BTreeMap::from([
        (EMBEDDING.into(), vec![config.vocab_size, hidden]),
        ("model.norm.weight".into(), vec![hidden]),
    ]);
    if !config.tied_head {
        shapes.insert(HEAD.into(), vec![config.vocab_size, hidden]);
    }
    for layer in 0..config.layers {
        let mut add = |module: &str, part: &str, shape: &[usize]| {
            shapes.insert(
                format!("model.layers.{layer}.{module}.{part}"),
                shape.into(),
            );
        };
        for (module, outputs, inputs, has_bias) in [
            ("self_attn.q_proj", queries, hidden, config.qkv_bias),
            ("self_attn.k_proj", keys, hidden, config.qkv_bias),
            ("self_attn.v_proj", keys, hidden, config.qkv_bias),
            ("self_attn.o_proj", hidden, queries, config.out_bias),
            ("mlp.gate_proj", mlp, hidden, false),
            ("mlp.up_proj", mlp, hidden, false),
            ("mlp.down_proj", hidden, mlp, false),
        ] {
            add(module, "weight", &[outputs, inputs]);
            if has_bias {
                add(module, "bias", &[outputs]);
            }
        }
        add("input_layernorm", "weight", &[hidden]);
        add("post_attention_layernorm", "weight", &[hidden]);
        if config.qk_norm {
            add("self_attn.q_norm", "weight", &[config.head_size]);
            add("self_attn.k_norm", "weight", &[config.head_size]);
        }
    }
    shapes
}

/// Restores the `model.` that a checkpoint saved without its head leaves out.
pub(super) fn full_name(stored: &str) -> String {
    match stored.split('.').next() {
        Some("embed_tokens" | "layers" | "norm") => format!("model.{stored}"),
        _ => stored.into(),
    }
}

/// Whether a tensor that nothing reads has no bearing on the logits: a table that is computed
/// anew, or a module beside the language model, such as a value head.
pub(super) fn is_harmless(name: &str) -> bool {
    name.contains(".rotary_emb.") || !(name.starts_with("model.") || name.starts_with("lm_head."))
}
