//! Reads rope's settings, in the spellings of transformers 4 and 5.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Config;
use crate::model::error::Result;
use crate::model::formats::json::{Positive, Settings};
use crate::model::layers::rope::{Rope, Scaling};

pub(crate) const KNOWN: &str = "use a model whose rope is default, linear or llama3";

/// The object under `rope_scaling` or `rope_parameters`.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct RopeSettings {
    rope_type: Option<String>,
    /// The older name of `rope_type`.
    r#type: Option<String>,
    rope_theta: Option<Positive>,
    partial_rotary_factor: Option<Positive>,
    factor: Option<Positive>,
    low_freq_factor: Option<Positive>,
    high_freq_factor: Option<Positive>,
    original_max_position_embeddings: Option<Positive>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

const PARTIAL: &str = "partial_rotary_factor";

impl Config {
    pub(crate) fn rope(&self) -> Result<Rope> {
        let json = self.settings();
        let rope_of = |theta, scaling| Rope {
            theta,
            scaling,
            divisors: self.rope_divisors.clone(),
        };
        refuse_partial_rotation(json, &[PARTIAL], json.parse_key(PARTIAL)?)?;
        let Positive(theta) = self.required("rope_theta")?;
        // Where a file has both spellings, transformers lets the older one win.
        let parent = match json.get("rope_scaling") {
            Some(older) if *older != serde_json::json!({}) => "rope_scaling",
            _ => "rope_parameters",
        };
        let Some(rope) = json.parse_key::<RopeSettings>(parent)? else {
            return Ok(rope_of(theta, Scaling::None));
        };
        refuse_partial_rotation(json, &[parent, PARTIAL], rope.partial_rotary_factor)?;
        if let Some(key) = rope.others.keys().find(|key| key.ends_with("_attention")) {
            let cure = "use a model with one rope for all layers";
            return Err(json.unsupported(&[parent, key], cure));
        }

        let required = |key, value: Option<Positive>| match value {
            Some(Positive(value)) => Ok(value),
            None => Err(json.invalid(&[parent, key], "a positive number")),
        };
        let (type_key, rope_type) = match &rope.rope_type {
            Some(name) => ("rope_type", Some(name.as_str())),
            None => ("type", rope.r#type.as_deref()),
        };
        let scaling = match rope_type {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear {
                factor: required("factor", rope.factor)?,
            },
            Some("llama3") => {
                let low_frequency_factor = required("low_freq_factor", rope.low_freq_factor)?;
                let high_frequency_factor = required("high_freq_factor", rope.high_freq_factor)?;
                if high_frequency_factor < low_frequency_factor {
                    let expected = "at least `low_freq_factor`";
                    return Err(json.invalid(&[parent, "high_freq_factor"], expected));
                }
                let original = json
                    .parse_key("original_max_position_embeddings")?
                    .or(rope.original_max_position_embeddings);
                Scaling::Llama3 {
                    factor: required("factor", rope.factor)?,
                    low_frequency_factor,
                    high_frequency_factor,
                    original_context_tokens: original
                        .map_or(self.max_context_tokens as f64, |it| it.0),
                }
            }
            Some(_) => return Err(json.unsupported(&[parent, type_key], KNOWN)),
        };
        Ok(rope_of(rope.rope_theta.map_or(theta, |it| it.0), scaling))
    }
}

fn refuse_partial_rotation(json: &Settings, keys: &[&str], share: Option<Positive>) -> Result<()> {
    if share.is_some_and(|Positive(share)| share != 1.0) {
        return Err(json.unsupported(keys, "use a model that rotates the whole head"));
    }
    Ok(())
}
