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
    /// Whether the embedding table is also the head.
    pub tied_head: bool,
    pub layers: Vec<Vec<Block>>,
}

/// `residual += operation(norm(residual))`
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Block {
    pub norm: Name,
    pub operation: Operation,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operation {
    Attention(Attention),
    Mlp(Mlp),
}

impl Architecture {
    pub fn shortest_window(&self) -> Option<usize> {
        let window = |block: &Block| match &block.operation {
            Operation::Attention(it) => it.window,
            Operation::Mlp(_) => None,
        };
        self.layers.iter().flatten().filter_map(window).min()
    }
}

impl Block {
    pub fn attention(norm: Name, attention: Attention) -> Self {
        Self::new(norm, Operation::Attention(attention))
    }

    pub fn mlp(norm: Name, mlp: Mlp) -> Self {
        Self::new(norm, Operation::Mlp(mlp))
    }

    fn new(norm: Name, operation: Operation) -> Self {
        Self { norm, operation }
    }
}
