//! What a model computes, as plain data. It names no kernel and no buffer.

use super::attention::Attention;
use super::mlp::Mlp;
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
    /// Whether the embedding table is also the head.
    pub tied_head: bool,
    pub layers: Vec<Vec<Block>>,
    /// A window that the settings name and the family does not define. No context may pass it.
    pub stray_window: Option<usize>,
}

/// `residual += scale × post_norm(operation(norm(residual)))`
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Block {
    pub norm: Name,
    pub operation: Operation,
    pub post_norm: Option<Name>,
    pub scale: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operation {
    Attention(Attention),
    Mlp(Mlp),
}

impl Architecture {
    /// The context that YaRN stretches the model to, if it has that.
    pub fn stretched_context(&self) -> Option<usize> {
        let context = |block: &Block| match &block.operation {
            Operation::Attention(it) => it.rope.stretched_context(),
            Operation::Mlp(_) => None,
        };
        self.layers.iter().flatten().filter_map(context).min()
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

    fn new(norm: Name, operation: Operation) -> Self {
        Self {
            norm,
            operation,
            post_norm: None,
            scale: 1.0,
        }
    }
}
