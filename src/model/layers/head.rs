//! The end of a step: logits, and the token that each row chooses from them.

use super::builder::Builder;
use super::embedding::vocab_share;
use super::launch::Operand::{
    self, Choices, Counts, Likeliest, Null, Number, Sequences, Text, TextPitch,
};
use super::needs::Linear;
use super::weights::Name;
use crate::model::kernels::{Cutoff, Picking, Spec, cap, sample, top_logprobs};

pub(super) const NORM: Name = Name("model.norm", "output_norm");
pub(crate) const TABLE: Name = Name("lm_head", "output");

fn logits(builder: &mut Builder) -> Operand {
    builder.shared_words("logits", builder.sizes.vocab_pitch)
}

pub(super) fn emit_logits(builder: &mut Builder, head: Linear, cap: Option<f32>) {
    let logits = logits(builder);
    builder.logits(head, vocab_share(builder.needs), logits);
    if let Some(cap) = cap {
        let grid = cap::grid(builder.sizes, builder.rows);
        builder.launch(Spec::Cap(cap), grid, cap::Named { logits });
    }
}

/// With `cutoff`, some row has a top-k, a top-p or a min-p.
pub(super) fn emit_choice(builder: &mut Builder, picking: Picking, cutoff: bool) {
    let (rows, logits) = (builder.row_list(0), logits(builder));
    let mut cutoffs = Null;
    if cutoff {
        cutoffs = builder.shared_words("cutoffs", size_of::<Cutoff>() / 4);
        let args = sample::cutoff::Named {
            rows,
            sequences: Sequences,
            logits,
            counts: Counts,
            text: if picking == Picking::Next { Null } else { Text },
            text_pitch: TextPitch,
            cutoffs,
        };
        builder.launch(Spec::Cutoff, [builder.rows, 1, 1], args);
    }
    let blocks = sample::pick_blocks(builder.sizes);
    let args = sample::pick::Named {
        rows,
        logits,
        cutoffs,
        sequences: Sequences,
        counts: if builder.needs.is_draft { Null } else { Counts },
        text: Text,
        text_pitch: TextPitch,
        picking: Number(picking as u32),
        choices: Choices,
        maxima: builder.shared_words("maxima", 4 * blocks),
        arrivals: builder.words("arrivals", 1),
    };
    builder.launch(Spec::Pick, [blocks, builder.rows, 1], args);
}

/// Lists the likeliest tokens of the rows that have just chosen.
pub(super) fn emit_top_logprobs(builder: &mut Builder) {
    let args = top_logprobs::Named {
        rows: builder.row_list(0),
        sequences: Sequences,
        logits: logits(builder),
        choices: Choices,
        likeliest: Likeliest,
    };
    builder.launch(Spec::TopLogprobs, [builder.rows, 1, 1], args);
}
