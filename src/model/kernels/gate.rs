//! `kernels/gate.hip`.

use super::arguments::arguments;
use super::number::{Number, swiglu, with_number};
use super::source::{KernelSource, Recipe, hip};
use super::{Row, Sizes};
use crate::cpu::Call;
use crate::model::checkpoint::DType;

const PAIRS_PER_BLOCK: usize = 256 * 8;

arguments! {
    rows: "const Row*",
    pairs: "const Input::Stored*",
    output: "Input::Stored*",
}

pub(in crate::model) fn grid(sizes: Sizes, rows: usize) -> [usize; 3] {
    [sizes.mlp_pitch.div_ceil(PAIRS_PER_BLOCK), rows, 1]
}

pub(super) fn source(sizes: Sizes, input: DType) -> KernelSource {
    let recipe = Recipe {
        input,
        defines: vec![("MLP_PITCH", sizes.mlp_pitch)],
        ..Recipe::new("gate", hip!("gate"), PARAMETERS)
    };
    recipe.build(
        sizes,
        move |call| with_number!(input, I => twin::<I>(sizes, call)),
    )
}

fn twin<I: Number>(sizes: Sizes, call: &Call) {
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (pairs, output) = unsafe {
        let len = Row::live(call.slice(AT.rows, call.grid().y as usize)).len() * sizes.mlp_pitch;
        (
            call.slice::<[I; 2]>(AT.pairs, len),
            call.slice_mut::<I>(AT.output, len),
        )
    };
    for (to, [gate, up]) in output.iter_mut().zip(pairs) {
        *to = I::narrow(swiglu(gate.widen(), up.widen()));
    }
}
