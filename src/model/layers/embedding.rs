//! The start of a step: its rows, their ropes, and their tokens' embeddings. A rank has a slice of
//! the vocabulary.

use super::builder::Builder;
use super::launch::Operand;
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

/// `gain` is the first norm's, and `parts` is how many sums of squares that expects.
pub(super) fn emit(builder: &mut Builder, table: Linear, scale: f32, gain: Operand, parts: usize) {
    let kernel = Embed {
        input: builder.input_type(),
        scale,
        parts,
        packing: table.packing,
        vocab_share: vocab_share(builder.needs),
        groups: builder.needs.groups.len(),
    };
    let first_token = (builder.needs.rank * kernel.vocab_share).min(builder.sizes.vocab);
    let args = embed::Named {
        requests: builder.requests(),
        sequences: Operand::Sequences,
        embedding: table.weights,
        first_token: Operand::Number(first_token as u32),
        gain,
        frequencies: Operand::Frequencies,
        tables: Operand::Tables(0),
        table_pitch: Operand::TablePitch,
        rows: builder.row_list(0),
        rope: builder.rope(),
        residual: builder.residual(),
        input: builder.normed(),
        squares: builder.squares_for(0, parts),
    };
    builder.launch(Spec::Embed(kernel), [builder.rows, 1, 1], args);
    builder.start(parts, gain);
}
