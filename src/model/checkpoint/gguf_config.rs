//! Translates a GGUF file's metadata, as llama.cpp's converter writes it, to the keys of
//! `config.json`. Errors name the file's own keys.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::json_config::{DENSE, PLAIN, is_on};
use crate::model::config::{CAUSAL, Config, Family, MOST_LAYERS, rope};
use crate::model::error::Result;
use crate::model::families::{FAMILIES, KNOWN};
use crate::model::formats::files;
use crate::model::formats::gguf::{Metadata, vocabulary};
use crate::model::formats::json::{Settings, Size};

/// Keys that turn on something unimplemented when they are present and not zero.
const REFUSED: [(&str, &str); 11] = [
    ("expert_count", DENSE),
    ("attention.clamp_kqv", PLAIN),
    ("attention.max_alibi_bias", PLAIN),
    ("attention.rope_pattern", PLAIN),
    ("attention.scale", PLAIN),
    ("attn_logit_softcapping", PLAIN),
    ("final_logit_softcapping", PLAIN),
    ("rope.dimension_sections", PLAIN),
    ("rope.scaling.alpha", PLAIN),
    ("rope.scaling.yarn_log_multiplier", PLAIN),
    ("deepstack_mapping", PLAIN),
];

/// Each size's key in GGUF and in `config.json`, and whether a file must have it.
const SIZES: [(&str, &str, bool); 8] = [
    ("embedding_length", "hidden_size", true),
    ("feed_forward_length", "intermediate_size", true),
    ("block_count", "num_hidden_layers", true),
    ("attention.head_count", "num_attention_heads", true),
    ("context_length", "max_position_embeddings", true),
    ("attention.head_count_kv", "num_key_value_heads", false),
    ("attention.key_length", "head_dim", false),
    ("attention.sliding_window", "sliding_window", false),
];
/// YaRN's keys after `rope.scaling.`, and in `rope_scaling`.
const YARN: [(&str, &str); 5] = [
    (
        "original_context_length",
        "original_max_position_embeddings",
    ),
    ("yarn_attn_factor", "attention_factor"),
    ("yarn_beta_fast", "beta_fast"),
    ("yarn_beta_slow", "beta_slow"),
    ("yarn_truncate", "truncate"),
];
const EPSILON: &str = "attention.layer_norm_rms_epsilon";

/// The settings under the name of a family, such as `llama.block_count`.
pub(super) struct GgufConfig<'a> {
    metadata: &'a Metadata,
    family: &'static Family,
}

impl<'a> GgufConfig<'a> {
    pub fn of(metadata: &'a Metadata) -> Result<Self> {
        let (settings, type_key, key) =
            (&metadata.settings, "general.type", "general.architecture");
        if settings.get(type_key).is_some_and(|kind| kind != "model") {
            let cure = "use the file of a language model, with any adapter merged into it";
            return Err(settings.unsupported(&[type_key], cure));
        }
        // Such a file's weights are in another basis.
        let rotated = "prism.hadamard.version";
        if settings.get(rotated).is_some() {
            return Err(settings.unsupported(&[rotated], PLAIN));
        }
        let written = settings.get(key).and_then(Value::as_str);
        let family = FAMILIES.iter().find(|it| Some(it.gguf_name) == written);
        let family = family.ok_or_else(|| settings.unsupported(&[key], KNOWN))?;
        let config = Self { metadata, family };
        config.refuse_unimplemented()?;
        Ok(config)
    }

