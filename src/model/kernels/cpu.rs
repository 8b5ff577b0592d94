//! A twin's weight matrix, whether plain or quantised, and its fast products.

mod blocked;
mod packed;
mod strip;

use std::ops::Range;

use self::packed::Packed;
use super::Sizes;
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, widened, with_number};
use crate::model::quant::packing::Packing;

pub(super) enum Matrix<'a> {
    Plain {
        dtype: DType,
        columns: usize,
        bytes: &'a [u8],
    },
    Packed(Packed<'a>),
}

impl<'a> Matrix<'a> {
    /// Matrix number `index` of the call's argument at `position`.
    ///
    /// # Safety
    /// That has so many matrices of this shape and packing, which nothing writes.
    pub unsafe fn of(
        call: &'a Call,
        position: usize,
        index: usize,
        sizes: Sizes,
        packing: Option<Packing>,
        shape: [usize; 2],
    ) -> Self {
        let len = sizes.matrix_bytes(packing, shape);
        // SAFETY: the caller vouches for the buffer.
        let bytes = &unsafe { call.slice(position, (index + 1) * len) }[index * len..];
        match packing {
            Some(packing) => Self::Packed(Packed {
                packing,
                shape,
                bytes,
            }),
            None => Self::Plain {
                dtype: sizes.weight_type,
                columns: shape[1],
                bytes,
            },
        }
    }

    pub fn row(&self, index: usize) -> Vec<f32> {
        match *self {
            Self::Packed(ref packed) => packed.row(index),
            Self::Plain {
                dtype,
                columns,
                bytes,
            } => widened(
                dtype,
                &bytes[index * columns * dtype.bytes()..][..columns * dtype.bytes()],
            ),
        }
    }

    /// The products of some of its columns with rows of that many inputs, as `[output][row]`.
    pub fn multiply<'i, I: Number>(
        &self,
        range: Range<usize>,
        input: impl Iterator<Item = &'i [I]>,
    ) -> Vec<f32> {
        match *self {
            Self::Packed(ref packed) => packed.multiply(range, input),
            Self::Plain {
                dtype,
                columns,
                bytes,
            } => with_number!(dtype, W => {
                let rows = bytemuck::cast_slice::<u8, W>(bytes).chunks(columns);
                blocked::multiply(&Vec::from_iter(rows.map(|it| &it[range.clone()])), input)
            }),
        }
    }
}

#[cfg(test)]
mod tests;

pub(super) fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}
