//! The text of Qwen3.5, 3.6 and 3.8. Three layers in four have a gated delta-net, and the fourth has
//! Qwen3's attention with a gate on its output.
//!
//! Its rope has sections for the axes of an image. In text those all have the same position.

use serde_json::{Value, json};

use super::llama;
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::layers::attention::Biases;
use crate::model::layers::delta_net::{DeltaNet, HEAD_SIZES, MOST_RATIO, TAPS};
use crate::model::layers::{Activation, Architecture, Block, Name, Operation};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    multimodal_type: Some("qwen3_5"),
    gguf_name: "qwen35",
    gguf_pairs_are_adjacent: false,
    gguf_keys: &[
        ("feed_forward_length", "intermediate_size"),
        ("full_attention_interval", "full_attention_interval"),
        ("attention.recurrent_layers", "layer_types"),
        ("nextn_predict_layers", "mtp_num_hidden_layers"),
        ("rope.dimension_count", "partial_rotary_factor"),
        ("rope.dimension_sections", "mrope_section"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.inner_size", "linear_value_head_dim"),
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        (
            "expert_shared_feed_forward_length",
            "shared_expert_intermediate_size",
        ),
    ],
    complete_gguf,
    defaults: || {
        json!({
            "vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288,
            "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
            "head_dim": 256, "max_position_embeddings": 32_768, "rope_theta": 1e4,
            "partial_rotary_factor": 0.25, "full_attention_interval": 4,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "output_gate_type": "swish",
        })
    },
    tensor_name: |stored| {
        let is_text = !stored.split('.').any(|it| it == "visual" || it == "mtp");
        let usual = llama::tensor_name(&stored.replacen("language_model.", "", 1));
        usual.filter(|_| is_text).map(llama::with_suffix)
    },
    describe,
};

/// GGUF counts the draft head among the layers, and has totals where `config.json` has shares.
fn complete_gguf(settings: &mut Value) {
    let number = |key: &str| settings[key].as_u64();
    let pair = |a, b| number(a).zip(number(b).filter(|it| *it > 0));
    let even_share = pair("hidden_size", "num_attention_heads").map(|(all, heads)| all / heads);
    let turned = number("partial_rotary_factor").zip(number("head_dim").or(even_share));
    let kind = |it: &Value| match *it == 0 {
        true => "full_attention",
        false => "linear_attention",
    };
    let changes = [
        pair("num_hidden_layers", "mtp_num_hidden_layers")
            .map(|(all, drafts)| ("num_hidden_layers", json!(all.saturating_sub(drafts)))),
        pair("linear_value_head_dim", "linear_num_value_heads")
            .map(|(all, heads)| ("linear_value_head_dim", json!(all / heads))),
        // A product with the head's size is rounded down.
        turned.map(|(turned, size)| {
            let share = (turned as f64 + 0.25 * f64::from(turned != size)) / size as f64;
            ("partial_rotary_factor", json!(share))
        }),
        (settings["layer_types"].as_array())
            .map(|it| ("layer_types", it.iter().map(kind).collect())),
    ];
    for (key, value) in changes.into_iter().flatten() {
        settings[key] = value;
    }
}

fn describe(config: &Config) -> Result<Architecture> {
    let (json, mlp) = (config.settings(), config.mlp("hidden_act")?);
    let gate = config.required::<String>("output_gate_type")?;
    for (key, is_usual) in [
        ("hidden_act", mlp.activation == Activation::Silu),
        ("output_gate_type", gate == "swish" || gate == "silu"),
        ("attention_bias", config.biases()? == Biases::default()),
        (
            "linear_conv_kernel_dim",
            config.size("linear_conv_kernel_dim")? == TAPS,
        ),
    ] {
        if !is_usual {
            return Err(json.unsupported(&[key], "use a model that has Qwen3.5's own setting"));
        }
    }
    let mut attention = config.attention(Biases::default(), config.rope()?);
    (attention.biases, attention.head_norms, attention.is_gated) = (Biases::default(), true, true);
    let (delta_net, are_full) = (delta_net(config)?, full_layers(config)?);
    let layer = |is_full: bool| {
        let operation = match is_full {
            true => Operation::Attention(attention.clone()),
            false => Operation::DeltaNet(delta_net),
        };
        [
            Block::new(Name("input_layernorm", "attn_norm"), operation),
            Block::mlp(Name("post_attention_layernorm", "post_attention_norm"), mlp),
        ]
    };
    let mut model = config.stack(|index| layer(are_full[index]))?;
    model.gains_lack_one = true;
    // The model does without a draft head, so a count that is no number is no error.
    if let Ok(Some(1..)) = config.optional_size("mtp_num_hidden_layers") {
        model.draft_head = Some(layer(true).into());
    }
    Ok(model)
}

fn delta_net(config: &Config) -> Result<DeltaNet> {
    let head_size = |key| match config.size(key)? {
        size if HEAD_SIZES.contains(&size) => Ok(size),
        _ => {
            Err((config.settings()).unsupported(&[key], "use a model with heads of 32, 64 or 128"))
        }
    };
    let key_heads = config.count("linear_num_key_heads", 1 << 8)?;
    let key = "linear_num_value_heads";
    let value_heads = config.count(key, MOST_RATIO * key_heads)?;
    if !value_heads.is_multiple_of(key_heads) {
        let expected = format!("a multiple of the {key_heads} key heads");
        return Err(config.settings().impossible(key, value_heads, &expected));
    }
    Ok(DeltaNet {
        key_heads,
        value_heads,
        key_size: head_size("linear_key_head_dim")?,
        value_size: head_size("linear_value_head_dim")?,
    })
}

/// Whether each layer has attention.
fn full_layers(config: &Config) -> Result<Vec<bool>> {
    let types = config.per_layer::<String>("layer_types")?;
    let interval = config.size("full_attention_interval")?;
    let is_full = |layer: usize| match types.as_ref().map(|it| it[layer].as_str()) {
        None => Some((layer + 1).is_multiple_of(interval)),
        Some("full_attention") => Some(true),
        Some(other) => (other == "linear_attention").then_some(false),
    };
    let all: Option<Vec<bool>> = (0..config.layers).map(is_full).collect();
    all.filter(|it| it.contains(&true)).ok_or_else(|| {
        let key = types.map_or("full_attention_interval", |_| "layer_types");
        let cure = "use a model with full attention in one layer at least, and linear in the rest";
        config.settings().unsupported(&[key], cure)
    })
}
