//! The kernels that read quantised matrices, in every layout.

use super::linear::Tiled;
use super::matrices::{LAYOUTS, mixes, random_matrix};
use super::products::{epilogues, narrowed};
use super::rig::{Card, Case};
use super::rowwise::embedding;
use super::values::{Value, sizes};
use crate::model::kernels::Sizes;
use crate::model::kernels::gate::Activation;
use crate::model::quant::DType;
use crate::model::quant::packing::Packing;

fn packings() -> impl Iterator<Item = Packing> {
    LAYOUTS.map(Packing::uniform).into_iter().chain(mixes())
}

/// Each packing takes a different turn through the epilogues and the shapes that it is tiled as.
fn products(card: &Card, counts: &[usize], cases: &mut Vec<Case>) {
    let sizes = sizes(None);
    // One turn; many, of which the last is short; fewer spans than waves.
    let shapes = [[128, 256], [8192, 2816], [4096, 768]];
    for target in card.with_and_without_units() {
        for &count in counts.iter().filter(|count| target.fuses(sizes, **count)) {
            for (turn, packing) in (count / 8..).zip(packings()) {
                let (epilogue, shape) = (epilogues(sizes)[turn % 4], shapes[turn % 3]);
                let product = target.fused_linear(sizes, count, epilogue, Some(packing), shape);
                cases.push(narrowed(sizes, product));
            }
        }
    }
}

pub fn one_row(card: &Card, cases: &mut Vec<Case>) {
    products(card, &[1], cases);
}

pub fn batches(card: &Card, cases: &mut Vec<Case>) {
    products(card, &[8, 16, 32], cases);
}

pub fn matmul(card: &Card, cases: &mut Vec<Case>) {
    let sizes = sizes(None);
    // Each width of tile, some of which end past the outputs; uneven splits; a tile of pad rows.
    let shapes = [
        ([64, 61], 128, 512, 1),
        ([128, 128], 128, 768, 4),
        ([256, 100], 132 * 128, 256, 1),
        ([128, 9], 132 * 192, 512, 1),
        ([128, 128], 8192, 256, 2),
    ];
    for target in card.with_and_without_units() {
        for (turn, packing) in packings().enumerate() {
            let (rows, tiled_as, columns, splits) = shapes[turn % shapes.len()];
            let gate = (splits == 1 && turn % 2 == 0).then_some(Activation::Silu);
            let kernel = target.tiled_linear(sizes, rows[0], Some(packing), tiled_as, gate);
            let shape = [128, columns];
            let tiled = Tiled {
                kernel,
                rows,
                shape,
                splits,
                has_bias: false,
            };
            cases.push(tiled.case(sizes));
        }
    }
}

pub fn embeddings(_: &Card, cases: &mut Vec<Case>) {
    let sizes = Sizes {
        rope_pairs: 5,
        ..Sizes::new(None, 2304, 100, 1e-5)
    };
    for packing in LAYOUTS.map(Packing::uniform) {
        let table = random_matrix(packing, [sizes.vocab_pitch, sizes.hidden_pitch], 0);
        cases.push(embedding(
            sizes,
            DType::F16,
            3,
            Some(packing),
            Value::Buffer(table, None),
        ));
    }
}
