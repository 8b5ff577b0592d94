//! Makes the case for any fused or tiled product: plain or quantised, dense or with experts.

use bytemuck::pod_collect_to_vec;

use super::matrices::random_matrix;
use super::rig::{Case, Outcome, Rig};
use super::routing::{tiles_and_members, used_experts};
use super::values::{Value, cache, given, input, noise, output, rows};
use crate::model::kernels::epilogue::{self, Epilogue, gating, plain, residual, rotation};
use crate::model::kernels::fused_linear::FusedLinear;
use crate::model::kernels::structs::ExpertReads;
use crate::model::kernels::tiled_linear::{self, STEP_COLUMNS, TiledLinear};
use crate::model::kernels::work::Routed;
use crate::model::kernels::{Arguments, Sizes, Spec};
use crate::model::quant::DType::{self, F32};
use crate::model::quant::packing::{Packing, STRIP};

/// More sums of squares than a wave has lanes.
pub(super) const PARTS: usize = 70;

/// One matrix, or one for each expert that is used.
fn weights(
    sizes: Sizes,
    packing: Option<Packing>,
    routed: Option<Routed>,
    shape: [usize; 2],
) -> Value {
    let ([outputs, columns], count) = (shape, routed.map_or(1, |it| used_experts(it.router)));
    let bound = (columns as f32).sqrt().recip() * 3.0;
    Value::Weights(match packing {
        Some(it) => Vec::from_iter((0..count).map(|seed| random_matrix(it, shape, seed))).concat(),
        None => noise(
            sizes.weight_type,
            count * outputs * columns,
            (-bound, bound),
        ),
    })
}

/// The case for a product as it is, in a step of so many rows, of which so many are live.
pub(super) fn fused(sizes: Sizes, product: FusedLinear, rows: [usize; 2]) -> Case {
    Case::new(sizes, [Spec::FusedLinear(product)], move |rig| {
        check_fused(rig, product, rows)
    })
}

/// The case for any fused product. Every row of a tile is live, and with experts there is a second tile.
pub(super) fn of_fused(sizes: Sizes, product: FusedLinear) -> Case {
    let is_sorted = product.routed.is_some_and(|it| it.is_sorted);
    fused(
        sizes,
        product,
        [product.rows + if is_sorted { 8 } else { 0 }; 2],
    )
}

/// A product's shape is compiled into it, and may be that of a model's head. If all its blocks do the
/// same, only the first few are launched, and the twin is that of so narrow a matrix.
fn check_fused(rig: &Rig, product: FusedLinear, [count, live]: [usize; 2]) -> Outcome {
    let are_alike = product.routed.is_none()
        && product.packing.is_none_or(|it| it.layouts().count() == 1)
        && !matches!(product.epilogue, Epilogue::Rotate(_));
    let mut narrow = product;
    if are_alike {
        narrow.outputs = product
            .outputs
            .min(usize::max(128, 2 * product.tiling.tile));
    }
    let (spec, grid) = (Spec::FusedLinear(product), narrow.grid(count));
    let mut values = fused_values(rig.sizes, narrow, [count, live])?;
    if narrow == product {
        return rig.compare(spec, grid, &values);
    }

    let twins = rig.launch_twin(Spec::FusedLinear(narrow), grid, &values)?;
    // The kernel's rows of output lie further apart than the twin's. Each is the start of one.
    let mut row_bytes = Vec::new();
    for (position, value) in values.iter_mut().enumerate() {
        if let Value::Buffer(bytes, Some(_)) = value {
            let len = bytes.len() / count;
            let pitch = len / narrow.blocks() * product.blocks();
            let mut wide = vec![0; count * pitch];
            for (to, row) in wide.chunks_mut(pitch).zip(bytes.chunks(len)) {
                to[..len].copy_from_slice(row);
            }
            *bytes = wide;
            row_bytes.push((position, len, pitch));
        }
    }
    let mut ours = rig.launch(spec, grid, &values)?;
    for (position, len, pitch) in row_bytes {
        ours[position] = Vec::from_iter(ours[position].chunks(pitch).map(|it| &it[..len])).concat();
    }
    rig.compare_results(spec, &values, [ours, twins])
}

