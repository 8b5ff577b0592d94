//! `kernels/drafts/ngram.hip`.

use super::source::{KernelSource, Recipe};
use super::{RowRequest, Sequence, Sizes, Tile};
use crate::cpu::Call;

/// Matches of this length are all as good.
const LONGEST: usize = 32;

super::arguments::arguments! {
    /// The rows of each sequence.
    runs: "const Tile*",
    requests: "const RowRequest*",
    sequences: "const Sequence*",
    text: "u32*",
    text_pitch: "u32",
}

pub(super) fn source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: 1024,
        defines: vec![("LONGEST", LONGEST)],
        // It opens a step.
        overlap: false,
        ..Recipe::new("ngram", "drafts/ngram.hip", PARAMETERS)
    };
    recipe.build(sizes, twin)
}

fn twin(call: &Call) {
    // SAFETY: there is a run for each block.
    let runs = unsafe { call.slice::<Tile>(AT.runs, call.grid().x as usize) };
    let pitch = call.value::<u32>(AT.text_pitch) as usize;
    for run in runs.iter().filter(|it| it.count > 0) {
        // SAFETY: a run's rows have requests, which name a sequence. Nothing else borrows its text.
        let (position, text) = unsafe {
            let request = call.pointer::<RowRequest>(AT.requests);
            let slot = request.add(run.first as usize).read().slot as usize;
            let sequence = call.pointer::<Sequence>(AT.sequences).add(slot).read();
            let text = call.slice_mut::<u32>(AT.text, (slot + 1) * pitch);
            (sequence.position as usize, &mut text[slot * pitch..])
        };
        let back_from = |end: usize| text[..=end].iter().rev().take(LONGEST);
        let length = |&end: &usize| {
            let pairs = back_from(end).zip(back_from(position));
            pairs.take_while(|(a, b)| a == b).count()
        };
        let period = position - (0..position).max_by_key(length).unwrap_or(0);
        for at in position + 1..position + run.count as usize {
            text[at] = text[at - period];
        }
    }
}
