//! The stored number types on the host.

use bytemuck::Pod;
use half::{bf16, f16};

use super::DType;

/// A stored number type, with the conversions of `Number` in `kernels/common/numbers.hip`.
pub(crate) trait Number: Pod + Send + Sync {
    /// `HEADROOM` of that file.
    const HEADROOM: f32 = 1.0;

    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

impl Number for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    fn narrow(value: f32) -> Self {
        value
    }
}

impl Number for bf16 {
    /// A shift, which vectorises; `to_f32` branches on NaN.
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Number for f16 {
    const HEADROOM: f32 = 16.0;

    /// Moves the bits into an f32 and rebiases the exponent by a product, which vectorises.
    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let magnitude = f32::from_bits((bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23);
        let special = if bits & 0x7c00 == 0x7c00 {
            0xff << 23
        } else {
            0
        };
        f32::from_bits(magnitude.to_bits() | special | (bits & 0x8000) << 16)
    }

    /// What is too large becomes NaN, which unlike an infinity always reaches the logits.
    fn narrow(value: f32) -> Self {
        let rounded = Self::from_f32(value);
        if rounded.is_finite() {
            rounded
        } else {
            Self::NAN
        }
    }
}

/// Evaluates `$body` with `$name` standing for the Rust type of a `DType`.
macro_rules! with_number {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            $crate::model::quant::DType::Bf16 => {
                type $name = half::bf16;
                $body
            }
            $crate::model::quant::DType::F16 => {
                type $name = half::f16;
                $body
            }
            $crate::model::quant::DType::F32 => {
                type $name = f32;
                $body
            }
        }
    };
}
pub(crate) use with_number;

/// The bytes of `values`, rounded to `dtype`.
pub(crate) fn narrowed(dtype: DType, values: impl Iterator<Item = f32>) -> Vec<u8> {
    with_number!(dtype, N => bytemuck::cast_slice(&Vec::from_iter(values.map(N::narrow))).to_vec())
}

/// The elements that `bytes` hold in `dtype`.
pub(crate) fn widened(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    with_number!(dtype, N => {
        let stored = bytemuck::pod_collect_to_vec::<u8, N>(bytes);
        stored.into_iter().map(N::widen).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_f16_cannot_hold_becomes_nan() {
        assert_eq!(f16::narrow(65_520f32.next_down()), f16::MAX);
        for value in [65_520.0, -65_520.0, f32::INFINITY, f32::NAN] {
            assert!(f16::narrow(value).is_nan(), "{value}");
        }
    }

    #[test]
    fn every_f16_widens_exactly() {
        for value in (0..=u16::MAX).map(f16::from_bits) {
            let (ours, exact) = (value.widen(), value.to_f32());
            assert!(ours.to_bits() == exact.to_bits() || (ours.is_nan() && exact.is_nan()));
        }
    }
}
