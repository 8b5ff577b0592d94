//! `kernels/linear/epilogue.hip`.

use super::arguments::{Parameters, arguments};
use super::gate::Activation;
use super::rotate::{Rotation, rotate_and_store};
use super::work::WorkRow;
use super::{Row, Sizes};
use crate::cpu::Call;
use crate::model::quant::number::Number;

// Those of every fused product. Its epilogue's own follow them.
arguments! {
    weights: "const Weight::Stored*",
    /// Null without a bias.
    bias: "const float*",
    rows: "const Row*",
    input: "const Input::Stored*",
    /// Null without a norm.
    squares: "const float*",
    /// Null unless `route` has sorted the rows, as are the members.
    tiles: "const ExpertTile*",
    members: "const Member*",
    /// Null unless the product chooses experts for itself, as are the rest.
    logits: "const float*",
    expert_scales: "const float*",
    reads: "ExpertReads*",
}

pub(crate) mod plain {
    super::arguments! {
        [after super::PARAMETERS]
        output: "float*",
    }
}

pub(crate) mod rotation {
    super::arguments! {
        [after super::PARAMETERS]
        rope: "const Pair*",
        queries: "float*",
        cache: "u16*",
    }
}

pub(crate) mod gating {
    super::arguments! {
        [after super::PARAMETERS]
        output: "Input::Stored*",
    }
}

pub(crate) mod residual {
    super::arguments! {
        [after super::PARAMETERS]
        /// Of the next norm.
        gain: "const float*",
        residual: "float*",
        next_input: "Input::Stored*",
        next_squares: "float*",
    }
}

/// What is done with a product's result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Epilogue {
    Plain,
    /// Adds to what `Plain` would overwrite.
    Add,
    Rotate(Rotation),
    Gate(Activation),
    /// With what the product is multiplied by.
    Residual(f32),
}

impl Epilogue {
    /// The macro that selects it, and its parameters.
    pub(super) fn declaration(self) -> (&'static str, Parameters) {
        match self {
            Self::Plain => ("PLAIN", plain::PARAMETERS),
            Self::Add => ("ADD", plain::PARAMETERS),
            Self::Rotate(_) => ("ROTATE", rotation::PARAMETERS),
            Self::Gate(_) => ("GATE", gating::PARAMETERS),
            Self::Residual(_) => ("RESIDUAL", residual::PARAMETERS),
        }
    }
}

/// Stores the outputs `y` of a row, of which each block makes `tile`.
///
/// # Safety
/// The call's arguments are those of `epilogue`, and they cover this row.
pub(super) unsafe fn store<I: Number>(
    epilogue: Epilogue,
    tile: usize,
    sizes: Sizes,
    call: &Call,
    row: WorkRow,
    y: &[f32],
) {
    /// # Safety
    /// The target at `position` has rows of `len` elements, and only this slice reaches row `index`.
    #[expect(clippy::mut_from_ref, reason = "the memory is the buffer's")]
    unsafe fn target<N: Number>(
        call: &Call,
        position: usize,
        index: usize,
        len: usize,
    ) -> &mut [N] {
        // SAFETY: the caller vouches for the buffer.
        unsafe { &mut call.slice_mut(position, (index + 1) * len)[index * len..] }
    }

    let (len, index) = (y.len(), row.output);
    match epilogue {
        // SAFETY: the caller vouches for the output.
        Epilogue::Plain => unsafe { target(call, plain::AT.output, index, len) }.copy_from_slice(y),
        Epilogue::Add => {
            // SAFETY: the caller vouches for the output.
            let output = unsafe { target::<f32>(call, plain::AT.output, index, len) };
            output.iter_mut().zip(y).for_each(|(to, y)| *to += y);
        }
        Epilogue::Rotate(it) => {
            let at = [rotation::AT.rope, rotation::AT.queries, rotation::AT.cache];
            // SAFETY: the caller vouches for the rows and the targets, which are those that this needs.
            unsafe {
                let row = call.slice::<Row>(AT.rows, index + 1)[index];
                rotate_and_store(it, sizes, call, at, index, row, y);
            }
        }
        Epilogue::Gate(activation) => {
            // SAFETY: the caller vouches for the output, which has an element for each pair.
            let output = unsafe { target::<I>(call, gating::AT.output, index, len / 2) };
            for (to, [gate, up]) in output.iter_mut().zip(y.as_chunks().0) {
                *to = I::narrow(activation.glu(*gate, *up) * row.weight);
            }
        }
        Epilogue::Residual(scale) => {
            // SAFETY: the caller vouches for these four distinct buffers.
            let (gain, residual, next_input, next_squares) = unsafe {
                (
                    call.slice::<f32>(residual::AT.gain, len),
                    target::<f32>(call, residual::AT.residual, index, len),
                    target::<I>(call, residual::AT.next_input, index, len),
                    target::<f32>(call, residual::AT.next_squares, index, len / tile),
                )
            };
            for n in 0..len {
                residual[n] += y[n] * scale;
                next_input[n] = I::narrow(residual[n] * gain[n] / I::HEADROOM);
            }
            for (square, tile) in next_squares.iter_mut().zip(residual.chunks(tile)) {
                *square = tile.iter().map(|x| x * x).sum();
            }
        }
    }
}
