//! Llama 2 and 3, and SmolLM2. Most other families are this one with a few changes.

use serde_json::json;

use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::layers::attention::Attention;
use crate::model::layers::{Architecture, Block, Mlp, Name};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    multimodal_type: None,
    gguf_name: "llama",
    gguf_pairs_are_adjacent: true,
    gguf_keys: &[],
    complete_gguf: |_| (),
    defaults: || {
        json!({
            "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008,
            "num_hidden_layers": 32, "num_attention_heads": 32,
            "max_position_embeddings": 2048, "rope_theta": 1e4, "eos_token_id": 2,
        })
    },
    tensor_name,
    describe,
};

fn describe(config: &Config) -> Result<Architecture> {
    without_windows(config, config.attention(config.biases()?, config.rope()?))
}

/// Given a window, transformers would apply it to decode steps and not to the prompt.
pub(super) fn without_windows(config: &Config, attention: Attention) -> Result<Architecture> {
    let mut model = with_windows(config, &attention, &vec![None; config.layers])?;
    model.stray_window = config.windows(|_| true)?.into_iter().flatten().next();
    Ok(model)
}

/// Layers that differ only in their windows.
pub(super) fn with_windows(
    config: &Config,
    attention: &Attention,
    windows: &[Option<usize>],
) -> Result<Architecture> {
    let mlp = config.mlp("hidden_act")?;
    config.stack(|index| {
        let mut attention = attention.clone();
        attention.window = windows[index];
        layer(attention, mlp)
    })
}

pub(super) fn layer(attention: Attention, mlp: Mlp) -> [Block; 2] {
    [
        Block::attention(Name("input_layernorm", "attn_norm"), attention),
        Block::mlp(Name("post_attention_layernorm", "ffn_norm"), mlp),
    ]
}

pub(super) fn tensor_name(stored: &str) -> Option<String> {
    match stored.split_once('.')?.0 {
        // Tables that are computed anew.
        _ if stored.contains(".rotary_emb.") => None,
        // A checkpoint that was saved without its head leaves out the `model.`.
        "embed_tokens" | "layers" | "norm" => Some(format!("model.{stored}")),
        "model" | "lm_head" => Some(stored.into()),
        // A module beside the language model, such as a value head.
        _ => None,
    }
}

/// Makes a parameter that is no module's `weight` or `bias` look like one: `sinks` becomes
/// `sinks.weight`, and `down_proj_bias` becomes `down_proj.bias`.
pub(super) fn with_suffix(name: String) -> String {
    match name
        .rsplit_once("_proj_")
        .filter(|_| name.contains(".experts."))
    {
        Some((stem, suffix)) => format!("{stem}_proj.{suffix}"),
        None if ["_proj", ".sinks", "_scalar"]
            .iter()
            .any(|it| name.ends_with(it)) =>
        {
            name + ".weight"
        }
        None => name,
    }
}
