//! Rotary position embedding: its settings, and the frequencies that follow from them.
//!
//! The arithmetic is transformers', in f32 and in its order, because a position multiplies any
//! difference in a frequency.

use std::collections::BTreeMap;
use std::f32::consts::TAU;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::model::error::Result;
use crate::model::json::{Positive, Settings};

pub(super) const KNOWN: &str = "use a model whose rope is default, linear or llama3";

#[derive(Clone, Debug)]
pub(super) struct Rope {
    theta: f64,
    scaling: Scaling,
    /// What each frequency is divided by after scaling. Only a GGUF file has any.
    pub(super) divisors: Vec<f32>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// Divides the low frequencies, keeps the high ones and blends those between.
    Llama3 {
        factor: f64,
        low_frequency_factor: f64,
        high_frequency_factor: f64,
        original_context_tokens: f64,
    },
}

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

impl Rope {
    pub(super) fn new(theta: f64, scaling: Scaling) -> Self {
        Self {
            theta,
            scaling,
            divisors: Vec::new(),
        }
    }

    pub(super) fn parse(json: &Settings, max_context_tokens: usize) -> Result<Self> {
        refuse_partial_rotation(json, &[PARTIAL], json.parse_key(PARTIAL)?)?;
        let Positive(theta) = json.parse_key("rope_theta")?.unwrap_or(Positive(10_000.0));
        // Where a file has both spellings, transformers lets the older one win.
        let parent = match json.get("rope_scaling") {
            Some(older) if *older != serde_json::json!({}) => "rope_scaling",
            _ => "rope_parameters",
        };
        let Some(rope) = json.parse_key::<RopeSettings>(parent)? else {
            return Ok(Self::new(theta, Scaling::None));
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
                    original_context_tokens: original.map_or(max_context_tokens as f64, |it| it.0),
                }
            }
            Some(_) => return Err(json.unsupported(&[parent, type_key], KNOWN)),
        };
        Ok(Self::new(rope.rope_theta.map_or(theta, |it| it.0), scaling))
    }

    pub(super) fn frequencies(&self, head_size: usize) -> Vec<f32> {
        (0..head_size / 2)
            .map(|pair| {
                let exponent = (2 * pair) as f32 / head_size as f32;
                // Rounded from f64, so that the result does not depend on the platform's `powf`.
                let period = self.theta.powf(exponent.into()) as f32;
                self.scaling.apply(period.recip()) / self.divisors.get(pair).unwrap_or(&1.0)
            })
            .collect()
    }
}

impl Scaling {
    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor as f32,
            Self::Llama3 {
                factor,
                low_frequency_factor: low,
                high_frequency_factor: high,
                original_context_tokens: context,
            } => {
                let wavelength = frequency.recip() * TAU;
                if wavelength > (context / low) as f32 {
                    frequency / factor as f32
                } else if wavelength < (context / high) as f32 || high == low {
                    frequency
                } else {
                    let turns = wavelength.recip() * context as f32;
                    let kept = (turns - low as f32) / (high - low) as f32;
                    (1.0 - kept) * frequency / factor as f32 + kept * frequency
                }
            }
        }
    }
}

fn refuse_partial_rotation(json: &Settings, keys: &[&str], share: Option<Positive>) -> Result<()> {
    if share.is_some_and(|Positive(share)| share != 1.0) {
        return Err(json.unsupported(keys, "use a model that rotates the whole head"));
    }
    Ok(())
}
