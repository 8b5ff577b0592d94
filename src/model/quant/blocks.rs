//! GGUF's quantised types, which store a row in blocks of small whole numbers and their scales.
//!
//! A weight is `scale × (code − zero) − offset`. The types differ in the bits of a code, and in how
//! they store the scale and the offset of each group of 32 weights.

use half::f16;

/// The weights that share a scale, or in Q6_K two.
pub(crate) const GROUP: usize = 32;

/// A quantised type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(non_camel_case_types, reason = "these are the format's own names")]
pub(crate) enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
    MXFP4,
}

/// How a type stores its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// An f16 scale for each group.
    Scale,
    /// An f16 scale and an f16 offset for each group.
    ScaleAndOffset,
    /// For each group, a small multiple of each of two f16 steps, which 256 weights share.
    Nested,
    /// For each half of a group, a signed multiple of one f16 step, which 256 weights share.
    NestedHalves,
    /// A power of two for each group, whose codes stand for [`FLOAT_LEVELS`].
    FloatCodes,
}

/// Twice the values of a four-bit float, plus 12. The sign is the lowest bit, where files have it highest.
pub(crate) const FLOAT_LEVELS: [u8; 16] =
    [12, 12, 13, 11, 14, 10, 15, 9, 16, 8, 18, 6, 20, 4, 24, 0];

/// A group of any type, taken apart without loss.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Group {
    pub codes: [u8; GROUP],
    /// The scale and the offset, or what the multiples count.
    pub steps: [f16; 2],
    /// Only in nested types.
    pub multiples: [u8; 2],
}

