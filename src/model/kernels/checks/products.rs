//! The fused and the tiled products with matrices that are not quantised.

use super::linear::{self, PARTS, Tiled};
use super::rig::{Card, Case};
use super::values::{rotation, sizes};
use crate::model::kernels::Sizes;
use crate::model::kernels::epilogue::Epilogue;
use crate::model::kernels::fused_linear::FusedLinear;
use crate::model::kernels::gate::Activation;
use crate::model::quant::DType;

pub(super) fn epilogues(sizes: Sizes) -> [Epilogue; 4] {
    [
        Epilogue::Plain,
        Epilogue::Rotate(rotation(sizes, 10)),
        Epilogue::Gate(Activation::Silu),
        Epilogue::Residual(1.0),
    ]
}

/// A few outputs of a product, tiled as one with `shape` is.
fn case(
    card: &Card,
    weight_type: DType,
    count: usize,
    epilogue: Epilogue,
    shape: [usize; 2],
) -> Case {
    let sizes = sizes(weight_type);
    narrowed(
        sizes,
        card.own.fused_linear(sizes, count, epilogue, None, shape),
    )
}

/// Gives `product` only as many outputs as the joined heads have, and some pad rows.
pub(super) fn narrowed(sizes: Sizes, mut product: FusedLinear) -> Case {
    let has_norm = !matches!(product.epilogue, Epilogue::Residual(_));
    product.outputs = sizes.pitch(64);
    product.bias = !matches!(product.epilogue, Epilogue::Gate(_));
    product.parts = if has_norm { PARTS } else { 0 };
    linear::fused(
        sizes,
        product,
        [product.rows, product.rows - product.rows / 8],
    )
}

pub fn gemv(card: &Card, cases: &mut Vec<Case>) {
    // The widest needs several waves for a weight row, and two slabs.
    for (epilogue, columns) in epilogues(sizes(DType::Bf16))
        .into_iter()
        .zip([18_496, 64, 576, 2112])
    {
        cases.push(case(card, DType::Bf16, 1, epilogue, [64, columns]));
    }
    cases.push(case(
        card,
        DType::F16,
        1,
        Epilogue::Residual(0.22),
        [64, 192],
    ));
    cases.push(case(card, DType::Bf16, 1, Epilogue::Add, [64, 17_408]));
    cases.push(case(
        card,
        DType::F16,
        1,
        Epilogue::Gate(Activation::Gelu),
        [64, 192],
    ));
}

pub fn plain_batches(card: &Card, cases: &mut Vec<Case>) {
    for epilogue in epilogues(sizes(DType::Bf16)) {
        cases.push(case(card, DType::F32, 8, epilogue, [64, 192]));
    }
}

pub fn gemm(card: &Card, cases: &mut Vec<Case>) {
    let shapes = [(8, 2368), (16, 64), (32, 192), (64, 576)];
    for (epilogue, (count, columns)) in epilogues(sizes(DType::Bf16)).into_iter().zip(shapes) {
        // The more outputs, the wider the tile and the fewer its waves.
        for outputs in [64, 3072, 8192] {
            cases.push(case(card, DType::Bf16, count, epilogue, [outputs, columns]));
        }
        cases.push(case(card, DType::F16, 8, epilogue, [4096, 192]));
    }
}

pub fn matmul(card: &Card, cases: &mut Vec<Case>) {
    // Outputs that end inside a tile; more steps than stages; uneven splits; a tile of pad rows.
    let shapes = [
        (DType::Bf16, [64, 61], 64, [64, 512], 1, false),
        (DType::F16, [64, 64], 1 << 17, [192, 128], 1, true),
        (DType::Bf16, [128, 128], 64, [64, 192], 2, false),
        (DType::F16, [128, 128], 8192, [192, 64], 1, false),
        (DType::Bf16, [384, 130], 132 * 256, [320, 64], 1, true),
        (DType::Bf16, [128, 9], 132 * 256, [64, 384], 1, false),
        (DType::Bf16, [128, 9], 132 * 192, [256, 448], 1, false),
        (DType::F32, [128, 128], 64, [128, 192], 2, false),
        (DType::F32, [128, 3], 64, [64, 64], 1, true),
    ];
    for target in card.targets() {
        for (dtype, rows, tiled_as, shape, splits, gated) in shapes {
            let sizes = sizes(dtype);
            let activation = if dtype == DType::F16 {
                Activation::Gelu
            } else {
                Activation::Silu
            };
            let gate = gated.then_some(activation);
            let kernel = target.tiled_linear(sizes, rows[0], None, tiled_as, gate);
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
