//! Reads `config.json` as transformers 4 and 5 write it.
//!
//! A setting that would change the result is either applied or refused, never ignored.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::family::{Bias, Family};
use super::rope::Rope;
use super::{Config, end_tokens};
use crate::model::error::{Error, Result};
use crate::model::files;
use crate::model::json::{Positive, Settings, Size};

const UNQUANTISED: &str = "use the model's unquantised bf16, f16 or f32 weights";
pub(super) const DENSE: &str = "use a dense model, without experts";
pub(super) const PLAIN: &str = "use a model without it";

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

/// The settings that every family has. Those that only some have are read where they apply.
#[derive(Deserialize)]
struct CommonSettings {
    vocab_size: Option<Size>,
    hidden_size: Option<Size>,
    intermediate_size: Option<Size>,
    num_hidden_layers: Option<Size>,
    num_attention_heads: Option<Size>,
    max_position_embeddings: Option<Size>,
    rms_norm_eps: Option<Positive>,
    tie_word_embeddings: Option<bool>,
}

impl Config {
    /// Reads and checks the configuration of the checkpoint in `dir`.
    pub(in crate::model) fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(files::CONFIG);
        let json = Settings::read(&path)?.ok_or(Error::MissingFile {
            path,
            cure: "pass the folder of a model in the Hugging Face format, with safetensors weights, \
                   or a GGUF file",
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

        config.end_tokens = end_tokens::read(dir, &json, family.end_token, config.vocab_size)?;
        Ok(config)
    }
}

pub(super) fn is_on(value: &Value) -> bool {
    match value {
        Value::Bool(on) => *on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

fn refuse_unimplemented(json: &Settings) -> Result<()> {
    if let Some((key, cure)) = REFUSED
        .iter()
        .find(|(key, _)| json.get(key).is_some_and(is_on))
    {
        return Err(json.unsupported(&[key], cure));
    }
    let activation: Option<String> = json.parse_key("hidden_act")?;
    if !matches!(activation.as_deref(), None | Some("silu" | "swish")) {
        return Err(json.unsupported(&["hidden_act"], "use a model whose activation is silu"));
    }
    if json.parse_key("is_causal")? == Some(false) {
        return Err(json.unsupported(&["is_causal"], "use a model with causal attention"));
    }
    Ok(())
}

fn parse(json: &Settings, family: &Family) -> Result<Config> {
    let common: CommonSettings = json.parse()?;
    let hidden_size = size_or(common.hidden_size, 4096);
    let layers = size_or(common.num_hidden_layers, 32);
    let heads = size_or(common.num_attention_heads, 32);
    let max_context_tokens = size_or(common.max_position_embeddings, family.max_context_tokens);
    let (qkv_bias, out_bias) = match family.bias {
        Bias::QueryKeyValue => (true, false),
        Bias::ByFlag if json.parse_key("attention_bias")? == Some(true) => (true, true),
        Bias::ByFlag | Bias::Never => (false, false),
    };
    Ok(Config {
        vocab_size: size_or(common.vocab_size, family.vocab_size),
        hidden_size,
        intermediate_size: size_or(common.intermediate_size, family.intermediate_size),
        layers,
        heads,
        kv_heads: nullable_size(json, "num_key_value_heads", family.kv_heads)?.unwrap_or(heads),
        head_size: nullable_size(json, "head_dim", family.head_size)?
            .unwrap_or(hidden_size / heads.max(1)),
        max_context_tokens,
        end_tokens: Vec::new(),
        norm_epsilon: common.rms_norm_eps.map_or(1e-6, |it| it.0) as f32,
        tied_head: common.tie_word_embeddings.unwrap_or(false),
        qkv_bias,
        out_bias,
        qk_norm: family.qk_norm,
        sliding_window: sliding_window(json, family, layers)?,
        rope: Rope::parse(json, max_context_tokens)?,
    })
}

fn size_or(size: Option<Size>, default: usize) -> usize {
    size.map_or(default, |Size(size)| size)
}

/// A size for which null means something other than the family's default.
fn nullable_size(json: &Settings, key: &str, default: Option<usize>) -> Result<Option<usize>> {
    if json.has(key) {
        Ok(json.parse_key(key)?.map(|Size(size)| size))
    } else {
        Ok(default)
    }
}

fn sliding_window(json: &Settings, family: &Family, layers: usize) -> Result<Option<usize>> {
    let some_layer_slides = match json.parse_key::<Vec<String>>("layer_types")? {
        Some(types) => {
            let slides = |kind: &String| kind == "sliding_attention";
            if !types
                .iter()
                .all(|kind| kind == "full_attention" || slides(kind))
            {
                return Err(json.unsupported(&["layer_types"], "use a model with full attention"));
            }
            types.iter().any(slides)
        }
        None if family.window_is_opt_in => {
            size_or(json.parse_key("max_window_layers")?, 28) < layers
        }
        None => true,
    };
    let enabled = !family.window_is_opt_in || json.parse_key("use_sliding_window")? == Some(true);
    if !(enabled && some_layer_slides) {
        return Ok(None);
    }
    match nullable_size(json, "sliding_window", family.sliding_window)? {
        Some(0) => Err(json.invalid(&["sliding_window"], "a positive whole number or null")),
        window => Ok(window),
    }
}
