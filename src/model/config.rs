//! A model's sizes and settings, under the keys of `config.json`, and the limits they must keep.
//!
//! A [`Family`] makes an [`Architecture`] of them. It does so whenever one is needed, since a user
//! may have changed the sizes.

mod parts;
pub(super) mod rope;

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{Error, Result};
use super::formats::json::{Settings, Size};
use super::layers::Architecture;
use super::layers::attention::Biases;

pub(crate) const MOST_LAYERS: usize = 1 << 10;
pub(crate) const MOST_HEAD_SIZE: usize = 512;
pub(crate) const CAUSAL: &str = "use a model with causal attention";
const MOST_WIDTH: usize = 1 << 18;
/// Past this, an f32 no longer tells one position from the next.
const MOST_CONTEXT: usize = 1 << 24;

/// A kind of model. Each has a file in `families`.
pub(crate) struct Family {
    /// Its `model_type` in `config.json`.
    pub model_type: &'static str,
    /// That of a multimodal model whose `text_config` is of this family. Only its text is run.
    pub multimodal_type: Option<&'static str>,
    /// Its `general.architecture` in GGUF.
    pub gguf_name: &'static str,
    /// Whether GGUF's converter puts the rows of each rope pair side by side.
    pub gguf_pairs_are_adjacent: bool,
    /// The family's own keys in GGUF, each with its key in `config.json`.
    pub gguf_keys: &'static [(&'static str, &'static str)],
    /// Adds to settings that came from GGUF what llama.cpp assumes of such a file.
    pub complete_gguf: fn(&mut Value),
    /// What transformers assumes for the keys that are absent. A key that is here, even as null, is
    /// the family's own, and is not refused for it.
    pub defaults: fn() -> Value,
    /// The usual name of a stored tensor, or `None` if it has no bearing on the logits, as a draft
    /// head has none.
    pub tensor_name: fn(&str) -> Option<String>,
    pub describe: fn(&Config) -> Result<Architecture>,
}

/// The sizes and settings of a model.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The rows of the embedding table. Token ids are below this.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The width inside each MLP, and each expert of a family that gives those no width of their own.
    pub intermediate_size: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The query heads of a layer.
    pub heads: usize,
    /// The key and value heads of a layer. It divides `heads`.
    pub kv_heads: usize,
    /// The width of one head. In Gemma 4, this and `kv_heads` are those of the layers with a window.
    pub head_size: usize,
    /// The longest context that the model was made for, or that YaRN stretches it to.
    pub max_context_tokens: usize,
    /// The tokens that end a sequence: every one that a file of the checkpoint names. There may be
    /// none.
    pub end_tokens: Vec<u32>,
    pub(crate) family: &'static Family,
    /// Those that are written, and the family's defaults.
    settings: Arc<[Settings; 2]>,
    /// Whether the embedding table is also the head.
    pub(crate) tied_head: bool,
    /// What only the tensors of a GGUF file say, as are the next two.
    pub(crate) stored_biases: Option<Biases>,
    pub(crate) stored_lacks_values: bool,
    pub(crate) rope_divisors: Vec<f32>,
    stray_window: Option<usize>,
    draft_head_fault: Option<String>,
}

impl Config {
    /// Reads and checks the sizes. There are no end tokens yet.
    pub(crate) fn new(family: &'static Family, settings: Settings) -> Result<Self> {
        let mut defaults = (family.defaults)();
        // Few families have others.
        for (key, usual) in [("hidden_act", "silu".into()), ("rms_norm_eps", 1e-6.into())] {
            defaults[key] = defaults.get(key).cloned().unwrap_or(usual);
        }
        let defaults = Settings::of(settings.path(), defaults);
        let mut config = Self {
            vocab_size: 0,
            hidden_size: 0,
            intermediate_size: 0,
            layers: 0,
            heads: 0,
            kv_heads: 0,
            head_size: 0,
            max_context_tokens: 0,
            end_tokens: Vec::new(),
            family,
            settings: Arc::new([settings, defaults]),
            tied_head: false,
            stored_biases: None,
            stored_lacks_values: false,
            rope_divisors: Vec::new(),
            stray_window: None,
            draft_head_fault: None,
        };
        config.vocab_size = config.size("vocab_size")?;
        config.hidden_size = config.size("hidden_size")?;
        config.intermediate_size = config.size("intermediate_size")?;
        config.layers = config.size("num_hidden_layers")?;
        config.heads = config.size("num_attention_heads")?;
        config.kv_heads = (config.optional_size("num_key_value_heads")?).unwrap_or(config.heads);
        let even_share = config.hidden_size / config.heads.max(1);
        config.head_size = config.optional_size("head_dim")?.unwrap_or(even_share);
        config.max_context_tokens = config.size("max_position_embeddings")?;
        config.tied_head = config.optional("tie_word_embeddings")? == Some(true);
        if let Some((_, key, value, expected)) = config.size_fault() {
            return Err(config.settings().impossible(key, value, &expected));
        }
        let model = config.architecture()?;
        let stretched = model.stretched_context().unwrap_or(0).min(MOST_CONTEXT);
        config.max_context_tokens = config.max_context_tokens.max(stretched);
        config.stray_window = model.stray_window;
        Ok(config)
    }

