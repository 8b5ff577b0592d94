//! FP8 weights in E4M3, with one scale for each square of 128 rows and columns.

use half::f16;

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
