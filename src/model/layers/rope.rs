//! Rotary position embedding (rope), and its frequencies.
//!
//! The arithmetic is transformers', in f32 and in its order, because a position multiplies any
//! difference in a frequency.

use std::f32::consts::TAU;

/// What each frequency is divided by. GGUF's converter writes Llama 3's scaling as this tensor.
pub(crate) const GGUF_DIVISORS: &str = "rope_freqs.weight";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    pub theta: f64,
    pub scaling: Scaling,
    /// What each frequency is divided by after scaling. Only a GGUF file has any.
    pub divisors: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scaling {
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
    /// The angle, in radians per position, by which each of a head's pairs turns.
    pub fn frequencies(&self, head_size: usize) -> Vec<f32> {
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