    /// What the model computes, with the sizes as they now are.
    pub(crate) fn architecture(&self) -> Result<Architecture> {
        if let Some((field, _, value, expected)) = self.size_fault() {
            return Err(Error::InvalidSetting {
                origin: "the `Config`".into(),
                key: field.into(),
                value: value.to_string(),
                expected,
            });
        }
        let mut model = (self.family.describe)(self)?;
        model
            .draft_head
            .take_if(|_| self.draft_head_fault.is_some());
        Ok(model)
    }

    /// Why the draft head that the settings name cannot be loaded. The architecture then has none.
    pub(crate) fn draft_head_fault(&self) -> Option<&str> {
        self.draft_head_fault.as_deref()
    }

    pub(crate) fn drop_draft_head(&mut self, cause: &Error) {
        let layer = self.layers;
        self.draft_head_fault = Some(format!("it is read as layer {layer}, and {cause}"));
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings[0]
    }

    /// A setting for which null means none. An absent one is the family's default, if it has one.
    pub(crate) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.settings[usize::from(!self.settings().has(key))].parse_key(key)
    }

    /// A setting that is the family's default if it is absent or null.
    pub(crate) fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let value = self.optional(key)?.or(self.settings[1].parse_key(key)?);
        Ok(value.expect("the family has a default"))
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize> {
        self.required(key).map(|Size(size)| size)
    }

    pub(crate) fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        Ok(self.optional(key)?.map(|Size(size)| size))
    }

    /// The name of the setting that limits the context, and that limit in tokens.
    pub fn context_limit(&self) -> (&'static str, usize) {
        match self.stray_window {
            Some(window) if window < self.max_context_tokens => ("sliding_window", window),
            _ => ("max_position_embeddings", self.max_context_tokens),
        }
    }

    /// Refuses a prompt of so many `tokens` that one more would pass the context limit.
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

    /// The first size that is zero, absurd or at odds with another: its field, its key, its value,
    /// and what it should be.
    fn size_fault(&self) -> Option<(&'static str, &'static str, usize, String)> {
        for (field, key, value, limit) in [
            ("vocab_size", "vocab_size", self.vocab_size, 1 << 22),
            ("hidden_size", "hidden_size", self.hidden_size, 1 << 16),
            (
                "intermediate_size",
                "intermediate_size",
                self.intermediate_size,
                MOST_WIDTH,
            ),
            ("layers", "num_hidden_layers", self.layers, MOST_LAYERS),
            ("heads", "num_attention_heads", self.heads, 1 << 10),
            ("kv_heads", "num_key_value_heads", self.kv_heads, 1 << 10),
            ("head_size", "head_dim", self.head_size, MOST_HEAD_SIZE),
            (
                "max_context_tokens",
                "max_position_embeddings",
                self.max_context_tokens,
                MOST_CONTEXT,
            ),
        ] {
            if !(1..=limit).contains(&value) {
                return Some((field, key, value, format!("a number from 1 to {limit}")));
            }
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            let expected = format!("a divisor of the {} attention heads", self.heads);
            return Some(("kv_heads", "num_key_value_heads", self.kv_heads, expected));
        }
        let expected = "an even number, since rope turns pairs".into();
        (self.head_size % 2 == 1).then_some(("head_size", "head_dim", self.head_size, expected))
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("max_context_tokens", &self.max_context_tokens)
            .field("end_tokens", &self.end_tokens)
            .field("architecture", &self.architecture())
            .finish()
    }
}
