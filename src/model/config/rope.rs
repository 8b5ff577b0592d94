//! Rotary position embedding: its settings, and the frequencies that follow from them.
//!
//! The arithmetic is transformers', in f32 and in its order, because a position multiplies any
//! difference in a frequency.

use std::f32::consts::TAU;

use crate::model::error::Result;
use crate::model::json::Settings;

#[derive(Clone, Copy, Debug)]
pub(super) struct Rope {
    pub(super) theta: f64,
    pub(super) scaling: Scaling,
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

impl Rope {
    pub(super) fn parse(json: &Settings, max_context_tokens: usize) -> Result<Self> {
        refuse_partial_rotation(json)?;
        let theta = json.positive("rope_theta")?.unwrap_or(10_000.0);
        // Where a file has both spellings, transformers lets the older one win.
        let spellings = [
            json.object("rope_scaling")?,
            json.object("rope_parameters")?,
        ];
        let Some(rope) = spellings
            .into_iter()
            .flatten()
            .find(|rope| rope.keys().next().is_some())
        else {
            return Ok(Self {
                theta,
                scaling: Scaling::None,
            });
        };
        refuse_partial_rotation(&rope)?;
        if let Some(key) = rope.keys().find(|key| key.ends_with("_attention")) {
            return Err(rope.unsupported(key, "use a model with one rope for all layers"));
        }

        let required = |key| {
            rope.positive(key)?
                .ok_or_else(|| rope.invalid(key, "a positive number"))
        };
        let type_key = if rope.has("rope_type") {
            "rope_type"
        } else {
            "type"
        };
        let scaling = match rope.text(type_key)? {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear {
                factor: required("factor")?,
            },
            Some("llama3") => {
                let low_frequency_factor = required("low_freq_factor")?;
                let high_frequency_factor = required("high_freq_factor")?;
                if high_frequency_factor < low_frequency_factor {
                    return Err(rope.invalid("high_freq_factor", "at least `low_freq_factor`"));
                }
                let key = "original_max_position_embeddings";
                let original = json.positive(key)?.or(rope.positive(key)?);
                Scaling::Llama3 {
                    factor: required("factor")?,
                    low_frequency_factor,
                    high_frequency_factor,
                    original_context_tokens: original.unwrap_or(max_context_tokens as f64),
                }
            }
            Some(_) => {
                return Err(rope.unsupported(
                    type_key,
                    "use a model whose rope is default, linear or llama3",
                ));
            }
        };
        Ok(Self {
            theta: rope.positive("rope_theta")?.unwrap_or(theta),
            scaling,
        })
    }

    pub(super) fn frequencies(&self, head_size: usize) -> Vec<f32> {
        (0..head_size / 2)
            .map(|pair| {
                let exponent = (2 * pair) as f32 / head_size as f32;
                // Rounded from f64, so that the result does not depend on the platform's `powf`.
                let period = self.theta.powf(exponent.into()) as f32;
                self.scaling.apply(period.recip())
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

fn refuse_partial_rotation(json: &Settings) -> Result<()> {
    let key = "partial_rotary_factor";
    if json.positive(key)?.is_some_and(|share| share != 1.0) {
        return Err(json.unsupported(key, "use a model that rotates the whole head"));
    }
    Ok(())
}
