//! The kernels at the two ends of a round, which take a block for each of up to `batch` sequences.

use super::builder::Builder;
use super::launch::Operand::{
    Choices, Counts, DecodeRequests, Number, Runs, Sequences, Text, TextPitch,
};
use crate::model::kernels::accept::{self, FORCED_UNIT};
use crate::model::kernels::{Spec, ngram};

pub(super) fn emit_ngram(builder: &mut Builder, batch: usize) {
    let args = ngram::Named {
        runs: Runs,
        requests: DecodeRequests,
        sequences: Sequences,
        text: Text,
        text_pitch: TextPitch,
    };
    builder.launch(Spec::Ngram, [batch, 1, 1], args);
}

/// With a `forced_mean`, rounds yield that many tokens on average.
pub(super) fn emit_accept(builder: &mut Builder, batch: usize, forced_mean: Option<f32>) {
    let args = accept::Named {
        runs: Runs,
        requests: DecodeRequests,
        sequences: Sequences,
        text: Text,
        text_pitch: TextPitch,
        counts: Counts,
        choices: Choices,
        forced_mean: Number(forced_mean.map_or(0, |it| (it * FORCED_UNIT as f32) as u32)),
    };
    builder.launch(Spec::Accept, [batch, 1, 1], args);
}
