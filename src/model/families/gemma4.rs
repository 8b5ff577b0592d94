//! Gemma 4's text: Gemma 3's blocks, with wider heads in the layers of full attention, a scale on each
//! layer's result, and perhaps experts beside the MLP.

mod heads;

use serde_json::json;

use super::{gemma3, llama};
use crate::model::config::{CAUSAL, Config, Family};
use crate::model::error::Result;
use crate::model::formats::json::Positive;
use crate::model::layers::experts::Names;
use crate::model::layers::rope::Scaling;
use crate::model::layers::{Architecture, Name, Operation, Parallel};

const NAMES: Names = Names {
    router: "router.proj",
    gate_up: "experts.gate_up_proj",
    down: "experts.down_proj",
};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4_text",
    multimodal_type: Some("gemma4"),
    gguf_name: "gemma4",
    gguf_pairs_are_adjacent: false,
    gguf_keys: &[
        ("rope.freq_base_swa", "rope_local_base_freq"),
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
        ("attention.key_length", "global_head_dim"),
        ("attention.key_length_swa", "head_dim"),
        ("attention.head_count_kv", "num_key_value_heads"),
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        (
            "embedding_length_per_layer_input",
            "hidden_size_per_layer_input",
        ),
        ("final_logit_softcapping", "final_logit_softcapping"),
        ("expert_count", "num_experts"),
        ("expert_used_count", "top_k_experts"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
    ],
    complete_gguf: |it| {
        it["enable_moe_block"] = it["num_experts"].as_u64().is_some_and(|it| it > 0).into();
        heads::complete_gguf(it);
    },
    defaults: || {
        json!({
            "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216,
            "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131_072,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4, "hidden_activation": "gelu_pytorch_tanh",
            "sliding_window": 512, "sliding_window_pattern": 6, "hidden_size_per_layer_input": 256,
            "tie_word_embeddings": true, "eos_token_id": 1,
            "num_experts": 0, "top_k_experts": 0, "moe_intermediate_size": 0,
            "final_logit_softcapping": null, "per_layer_config": null, "use_bidirectional_attention": null,
        })
    },
    tensor_name: |stored| {
        let other_senses = [
            "vision_tower.",
            "audio_tower.",
            "embed_vision.",
            "embed_audio.",
        ];
        let is_text = !other_senses.iter().any(|it| stored.contains(it));
        let stored =
            (stored.replacen("language_model.", "", 1)).replace("expert_scale", "expert.scale");
        (llama::tensor_name(&stored).filter(|_| is_text)).map(llama::with_suffix)
    },
    describe,
};

fn describe(config: &Config) -> Result<Architecture> {
    refuse_unimplemented(config)?;
    let mut windows = gemma3::windows(config)?;
    // Whatever the settings say, as in transformers.
    windows[config.layers - 1] = None;
    let mut ropes = config.ropes_by_layer_type("rope_local_base_freq")?;
    ropes[1].divisors.clear();
    // In a GGUF file, it is the divisors that keep most pairs still.
    if config.settings().get("rope_parameters").is_none() && ropes[0].divisors.is_empty() {
        ropes[0].scaling = Scaling::Proportional {
            share: 0.25,
            factor: 1.0,
        };
    }
    let (heads, biases) = (heads::of_layers(config, &windows)?, config.biases()?);
    let keys_are_values =
        config.stored_lacks_values || config.optional("attention_k_eq_v")? == Some(true);
    let mut model = gemma3::stack(config, |layer| {
        let mut attention =
            config.attention(biases, ropes[usize::from(windows[layer].is_some())].clone());
        (attention.head_size, attention.kv_heads) = heads[layer];
        (attention.window, attention.scale) = (windows[layer], 1.0);
        attention.norms_values = true;
        attention.keys_are_values = keys_are_values && windows[layer].is_none();
        attention
    })?;
    model.logit_cap = (config.optional("final_logit_softcapping")?).map(|Positive(it)| it as f32);

    let (mlp, mut parallel) = (config.mlp("hidden_activation")?, None);
    if config.optional("enable_moe_block")? == Some(true) {
        let mut experts = config.experts(
            "top_k_experts",
            config.width("moe_intermediate_size")?,
            mlp.activation,
        )?;
        experts.names = NAMES;
        parallel = Some(Operation::Parallel(Parallel { mlp, experts }));
    }
    for layer in &mut model.layers {
        layer[1].operation = parallel.clone().unwrap_or(Operation::Mlp(mlp));
        layer[1].residual_scale = Some(Name("layer_scalar", "layer_output_scale"));
    }
    Ok(model)
}

fn refuse_unimplemented(config: &Config) -> Result<()> {
    let json = config.settings();
    for key in ["hidden_size_per_layer_input", "num_kv_shared_layers"] {
        if config.optional_size(key)?.is_some_and(|it| it > 0) {
            let cure = "use a Gemma 4 other than E2B and E4B, which have inputs for each layer and \
                        share keys between layers";
            return Err(json.unsupported(&[key], cure));
        }
    }
    let key = "use_bidirectional_attention";
    if json.get(key).is_some_and(|it| it != "vision") {
        return Err(json.unsupported(&[key], CAUSAL));
    }
    Ok(())
}
