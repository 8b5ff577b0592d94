//! `kernels/sampling/cap.hip`.

use super::Sizes;
use super::arguments::arguments;
use super::source::{KernelSource, Recipe, float};

const THREADS: usize = 512;

arguments! {
    logits: "float*",
}

pub(crate) fn grid(sizes: Sizes, rows: usize) -> [usize; 3] {
    [sizes.vocab.div_ceil(THREADS), rows, 1]
}

pub(super) fn source(cap: f32, sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: THREADS,
        macros: vec![("CAP", float(cap))],
        ..Recipe::new("cap", "sampling/cap.hip", PARAMETERS)
    };
    recipe.build(sizes, move |call| {
        let len = call.grid().y as usize * sizes.vocab_pitch;
        // SAFETY: the launch passes the logits of its rows.
        let rows = unsafe { call.slice_mut::<f32>(AT.logits, len) }.chunks_mut(sizes.vocab_pitch);
        let logits = rows.flat_map(|row| &mut row[..sizes.vocab]);
        (logits.filter(|it| it.is_finite())).for_each(|it| *it = (*it / cap).tanh() * cap);
    })
}
