//! Reads rope's settings, in the spellings of transformers 4 and 5.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Config;
use crate::model::error::Result;
use crate::model::formats::json::Positive;
use crate::model::layers::rope::{Rope, Scaling};

pub(crate) const KNOWN: &str =
    "use a model whose rope is default, linear, llama3, yarn or proportional";
pub(crate) const WHOLE_HEAD: &str = "use a model that rotates the whole head";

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
    attention_factor: Option<Positive>,
    // For these, 0 is the same as absent.
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

const PARTIAL: &str = "partial_rotary_factor";

impl Config {
    /// The rope of a model that has one for all layers.
    pub(crate) fn rope(&self) -> Result<Rope> {
        // Where a file has both spellings, transformers lets the older one win.
        let older = self.has_rope_scaling();
        self.rope_at(
            &[if older {
                "rope_scaling"
            } else {
                "rope_parameters"
            }],
            "rope_theta",
        )
    }

    /// The ropes of the layers with full and with sliding attention. In the older spelling, the
    /// second has its theta at `sliding_theta_key`, and is not scaled.
    pub(crate) fn ropes_by_layer_type(&self, sliding_theta_key: &str) -> Result<[Rope; 2]> {
        let (json, key, types) = (
            self.settings(),
            "rope_parameters",
            ["full_attention", "sliding_attention"],
        );
        let given: BTreeMap<String, IgnoredAny> = json.parse_key(key)?.unwrap_or_default();
        if !given.keys().all(|it| types.contains(&it.as_str())) {
            return Err(json.invalid(&[key], "an object with a rope for each type of layer"));
        }
        let mut full = self.rope_at(&[key, types[0]], "rope_theta")?;
        if self.has_rope_scaling() {
            full.scaling = self.rope()?.scaling;
            let theta = json.parse_at(&["rope_scaling", "rope_theta"])?;
            full.theta = theta.map_or(full.theta, |Positive(it)| it);
        }
        Ok([full, self.rope_at(&[key, types[1]], sliding_theta_key)?])
    }

    fn has_rope_scaling(&self) -> bool {
        (self.settings().get("rope_scaling")).is_some_and(|it| *it != serde_json::json!({}))
    }

    /// The rope that the object at `keys` describes. If that has no theta, it is at `theta_key`.
    fn rope_at(&self, keys: &[&str], theta_key: &str) -> Result<Rope> {
        let json = self.settings();
        let Positive(theta) = self.required(theta_key)?;
        let settings = json.parse_at::<RopeSettings>(keys)?;
        let mut rope = Rope {
            theta: (settings.as_ref().and_then(|it| it.rope_theta)).map_or(theta, |it| it.0),
            share: 1.0,
            scaling: (settings.as_ref()).map_or(Ok(Scaling::None), |it| self.scaling(keys, it))?,
            divisors: self.rope_divisors.clone(),
        };
        self.read_share(&mut rope, keys, settings.as_ref())?;
        Ok(rope)
    }

    /// The share of a head that is in pairs must be 1, unless the family has a default for it.
    fn read_share(&self, rope: &mut Rope, keys: &[&str], own: Option<&RopeSettings>) -> Result<()> {
        let (json, is_allowed) = (self.settings(), self.settings[1].has(PARTIAL));
        // That type has pairs over the whole head, and reads the same key for itself.
        let kind = own.and_then(|it| it.rope_type.as_ref().or(it.r#type.as_ref()));
        let is_proportional = kind.is_some_and(|it| it == "proportional");
        let inner = own.and_then(|it| it.partial_rotary_factor.filter(|_| !is_proportional));
        let outer: Option<Positive> = self.optional(PARTIAL)?;
        let at_inner = [keys, &[PARTIAL]].concat();
        for (keys, share) in [(&[PARTIAL][..], outer), (&at_inner, inner)] {
            if share.is_some_and(|it| it.0 != 1.0) && (!is_allowed || is_proportional) {
                return Err(json.unsupported(keys, WHOLE_HEAD));
            }
        }
        rope.share = inner.or(outer).map_or(1.0, |it| it.0);
        let paired = rope.paired(self.head_size);
        if rope.share > 1.0 || paired == 0 || paired % 2 == 1 {
            let keys = inner.map_or(&[PARTIAL][..], |_| &at_inner);
            return Err(json.invalid(keys, "a share of the head that makes whole pairs"));
        }
        Ok(())
    }

    fn scaling(&self, keys: &[&str], rope: &RopeSettings) -> Result<Scaling> {
        let json = self.settings();
        let at = |key| [keys, &[key]].concat();
        if let Some(key) = rope.others.keys().find(|key| key.ends_with("_attention")) {
            return Err(json.unsupported(&at(key), "use a model with one rope for all layers"));
        }
        let required = |key, value: Option<Positive>| match value {
            Some(Positive(value)) => Ok(value),
            None => Err(json.invalid(&at(key), "a positive number")),
        };
        let context = self.size("max_position_embeddings")? as f64;
        let original = || {
            let outer = json.parse_key("original_max_position_embeddings")?;
            Result::<_>::Ok(
                outer
                    .or(rope.original_max_position_embeddings)
                    .map_or(context, |it| it.0),
            )
        };
        let (type_key, rope_type) = match &rope.rope_type {
            Some(name) => ("rope_type", Some(name.as_str())),
            None => ("type", rope.r#type.as_deref()),
        };
        Ok(match rope_type {
            Some("proportional") => Scaling::Proportional {
                share: match rope.partial_rotary_factor.map_or(1.0, |it| it.0) {
                    share @ ..=1.0 => share,
                    _ => return Err(json.invalid(&at(PARTIAL), "at most 1")),
                },
                factor: rope.factor.map_or(1.0, |it| it.0),
            },
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear {
                factor: required("factor", rope.factor)?,
            },
            Some("llama3") => {
                let low_frequency_factor = required("low_freq_factor", rope.low_freq_factor)?;
                let high_frequency_factor = required("high_freq_factor", rope.high_freq_factor)?;
                if high_frequency_factor < low_frequency_factor {
                    return Err(json.invalid(&at("high_freq_factor"), "at least `low_freq_factor`"));
                }
                Scaling::Llama3 {
                    factor: required("factor", rope.factor)?,
                    low_frequency_factor,
                    high_frequency_factor,
                    original_context_tokens: original()?,
                }
            }
            Some("yarn") => {
                let given = |key, value: Option<f64>| match value {
                    Some(..0.0) => Err(json.invalid(&at(key), "a positive number")),
                    value => Ok(value.filter(|it| *it != 0.0)),
                };
                let factor = required("factor", rope.factor)?;
                let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.ln().max(0.0);
                let weights = given("mscale", rope.mscale)?
                    .zip(given("mscale_all_dim", rope.mscale_all_dim)?);
                let usual = weights.map_or(magnitude(1.0), |(a, b)| magnitude(a) / magnitude(b));
                Scaling::Yarn {
                    factor,
                    original_context_tokens: original()?,
                    turns: [
                        given("beta_fast", rope.beta_fast)?.unwrap_or(32.0),
                        given("beta_slow", rope.beta_slow)?.unwrap_or(1.0),
                    ],
                    truncate: rope.truncate.unwrap_or(true),
                    magnitude: rope.attention_factor.map_or(usual, |it| it.0),
                }
            }
            Some(_) => return Err(json.unsupported(&at(type_key), KNOWN)),
        })
    }
}
