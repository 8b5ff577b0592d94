//! A head for multi-token prediction (MTP): one more layer, which guesses the token after the next.
//!
//! At a position it reads `fc([norm(embedding of the next token), norm(hidden)])`. The hidden state is
//! what the last norm gave there: the model's, or for a later draft the head's own. It shares the
//! model's embedding and its table of logits. Its tensors are named as those of one more layer.

use super::architecture::Block;
use super::launch::Operand;
use super::needs::{Linear, Needs, Obstacle};
use super::stack::Stack;
use super::weights::{Name, Order};

const JOIN: Name = Name("fc", "nextn.eh_proj");
const EMBEDDING_NORM: Name = Name("pre_fc_norm_embedding", "nextn.enorm");
const HIDDEN_NORM: Name = Name("pre_fc_norm_hidden", "nextn.hnorm");
const LAST_NORM: Name = Name("norm", "nextn.shared_head_norm");

pub(super) struct DraftHead {
    embedding_gain: Operand,
    hidden_gain: Operand,
    join: Linear,
    stack: Stack,
}

impl DraftHead {
    /// Its `blocks` are those of layer number `layer`.
    pub fn declare(needs: &mut Needs, layer: usize, blocks: &[Block]) -> Result<Self, Obstacle> {
        needs.layer = Some(layer);
        let (sizes, hidden) = (needs.sizes, needs.sizes.hidden);
        let joined = needs.join([(JOIN, hidden, 0..hidden)], Order::Stacked);
        let shape = [sizes.hidden_pitch, sizes.pitch(2 * hidden)];
        Ok(Self {
            embedding_gain: needs.norm(EMBEDDING_NORM, 1.0),
            hidden_gain: needs.norm(HIDDEN_NORM, 1.0),
            join: needs.matrix(joined, shape, 0..2 * hidden, 2 * hidden, None),
            stack: Stack::declare(needs, layer, &[blocks.to_vec()], |it| {
                it.norm(LAST_NORM, 1.0)
            })?,
        })
    }
}
