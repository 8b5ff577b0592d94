//! Takes apart the blocks of each type as files hold them.

use std::array::from_fn;

use half::f16;

use super::blocks::{BlockType, GROUP, Group, Scaling};
use super::grids::{GRID, SMALL_GRID_START};

impl BlockType {
    /// Group number `index` of the blocks in `bytes`.
    #[inline]
    pub(crate) fn group(self, bytes: &[u8], index: usize) -> Group {
        let groups = self.block_len() / GROUP;
        let block = &bytes[index / groups * self.block_bytes()..][..self.block_bytes()];
        let index = index % groups;
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 => {
                self.whole_block(block)
            }
            Self::Q4_K | Self::Q5_K => self.nested(block, index),
            Self::Q6_K => q6_k(block, index),
            Self::Q3_K => q3_k(block, index),
            Self::Q2_K => q2_k(block, index),
            Self::MXFP4 => mxfp4(block),
            Self::IQ4_NL => on_curve(block, 2, 0),
            Self::IQ4_XS => iq4_xs(block, index),
            Self::IQ3_S => iq3_s(block, index),
            Self::IQ3_XXS => iq3_xxs(block, index),
            Self::FP8 => Group {
                codes: bytes_at(block, 4 + index * GROUP),
                wide_scale: f32::from_le_bytes(bytes_at(block, 0)),
                ..Group::default()
            },
        }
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
        group.codes = nibbles_at(block, block.len() - 16);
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
        Group::new(codes, [half_at(block, 0), half_at(block, 2)], multiples)
    }
}

/// The exponent of the scale plus 127, and then the codes.
fn mxfp4(block: &[u8]) -> Group {
    let step = f16::from_f32(f32::from_bits(u32::from(block[0]) << 23) / 2.0);
    let codes = nibbles_at(block, 1).map(|code| code << 1 & 15 | code >> 3);
    Group::new(codes, [step, f16::ZERO], [0; 2])
}

/// The low four bits of the codes, their high two, sixteen multiples, and then the step.
fn q6_k(block: &[u8], index: usize) -> Group {
    let (half, quarter) = (index / 4, index % 4);
    let low: [u8; GROUP] = bytes_at(block, 64 * half + quarter % 2 * GROUP);
    let high = two_bits_at(block, 128, index);
    let codes = from_fn(|i| low[i] >> (quarter / 2 * 4) & 15 | high[i] << 4);
    let multiples = bytes_at(block, 192 + 2 * index);
    Group::new(codes, [half_at(block, 208), f16::ZERO], multiples)
}

/// The codes' third bits, their low two, sixteen multiples of six bits plus 32, and then the step.
fn q3_k(block: &[u8], index: usize) -> Group {
    let low = two_bits_at(block, 32, index);
    let codes = from_fn(|i| low[i] | (block[i] >> index & 1) << 2);
    let multiples = [2 * index, 2 * index + 1].map(|at| {
        let low = block[96 + at % 8] >> (at / 8 * 4) & 15;
        let high = block[104 + at % 4] >> (at / 4 * 2) & 3;
        (low | high << 4).wrapping_sub(32)
    });
    Group::new(codes, [half_at(block, 108), f16::ZERO], multiples)
}

/// Sixteen pairs of multiples, the codes, and then two steps.
fn q2_k(block: &[u8], index: usize) -> Group {
    let steps = [half_at(block, 80), half_at(block, 82)];
    Group::new(
        two_bits_at(block, 16, index),
        steps,
        bytes_at(block, 2 * index),
    )
}

/// The step, the high two bits of eight multiples plus 32, their low four, and then the codes.
fn iq4_xs(block: &[u8], index: usize) -> Group {
    let low = block[4 + index / 2] >> (index % 2 * 4) & 15;
    let high = block[2 + index / 4] >> (index % 4 * 2) & 3;
    on_curve(block, 8 + 16 * index, (low | high << 4).wrapping_sub(32))
}

/// A group of IQ4_NL or IQ4_XS, whose blocks begin with their step, and whose codes are at `at`.
fn on_curve(block: &[u8], at: usize, multiple: u8) -> Group {
    let codes = nibbles_at(block, at).map(|code| code >> 1 | (code & 1) << 3);
    Group::new(codes, [half_at(block, 0), f16::ZERO], [multiple; 2])
}

/// The step, the low bytes of the points' numbers, their ninth bits, the signs, and the multiples.
fn iq3_s(block: &[u8], index: usize) -> Group {
    let ninth = |at: usize| u16::from(block[66 + index] >> at & 1) << 8;
    let points = from_fn(|at| u16::from(block[2 + 8 * index + at]) | ninth(at));
    let multiple = block[106 + index / 2] >> (index % 2 * 4) & 15;
    on_grid(block, points, bytes_at(block, 74 + 4 * index), multiple)
}

/// The step, the points' numbers, and for each group a word of signs below its multiple. Each
/// eighth sign is left out: it makes the count of negative weights even.
fn iq3_xxs(block: &[u8], index: usize) -> Group {
    let word = u32::from_le_bytes(bytes_at(block, 66 + 4 * index));
    let signs = from_fn(|quarter| {
        let seven = (word >> (7 * quarter) & 127) as u8;
        seven | (seven.count_ones() as u8) << 7
    });
    let points = bytes_at(block, 2 + 8 * index).map(|it| u16::from(it) + SMALL_GRID_START as u16);
    on_grid(block, points, signs, (word >> 28) as u8)
}

fn on_grid(block: &[u8], points: [u16; 8], signs: [u8; 4], multiple: u8) -> Group {
    let codes = from_fn(|i| {
        let magnitude = GRID[usize::from(points[i / 4])].to_le_bytes()[i % 4];
        match signs[i / 8] >> (i % 8) & 1 {
            0 => 128 + magnitude,
            _ => 128 - magnitude,
        }
    });
    let steps = [half_at(block, 0), f16::ZERO];
    Group {
        points,
        ..Group::new(codes, steps, [multiple; 2])
    }
}

/// The low nibbles of sixteen bytes, and then the high ones.
#[inline(always)]
fn nibbles_at(block: &[u8], at: usize) -> [u8; GROUP] {
    let bytes: [u8; 16] = bytes_at(block, at);
    from_fn(|i| bytes[i % 16] >> (i / 16 * 4) & 15)
}

/// Two bits for each code of group number `index`. Four groups share 32 bytes.
#[inline(always)]
fn two_bits_at(block: &[u8], at: usize, index: usize) -> [u8; GROUP] {
    bytes_at(block, at + index / 4 * GROUP).map(|byte: u8| byte >> (index % 4 * 2) & 3)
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
