//! The usual parts of a model, from the usual keys. A family takes these and changes what differs.

use super::Config;
use crate::model::error::Result;
use crate::model::formats::json::Positive;
use crate::model::layers::attention::{Attention, Biases};
use crate::model::layers::{Architecture, Block, Mlp};

impl Config {
    /// A model whose layer number `n` is `layer(n)`.
    pub(crate) fn stack<const N: usize>(
        &self,
        layer: impl Fn(usize) -> [Block; N],
    ) -> Result<Architecture> {
        let Positive(epsilon) = self.optional("rms_norm_eps")?.unwrap_or(Positive(1e-6));
        Ok(Architecture {
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            norm_epsilon: epsilon as f32,
            tied_head: self.tied_head,
            layers: (0..self.layers).map(|it| layer(it).into()).collect(),
        })
    }

    /// With no window and no norms.
    pub(crate) fn attention(&self, biases: Biases) -> Result<Attention> {
        Ok(Attention {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            biases: self.stored_biases.unwrap_or(biases),
            head_norms: false,
            rope: self.rope()?,
            window: None,
        })
    }

    /// All four, if `attention_bias` is set.
    pub(crate) fn biases(&self) -> Result<Biases> {
        let all = self.optional("attention_bias")? == Some(true);
        Ok(Biases {
            qkv: all,
            output: all,
        })
    }

    pub(crate) fn mlp(&self) -> Result<Mlp> {
        let activation: Option<String> = self.optional("hidden_act")?;
        if !matches!(activation.as_deref(), None | Some("silu" | "swish")) {
            let cure = "use a model whose activation is silu";
            return Err(self.settings().unsupported(&["hidden_act"], cure));
        }
        Ok(Mlp {
            width: self.intermediate_size,
        })
    }

    /// Each layer's window. `layer_types` says which layers have one, or else `slides` does.
    pub(crate) fn windows(&self, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let (json, key) = (self.settings(), "layer_types");
        let types: Vec<String> = self.optional(key)?.unwrap_or_default();
        let window = self.optional_size("sliding_window")?;
        // The list starts again if a user has added layers.
        let layer = |layer| match types.get(layer % types.len().max(1)).map(String::as_str) {
            Some("full_attention") => Ok(None),
            None if !slides(layer) => Ok(None),
            None | Some("sliding_attention") if window != Some(0) => Ok(window),
            None | Some("sliding_attention") => {
                Err(json.invalid(&["sliding_window"], "a positive whole number or null"))
            }
            Some(_) => Err(json.unsupported(&[key], "use a model with full or sliding attention")),
        };
        (0..self.layers).map(layer).collect()
    }
}
