//! The quantised types, which store a row in blocks of small codes and their scales.
//!
//! A weight is `scale × (level − zero) − offset`. The types differ in the bits of a code, in the level
//! that it stands for, and in how they store the scale and the offset of each group of 32 weights.

use half::f16;

use super::fp8;
use super::grids::GRID_GAIN;

/// The weights that share a scale, or in some types two.
pub(crate) const GROUP: usize = 32;

/// A quantised type. All but the last are GGUF's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(non_camel_case_types, reason = "these are the format's own names")]
pub(crate) enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    MXFP4,
    IQ4_NL,
    IQ4_XS,
    IQ3_S,
    IQ3_XXS,
    FP8,
}

/// What a type's codes stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coding {
    /// Themselves.
    Whole,
    /// [`FLOAT_LEVELS`].
    Float4,
    /// [`CURVE_LEVELS`].
    Curve,
    /// Four weights have a sign each, and share one of 512 points of [`grids`](super::grids).
    LargeGrid,
    /// Or one of 256.
    SmallGrid,
    /// See [`fp8`].
    Float8,
}

/// How a type stores its scales. In the nested ways, 256 weights share one or two f16 steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// An f16 scale for each group.
    Scale,
    /// An f16 scale and an f16 offset for each group.
    ScaleAndOffset,
    /// A power of two for each group.
    PowerOfTwo,
    /// An f32 scale for four groups.
    Wide,
    /// For each group, a small multiple of each of two steps.
    Nested,
    /// For each half of a group, a multiple of each of two steps, in the nibbles of a byte.
    NestedNibbles,
    /// For each group, a signed multiple of one step.
    NestedSigned,
    /// For each half of a group, a signed multiple of one step.
    NestedHalves,
    /// For each group, `2n + 1` steps, where `n` has four bits.
    NestedOdd,
}

/// Twice the values of a four-bit float, plus 12. The sign is the lowest bit, where files have it highest.
pub(crate) const FLOAT_LEVELS: [u8; 16] =
    [12, 12, 13, 11, 14, 10, 15, 9, 16, 8, 18, 6, 20, 4, 24, 0];
/// The values of IQ4_NL and IQ4_XS, plus 128: those of a file's even codes, and then of its odd ones.
pub(crate) const CURVE_LEVELS: [u8; 16] = [
    1, 45, 79, 106, 129, 153, 181, 217, 24, 63, 93, 118, 141, 166, 197, 241,
];

/// A group of any type, taken apart without loss.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Group {
    /// On a grid, the levels.
    pub codes: [u8; GROUP],
    /// The scale and the offset, or what the multiples count.
    pub steps: [f16; 2],
    /// Only in nested types: one for each step, or else for each half.
    pub multiples: [u8; 2],
    /// Only on a grid.
    pub points: [u16; 8],
    /// Only in FP8.
    pub wide_scale: f32,
}

impl Group {
    #[inline(always)]
    pub(super) fn new(codes: [u8; GROUP], steps: [f16; 2], multiples: [u8; 2]) -> Self {
        Self {
            codes,
            steps,
            multiples,
            ..Self::default()
        }
    }
}

impl Scaling {
    #[inline(always)]
    pub(crate) fn has_offsets(self) -> bool {
        matches!(
            self,
            Self::ScaleAndOffset | Self::Nested | Self::NestedNibbles
        )
    }

    #[inline(always)]
    pub(crate) fn is_nested(self) -> bool {
        !matches!(
            self,
            Self::Scale | Self::ScaleAndOffset | Self::PowerOfTwo | Self::Wide
        )
    }
}

impl BlockType {
    /// The bits of a code, its coding, the scaling, and the bytes of a block.
    #[inline(always)]
    fn form(self) -> (usize, Coding, Scaling, usize) {
        match self {
            Self::Q4_0 => (4, Coding::Whole, Scaling::Scale, 18),
            Self::Q4_1 => (4, Coding::Whole, Scaling::ScaleAndOffset, 20),
            Self::Q5_0 => (5, Coding::Whole, Scaling::Scale, 22),
            Self::Q5_1 => (5, Coding::Whole, Scaling::ScaleAndOffset, 24),
            Self::Q8_0 => (8, Coding::Whole, Scaling::Scale, 34),
            Self::Q2_K => (2, Coding::Whole, Scaling::NestedNibbles, 84),
            Self::Q3_K => (3, Coding::Whole, Scaling::NestedHalves, 110),
            Self::Q4_K => (4, Coding::Whole, Scaling::Nested, 144),
            Self::Q5_K => (5, Coding::Whole, Scaling::Nested, 176),
            Self::Q6_K => (6, Coding::Whole, Scaling::NestedHalves, 210),
            Self::MXFP4 => (4, Coding::Float4, Scaling::PowerOfTwo, 17),
            Self::IQ4_NL => (4, Coding::Curve, Scaling::Scale, 18),
            Self::IQ4_XS => (4, Coding::Curve, Scaling::NestedSigned, 136),
            Self::IQ3_S => (3, Coding::LargeGrid, Scaling::NestedOdd, 110),
            Self::IQ3_XXS => (3, Coding::SmallGrid, Scaling::NestedOdd, 98),
            Self::FP8 => (8, Coding::Float8, Scaling::Wide, 132),
        }
    }

