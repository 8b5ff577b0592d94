//! The fused and the tiled products.

use super::rig::{Value, compare, gpu, input, noise, output, targets};
use super::{cache, rotation, rows, sizes};
use crate::Device;
use crate::model::kernels::epilogue::{self, Epilogue, gating, plain, residual};
use crate::model::kernels::fused_linear::FusedLinear;
use crate::model::kernels::gate::Activation;
use crate::model::kernels::tiled_linear::{self, TiledLinear};
use crate::model::kernels::{Arguments, Sizes, Spec};
use crate::model::quant::DType;

const PARTS: usize = 70;

pub(super) fn epilogues(sizes: Sizes) -> [Epilogue; 4] {
    [
        Epilogue::Plain,
        Epilogue::Rotate(rotation(sizes, 10)),
        Epilogue::Gate(Activation::Silu),
        Epilogue::Residual(1.0),
    ]
}

pub(super) fn weights(dtype: DType, outputs: usize, columns: usize) -> Value {
    let bound = (columns as f32).sqrt().recip() * 3.0;
    Value::Buffer(noise(dtype, outputs * columns, (-bound, bound)), None)
}

/// Checks a few outputs of a product, tiled as one with `shape` is.
fn check_product(weight_type: DType, count: usize, epilogue: Epilogue, shape: [usize; 2]) {
    let ((device, target), sizes) = (gpu(), sizes(weight_type));
    let product = target.fused_linear(sizes, count, epilogue, None, shape);
    let weights = weights(weight_type, sizes.pitch(64), product.columns);
    compare_product(&device, sizes, product, weights);
}

/// Runs `product` on `weights`, which have only as many outputs as the joined heads.
pub(super) fn compare_product(
    device: &Device,
    sizes: Sizes,
    mut product: FusedLinear,
    weights: Value,
) {
    let (count, columns, epilogue) = (product.rows, product.columns, product.epilogue);
    let (outputs, live) = (sizes.pitch(64), count - count / 8);
    let has_norm = !matches!(epilogue, Epilogue::Residual(_));
    product.outputs = outputs;
    product.bias = !matches!(epilogue, Epilogue::Gate(_));
    product.parts = if has_norm { PARTS } else { 0 };
    // An input's headroom is undone by sums of squares that are as much larger.
    let most = if product.input == DType::F16 {
        512.0
    } else {
        2.0
    };
    let squares = Value::Buffer(noise(DType::F32, count * PARTS, (0.0, most)), None);
    let shared = epilogue::Named {
        weights,
        bias: input(DType::F32, outputs).only_if(product.bias),
        rows: rows(count, live),
        input: input(product.input, count * columns),
        squares: squares.only_if(has_norm),
        tiles: Value::Null,
        members: Value::Null,
        logits: Value::Null,
        expert_scales: Value::Null,
        reads: Value::Null,
    };
    let per_row = |dtype, len: usize| output(dtype, count * len, live * len);
    let mut values = shared.into_list();
    values.extend(match epilogue {
        Epilogue::Plain | Epilogue::Add => plain::Named {
            output: per_row(DType::F32, outputs),
        }
        .into_list(),
        Epilogue::Rotate(it) => epilogue::rotation::Named {
            rope: input(DType::F32, count * 2 * sizes.rope_pairs),
            queries: per_row(DType::F32, it.heads.queries * it.heads.pitch),
            cache: cache(it.heads, live),
        }
        .into_list(),
        Epilogue::Gate(_) => gating::Named {
            output: per_row(product.input, outputs / 2),
        }
        .into_list(),
        Epilogue::Residual(_) => residual::Named {
            gain: input(DType::F32, outputs),
            residual: per_row(DType::F32, outputs),
            next_input: per_row(product.input, outputs),
            next_squares: per_row(DType::F32, product.blocks()),
        }
        .into_list(),
    });
    let grid = [product.blocks(), 1, 1];
    compare(device, sizes, Spec::FusedLinear(product), grid, values);
}

#[test]
#[ignore = "needs a GPU"]
fn gemv_matches_its_twin() {
    // The widest needs several waves for a weight row, and two slabs.
    for (epilogue, columns) in epilogues(sizes(DType::Bf16))
        .into_iter()
        .zip([18_496, 64, 576, 2112])
    {
        check_product(DType::Bf16, 1, epilogue, [64, columns]);
    }
    check_product(DType::F16, 1, Epilogue::Residual(0.22), [64, 192]);
    check_product(DType::Bf16, 1, Epilogue::Add, [64, 17_408]);
    check_product(DType::F16, 1, Epilogue::Gate(Activation::Gelu), [64, 192]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_plain_batched_product_matches_its_twin() {
    for epilogue in epilogues(sizes(DType::Bf16)) {
        check_product(DType::F32, 8, epilogue, [64, 192]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_product_on_matrix_units_matches_its_twin() {
    let shapes = [(8, 2368), (16, 64), (32, 192), (64, 576)];
    for (epilogue, (count, columns)) in epilogues(sizes(DType::Bf16)).into_iter().zip(shapes) {
        // The more outputs, the wider the tile and the fewer its waves.
        for outputs in [64, 3072, 8192] {
            check_product(DType::Bf16, count, epilogue, [outputs, columns]);
        }
        check_product(DType::F16, 8, epilogue, [4096, 192]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn matmul_matches_its_twin() {
    // Outputs that end inside a tile; more steps than stages; uneven splits; a tile of pad rows.
    let cases = [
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
    let (device, targets) = targets();
    for target in targets {
        for (dtype, [count, live], tiled_as, [outputs, columns], splits, gated) in cases {
            let sizes = sizes(dtype);
            let activation = if dtype == DType::F16 {
                Activation::Gelu
            } else {
                Activation::Silu
            };
            let gate = gated.then_some(activation);
            let kernel = target.tiled_linear(sizes, count, None, tiled_as, gate);
            let weights = weights(dtype, outputs, columns);
            compare_matmul(
                &device,
                sizes,
                kernel,
                weights,
                [count, live],
                [outputs, columns],
                splits,
            );
        }
    }
}

pub(super) fn compare_matmul(
    device: &Device,
    sizes: Sizes,
    kernel: TiledLinear,
    weights: Value,
    [count, live]: [usize; 2],
    [outputs, columns]: [usize; 2],
    splits: usize,
) {
    let args = tiled_linear::Named {
        rows: rows(count, live),
        weights,
        input: input(kernel.input, count * columns),
        output: match kernel.gate.is_some() {
            true => output(kernel.input, count * outputs / 2, live * outputs / 2),
            false => output(
                DType::F32,
                splits * count * outputs,
                splits * live * outputs,
            ),
        },
        outputs: Value::Scalar(outputs as u32),
        columns: Value::Scalar(columns as u32),
        bias: Value::Null,
        tiles: Value::Null,
        members: Value::Null,
    };
    let grid = kernel.grid(count, outputs, splits);
    compare(
        device,
        sizes,
        Spec::TiledLinear(kernel),
        grid,
        args.into_list(),
    );
}
