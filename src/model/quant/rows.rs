//! The rows of a matrix, in any of the ways that files arrange them.

use std::borrow::Cow;
use std::ops::Range;

use super::blocks::{BlockType, GROUP};
use super::fp8::SIDE;
use super::{DType, Format, Tensor};

#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub tensor: Tensor<'a>,
    /// Which of the tensor's rows is the first, and how far apart they are.
    pub first: usize,
    pub step: usize,
    pub arrangement: Arrangement<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Arrangement<'a> {
    RowMajor,
    Transposed,
    /// MXFP4 as safetensors hold it: the tensor has the codes in order, and these are the scales.
    ScalesApart(&'a [u8]),
    /// FP8: the tensor has the codes in order, and these are the scales of its squares.
    ScaledSquares(Tensor<'a>),
}

impl<'a> From<Tensor<'a>> for Rows<'a> {
    fn from(tensor: Tensor<'a>) -> Self {
        Self {
            tensor,
            first: 0,
            step: 1,
            arrangement: Arrangement::RowMajor,
        }
    }
}

impl<'a> Rows<'a> {
    /// The `held` columns of a row. They are in the tensor's format, unless they cut a square of FP8.
    pub fn row(self, index: usize, columns: usize, held: Range<usize>) -> (Format, Cow<'a, [u8]>) {
        let (Tensor { format, bytes }, row) = (self.tensor, self.first + index * self.step);
        let part = format.bytes(held.start)..format.bytes(held.end);
        let bytes = match self.arrangement {
            Arrangement::RowMajor => self.tensor.row(row, columns).bytes[part].into(),
            Arrangement::Transposed => {
                let size = format.bytes(1);
                let lines = bytes.chunks(bytes.len() / columns);
                let elements = lines.flat_map(|line| &line[row * size..][..size]);
                elements
                    .skip(part.start)
                    .take(part.len())
                    .copied()
                    .collect()
            }
            Arrangement::ScalesApart(scales) => {
                let groups = columns / GROUP;
                let mut blocks =
                    Vec::with_capacity(Format::Blocks(BlockType::MXFP4).bytes(columns));
                let codes = bytes.as_chunks::<16>().0;
                for (scale, codes) in scales.iter().zip(codes).skip(row * groups).take(groups) {
                    let code = |i: usize| codes[i / 2] >> (i % 2 * 4) & 15;
                    blocks.push(*scale);
                    blocks.extend((0..16).map(|i| code(i) | code(i + 16) << 4));
                }
                blocks[part].to_vec().into()
            }
            Arrangement::ScaledSquares(scales) => {
                let scales = scales.row(row / SIDE, columns.div_ceil(SIDE));
                let (format, bytes) = fp8_row(&bytes[row * columns..], &scales.to_f32(), held);
                return (format, bytes.into());
            }
        };
        (format, bytes)
    }

    /// The elements of a vector.
    pub fn to_f32(self) -> Vec<f32> {
        let all = self.tensor.to_f32().into_iter();
        all.skip(self.first).step_by(self.step).collect()
    }

    /// The bytes of the file that it reads from.
    pub fn stored(self) -> [&'a [u8]; 2] {
        match self.arrangement {
            Arrangement::ScalesApart(scales) => [self.tensor.bytes, scales],
            Arrangement::ScaledSquares(scales) => [self.tensor.bytes, scales.bytes],
            _ => [self.tensor.bytes, &[]],
        }
    }
}

/// The `held` columns of a row, as blocks of an f32 scale and 128 codes. They are f32 if they begin inside
/// a square. A NaN among the codes makes their scale NaN, so that it reaches the logits.
fn fp8_row(codes: &[u8], scales: &[f32], held: Range<usize>) -> (Format, Vec<u8>) {
    let (format, first) = (Format::Blocks(BlockType::FP8), held.start / SIDE);
    let mut blocks = Vec::with_capacity(format.bytes(held.len() + 2 * SIDE));
    for (codes, scale) in codes[first * SIDE..held.end]
        .chunks(SIDE)
        .zip(&scales[first..])
    {
        let has_nan = codes.iter().map(|code| code & 127).max() == Some(127);
        blocks.extend(if has_nan { f32::NAN } else { *scale }.to_le_bytes());
        blocks.extend(codes);
        blocks.resize(blocks.len() + SIDE - codes.len(), 0);
    }
    if held.start.is_multiple_of(SIDE) {
        return (format, blocks);
    }
    let bytes = &blocks;
    let values = &Tensor { format, bytes }.to_f32()[held.start % SIDE..][..held.len()];
    (
        Format::Plain(DType::F32),
        bytemuck::cast_slice(values).into(),
    )
}
