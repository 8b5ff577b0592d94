//! `kernels/drafts/accept.hip`.

use super::source::{KernelSource, Recipe};
use super::{Choice, NONE, RowRequest, Sequence, Sizes, Tile};
use crate::cpu::Call;

/// What `forced_mean` is for one token a round.
pub(crate) const FORCED_UNIT: usize = 1 << 16;

super::arguments::arguments! {
    /// The rows of each sequence.
    runs: "const Tile*",
    requests: "const RowRequest*",
    sequences: "Sequence*",
    text: "u32*",
    text_pitch: "u32",
    counts: "u32*",
    choices: "Choice*",
    /// Unless it is 0, rounds yield this much on average, whatever the drafts are.
    forced_mean: "u32",
}

pub(super) fn source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: 64,
        defines: vec![("FORCED_UNIT", FORCED_UNIT)],
        ..Recipe::new("accept", "drafts/accept.hip", PARAMETERS)
    };
    recipe.build(sizes, move |call| twin(sizes.vocab_pitch, call))
}

fn twin(vocab_pitch: usize, call: &Call) {
    // SAFETY: there is a run for each block.
    let runs = unsafe { call.slice::<Tile>(AT.runs, call.grid().x as usize) };
    let [pitch, mean] = [AT.text_pitch, AT.forced_mean].map(|it| call.value::<u32>(it) as usize);
    for run in runs.iter().filter(|it| it.count > 0) {
        let (first, count) = (run.first as usize, run.count as usize);
        // SAFETY: a run's rows have requests and choices, and name a sequence that has a text and
        // counts. Nothing else borrows any of those.
        let (sequence, text, counts, choices) = unsafe {
            let slot = call.slice::<RowRequest>(AT.requests, first + 1)[first].slot as usize;
            (
                &mut call.slice_mut::<Sequence>(AT.sequences, slot + 1)[slot],
                &mut call.slice_mut::<u32>(AT.text, (slot + 1) * pitch)[slot * pitch..],
                &mut call.slice_mut::<u32>(AT.counts, (slot + 1) * vocab_pitch)
                    [slot * vocab_pitch..],
                &mut call.slice_mut::<Choice>(AT.choices, first + count)[first..],
            )
        };
        let start = sequence.position as usize;
        let next = &mut text[start + 1..][..count];
        let yielded = match mean {
            _ if sequence.is_masked != 0 => 1,
            0 => {
                let is_refused = |row: &usize| choices[row - 1].token != next[row - 1];
                (1..count).find(is_refused).unwrap_or(count)
            }
            _ => count.min(((start + 1) * FORCED_UNIT).div_ceil(mean) * mean / FORCED_UNIT - start),
        };
        for (to, choice) in next.iter_mut().zip(&choices[..yielded]) {
            *to = choice.token;
            counts[choice.token as usize] += u32::from(sequence.has_penalties());
        }
        choices[yielded..].iter_mut().for_each(|it| it.token = NONE);
        sequence.advance(start as u32, yielded as u32, next[yielded - 1]);
    }
}
