//! The tilings of the products with quantised matrices.

use crate::model::kernels::checks::matrices::LAYOUTS;
use crate::model::kernels::checks::values::sizes;
use crate::model::kernels::epilogue::Epilogue;
use crate::model::quant::packing::Packing;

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

on_a_gpu! {
    the_packed_product_of_one_row_matches_its_twin: packed::one_row,
    the_packed_product_of_a_batch_matches_its_twin: packed::batches,
    the_packed_matmul_matches_its_twin: packed::matmul,
    the_packed_embed_matches_its_twin: packed::embeddings,
}
