//! `kernels/gather.hip`.

use bytemuck::Zeroable;

use super::arguments::arguments;
use super::number::{Number, with_number};
use super::source::{KernelSource, Recipe, hip};
use super::{NONE, Row, Sizes};
use crate::cpu::Call;
use crate::model::checkpoint::DType;

arguments! {
    sampled: "const u32*",
    from_rows: "const Row*",
    from_residual: "const float*",
    from_attended: "const Number<FROM_TYPE>::Stored*",
    rows: "Row*",
    residual: "float*",
    attended: "Input::Stored*",
}

pub(super) fn source(sizes: Sizes, from: DType, to: DType) -> KernelSource {
    let recipe = Recipe {
        threads: 1024,
        input: to,
        defines: vec![("FROM_TYPE", from as usize)],
        // The others read this kernel's rows before they wait, so it must have ended by then.
        overlap: false,
        ..Recipe::new("gather", hip!("gather"), PARAMETERS)
    };
    recipe.build(
        sizes,
        move |call| with_number!(from, F => with_number!(to, I => twin::<F, I>(sizes, call))),
    )
}

fn twin<F: Number, I: Number>(sizes: Sizes, call: &Call) {
    let count = call.grid().x as usize;
    let (hidden, width) = (sizes.hidden_pitch, sizes.attended_pitch);
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (sampled, rows, residual, attended) = unsafe {
        (
            call.slice::<u32>(AT.sampled, count),
            call.slice_mut::<Row>(AT.rows, count),
            call.slice_mut::<f32>(AT.residual, count * hidden),
            call.slice_mut::<I>(AT.attended, count * width),
        )
    };
    rows.fill(Row::zeroed());
    for (index, &from) in sampled.iter().enumerate().filter(|it| *it.1 != NONE) {
        let from = from as usize;
        // SAFETY: each entry of `sampled` is a row of these three buffers.
        let (row, its_residual, its_attended) = unsafe {
            (
                call.slice::<Row>(AT.from_rows, from + 1)[from],
                &call.slice::<f32>(AT.from_residual, (from + 1) * hidden)[from * hidden..],
                &call.slice::<F>(AT.from_attended, (from + 1) * width)[from * width..],
            )
        };
        rows[index] = row;
        residual[index * hidden..][..hidden].copy_from_slice(its_residual);
        for (to, x) in attended[index * width..].iter_mut().zip(its_attended) {
            *to = I::narrow(x.widen());
        }
    }
}