    #[inline(always)]
    pub(crate) fn bits(self) -> usize {
        self.form().0
    }

    #[inline(always)]
    pub(crate) fn coding(self) -> Coding {
        self.form().1
    }

    #[inline(always)]
    pub(crate) fn scaling(self) -> Scaling {
        self.form().2
    }

    #[inline(always)]
    pub(crate) fn block_bytes(self) -> usize {
        self.form().3
    }

    /// The weights in a block.
    #[inline(always)]
    pub(crate) fn block_len(self) -> usize {
        match self.scaling() {
            Scaling::Wide => fp8::SIDE,
            scaling if scaling.is_nested() => 8 * GROUP,
            _ => GROUP,
        }
    }

    /// The whole number that a code stands for, plus the [`zero`](Self::zero). Not for FP8.
    #[inline(always)]
    pub(crate) fn level(self, code: u8) -> u8 {
        match self.coding() {
            Coding::Float4 => FLOAT_LEVELS[usize::from(code)],
            Coding::Curve => CURVE_LEVELS[usize::from(code)],
            _ => code,
        }
    }

    /// The level that stands for zero in a type without offsets, and otherwise 0.
    #[inline(always)]
    pub(crate) fn zero(self) -> u8 {
        match self.coding() {
            Coding::Whole if !self.scaling().has_offsets() => 1 << (self.bits() - 1),
            Coding::Whole | Coding::Float8 => 0,
            Coding::Float4 => FLOAT_LEVELS[0],
            Coding::Curve | Coding::LargeGrid | Coding::SmallGrid => 128,
        }
    }

    pub(crate) fn groups_in(self, bytes: &[u8]) -> usize {
        bytes.len() / self.block_bytes() * self.block_len() / GROUP
    }

    /// Up to 32 weights as a group of Q8_0 or Q4_0, rounded as llama.cpp rounds them, or of MXFP4.
    pub(crate) fn quantize(self, values: &[f32]) -> Group {
        debug_assert!(matches!(self, Self::Q8_0 | Self::Q4_0 | Self::MXFP4));
        // A NaN wins, so that it reaches the logits.
        let size = |value: f32| value.abs().to_bits();
        let larger = |a: f32, b: f32| if size(b) > size(a) { b } else { a };
        let extreme = values.iter().copied().fold(0.0, larger);
        let scale = match self {
            Self::Q8_0 => extreme.abs() / 127.0,
            Self::MXFP4 => (extreme.abs() / 12.0).log2().ceil().exp2(),
            _ => extreme / -8.0,
        };
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        let mut codes = [if self == Self::MXFP4 { 0 } else { self.zero() }; GROUP];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = match self {
                Self::Q8_0 => (value * inverse).round() as i8 as u8 ^ 0x80,
                Self::MXFP4 => {
                    let level = value * inverse + f32::from(self.zero());
                    let miss = |code: &u8| size(f32::from(self.level(*code)) - level);
                    (0..16).min_by_key(miss).unwrap_or(0)
                }
                _ => ((value * inverse + 8.5) as u8).min(15),
            };
        }
        Group::new(codes, [f16::from_f32(scale), f16::ZERO], [0; 2])
    }

    /// The weights that a group stands for.
    pub(crate) fn values(self, group: &Group) -> [f32; GROUP] {
        let ([step, offset_step], [a, b]) = (group.steps.map(f16::to_f32), group.multiples);
        let halves = [a, b].map(|own| match self.scaling() {
            Scaling::Scale | Scaling::ScaleAndOffset | Scaling::PowerOfTwo => (step, offset_step),
            Scaling::Nested => (step * f32::from(a), offset_step * f32::from(b)),
            Scaling::NestedHalves | Scaling::NestedSigned => (step * f32::from(own as i8), 0.0),
            Scaling::NestedNibbles => (
                step * f32::from(own & 15),
                offset_step * f32::from(own >> 4),
            ),
            Scaling::NestedOdd => (step * f32::from(2 * own + 1) / GRID_GAIN, 0.0),
            Scaling::Wide => (group.wide_scale, 0.0),
        });
        let number = |code| match self.coding() {
            Coding::Float8 => fp8::value(code),
            _ => f32::from(self.level(code)) - f32::from(self.zero()),
        };
        std::array::from_fn(|i| halves[i / 16].0 * number(group.codes[i]) - halves[i / 16].1)
    }
}
