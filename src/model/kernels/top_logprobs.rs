//! `kernels/sampling/top_logprobs.hip`.

use super::sample::{live, row_threads};
use super::source::{KernelSource, Recipe};
use super::{Choice, NONE, Row, Sequence, Sizes};
use crate::cpu::Call;

/// The room that each row has in the kernel's output.
pub(crate) const MOST_LISTED: usize = 20;

super::arguments::arguments! {
    rows: "const Row*",
    sequences: "const Sequence*",
    logits: "const float*",
    choices: "const Choice*",
    likeliest: "Choice*",
}

pub(super) fn source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: row_threads(sizes),
        defines: vec![("MOST_LISTED", MOST_LISTED)],
        ..Recipe::new("top_logprobs", "sampling/top_logprobs.hip", PARAMETERS)
    };
    recipe.build(sizes, move |call| twin(sizes, call))
}

fn twin(sizes: Sizes, call: &Call) {
    let count = call.grid().x as usize;
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, logits, choices, likeliest) = unsafe {
        (
            call.slice::<Row>(AT.rows, count),
            call.slice::<f32>(AT.logits, count * sizes.vocab_pitch),
            call.slice::<Choice>(AT.choices, count),
            call.slice_mut::<Choice>(AT.likeliest, count * MOST_LISTED),
        )
    };
    for (index, row, logits) in live(sizes, rows, logits) {
        let sequences = call.pointer::<Sequence>(AT.sequences);
        // SAFETY: a live row names one of the sequences.
        let wanted = unsafe { sequences.add(row.slot as usize).read() }.top_logprobs as usize;
        if wanted == 0 || choices[index].token == NONE {
            continue;
        }
        let offset = choices[index].logprob - logits[choices[index].token as usize];
        let mut ranked = Vec::from_iter((0u32..).zip(logits));
        let order = |a: &(u32, &f32), b: &(u32, &f32)| b.1.total_cmp(a.1).then(a.0.cmp(&b.0));
        ranked.select_nth_unstable_by(wanted - 1, order);
        ranked[..wanted].sort_unstable_by(order);
        for (rank, &(token, logit)) in ranked[..wanted].iter().enumerate() {
            let logprob = logit + offset;
            likeliest[index * MOST_LISTED + rank] = Choice { token, logprob };
        }
    }
}
