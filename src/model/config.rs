//! The sizes and settings of a model, and the limits they must keep.
//!
//! Every supported family reduces to one [`Config`]. Reading it from `config.json` is the job of
//! [`parse`], and from a GGUF file that of [`gguf`].

mod end_tokens;
mod family;
mod gguf;
mod parse;
mod rope;

pub(super) use self::gguf::{Architecture, TensorFacts};
use self::rope::{Rope, Scaling};
use super::error::{Error, Result};

/// The sizes and settings of a Llama-family model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The rows of the embedding table. Token ids are below this.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The width inside each MLP.
    pub intermediate_size: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The query heads of a layer.
    pub heads: usize,
    /// The key and value heads of a layer. It divides `heads`.
    pub kv_heads: usize,
    /// The width of one head.
    pub head_size: usize,
    /// The longest context that the model was made for.
    pub max_context_tokens: usize,
    /// The tokens that end a sequence: every one that a file of the checkpoint names. There may be
    /// none.
    pub end_tokens: Vec<u32>,
    pub(crate) norm_epsilon: f32,
    /// Whether the embedding table is also the output head.
    pub(crate) tied_head: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) out_bias: bool,
    /// Whether each query and key head is normalised before it is rotated.
    pub(crate) qk_norm: bool,
    /// The attention window, if any layer has one.
    pub(crate) sliding_window: Option<usize>,
    rope: Rope,
}

/// A size that breaks a limit, under both of its names.
struct SizeFault {
    field: &'static str,
    json_key: &'static str,
    value: usize,
    expected: String,
}

impl Config {
    /// The names that [`Config::shape`] knows.
    pub const SHAPES: [&str; 3] = ["smollm2-135m", "llama-3.2-1b", "llama-3.1-8b"];

    /// The configuration of a well-known model, with no end tokens, for timing random weights.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownShape`] if `name` is not in [`Config::SHAPES`].
    pub fn shape(name: &str) -> Result<Config> {
        let llama3_rope = |factor| {
            let scaling = Scaling::Llama3 {
                factor,
                low_frequency_factor: 1.0,
                high_frequency_factor: 4.0,
                original_context_tokens: 8192.0,
            };
            Rope::new(500_000.0, scaling)
        };
        let llama_1b = Config {
            vocab_size: 128_256,
            hidden_size: 2048,
            intermediate_size: 8192,
            layers: 16,
            heads: 32,
            kv_heads: 8,
            head_size: 64,
            max_context_tokens: 131_072,
            end_tokens: Vec::new(),
            norm_epsilon: 1e-5,
            tied_head: true,
            qkv_bias: false,
            out_bias: false,
            qk_norm: false,
            sliding_window: None,
            rope: llama3_rope(32.0),
        };
        match name {
            "smollm2-135m" => Ok(Config {
                vocab_size: 49_152,
                hidden_size: 576,
                intermediate_size: 1536,
                layers: 30,
                heads: 9,
                kv_heads: 3,
                max_context_tokens: 8192,
                rope: Rope::new(100_000.0, Scaling::None),
                ..llama_1b
            }),
            "llama-3.2-1b" => Ok(llama_1b),
            "llama-3.1-8b" => Ok(Config {
                hidden_size: 4096,
                intermediate_size: 14_336,
                layers: 32,
                head_size: 128,
                tied_head: false,
                rope: llama3_rope(8.0),
                ..llama_1b
            }),
            _ => Err(Error::UnknownShape {
                name: name.into(),
                known: &Self::SHAPES,
            }),
        }
    }

    /// The angle, in radians per position, by which each of a head's `head_size / 2` pairs turns.
    pub(crate) fn rope_frequencies(&self) -> Vec<f32> {
        self.rope.frequencies(self.head_size)
    }

    /// Divides each of [`Config::rope_frequencies`] by its own number.
    pub(super) fn divide_rope_frequencies(&mut self, divisors: Vec<f32>) {
        self.rope.divisors = divisors;
    }

    /// The name of the setting that limits the context, and that limit in tokens.
    pub fn context_limit(&self) -> (&'static str, usize) {
        match self.sliding_window {
            Some(window) if window < self.max_context_tokens => ("sliding_window", window),
            _ => ("max_position_embeddings", self.max_context_tokens),
        }
    }

    /// Refuses a prompt of so many `tokens` that one more would pass the context that the model was
    /// made for, or make its window slide.
    pub(crate) fn check_context(&self, tokens: usize) -> Result<()> {
        let (key, limit_tokens) = self.context_limit();
        if tokens >= limit_tokens {
            return Err(Error::ContextTooLong {
                tokens,
                key,
                limit_tokens,
            });
        }
        Ok(())
    }

    /// Refuses sizes that are zero, absurd or at odds with each other.
    pub(crate) fn validate(&self) -> Result<()> {
        self.check_sizes().map_err(|fault| Error::InvalidSetting {
            origin: "the `Config`".into(),
            key: fault.field.into(),
            value: fault.value.to_string(),
            expected: fault.expected,
        })
    }

    fn check_sizes(&self) -> Result<(), SizeFault> {
        let fault = |field, json_key, value, expected| {
            Err(SizeFault {
                field,
                json_key,
                value,
                expected,
            })
        };
        for (field, json_key, value, limit) in [
            ("vocab_size", "vocab_size", self.vocab_size, 1 << 22),
            ("hidden_size", "hidden_size", self.hidden_size, 1 << 16),
            (
                "intermediate_size",
                "intermediate_size",
                self.intermediate_size,
                1 << 18,
            ),
            ("layers", "num_hidden_layers", self.layers, 1 << 10),
            ("heads", "num_attention_heads", self.heads, 1 << 10),
            ("kv_heads", "num_key_value_heads", self.kv_heads, 1 << 10),
            ("head_size", "head_dim", self.head_size, 256),
            // Past this, an f32 no longer tells one position from the next.
            (
                "max_context_tokens",
                "max_position_embeddings",
                self.max_context_tokens,
                1 << 24,
            ),
        ] {
            if !(1..=limit).contains(&value) {
                return fault(
                    field,
                    json_key,
                    value,
                    format!("a number from 1 to {limit}"),
                );
            }
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            let expected = format!("a divisor of the {} attention heads", self.heads);
            return fault("kv_heads", "num_key_value_heads", self.kv_heads, expected);
        }
        if !self.head_size.is_multiple_of(2) {
            let expected = "an even number, since rotary embedding turns pairs".into();
            return fault("head_size", "head_dim", self.head_size, expected);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
