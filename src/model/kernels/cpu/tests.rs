//! Packing loses nothing, and the twins' product is that of the stored values.

use super::Packed;
use crate::model::kernels::checks::matrices::{LAYOUTS, mixes, random_matrix, random_row};
use crate::model::quant::blocks::BlockType::*;
use crate::model::quant::pack::pack_row;
use crate::model::quant::packing::{Layout, Packing, SPAN, STRIP};
use crate::model::quant::{Format, Tensor};

#[test]
fn every_layout_gives_back_the_stored_values_and_their_products() {
    let shape @ [outputs, columns] = [128, 512];
    let input = Vec::from_iter((0..33 * columns).map(|at| (at * at % 7) as f32 - 3.0));
    for packing in LAYOUTS.map(Packing::uniform).into_iter().chain(mixes()) {
        let bytes = random_matrix(packing, shape, 0);
        let layouts =
            (packing.runs(outputs)).flat_map(|(layout, strips)| vec![layout; strips * STRIP]);
        let values = Vec::from_iter(layouts.enumerate().map(|(stored, layout)| {
            let (format, ref bytes) = random_row(layout, columns, stored);
            Tensor { format, bytes }.to_f32()
        }));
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
        let bytes = &random_matrix(packing, shape, 0);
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
