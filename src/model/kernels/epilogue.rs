//! `kernels/epilogue.hip`.

use super::arguments::{Parameters, arguments};
use super::number::{Number, swiglu};
use super::rotate::rotate_and_store;
use super::{Product, Row, Sizes, product};
use crate::cpu::Call;

pub(in crate::model) mod plain {
    super::arguments! {
        [after super::product::PARAMETERS]
        output: "float*",
    }
}

pub(in crate::model) mod rotation {
    super::arguments! {
        [after super::product::PARAMETERS]
        turns: "const Pair*",
        queries: "float*",
        cache: "u16*",
    }
}

pub(in crate::model) mod gating {
    super::arguments! {
        [after super::product::PARAMETERS]
        output: "Input::Stored*",
    }
}

pub(in crate::model) mod residual {
    super::arguments! {
        [after super::product::PARAMETERS]
        /// Of the next norm.
        gain: "const float*",
        residual: "float*",
        next_input: "Input::Stored*",
        next_squares: "float*",
    }
}

/// What is done with a product's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::model) enum Epilogue {
    Plain,
    Rotate,
    Gate,
    Residual,
}

impl Epilogue {
    pub(super) fn parameters(self) -> Parameters {
        match self {
            Self::Plain => plain::PARAMETERS,
            Self::Rotate => rotation::PARAMETERS,
            Self::Gate => gating::PARAMETERS,
            Self::Residual => residual::PARAMETERS,
        }
    }
}

/// Stores the outputs `y` of row `index`.
///
/// # Safety
/// The call's arguments are those of `product`, and they cover this row.
pub(super) unsafe fn store<I: Number>(
    product: Product,
    sizes: Sizes,
    call: &Call,
    index: usize,
    row: Row,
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

    let len = y.len();
    match product.epilogue {
        // SAFETY: the caller vouches for the output.
        Epilogue::Plain => unsafe { target(call, plain::AT.output, index, len) }.copy_from_slice(y),
        // SAFETY: the caller vouches for the targets, which are those that this needs.
        Epilogue::Rotate => unsafe { rotate_and_store(sizes, call, &rotation::AT, index, row, y) },
        Epilogue::Gate => {
            // SAFETY: the caller vouches for the output, which has an element for each pair.
            let output = unsafe { target::<I>(call, gating::AT.output, index, len / 2) };
            for (to, [gate, up]) in output.iter_mut().zip(y.as_chunks().0) {
                *to = I::narrow(swiglu(*gate, *up));
            }
        }
        Epilogue::Residual => {
            // SAFETY: the caller vouches for these four distinct buffers.
            let (gain, residual, next_input, next_squares) = unsafe {
                (
                    call.slice::<f32>(residual::AT.gain, len),
                    target::<f32>(call, residual::AT.residual, index, len),
                    target::<I>(call, residual::AT.next_input, index, len),
                    target::<f32>(call, residual::AT.next_squares, index, product.blocks()),
                )
            };
            for n in 0..len {
                residual[n] += y[n];
                next_input[n] = I::narrow(residual[n] * gain[n] / I::HEADROOM);
            }
            for (square, tile) in next_squares
                .iter_mut()
                .zip(residual.chunks(product.tiling.tile))
            {
                *square = tile.iter().map(|x| x * x).sum();
            }
        }
    }
}
