//! Reads `config.json` and `generation_config.json` as transformers 4 and 5 write them.
//!
//! A setting that would change the result is either applied or refused, never ignored.

use std::path::Path;

use serde_json::Value;

use super::Config;
use super::family::{Bias, Family};
use super::rope::Rope;
use crate::model::error::{Error, Result};
use crate::model::files;
use crate::model::json::{Settings, whole_number};

const UNQUANTISED: &str = "use the model's unquantised bf16, f16 or f32 weights";
const DENSE: &str = "use a dense model, without experts";
const PLAIN: &str = "use a model without it";

/// Keys that turn on something unimplemented when they are true, non-zero or non-empty.
const REFUSED: [(&str, &str); 13] = [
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
];

impl Config {
    /// Reads and checks the configuration of the checkpoint in `dir`.
    pub(in crate::model) fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(files::CONFIG);
        let json = Settings::read(&path)?.ok_or(Error::MissingFile {
            path,
            cure: "pass the folder of a model in the Hugging Face format, with safetensors weights",
        })?;
        let family = Family::of(&json)?;
        refuse_unimplemented(&json)?;

        let mut config = parse(&json, &family)?;
        config
            .check_sizes()
            .map_err(|fault| Error::InvalidSetting {
                origin: json.path().display().to_string(),
                key: fault.json_key.into(),
                value: match json.get(fault.json_key) {
                    Some(written) => written.to_string(),
                    None => format!("absent, which means {}", fault.value),
                },
                expected: fault.expected,
            })?;

        let generation = Settings::read_or_empty(&dir.join(files::GENERATION_CONFIG))?;
        for json in [&json, &generation] {
            config
                .end_tokens
                .extend(end_tokens(json, config.vocab_size)?);
        }
        if !json.has("eos_token_id") && !generation.has("eos_token_id") {
            config.end_tokens.extend(family.end_token);
        }
        config.end_tokens.sort_unstable();
        config.end_tokens.dedup();
        Ok(config)
    }
}

fn refuse_unimplemented(json: &Settings) -> Result<()> {
    let is_on = |value: &Value| match value {
        Value::Bool(on) => *on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    if let Some((key, cure)) = REFUSED
        .iter()
        .find(|(key, _)| json.get(key).is_some_and(is_on))
    {
        return Err(json.unsupported(key, cure));
    }
    if !matches!(json.text("hidden_act")?, None | Some("silu" | "swish")) {
        return Err(json.unsupported("hidden_act", "use a model whose activation is silu"));
    }
    if json.flag("is_causal")? == Some(false) {
        return Err(json.unsupported("is_causal", "use a model with causal attention"));
    }
    Ok(())
}

fn parse(json: &Settings, family: &Family) -> Result<Config> {
    let hidden_size = json.size("hidden_size")?.unwrap_or(4096);
    let layers = json.size("num_hidden_layers")?.unwrap_or(32);
    let heads = json.size("num_attention_heads")?.unwrap_or(32);
    let max_context_tokens = json
        .size("max_position_embeddings")?
        .unwrap_or(family.max_context_tokens);
    let (qkv_bias, out_bias) = match family.bias {
        Bias::QueryKeyValue => (true, false),
        Bias::ByFlag if json.flag("attention_bias")? == Some(true) => (true, true),
        Bias::ByFlag | Bias::Never => (false, false),
    };
    Ok(Config {
        vocab_size: json.size("vocab_size")?.unwrap_or(family.vocab_size),
        hidden_size,
        intermediate_size: json
            .size("intermediate_size")?
            .unwrap_or(family.intermediate_size),
        layers,
        heads,
        kv_heads: nullable_size(json, "num_key_value_heads", family.kv_heads)?.unwrap_or(heads),
        head_size: nullable_size(json, "head_dim", family.head_size)?
            .unwrap_or(hidden_size / heads.max(1)),
        max_context_tokens,
        end_tokens: Vec::new(),
        norm_epsilon: json.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        tied_head: json.flag("tie_word_embeddings")?.unwrap_or(false),
        qkv_bias,
        out_bias,
        qk_norm: family.qk_norm,
        sliding_window: sliding_window(json, family, layers)?,
        rope: Rope::parse(json, max_context_tokens)?,
    })
}

/// A size for which null means something other than the family's default.
fn nullable_size(json: &Settings, key: &str, default: Option<usize>) -> Result<Option<usize>> {
    if json.has(key) {
        json.size(key)
    } else {
        Ok(default)
    }
}

fn sliding_window(json: &Settings, family: &Family, layers: usize) -> Result<Option<usize>> {
    let some_layer_slides = match json.texts("layer_types")? {
        Some(types) => {
            if !types
                .iter()
                .all(|kind| matches!(*kind, "full_attention" | "sliding_attention"))
            {
                return Err(json.unsupported("layer_types", "use a model with full attention"));
            }
            types.contains(&"sliding_attention")
        }
        None if family.window_is_opt_in => json.size("max_window_layers")?.unwrap_or(28) < layers,
        None => true,
    };
    let enabled = !family.window_is_opt_in || json.flag("use_sliding_window")? == Some(true);
    if !(enabled && some_layer_slides) {
        return Ok(None);
    }
    match nullable_size(json, "sliding_window", family.sliding_window)? {
        Some(0) => Err(json.invalid("sliding_window", "a positive whole number or null")),
        window => Ok(window),
    }
}

fn end_tokens(json: &Settings, vocab_size: usize) -> Result<Vec<u32>> {
    let expected =
        format!("a token id below the vocabulary size of {vocab_size}, or a list of them");
    let token = |value| {
        whole_number(value)
            .filter(|&id| id < vocab_size)
            .map(|id| id as u32)
    };
    let tokens = json.typed("eos_token_id", &expected, |value| match value {
        Value::Array(values) => values.iter().map(token).collect(),
        value => Some(vec![token(value)?]),
    })?;
    Ok(tokens.unwrap_or_default())
}
