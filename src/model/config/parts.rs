//! The usual parts of a model, from the usual keys. A family takes these and changes what differs.

use serde::de::DeserializeOwned;

use super::{Config, MOST_CONTEXT, MOST_WIDTH};
use crate::model::error::Result;
use crate::model::formats::json::Positive;
use crate::model::layers::attention::{Attention, Biases};
use crate::model::layers::experts::{Experts, MOST_CHOSEN, MOST_EXPERTS, Names, Router, Weighing};
use crate::model::layers::rope::Rope;
use crate::model::layers::{Activation, Architecture, Block, Mlp};

impl Config {
    /// A model whose layer number `n` is `layer(n)`.
    pub(crate) fn stack<const N: usize>(
        &self,
        layer: impl Fn(usize) -> [Block; N],
    ) -> Result<Architecture> {
        let Positive(epsilon) = self.required("rms_norm_eps")?;
        Ok(Architecture {
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            norm_epsilon: epsilon as f32,
            gains_lack_one: false,
            embedding_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            draft_head: None,
            stray_window: None,
            tied_head: self.tied_head,
            layers: (0..self.layers).map(|it| layer(it).into()).collect(),
        })
    }

    /// With no window and no norms.
    pub(crate) fn attention(&self, biases: Biases, rope: Rope) -> Attention {
        Attention {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            biases: self.stored_biases.unwrap_or(biases),
            head_norms: false,
            norms_values: false,
            keys_are_values: false,
            has_sinks: false,
            is_gated: false,
            rope,
            scale: (self.head_size as f32).sqrt().recip(),
            window: None,
        }
    }

    /// All four, if `attention_bias` is set.
    pub(crate) fn biases(&self) -> Result<Biases> {
        let all = self.optional("attention_bias")? == Some(true);
        Ok(Biases {
            qkv: all,
            output: all,
        })
    }

    /// `key` names its activation.
    pub(crate) fn mlp(&self, key: &str) -> Result<Mlp> {
        let activation = match self.required::<String>(key)?.as_str() {
            "silu" | "swish" => Activation::Silu,
            "gelu_pytorch_tanh" | "gelu_new" => Activation::Gelu,
            _ => {
                let cure = "use a model whose activation is silu or gelu_pytorch_tanh";
                return Err(self.settings().unsupported(&[key], cure));
            }
        };
        Ok(Mlp {
            width: self.intermediate_size,
            activation,
        })
    }

    /// A size from 1 to `most`.
    pub(crate) fn count(&self, key: &str, most: usize) -> Result<usize> {
        let (size, expected) = (self.size(key)?, format!("a number from 1 to {most}"));
        match (1..=most).contains(&size) {
            true => Ok(size),
            false => Err(self.settings().impossible(key, size, &expected)),
        }
    }

    /// That of an MLP or an expert.
    pub(crate) fn width(&self, key: &str) -> Result<usize> {
        self.count(key, MOST_WIDTH)
    }

    /// The key says how many a row chooses. Their weights add up to 1.
    pub(crate) fn experts(
        &self,
        chosen_key: &str,
        width: usize,
        activation: Activation,
    ) -> Result<Experts> {
        // transformers takes either name, in a family that has both.
        let names = ["num_experts", "num_local_experts"].into_iter();
        let names = Vec::from_iter(names.filter(|it| self.settings[1].has(it)));
        let written = names.iter().find(|it| self.settings().get(it).is_some());
        let experts = self.count(written.unwrap_or(&names[0]), MOST_EXPERTS)?;
        Ok(Experts {
            router: Router {
                experts,
                chosen: self.count(chosen_key, experts.min(MOST_CHOSEN))?,
                weighing: Weighing::SoftmaxOfChosen,
            },
            width,
            shared_width: None,
            activation,
            has_biases: false,
            names: Names::USUAL,
            is_interleaved: false,
        })
    }

    pub(crate) fn has_mxfp4_experts(&self) -> bool {
        let quantization = self.settings().get("quantization_config");
        quantization.is_some_and(|it| it["quant_method"] == "mxfp4")
    }

    /// A positive number that is 1 unless it is given.
    pub(crate) fn multiplier(&self, key: &str) -> Result<f32> {
        Ok(self.optional(key)?.map_or(1.0, |Positive(it)| it as f32))
    }

    /// A list's item for each layer. It starts again if a user has added layers.
    pub(crate) fn per_layer<T: DeserializeOwned + Clone + PartialEq>(
        &self,
        key: &str,
    ) -> Result<Option<Vec<T>>> {
        let Some(items) = self.optional::<Vec<T>>(key)?.filter(|it| !it.is_empty()) else {
            return Ok(None);
        };
        if items.len() < self.size("num_hidden_layers")? && items.iter().any(|it| *it != items[0]) {
            return Err(self
                .settings()
                .invalid(&[key], "a list with an item for each layer"));
        }
        Ok(Some(items.into_iter().cycle().take(self.layers).collect()))
    }

    /// Each layer's window. `layer_types` says which layers have one, or else `slides` does.
    pub(crate) fn windows(&self, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let (json, key) = (self.settings(), "layer_types");
        let types = self.per_layer::<String>(key)?;
        let layer = |layer: usize| match types.as_ref().map(|it| it[layer].as_str()) {
            Some("full_attention") => Ok(None),
            None if !slides(layer) => Ok(None),
            None | Some("sliding_attention") => match self.optional_size("sliding_window")? {
                Some(0) => {
                    Err(json.invalid(&["sliding_window"], "a positive whole number or null"))
                }
                window => Ok(window.map(|it| it.min(MOST_CONTEXT))),
            },
            Some(_) => Err(json.unsupported(&[key], "use a model with full or sliding attention")),
        };
        (0..self.layers).map(layer).collect()
    }
}
