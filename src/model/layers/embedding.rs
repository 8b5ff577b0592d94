//! The start of a step: its rows, their ropes, and their tokens' embeddings. A rank has a slice of
//! the vocabulary.

use super::builder::{Builder, Pass};
use super::launch::Operand::{self, Null, Number};
use super::needs::{Linear, Needs};
use super::weights::{Name, Order};
use crate::model::kernels::Spec;
use crate::model::kernels::embed::{self, Embed};
use crate::model::quant::blocks::BlockType;

pub(crate) const TABLE: Name = Name("model.embed_tokens", "token_embd");

/// The rows of the embedding table and of the head that a rank holds, at most.
pub(super) fn vocab_share(needs: &Needs) -> usize {
    needs.sizes.vocab.div_ceil(needs.ranks)
}

/// A matrix with a row for each token.
pub(super) fn declare_table(needs: &mut Needs, name: Name, is_head: bool) -> Linear {
    let (vocab, share) = (needs.sizes.vocab, vocab_share(needs));
    let token = |rank: usize| (rank * share).min(vocab);
    let joined = needs.join(
        [(name, vocab, token(needs.rank)..token(needs.rank + 1))],
        Order::Stacked,
    );
    // Nothing averages out the head's errors.
    let kind =
        (needs.storage.quantize_to).map(|usual| if is_head { BlockType::Q8_0 } else { usual });
    needs.quantizing_to(kind, |needs| {
        needs.input_matrix(joined, needs.sizes.pitch(share), false)
    })
}

/// Which rows a pass through a model's layers has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// Those that the host asks for.
    Step,
    /// The same again, after they have chosen their tokens. A drafter follows its target so.
    Again,
    /// One for each sequence, which makes its next draft.
    Draft,
}

#[derive(Clone, Copy)]
pub(super) struct Embedding {
    pub table: Linear,
    pub scale: f32,
}

impl Embedding {
    /// `gain` is the first norm's, and `parts` is how many sums of squares that expects.
    pub fn emit(self, builder: &mut Builder, reading: Reading, gain: Operand, parts: usize) {
        let residual = builder.residual();
        self.launch(builder, reading, 0, residual, gain, parts);
        builder.start(parts, gain);
    }

    /// Puts in `output` the embedding of the token that is `lead` past each row.
    pub fn launch(
        self,
        builder: &mut Builder,
        reading: Reading,
        lead: u32,
        output: Operand,
        gain: Operand,
        parts: usize,
    ) {
        let kernel = Embed {
            input: builder.input_type(),
            scale: self.scale,
            parts,
            packing: self.table.packing,
            vocab_share: vocab_share(builder.needs),
            groups: builder.needs.groups.len(),
        };
        let first_token = (builder.needs.rank * kernel.vocab_share).min(builder.sizes.vocab);
        let reads_text = reading != Reading::Step || matches!(builder.pass, Pass::Verify { .. });
        let args = embed::Named {
            requests: builder.requests(),
            runs: if reading == Reading::Draft {
                Operand::Runs
            } else {
                Null
            },
            sequences: Operand::Sequences,
            repeats: Number((reading == Reading::Again).into()),
            text: if reads_text { Operand::Text } else { Null },
            text_pitch: Operand::TextPitch,
            lead: Number(lead),
            embedding: self.table.weights,
            first_token: Number(first_token as u32),
            gain,
            frequencies: Operand::Frequencies,
            tables: Operand::Tables(0),
            table_pitch: Operand::TablePitch,
            rows: builder.row_list(0),
            rope: builder.rope(),
            residual: output,
            input: builder.normed(),
            squares: builder.squares_for(0, parts),
        };
        builder.launch(Spec::Embed(kernel), [builder.rows, 1, 1], args);
    }
}
