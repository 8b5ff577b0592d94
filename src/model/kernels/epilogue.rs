//! `kernels/epilogue.hip`.

use super::number::Number;
use super::rotary::rotate_and_store;
use super::{Product, Row, Sizes};
use crate::cpu::Call;

/// The position of the first of the arguments that depend on the epilogue.
const TARGETS: usize = 5;

/// What is done with a product's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::model) enum Epilogue {
    Plain,
    Rotate,
    Gate,
    Residual,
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
        unsafe { &mut call.slice_mut(TARGETS + position, (index + 1) * len)[index * len..] }
    }

    let len = y.len();
    match product.epilogue {
        // SAFETY: the caller vouches for the output.
        Epilogue::Plain => unsafe { target(call, 0, index, len) }.copy_from_slice(y),
        // SAFETY: the caller vouches for the targets, which are those that this needs.
        Epilogue::Rotate => unsafe { rotate_and_store(sizes, call, TARGETS, index, row, y) },
        Epilogue::Gate => {
            // SAFETY: the caller vouches for the output, which has an element for each pair.
            let output = unsafe { target::<I>(call, 0, index, len / 2) };
            for (to, [gate, up]) in output.iter_mut().zip(y.as_chunks().0) {
                *to = I::narrow(gate / (1.0 + (-gate).exp()) * up);
            }
        }
        Epilogue::Residual => {
            // SAFETY: the caller vouches for these four distinct buffers.
            let (gain, residual, next_input, next_squares) = unsafe {
                (
                    call.slice::<f32>(TARGETS, len),
                    target::<f32>(call, 1, index, len),
                    target::<I>(call, 2, index, len),
                    target::<f32>(call, 3, index, product.blocks()),
                )
            };
            for n in 0..len {
                residual[n] += y[n];
                next_input[n] = I::narrow(residual[n] * gain[n]);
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
