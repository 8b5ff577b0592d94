//! Reads `config.json` as transformers 4 and 5 write it.
//!
//! A setting that would change the result is either applied or refused, never ignored.

use std::path::Path;

use serde_json::Value;

use super::{end_tokens, fp8};
use crate::model::config::{CAUSAL, Config, Family};
use crate::model::error::{Error, Result};
use crate::model::families::{FAMILIES, KNOWN};
use crate::model::formats::files;
use crate::model::formats::json::Settings;

const UNQUANTISED: &str = "use the model's unquantised bf16, f16 or f32 weights, or its FP8 ones \
                           (e4m3, in blocks of 128 by 128, with dynamic activations)";
pub(super) const DENSE: &str =
    "use a dense model, or a qwen3_moe, qwen3_5_moe, granitemoe, gemma4 or gpt_oss one";
pub(super) const PLAIN: &str = "use a model without it";

/// Keys that turn on something unimplemented when they are true, non-zero or non-empty.
const REFUSED: [(&str, &str); 14] = [
    ("quantization_config", UNQUANTISED),
    ("compression_config", UNQUANTISED),
    ("quantization", UNQUANTISED),
    ("num_experts", DENSE),
    ("num_local_experts", DENSE),
    ("n_routed_experts", DENSE),
    ("mlp_bias", PLAIN),
    ("rope_interleaved", PLAIN),
    ("attention_chunk_size", PLAIN),
    ("dual_chunk_attention_config", PLAIN),
    ("attn_logit_softcapping", PLAIN),
    ("final_logit_softcapping", PLAIN),
    ("per_layer_config", PLAIN),
    ("use_bidirectional_attention", PLAIN),
];

/// Reads and checks the configuration of the checkpoint in `dir`.
pub(crate) fn read(dir: &Path) -> Result<Config> {
    let path = dir.join(files::CONFIG);
    let mut json = Settings::read(&path)?.ok_or(Error::MissingFile {
        path,
        cure: "pass the folder of a model in the Hugging Face format, with safetensors weights, \
                   or a GGUF file",
    })?;
    let family = family_of(&json)?;
    refuse_unimplemented(&json, family)?;
    if json
        .get("model_type")
        .is_some_and(|it| it != family.model_type)
    {
        json = json.nested(
            "text_config",
            &["tie_word_embeddings", "eos_token_id", fp8::KEY],
        )?;
        refuse_unimplemented(&json, family)?;
    }
    let mut config = Config::new(family, json)?;
    config.end_tokens = end_tokens::read(dir, &config)?;
    Ok(config)
}

fn family_of(json: &Settings) -> Result<&'static Family> {
    let model_type: String = (json.parse_key("model_type")?)
        .ok_or_else(|| json.invalid(&["model_type"], "the name of a family, such as llama"))?;
    let family = FAMILIES
        .iter()
        .find(|it| [Some(it.model_type), it.multimodal_type].contains(&Some(&model_type)));
    let family = family.ok_or_else(|| json.unsupported(&["model_type"], KNOWN))?;

    // Early conversions spell it `LLaMAForCausalLM`. A bare `LlamaModel` works if it is tied.
    let is_decoder = |class: &String| {
        let class = class.to_ascii_lowercase().replace('_', "");
        matches!(
            class.strip_prefix(&model_type.trim_end_matches("_text").replace('_', "")),
            Some("forcausallm" | "forconditionalgeneration" | "model" | "textmodel")
        )
    };
    let classes: Option<Vec<String>> = json.parse_key("architectures")?;
    if !classes.iter().flatten().all(is_decoder) {
        return Err(json.unsupported(&["architectures"], "use the family's `ForCausalLM` model"));
    }
    Ok(family)
}

pub(super) fn is_on(value: &Value) -> bool {
    match value {
        Value::Bool(on) => *on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

fn refuse_unimplemented(json: &Settings, family: &Family) -> Result<()> {
    let own = (family.defaults)();
    if let Some((key, cure)) = REFUSED
        .iter()
        .filter(|(key, _)| *key != fp8::KEY || !json.get(key).is_some_and(fp8::is_block_scaled))
        .find(|(key, _)| json.get(key).is_some_and(is_on) && own.get(key).is_none())
    {
        return Err(json.unsupported(&[key], cure));
    }
    if json.parse_key("is_causal")? == Some(false) {
        return Err(json.unsupported(&["is_causal"], CAUSAL));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