    /// Only the embedding table gives the `vocab_size`.
    pub fn read(&self, vocab_size: usize) -> Result<Config> {
        let (mut values, mut names) = (json!({}), HashMap::new());
        let mut set = |path: &str, key: &str, value: Value| {
            *path.split('.').fold(&mut values, |it, key| &mut it[key]) = value;
            names.insert(path.into(), self.key(key));
        };
        set("vocab_size", "vocab_size", vocab_size.into());
        for (key, path, is_needed) in SIZES.into_iter().filter(|it| !self.is_own(it.0)) {
            let size = self.size(key)?;
            if is_needed && size.is_none() {
                let lacking = format!("has no `{}`", self.key(key));
                return Err(files::damaged(self.metadata.path(), lacking));
            }
            let size = size.filter(|&it| it > 0 || path != "sliding_window");
            set(path, key, json!(size));
        }
        // A window that the file names is on every layer, unless the family has a pattern.
        set("use_sliding_window", "", true.into());
        set("max_window_layers", "", 0.into());
        let missing = || {
            self.settings()
                .invalid(&[&self.key(EPSILON)], "a positive number")
        };
        set(
            "rms_norm_eps",
            EPSILON,
            self.get(EPSILON).ok_or_else(missing)?.clone(),
        );
        let theta = self.get("rope.freq_base").cloned();
        set("rope_theta", "rope.freq_base", theta.unwrap_or(1e4.into()));

        // The second is the older name. A factor of 0 means none.
        let factor = ["rope.scaling.factor", "rope.scale_linear"]
            .into_iter()
            .find(|key| self.get(key).is_some_and(is_on));
        let type_key = "rope.scaling.type";
        let kind: Option<String> = self.settings().parse_key(&self.key(type_key))?;
        match (kind.as_deref().unwrap_or("linear"), factor) {
            ("none", _) | ("linear" | "yarn", None) => {}
            (kind @ ("linear" | "yarn"), Some(factor)) => {
                for (key, path) in YARN.map(|(key, path)| (format!("rope.scaling.{key}"), path)) {
                    let value = json!(self.get(&key).filter(|_| kind == "yarn"));
                    set(&format!("rope_scaling.{path}"), &key, value);
                }
                set("rope_scaling.rope_type", type_key, kind.into());
                set("rope_scaling.factor", factor, json!(self.get(factor)));
            }
            _ => return Err(self.unsupported(type_key, rope::KNOWN)),
        }

        for (key, path) in self
            .family
            .gguf_keys
            .iter()
            .filter(|it| self.get(it.0).is_some())
        {
            set(path, key, self.metadata.value(&self.key(key), MOST_LAYERS));
        }
        // A pattern is a number, or says for each layer whether it slides.
        if let Some(slides) = values["sliding_window_pattern"].as_array() {
            let kind = |it| {
                if is_on(it) {
                    "sliding_attention"
                } else {
                    "full_attention"
                }
            };
            values["layer_types"] = slides.iter().map(kind).collect();
            values["sliding_window_pattern"] = Value::Null;
        }
        (self.family.complete_gguf)(&mut values);

        let mut settings = Settings::of(self.metadata.path(), values);
        settings.names = names;
        let mut config = Config::new(self.family, settings)?;
        config.end_tokens = end_tokens(self.metadata, vocab_size);
        for (key, cure) in [
            (
                "attention.value_length",
                "use a model whose keys and values are equally wide",
            ),
            ("rope.dimension_count", rope::WHOLE_HEAD),
        ]
        .into_iter()
        .filter(|it| !self.is_own(it.0))
        {
            // Layers with a window may have sizes of their own.
            for kind in ["", "_swa"] {
                let head_size = self.size(&format!("attention.key_length{kind}"))?;
                let key = format!("{key}{kind}");
                if self
                    .size(&key)?
                    .is_some_and(|it| it != head_size.unwrap_or(config.head_size))
                {
                    return Err(self.unsupported(&key, cure));
                }
            }
        }
        Ok(config)
    }

    fn refuse_unimplemented(&self) -> Result<()> {
        let get = |key| self.get(key);
        if let Some((key, cure)) =
            (REFUSED.iter()).find(|(key, _)| get(key).is_some_and(is_on) && !self.is_own(key))
        {
            return Err(self.unsupported(key, cure));
        }
        let causal = "attention.causal";
        if get(causal).is_some_and(|it| !is_on(it)) {
            return Err(self.unsupported(causal, CAUSAL));
        }
        let factors = ["rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"];
        let other = (factors.iter()).find(|key| get(key).is_some_and(|it| it != 1.0));
        other.map_or(Ok(()), |key| Err(self.unsupported(key, PLAIN)))
    }

    fn is_own(&self, key: &str) -> bool {
        self.family.gguf_keys.iter().any(|it| it.0 == key)
    }

    fn get(&self, key: &str) -> Option<&Value> {
        self.settings().get(&self.key(key))
    }

    fn settings(&self) -> &Settings {
        &self.metadata.settings
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.family.gguf_name)
    }

    fn size(&self, key: &str) -> Result<Option<usize>> {
        let layers = self.settings().parse_key(&self.key("block_count"))?;
        let layers = layers.map_or(0, |Size(layers)| layers);
        self.metadata.size_per_layer(&self.key(key), layers)
    }

    fn unsupported(&self, key: &str, cure: &'static str) -> crate::model::Error {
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
