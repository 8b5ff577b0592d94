//! `kernels/rowwise/gather.hip`.

use bytemuck::Zeroable;

use super::arguments::arguments;
use super::source::{KernelSource, Recipe};
use super::{NONE, Row, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};

arguments! {
    sampled: "const u32*",
    from_rows: "const Row*",
    from_residual: "const float*",
    from_inner: "const Number<FROM_TYPE>::Stored*",
    rows: "Row*",
    residual: "float*",
    inner: "Input::Stored*",
}

/// Copies rows of the residual, and of what the last product of a block is about to read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gather {
    pub from: DType,
    pub to: DType,
    pub inner_pitch: usize,
}

impl Gather {
    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let recipe = Recipe {
            threads: 1024,
            input: self.to,
            defines: vec![
                ("FROM_TYPE", self.from as usize),
                ("INNER_PITCH", self.inner_pitch),
            ],
            // The others read this kernel's rows before they wait, so it must have ended by then.
            overlap: false,
            ..Recipe::new("gather", "rowwise/gather.hip", PARAMETERS)
        };
        let (hidden, width) = (sizes.hidden_pitch, self.inner_pitch);
        recipe.build(sizes, move |call| {
            with_number!(self.from, F => with_number!(self.to, I => twin::<F, I>(hidden, width, call)))
        })
    }
}

fn twin<F: Number, I: Number>(hidden: usize, width: usize, call: &Call) {
    let count = call.grid().x as usize;
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (sampled, rows, residual, inner) = unsafe {
        (
            call.slice::<u32>(AT.sampled, count),
            call.slice_mut::<Row>(AT.rows, count),
            call.slice_mut::<f32>(AT.residual, count * hidden),
            call.slice_mut::<I>(AT.inner, count * width),
        )
    };
    rows.fill(Row::zeroed());
    for (index, &from) in sampled.iter().enumerate().filter(|it| *it.1 != NONE) {
        let from = from as usize;
        // SAFETY: each entry of `sampled` is a row of these three buffers.
        let (row, its_residual, its_inner) = unsafe {
            (
                call.slice::<Row>(AT.from_rows, from + 1)[from],
                &call.slice::<f32>(AT.from_residual, (from + 1) * hidden)[from * hidden..],
                &call.slice::<F>(AT.from_inner, (from + 1) * width)[from * width..],
            )
        };
        rows[index] = row;
        residual[index * hidden..][..hidden].copy_from_slice(its_residual);
        for (to, x) in inner[index * width..].iter_mut().zip(its_inner) {
            *to = I::narrow(x.widen());
        }
    }
}
