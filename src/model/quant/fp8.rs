//! FP8 weights in E4M3, with one scale for each square of 128 rows and columns.
//!
//! Files hold the codes and the scales as two tensors. A row is handed on as blocks of
//! [`BlockType::FP8`], each of which is an f32 scale and 128 codes.

use std::ops::Range;

use half::f16;

use super::blocks::BlockType;
use super::{DType, Format, Tensor};

/// The side of a square.
pub(crate) const SIDE: usize = 128;
/// How many times too small [`half_bits`] makes a code.
pub(crate) const GAIN: f32 = 256.0;

/// Puts a code's sign, exponent and mantissa where an f16 has its own.
pub(crate) fn half_bits(code: u8) -> u16 {
    u16::from(code & 128) << 8 | u16::from(code & 127) << 7
}

/// What a code other than NaN stands for.
pub(crate) fn value(code: u8) -> f32 {
    f16::from_bits(half_bits(code)).to_f32() * GAIN
}

/// Whether a GPU can apply the scale, which it holds times the [`GAIN`] in an f16.
pub(crate) fn is_usable(scale: f32) -> bool {
    f16::from_f32(scale * GAIN).is_finite()
}

/// The `held` columns of a row that has these `codes` and `scales`. They are f32 if they begin inside
/// a square. A NaN among the codes makes their scale NaN, so that it reaches the logits.
pub(super) fn row(codes: &[u8], scales: &[f32], held: Range<usize>) -> (Format, Vec<u8>) {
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
