//! Packing loses nothing, and the twins' product is that of the stored values.

use half::f16;

use super::Packed;
use crate::model::kernels::random::random_bits;
use crate::model::quant::blocks::BlockType::{self, *};
use crate::model::quant::number::narrowed;
use crate::model::quant::pack::pack_row;
use crate::model::quant::packing::{Layout, Packing, SPAN, STRIP};
use crate::model::quant::{DType, Format, Tensor};

pub(in crate::model::kernels) const LAYOUTS: [Layout; 17] = [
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

/// A random matrix as it is packed, and the values of each stored row.
pub(in crate::model::kernels) fn random_matrix(
    packing: Packing,
    [outputs, columns]: [usize; 2],
    seed: usize,
) -> (Vec<u8>, Vec<Vec<f32>>) {
    let (mut packed, mut values) = (Vec::new(), Vec::new());
    for (layout, strips) in packing.runs(outputs) {
        for _ in 0..strips {
            let row = |seed: usize| match layout {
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
            };
            let rows = Vec::from_iter(
                (values.len()..values.len() + STRIP).map(|at| row(seed * outputs + at)),
            );
            let rows = rows.iter().map(|(format, bytes)| Tensor {
                format: *format,
                bytes,
            });
            values.extend(rows.clone().map(Tensor::to_f32));
            let mut strip = vec![0; layout.strip_bytes(columns)];
            (rows.enumerate()).for_each(|(at, row)| pack_row(layout, columns, at, row, &mut strip));
            packed.extend(strip);
        }
    }
    (packed, values)
}

/// Three layouts one below the other, and two that take turns, in a matrix of 128 outputs. Twice.
pub(in crate::model::kernels) fn mixes() -> [Packing; 4] {
    let [a, b, c, .., iq4_xs, _, _, q2_k, iq3_s, iq3_xxs, fp8] = LAYOUTS;
    [
        Packing::stacked(&[(a, 64), (c, 32), (b, 32)]),
        Packing::alternating([b, a], 128),
        Packing::stacked(&[(iq3_xxs, 32), (fp8, 64), (q2_k, 32)]),
        Packing::alternating([iq3_s, iq4_xs], 128),
    ]
}

#[test]
fn every_layout_gives_back_the_stored_values_and_their_products() {
    let shape @ [outputs, columns] = [128, 512];
    let input = Vec::from_iter((0..33 * columns).map(|at| (at * at % 7) as f32 - 3.0));
    for packing in LAYOUTS.map(Packing::uniform).into_iter().chain(mixes()) {
        let (bytes, values) = random_matrix(packing, shape, 0);
        assert_eq!(bytes.len(), packing.bytes(shape));
        let bytes = &bytes[..];
        let matrix = Packed {
            packing,
            shape,
            bytes,
        };
        for stored in (0..outputs).step_by(5) {
            assert_eq!(matrix.row(stored), values[stored], "{packing:?}");
        }
        for strip in matrix.strips() {
            let [mut fast, mut portable] = [0.0, 1.0].map(|it| vec![it; STRIP * columns]);
            strip.widen(0..columns / SPAN, &mut fast);
            strip.widen_anywhere(0..columns / SPAN, &mut portable);
            assert!(fast == portable, "{packing:?}");
        }
        for (rows, range) in [(1, 0..columns), (2, 128..384), (11, 0..256), (33, 0..128)] {
            let input = input
                .chunks(columns)
                .take(rows)
                .map(|it| &it[range.clone()]);
            let sums = matrix.multiply(range.clone(), input.clone());
            for (stored, weights) in values.iter().enumerate() {
                for (index, x) in input.clone().enumerate() {
                    let exact: f32 = weights[range.clone()]
                        .iter()
                        .zip(x)
                        .map(|(w, x)| w * x)
                        .sum();
                    let sum = sums[packing.output_of(stored, outputs) * rows + index];
                    assert!(
                        (sum - exact).abs() < 1e-4,
                        "{packing:?}: {sum}, not {exact}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_nan_among_the_inputs_reaches_every_sum() {
    let (shape, mut input) = ([STRIP, 256], [0.5; 256]);
    input[77] = f32::NAN;
    for packing in LAYOUTS.map(Packing::uniform) {
        let bytes = &random_matrix(packing, shape, 0).0;
        let sums = Packed {
            packing,
            shape,
            bytes,
        }
        .multiply(0..256, [&input[..]].into_iter());
        assert!(sums.iter().all(|sum| sum.is_nan()), "{packing:?}");
    }
}

#[test]
fn no_layout_is_more_than_a_few_percent_larger_than_its_file() {
    for layout in LAYOUTS {
        let (stored, percent) = match layout {
            Layout::Blocks(FP8) => (4096, 104),
            Layout::Blocks(kind @ (Q3_K | IQ3_S | IQ3_XXS)) => {
                (Format::Blocks(kind).bytes(4096), 105)
            }
            Layout::Blocks(kind) => (Format::Blocks(kind).bytes(4096), 103),
            Layout::F16 => (2 * 4096, 100),
        };
        let most = STRIP * stored * percent / 100;
        assert!(layout.strip_bytes(4096) <= most, "{layout:?}");
    }
}

#[test]
fn types_that_would_share_a_strip_become_f16() {
    let [a, b, ..] = LAYOUTS;
    let ragged = |last| Packing::stacked(&[(a, 40), (a, 20), (last, 20)]);
    assert_eq!(ragged(b), Packing::uniform(Layout::F16));
    assert_eq!(ragged(a), Packing::uniform(a));
}

#[test]
fn mxfp4_scales_are_exact_within_their_range_and_not_finite_above_it() {
    // Every code is 6, and the groups' scales are 2^-22, 2^-21, 2^10 and 2^11.
    let blocks = [105, 106, 137, 138].map(|exponent| [&[exponent][..], &[0x77; 16]].concat());
    let (layout, format, bytes) = (
        Layout::Blocks(MXFP4),
        Format::Blocks(MXFP4),
        &blocks.concat(),
    );
    let mut strip = vec![0; layout.strip_bytes(SPAN)];
    pack_row(layout, SPAN, 0, Tensor { format, bytes }, &mut strip);
    let packed = Packed {
        packing: Packing::uniform(layout),
        shape: [STRIP, SPAN],
        bytes: &strip,
    };
    let row = packed.row(0);
    assert_eq!(
        [row[0], row[32], row[64]],
        [0.0, 6.0 / 2f32.powi(21), 6144.0]
    );
    assert!(!row[96].is_finite());
}