impl BlockType {
    #[inline(always)]
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K | Self::MXFP4 => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K => 5,
            Self::Q6_K => 6,
            Self::Q8_0 => 8,
        }
    }

    #[inline(always)]
    pub(crate) fn scaling(self) -> Scaling {
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => Scaling::Scale,
            Self::Q4_1 | Self::Q5_1 => Scaling::ScaleAndOffset,
            Self::Q4_K | Self::Q5_K => Scaling::Nested,
            Self::Q6_K => Scaling::NestedHalves,
            Self::MXFP4 => Scaling::FloatCodes,
        }
    }

    /// The weights in a block.
    #[inline(always)]
    pub(crate) fn block_len(self) -> usize {
        match self.scaling() {
            Scaling::Scale | Scaling::ScaleAndOffset | Scaling::FloatCodes => GROUP,
            Scaling::Nested | Scaling::NestedHalves => 8 * GROUP,
        }
    }

    #[inline(always)]
    pub(crate) fn block_bytes(self) -> usize {
        let scales = match self.scaling() {
            Scaling::FloatCodes => 1,
            Scaling::Scale => 2,
            Scaling::ScaleAndOffset => 4,
            Scaling::Nested => 16,
            Scaling::NestedHalves => 18,
        };
        self.block_len() * self.bits() / 8 + scales
    }

    /// The whole number that a code stands for, plus the [`zero`](Self::zero).
    #[inline(always)]
    pub(crate) fn level(self, code: u8) -> u8 {
        match self {
            Self::MXFP4 => FLOAT_LEVELS[usize::from(code)],
            _ => code,
        }
    }

    /// The level that stands for zero in a type without offsets, and otherwise 0.
    #[inline(always)]
    pub(crate) fn zero(self) -> u8 {
        match self.scaling() {
            Scaling::Scale | Scaling::NestedHalves => 1 << (self.bits() - 1),
            Scaling::FloatCodes => FLOAT_LEVELS[0],
            Scaling::ScaleAndOffset | Scaling::Nested => 0,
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
        Group {
            codes,
            steps: [f16::from_f32(scale), f16::ZERO],
            multiples: [0; 2],
        }
    }

    /// Group number `index` of the blocks in `bytes`.
    #[inline]
    pub(crate) fn group(self, bytes: &[u8], index: usize) -> Group {
        let groups = self.block_len() / GROUP;
        let block = &bytes[index / groups * self.block_bytes()..][..self.block_bytes()];
        match self.scaling() {
            Scaling::Scale | Scaling::ScaleAndOffset => self.whole_block(block),
            Scaling::FloatCodes => float_codes(block),
            Scaling::Nested => self.nested(block, index % groups),
            Scaling::NestedHalves => nested_halves(block, index % groups),
        }
    }

    /// The weights that a group stands for.
    pub(crate) fn values(self, group: &Group) -> [f32; GROUP] {
        let ([step, offset_step], [a, b]) = (group.steps.map(f16::to_f32), group.multiples);
        let (scales, offset) = match self.scaling() {
            Scaling::Scale | Scaling::ScaleAndOffset | Scaling::FloatCodes => {
                ([step; 2], offset_step)
            }
            Scaling::Nested => ([step * f32::from(a); 2], offset_step * f32::from(b)),
            Scaling::NestedHalves => ([a, b].map(|it| step * f32::from(it as i8)), 0.0),
        };
        let zero = f32::from(self.zero());
        std::array::from_fn(|i| {
            scales[i / 16] * (f32::from(self.level(group.codes[i])) - zero) - offset
        })
    }

    /// The scale, perhaps a minimum, perhaps each code's fifth bit, and then the codes.
    fn whole_block(self, block: &[u8]) -> Group {
        let mut group = Group::default();
        group.steps[0] = half_at(block, 0);
        if self.scaling() == Scaling::ScaleAndOffset {
            group.steps[1] = -half_at(block, 2);
        }
        if self == Self::Q8_0 {
            group.codes = bytes_at(block, 2).map(|signed: u8| signed ^ 0x80);
            return group;
        }
        let nibbles: [u8; 16] = bytes_at(block, block.len() - 16);
        for (i, byte) in nibbles.into_iter().enumerate() {
            (group.codes[i], group.codes[i + 16]) = (byte & 15, byte >> 4);
        }
        if self.bits() == 5 {
            let fifth = u32::from_le_bytes(bytes_at(block, block.len() - 20));
            for (i, code) in group.codes.iter_mut().enumerate() {
                *code |= ((fifth >> i & 1) << 4) as u8;
            }
        }
        group
    }

    /// Two steps, sixteen multiples of six bits, perhaps the fifth bits, and then the codes.
    fn nested(self, block: &[u8], index: usize) -> Group {
        let six = &block[4..16];
        let multiples = match index {
            0..4 => [six[index] & 63, six[index + 4] & 63],
            _ => [
                six[index + 4] & 15 | six[index - 4] >> 6 << 4,
                six[index + 4] >> 4 | six[index] >> 6 << 4,
            ],
        };
        let mut codes: [u8; GROUP] = bytes_at(block, block.len() - 128 + index / 2 * GROUP);
        for code in &mut codes {
            *code = *code >> (index % 2 * 4) & 15;
        }
        if self.bits() == 5 {
            for (code, fifth) in codes.iter_mut().zip(bytes_at::<GROUP>(block, 16)) {
                *code |= (fifth >> index & 1) << 4;
            }
        }
        Group {
            codes,
            steps: [half_at(block, 0), half_at(block, 2)],
            multiples,
        }
    }
}

/// MXFP4: the exponent of the scale plus 127, and then the codes.
fn float_codes(block: &[u8]) -> Group {
    let code = |i: usize| block[1 + i % 16] >> (i / 16 * 4) & 15;
    Group {
        codes: std::array::from_fn(|i| code(i) << 1 & 15 | code(i) >> 3),
        steps: [
            f16::from_f32(f32::from_bits(u32::from(block[0]) << 23) / 2.0),
            f16::ZERO,
        ],
        multiples: [0; 2],
    }
}

/// Q6_K: the low four bits of the codes, their high two, sixteen multiples, and then the step.
fn nested_halves(block: &[u8], index: usize) -> Group {
    let (half, quarter) = (index / 4, index % 4);
    let mut codes: [u8; GROUP] = bytes_at(block, 64 * half + quarter % 2 * GROUP);
    let high: [u8; GROUP] = bytes_at(block, 128 + half * GROUP);
    for (code, high) in codes.iter_mut().zip(high) {
        *code = *code >> (quarter / 2 * 4) & 15 | (high >> (2 * quarter) & 3) << 4;
    }
    Group {
        codes,
        steps: [half_at(block, 208), f16::ZERO],
        multiples: bytes_at(block, 192 + 2 * index),
    }
}

#[inline(always)]
fn bytes_at<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&block[at..at + N]);
    bytes
}

fn half_at(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes(bytes_at(block, at))
}
