//! Rotary position embedding (rope), and its frequencies.
//!
//! The arithmetic is transformers', in f32 and in its order, because a position multiplies any
//! difference in a frequency.

use std::f32::consts::TAU;
use std::iter::repeat;

/// What each frequency is divided by. GGUF's converter writes Llama 3's scaling as this tensor.
pub(crate) const GGUF_DIVISORS: &str = "rope_freqs.weight";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    pub theta: f64,
    /// How much of a head is in pairs. The rest, which follows them, is left as it is.
    pub share: f64,
    pub scaling: Scaling,
    /// What each frequency is divided by after scaling. Only a GGUF file has any.
    pub divisors: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scaling {
    None,
    /// No pair turns: the layer has no rope.
    Still,
    Linear {
        factor: f64,
    },
    /// Only this share of the pairs turns, as slowly as with `Linear`.
    Proportional {
        share: f64,
        factor: f64,
    },
    /// Divides the low frequencies, keeps the high ones and blends those between.
    Llama3 {
        factor: f64,
        low_frequency_factor: f64,
        high_frequency_factor: f64,
        original_context_tokens: f64,
    },
    /// The same by another ramp (Peng and others, 2023). It also scales queries and keys.
    Yarn {
        factor: f64,
        original_context_tokens: f64,
        /// Pairs that turn more than the first number of times in that context are kept, and those
        /// that turn less than the second are divided.
        turns: [f64; 2],
        /// Whether the ramp begins and ends at whole pairs.
        truncate: bool,
        magnitude: f64,
    },
}

impl Rope {
    /// How many of a head's elements are in pairs.
    pub fn paired(&self, head_size: usize) -> usize {
        (head_size as f64 * self.share) as usize
    }

    /// The angle, in radians per position, by which each two of a head's elements turn.
    pub fn frequencies(&self, head_size: usize) -> Vec<f32> {
        let size = self.paired(head_size);
        let turning = (0..size / 2).map(|pair| {
            let exponent = (2 * pair) as f32 / size as f32;
            // Rounded from f64, so that the result does not depend on the platform's `powf`.
            let period = self.theta.powf(exponent.into()) as f32;
            self.scaled(period, pair, size) / self.divisors.get(pair).unwrap_or(&1.0)
        });
        turning.chain(repeat(0.0)).take(head_size / 2).collect()
    }

    /// What the pairs of queries and keys are multiplied by.
    pub fn magnitude(&self) -> f32 {
        match self.scaling {
            Scaling::Yarn { magnitude, .. } => magnitude as f32,
            _ => 1.0,
        }
    }

    pub fn stretched_context(&self) -> Option<usize> {
        match self.scaling {
            Scaling::Yarn {
                factor,
                original_context_tokens,
                ..
            } => Some((factor * original_context_tokens) as usize),
            _ => None,
        }
    }

    fn scaled(&self, period: f32, pair: usize, head_size: usize) -> f32 {
        let frequency = period.recip();
        match self.scaling {
            Scaling::None => frequency,
            Scaling::Still => 0.0,
            Scaling::Proportional { share, .. }
                if pair >= (share * head_size as f64 / 2.0) as usize =>
            {
                0.0
            }
            Scaling::Linear { factor } | Scaling::Proportional { factor, .. } => {
                frequency / factor as f32
            }
            Scaling::Yarn {
                factor,
                original_context_tokens: context,
                turns,
                truncate,
                ..
            } => {
                let size = head_size as f64;
                let [mut low, mut high] = turns.map(|turns| {
                    size * (context / (turns * std::f64::consts::TAU)).ln()
                        / (2.0 * self.theta.ln())
                });
                if truncate {
                    (low, high) = (low.floor(), high.ceil());
                }
                (low, high) = (low.max(0.0), high.min(size - 1.0));
                let width = if high == low { 0.001 } else { high - low };
                let kept = 1.0 - ((pair as f32 - low as f32) / width as f32).clamp(0.0, 1.0);
                (factor as f32 * period).recip() * (1.0 - kept) + frequency * kept
            }
            Scaling::Llama3 {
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
