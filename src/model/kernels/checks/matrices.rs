//! Random quantised matrices.

use half::f16;
use rayon::prelude::*;

use crate::model::kernels::random::random_bits;
use crate::model::quant::blocks::BlockType::{self, *};
use crate::model::quant::number::narrowed;
use crate::model::quant::pack::pack_row;
use crate::model::quant::packing::{Layout, Packing, STRIP};
use crate::model::quant::{DType, Format, Tensor};

pub const LAYOUTS: [Layout; 17] = [
    Layout::Blocks(Q4_K),
    Layout::Blocks(Q6_K),
    Layout::Blocks(Q8_0),
    Layout::Blocks(Q4_0),
    Layout::Blocks(Q4_1),
    Layout::Blocks(Q5_0),
    Layout::Blocks(Q5_1),
    Layout::Blocks(Q5_K),
    Layout::F16,
    Layout::Blocks(MXFP4),
    Layout::Blocks(IQ4_XS),
    Layout::Blocks(IQ4_NL),
    Layout::Blocks(Q3_K),
    Layout::Blocks(Q2_K),
    Layout::Blocks(IQ3_S),
    Layout::Blocks(IQ3_XXS),
    Layout::Blocks(FP8),
];

/// Random blocks of weights below about 1/4. Their steps have so few bits that an f16 holds every
/// weight exactly, so a GPU has the same ones as the twin.
fn random_blocks(kind: BlockType, columns: usize, seed: u64) -> Vec<u8> {
    let len = Format::Blocks(kind).bytes(columns) as u64;
    let mut bytes = Vec::from_iter((0..len).map(|at| random_bits(seed, at) as u8));
    for block in bytes.chunks_mut(kind.block_bytes()) {
        let (draw, codes) = (
            block[0] ^ block[208 % block.len()],
            (1 << kind.bits()) as f32,
        );
        let unit = 0.25 / codes / f32::from(1u8 << (draw % 2));
        let (a, b) = (f32::from(draw / 2 % 8) - 3.0, f32::from(draw / 16));
        let (at, steps) = match kind {
            MXFP4 => {
                block[0] = 122 - draw % 4;
                continue;
            }
            FP8 => {
                block[..4].copy_from_slice(&(a * unit / 8.0).to_le_bytes());
                // No code is NaN.
                (block[4..].iter_mut()).for_each(|it| *it -= u8::from(*it & 127 == 127));
                continue;
            }
            Q4_0 | Q5_0 | Q8_0 => (0, vec![a * unit / 2.0]),
            Q4_1 | Q5_1 => (0, vec![a * unit / 4.0, -b * unit]),
            Q4_K | Q5_K => (0, vec![unit / 64.0, unit / 64.0 * (1.0 + b % 4.0)]),
            Q2_K => (80, vec![unit / 16.0, unit / 16.0 * (1.0 + b % 4.0)]),
            Q3_K => (108, vec![a * unit / 64.0]),
            Q6_K => {
                block[192..208]
                    .iter_mut()
                    .for_each(|it| *it = (*it as i8 / 2) as u8);
                (208, vec![unit / 32.0])
            }
            IQ4_NL => (0, vec![a * unit / 32.0]),
            IQ4_XS => {
                block[4..8].iter_mut().for_each(|it| *it &= 0xee);
                (0, vec![unit / 256.0])
            }
            IQ3_S | IQ3_XXS => (0, vec![unit / 64.0]),
        };
        let steps = Vec::from_iter(
            steps
                .into_iter()
                .flat_map(|it| f16::from_f32(it).to_le_bytes()),
        );
        block[at..at + steps.len()].copy_from_slice(&steps);
    }
    bytes
}

/// A row of random weights, as a file would store it.
pub fn random_row(layout: Layout, columns: usize, seed: usize) -> (Format, Vec<u8>) {
    match layout {
        Layout::Blocks(kind) => (
            Format::Blocks(kind),
            random_blocks(kind, columns, seed as u64),
        ),
        Layout::F16 => {
            let draw = |at| random_bits(seed as u64, at as u64) as i32 as f32 / 2e10;
            (
                Format::Plain(DType::F16),
                narrowed(DType::F16, (0..columns).map(draw)),
            )
        }
    }
}

/// A packed matrix, whose stored rows are the [`random_row`]s from `seed` times `outputs` on. A long
/// run of strips repeats, which is much faster than packing it.
pub fn random_matrix(packing: Packing, [outputs, columns]: [usize; 2], seed: usize) -> Vec<u8> {
    const PERIOD: usize = 9;
    let (mut packed, mut first) = (Vec::new(), seed * outputs);
    for (layout, strips) in packing.runs(outputs) {
        let strip = |index: usize| {
            let mut strip = vec![0; layout.strip_bytes(columns)];
            for at in 0..STRIP {
                let (format, ref bytes) = random_row(layout, columns, first + index * STRIP + at);
                pack_row(layout, columns, at, Tensor { format, bytes }, &mut strip);
            }
            strip
        };
        let period: Vec<_> = (0..strips.min(PERIOD)).into_par_iter().map(strip).collect();
        (period.iter().cycle().take(strips)).for_each(|it| packed.extend_from_slice(it));
        first += strips * STRIP;
    }
    packed
}

/// Three layouts one below the other, and two that take turns, in a matrix of 128 outputs. Twice.
pub fn mixes() -> [Packing; 4] {
    let [a, b, c, .., iq4_xs, _, _, q2_k, iq3_s, iq3_xxs, fp8] = LAYOUTS;
    [
        Packing::stacked(&[(a, 64), (c, 32), (b, 32)]),
        Packing::alternating([b, a], 128),
        Packing::stacked(&[(iq3_xxs, 32), (fp8, 64), (q2_k, 32)]),
        Packing::alternating([iq3_s, iq4_xs], 128),
    ]
}
