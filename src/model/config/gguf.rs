//! Reads the configuration from a GGUF file's metadata, as llama.cpp's converter writes it.
//!
//! The file says some things only by holding a tensor: biases, a head of its own, and rope scaling.

use serde_json::Value;

use super::parse::{DENSE, PLAIN, is_on};
use super::rope::{Rope, Scaling};
use super::{Config, SizeFault};
use crate::model::error::{Error, Result};
use crate::model::files;
use crate::model::gguf::{Metadata, vocabulary};
use crate::model::json::{Positive, Settings, Size};

/// Keys that turn on something unimplemented when they are present and not zero.
const REFUSED: [(&str, &str); 9] = [
    ("expert_count", DENSE),
    ("attention.clamp_kqv", PLAIN),
    ("attention.max_alibi_bias", PLAIN),
    ("attention.rope_pattern", PLAIN),
    ("attention.scale", PLAIN),
    ("attn_logit_softcapping", PLAIN),
    ("final_logit_softcapping", PLAIN),
    ("rope.dimension_sections", PLAIN),
    ("rope.scaling.alpha", PLAIN),
];

/// The settings under the name of a supported architecture, such as `llama.block_count`.
pub(in crate::model) struct Architecture<'a> {
    metadata: &'a Metadata,
    name: &'static str,
}

/// What only a file's tensors say.
pub(in crate::model) struct TensorFacts {
    pub(in crate::model) vocab_size: usize,
    pub(in crate::model) tied_head: bool,
    pub(in crate::model) qkv_bias: bool,
    pub(in crate::model) out_bias: bool,
}

impl<'a> Architecture<'a> {
    pub(in crate::model) fn of(metadata: &'a Metadata) -> Result<Self> {
        let (settings, type_key, key) =
            (&metadata.settings, "general.type", "general.architecture");
        if settings.get(type_key).is_some_and(|kind| kind != "model") {
            let cure = "use the file of a language model, with any adapter merged into it";
            return Err(settings.unsupported(&[type_key], cure));
        }
        let written = settings.get(key).and_then(Value::as_str);
        let name = (["llama", "qwen2", "qwen3"].into_iter()).find(|&name| Some(name) == written);
        let cure = "use a llama, mistral, qwen2 or qwen3 model";
        let name = name.ok_or_else(|| settings.unsupported(&[key], cure))?;
        let architecture = Self { metadata, name };
        architecture.refuse_unimplemented()?;
        Ok(architecture)
    }

    /// The converter reorders the query and key rows of Llama and Mistral, and not those of Qwen.
    pub(in crate::model) fn pairs_are_adjacent(&self) -> bool {
        self.name == "llama"
    }

    pub(in crate::model) fn config(&self, facts: &TensorFacts) -> Result<Config> {
        let hidden_size = self.required_size("embedding_length")?;
        let heads = self.required_size("attention.head_count")?;
        let head_size = self.size("attention.key_length")?;
        let epsilon_key = self.key("attention.layer_norm_rms_epsilon");
        let Positive(epsilon) = (self.settings().parse_key(&epsilon_key)?).ok_or_else(|| {
            self.settings()
                .invalid(&[&epsilon_key], "a positive number")
        })?;
        let config = Config {
            vocab_size: facts.vocab_size,
            hidden_size,
            intermediate_size: self.required_size("feed_forward_length")?,
            layers: self.required_size("block_count")?,
            heads,
            kv_heads: self.size("attention.head_count_kv")?.unwrap_or(heads),
            head_size: head_size.unwrap_or(hidden_size / heads.max(1)),
            max_context_tokens: self.required_size("context_length")?,
            end_tokens: end_tokens(self.metadata, facts.vocab_size),
            norm_epsilon: epsilon as f32,
            tied_head: facts.tied_head,
            qkv_bias: facts.qkv_bias,
            out_bias: facts.out_bias,
            qk_norm: self.name == "qwen3",
            sliding_window: (self.size("attention.sliding_window")?).filter(|&window| window > 0),
            rope: self.rope()?,
        };
        config.check_sizes().map_err(|fault| self.explain(fault))?;
        for (key, cure) in [
            (
                "attention.value_length",
                "use a model whose keys and values are equally wide",
            ),
            (
                "rope.dimension_count",
                "use a model that rotates the whole head",
            ),
        ] {
            if self.size(key)?.is_some_and(|size| size != config.head_size) {
                return Err(self.unsupported(key, cure));
            }
        }
        Ok(config)
    }