fn fused_values(
    sizes: Sizes,
    product: FusedLinear,
    [count, live]: [usize; 2],
) -> Outcome<Vec<Value>> {
    let FusedLinear {
        outputs,
        routed,
        parts,
        ..
    } = product;
    let columns = product.columns / routed.map_or(1, Routed::joined);
    let (experts, chosen) = routed.map_or((1, 1), |it| (it.router.experts, it.router.chosen));
    let [tiles, members] = match routed.filter(|it| it.is_sorted) {
        Some(it) => tiles_and_members(it.router, count, product.rows)?,
        None => [Value::Null, Value::Null],
    };
    let mut logits: Vec<f32> = pod_collect_to_vec(&noise(F32, experts, (-1.0, 1.0)));
    logits[routed.map_or(1, |it| used_experts(it.router))..].fill(-50.0);
    // Quantised weights do not shrink as rows grow, so past this length the inputs do.
    let most_input = match product.packing {
        Some(_) => (2816.0 / product.columns as f32).sqrt().min(1.0),
        None => 1.0,
    };
    let inputs = noise(
        product.input,
        chosen * count * columns,
        (-most_input, most_input),
    );
    // An input's headroom is undone by sums of squares that are as much larger. Whatever the sizes,
    // the norm then scales by about 1.3.
    let headroom = if product.input == DType::F16 {
        256.0
    } else {
        1.0
    };
    let most_square = headroom * 7.0 / 6.0 * sizes.hidden as f32 / parts.max(1) as f32;
    let mut values = epilogue::Named {
        weights: weights(sizes, product.packing, routed, [outputs, columns]),
        bias: input(F32, experts * outputs).only_if(product.bias),
        rows: rows(count, live),
        input: Value::Buffer(inputs, None),
        squares: given(&noise(F32, count * parts, (0.0, most_square))).only_if(parts > 0),
        tiles,
        members,
        logits: given(&logits).only_if(routed.is_some()),
        expert_scales: input(F32, experts.max(64)).only_if(routed.is_some()),
        reads: Value::Record(vec![0; size_of::<ExpertReads>()]).only_if(routed.is_some()),
    }
    .into_list();

    let per_row = |dtype, len: usize| output(dtype, count * len, live * len);
    let per_choice = |dtype, len: usize| per_row(dtype, chosen * len);
    values.extend(match product.epilogue {
        Epilogue::Plain | Epilogue::Add => plain::Named {
            output: per_choice(F32, outputs),
        }
        .into_list(),
        Epilogue::Rotate(it) => rotation::Named {
            rope: input(F32, count * 2 * sizes.rope_pairs),
            queries: per_row(F32, it.heads.queries * it.heads.pitch),
            cache: cache(it.heads, live),
        }
        .into_list(),
        Epilogue::Gate(_) => gating::Named {
            output: per_choice(product.input, outputs / 2),
        }
        .into_list(),
        Epilogue::Residual(_) => residual::Named {
            gain: input(F32, outputs),
            residual: per_row(F32, outputs),
            next_input: per_row(product.input, outputs),
            next_squares: per_row(F32, product.blocks()),
        }
        .into_list(),
    });
    Ok(values.into_vec())
}

/// A tiled product, and what it is given as it is launched.
#[derive(Clone, Copy)]
pub(super) struct Tiled {
    pub kernel: TiledLinear,
    /// All, and the live ones.
    pub rows: [usize; 2],
    pub shape: [usize; 2],
    pub splits: usize,
    /// Only one with experts can.
    pub has_bias: bool,
}

impl Tiled {
    /// For any kernel: a whole tile in each layout, and more steps than stages.
    pub fn smallest(kernel: TiledLinear) -> Self {
        let leading = kernel.packing.iter().flat_map(|it| it.leading).flatten();
        let leading: usize = leading.map(|(_, strips)| strips * STRIP).sum();
        let outputs = match kernel.packing.is_some_and(|it| it.apart) {
            true => 2 * leading,
            false => (leading + kernel.tile_outputs).next_multiple_of(128),
        };
        let columns = (kernel.pipeline.map_or(1, |it| it.stages) + 2) * STEP_COLUMNS;
        Self {
            kernel,
            rows: match kernel.routed {
                Some(_) => [kernel.tile_rows + 8, kernel.tile_rows + 7],
                None => [kernel.tile_rows; 2],
            },
            // Some quantised types have blocks of 256 columns.
            shape: [outputs, columns.next_multiple_of(256)],
            splits: 1,
            has_bias: kernel.routed.is_some(),
        }
    }

    pub fn case(self, sizes: Sizes) -> Case {
        Case::new(sizes, [Spec::TiledLinear(self.kernel)], move |rig| {
            self.check(rig)
        })
    }

    fn check(self, rig: &Rig) -> Outcome {
        let (kernel, [count, live], [outputs, columns]) = (self.kernel, self.rows, self.shape);
        let routed = kernel.routed;
        let (experts, chosen) = routed.map_or((1, 1), |it| (it.router.experts, it.router.chosen));
        let ([tiles, members], compared) = match routed {
            Some(it) => (
                tiles_and_members(it.router, count, kernel.tile_rows)?,
                count,
            ),
            None => ([Value::Null, Value::Null], live),
        };
        let (dtype, len) = match kernel.gate {
            Some(_) => (kernel.input, chosen * outputs / 2),
            None => (F32, chosen * self.splits * outputs),
        };
        let args = tiled_linear::Named {
            rows: rows(count, live),
            weights: weights(rig.sizes, kernel.packing, routed, self.shape),
            input: input(kernel.input, chosen * count * columns),
            output: output(dtype, count * len, compared * len),
            outputs: Value::Scalar(outputs as u32),
            columns: Value::Scalar(columns as u32),
            bias: input(F32, experts * outputs).only_if(self.has_bias),
            tiles,
            members,
        };
        let grid = kernel.grid(count, outputs, self.splits);
        rig.compare(Spec::TiledLinear(kernel), grid, &args.into_list())
    }
}
