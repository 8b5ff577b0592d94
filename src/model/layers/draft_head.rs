//! A head for multi-token prediction (MTP): one more layer, which guesses the token after the next.
//!
//! At a position it reads `fc([norm(embedding of the next token), norm(hidden)])`. The hidden state is
//! what the last norm gave there: the model's, or for a later draft the head's own. It shares the
//! model's embedding and its table of logits. Its tensors are named as those of one more layer.

use super::architecture::Block;
use super::builder::{Addition, Builder};
use super::embedding::{Embedding, Reading};
use super::launch::Operand::{self, Null};
use super::needs::{Linear, Needs, Obstacle};
use super::stack::Stack;
use super::weights::{Name, Order};
use crate::model::kernels::{Spec, join};

const JOIN: Name = Name("fc", "nextn.eh_proj");
const EMBEDDING_NORM: Name = Name("pre_fc_norm_embedding", "nextn.enorm");
const HIDDEN_NORM: Name = Name("pre_fc_norm_hidden", "nextn.hnorm");
const LAST_NORM: Name = Name("norm", "nextn.shared_head_norm");

pub(super) struct DraftHead {
    embedding_gain: Operand,
    hidden_gain: Operand,
    join: Linear,
    pub stack: Stack,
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

    /// Takes rows up to its attention. `model_gain` is that of the model's last norm.
    pub fn emit_start(
        &self,
        builder: &mut Builder,
        reading: Reading,
        embedding: Embedding,
        model_gain: Operand,
        batch: usize,
    ) {
        let pitch = builder.sizes.hidden_pitch;
        let embedded = builder.words("embedded", pitch);
        embedding.launch(builder, reading, 1, embedded, self.embedding_gain, 0);
        let output = builder.padded("joined", self.join.shape[1], builder.input_type());
        let args = join::Named {
            rows: builder.row_list(0),
            sequences: Operand::Sequences,
            embedded,
            residual: builder.residual(),
            kept: builder.slot_words("kept residuals", batch, pitch),
            model_gain,
            head_gain: match reading {
                Reading::Draft => self.stack.last_gain(),
                _ => Null,
            },
            embedding_gain: self.embedding_gain,
            hidden_gain: self.hidden_gain,
            output,
        };
        builder.launch(Spec::Join(builder.input_type()), [builder.rows, 1, 1], args);
        let addition = Addition {
            matrix: self.join,
            post_gain: Null,
            scale: 1.0,
            residual_scale: Null,
        };
        builder.add(addition, output, 0, self.stack.gains[0]);
        self.stack.emit_before_hinge(builder);
    }
}