    fn refuse_unimplemented(&self) -> Result<()> {
        let get = |key| self.settings().get(&self.key(key));
        if let Some((key, cure)) = REFUSED.iter().find(|(key, _)| get(key).is_some_and(is_on)) {
            return Err(self.unsupported(key, cure));
        }
        let (causal, factor) = ("attention.causal", "rope.scaling.attn_factor");
        if get(causal).is_some_and(|it| !is_on(it)) {
            return Err(self.unsupported(causal, "use a model with causal attention"));
        }
        if get(factor).is_some_and(|it| it != 1.0) {
            return Err(self.unsupported(factor, PLAIN));
        }
        Ok(())
    }

    fn rope(&self) -> Result<Rope> {
        let (settings, type_key) = (self.settings(), "rope.scaling.type");
        // The second is the older name. A factor of 0 means none.
        let factor_key = ["rope.scaling.factor", "rope.scale_linear"]
            .map(|key| self.key(key))
            .into_iter()
            .find(|key| settings.get(key).is_some_and(is_on));
        let kind: Option<String> = settings.parse_key(&self.key(type_key))?;
        let scaling = match (kind.as_deref(), factor_key) {
            (Some("none"), _) | (None | Some("linear"), None) => Scaling::None,
            (None | Some("linear"), Some(key)) => Scaling::Linear {
                factor: settings.parse_key(&key)?.map_or(1.0, |Positive(it)| it),
            },
            (Some(_), _) => return Err(self.unsupported(type_key, super::rope::KNOWN)),
        };
        let theta = settings.parse_key(&self.key("rope.freq_base"))?;
        let theta = theta.map_or(10_000.0, |Positive(theta)| theta);
        Ok(Rope::new(theta, scaling))
    }

    fn explain(&self, fault: SizeFault) -> Error {
        let key = match fault.field {
            "hidden_size" => "embedding_length",
            "intermediate_size" => "feed_forward_length",
            "layers" => "block_count",
            "heads" => "attention.head_count",
            "kv_heads" => "attention.head_count_kv",
            "head_size" => "attention.key_length",
            "max_context_tokens" => "context_length",
            same => same,
        };
        Error::InvalidSetting {
            origin: self.metadata.path().display().to_string(),
            key: self.key(key),
            value: fault.value.to_string(),
            expected: fault.expected,
        }
    }

    fn settings(&self) -> &Settings {
        &self.metadata.settings
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.name)
    }

    fn size(&self, key: &str) -> Result<Option<usize>> {
        let layers = self.settings().parse_key(&self.key("block_count"))?;
        let layers = layers.map_or(0, |Size(layers)| layers);
        self.metadata.size_per_layer(&self.key(key), layers)
    }

    fn required_size(&self, key: &str) -> Result<usize> {
        let lacking = || format!("has no `{}`", self.key(key));
        (self.size(key)?).ok_or_else(|| files::damaged(self.metadata.path(), lacking()))
    }

    fn unsupported(&self, key: &str, cure: &'static str) -> Error {
        self.settings().unsupported(&[&self.key(key)], cure)
    }
}

/// The end tokens in ascending order. A model opens without a working vocabulary, so a damaged one
/// names no token here.
fn end_tokens(metadata: &Metadata, vocab_size: usize) -> Vec<u32> {
    let pieces = vocabulary::read(metadata).unwrap_or_default();
    let ids = vocabulary::end_tokens(metadata, &pieces).into_iter();
    let known = ids.filter(|&id| id < vocab_size);
    known.map(|id| id as u32).collect()
}
