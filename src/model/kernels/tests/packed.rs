//! The kernels that read quantised matrices, in every layout.

use super::products::{compare_matmul, compare_product, epilogues};
use super::rig::{Value, with_and_without_units};
use super::rowwise::compare_embed;
use super::sizes;
use crate::model::kernels::Sizes;
use crate::model::kernels::cpu::tests::{LAYOUTS, mixes, random_matrix};
use crate::model::kernels::epilogue::Epilogue;
use crate::model::kernels::gate::Activation;
use crate::model::quant::DType;
use crate::model::quant::packing::Packing;

fn packings() -> impl Iterator<Item = Packing> {
    LAYOUTS.map(Packing::uniform).into_iter().chain(mixes())
}

fn weights(packing: Packing, shape: [usize; 2]) -> Value {
    Value::Buffer(random_matrix(packing, shape, 0).0, None)
}

/// Each packing takes a different turn through the epilogues and the shapes that it is tiled as.
fn check_products(counts: &[usize]) {
    let ((device, targets), sizes) = (with_and_without_units(), sizes(None));
    // One turn; many, of which the last is short; fewer spans than waves.
    let shapes = [[128, 256], [8192, 2816], [4096, 768]];
    for target in targets {
        for &count in counts.iter().filter(|count| target.fuses(sizes, **count)) {
            for (turn, packing) in (count / 8..).zip(packings()) {
                let (epilogue, shape) = (epilogues(sizes)[turn % 4], shapes[turn % 3]);
                let product = target.fused_linear(sizes, count, epilogue, Some(packing), shape);
                let weights = weights(packing, [sizes.pitch(64), product.columns]);
                compare_product(&device, sizes, product, weights);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_packed_product_of_one_row_matches_its_twin() {
    check_products(&[1]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_packed_product_of_a_batch_matches_its_twin() {
    check_products(&[8, 16, 32]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_packed_matmul_matches_its_twin() {
    let ((device, targets), sizes) = (with_and_without_units(), sizes(None));
    // Each width of tile, some of which end past the outputs; uneven splits; a tile of pad rows.
    let cases = [
        ([64, 61], 128, 512, 1),
        ([128, 128], 128, 768, 4),
        ([256, 100], 132 * 128, 256, 1),
        ([128, 9], 132 * 192, 512, 1),
        ([128, 128], 8192, 256, 2),
    ];
    for target in targets {
        for (turn, packing) in packings().enumerate() {
            let (rows, tiled_as, columns, splits) = cases[turn % cases.len()];
            let gate = (splits == 1 && turn % 2 == 0).then_some(Activation::Silu);
            let kernel = target.tiled_linear(sizes, rows[0], Some(packing), tiled_as, gate);
            let weights = weights(packing, [128, columns]);
            compare_matmul(
                &device,
                sizes,
                kernel,
                weights,
                rows,
                [128, columns],
                splits,
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_packed_embed_matches_its_twin() {
    let sizes = Sizes {
        rope_pairs: 5,
        ..Sizes::new(None, 2304, 100, 1e-5)
    };
    for packing in LAYOUTS.map(Packing::uniform) {
        let table = weights(packing, [sizes.vocab_pitch, sizes.hidden_pitch]);
        compare_embed(sizes, DType::F16, 3, Some(packing), table);
    }
}

/// The next norm is planned once for all layers, from the number of blocks.
#[test]
fn a_product_has_the_same_blocks_in_every_layout() {
    let sizes = sizes(None);
    for (arch, wave) in [
        ("sm_90", 32),
        ("gfx942", 64),
        ("gfx1100", 32),
        ("gfx1030", 32),
    ] {
        let target = crate::model::kernels::Target::new(arch, wave, 1);
        for (rows, hidden) in [1, 8, 16, 32]
            .into_iter()
            .flat_map(|it| [(it, 2048), (it, 8192)])
        {
            let blocks = LAYOUTS.map(Packing::uniform).map(|packing| {
                let shape = [hidden, 4 * hidden];
                (target.fused_linear(sizes, rows, Epilogue::Residual(1.0), Some(packing), shape))
                    .blocks()
            });
            assert_eq!(blocks, [blocks[0]; LAYOUTS.len()], "{arch}, {rows} rows");
        }
    }
}
