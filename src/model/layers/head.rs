//! The end of a step: logits, and the token that each row chooses from them.

use super::builder::Builder;
use super::embedding::vocab_share;
use super::launch::Operand::{
    self, Biases, Choices, Counts, Likeliest, Masks, Null, Number, Sequences, Text, TextPitch,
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
    builder.resources.logits = logits;
    builder.logits(head, vocab_share(builder.needs), logits);
    if let Some(cap) = cap {
        let grid = cap::grid(builder.sizes, builder.rows);
        builder.launch(Spec::Cap(cap), grid, cap::Named { logits });
    }
}

/// With `cutoff`, some row has a top-k, a top-p or a min-p.
pub(super) fn emit_choice(builder: &mut Builder, picking: Picking, cutoff: bool) {
    let (rows, logits) = (builder.row_list(0), logits(builder));
    let only_if = |holds: bool, operand| if holds { operand } else { Null };
    let is_scored = !builder.needs.is_draft && picking != Picking::Given;
    let scored = || sample::scored::Named {
        rows,
        sequences: Sequences,
        logits,
        biases: only_if(is_scored, Biases),
        counts: only_if(is_scored, Counts),
        masks: only_if(is_scored && picking != Picking::Draft, Masks),
        text: Text,
        text_pitch: TextPitch,
        picking: Number(picking as u32),
    };
    let mut cutoffs = Null;
    if cutoff {
        cutoffs = builder.shared_words("cutoffs", size_of::<Cutoff>() / 4);
        let args = (scored(), sample::cutoff::Named { cutoffs });
        builder.launch(Spec::Cutoff, [builder.rows, 1, 1], args);
    }
    let blocks = sample::pick_blocks(builder.sizes);
    let args = sample::pick::Named {
        cutoffs,
        choices: Choices,
        maxima: builder.shared_words("maxima", 4 * blocks),
        arrivals: builder.words("arrivals", 1),
    };
    builder.launch(Spec::Pick, [blocks, builder.rows, 1], (scored(), args));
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
