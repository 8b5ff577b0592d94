//! What a model computes, as plain data. It names no kernel and no buffer.

use super::attention::Attention;
use super::delta_net::DeltaNet;
use super::experts::Experts;
use super::mlp::Mlp;
use super::parallel::Parallel;
use super::weights::Name;

/// An embedding, layers of blocks that each add to the residual, a last norm and a head.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Architecture {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// Of every RMSNorm.
    pub norm_epsilon: f32,
    /// Whether safetensors hold each norm's gain less one. GGUF's converter adds that.
    pub gains_lack_one: bool,
    /// What the embedding and the logits are multiplied by.
    pub embedding_scale: f32,
    pub logit_scale: f32,
    /// The `c` of `c × tanh(logit / c)`.
    pub logit_cap: Option<f32>,
    /// Whether the embedding table is also the head.
    pub tied_head: bool,
    pub layers: Vec<Vec<Block>>,
    /// The layer of a head for multi-token prediction. It has attention, and no recurrent state.
    pub draft_head: Option<Vec<Block>>,
    /// A window that the settings name and the family does not define. No context may pass it.
    pub stray_window: Option<usize>,
}

/// `residual = residual_scale × (residual + scale × post_norm(operation(norm(residual))))`
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Block {
    pub norm: Name,
    pub operation: Operation,
    pub post_norm: Option<Name>,
    pub scale: f32,
    pub residual_scale: Option<Name>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operation {
    Attention(Attention),
    DeltaNet(DeltaNet),
    Mlp(Mlp),
    Experts(Experts),
    Parallel(Parallel),
}

impl Architecture {
    /// The context that YaRN stretches the model to, if it has that.
    pub fn stretched_context(&self) -> Option<usize> {
        self.attentions()
            .filter_map(|it| it.rope.stretched_context())
            .min()
    }

    /// Makes no layer attend further back than `most` positions.
    pub fn narrow_windows(&mut self, most: usize) {
        for block in self.layers.iter_mut().flatten() {
            if let Operation::Attention(it) = &mut block.operation {
                it.window = Some(it.window.map_or(most, |own| own.min(most)));
            }
        }
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers
            .iter()
            .flatten()
            .filter_map(|block| match &block.operation {
                Operation::Attention(it) => Some(it),
                _ => None,
            })
    }
}

impl Block {
    pub fn attention(norm: Name, attention: Attention) -> Self {
        Self::new(norm, Operation::Attention(attention))
    }

    pub fn mlp(norm: Name, mlp: Mlp) -> Self {
        Self::new(norm, Operation::Mlp(mlp))
    }

    pub fn then(mut self, post_norm: Name) -> Self {
        self.post_norm = Some(post_norm);
        self
    }

    pub fn new(norm: Name, operation: Operation) -> Self {
        Self {
            norm,
            operation,
            post_norm: None,
            scale: 1.0,
            residual_scale: None,
        }
    }
}
