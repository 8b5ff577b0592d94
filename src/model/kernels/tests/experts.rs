//! Routing, and the products with experts.

use bytemuck::{Zeroable, pod_collect_to_vec};

use super::products::weights;
use super::rig::{
    Value, compare, given, gpu, input, launch, noise, output, with_and_without_units,
};
use super::{rows, sizes};
use crate::Device;
use crate::model::kernels::choose::{Router, Weighing};
use crate::model::kernels::cpu::tests::{LAYOUTS, mixes, random_matrix};
use crate::model::kernels::epilogue::{self, Epilogue, gating, plain, residual};
use crate::model::kernels::gate::Activation;
use crate::model::kernels::route;
use crate::model::kernels::structs::{ExpertReads, ExpertTile, Member};
use crate::model::kernels::work::Routed;
use crate::model::kernels::{Arguments, Sizes, Spec, Target, tiled_linear};
use crate::model::quant::DType::{self, Bf16, F32};
use crate::model::quant::packing::Packing;

const ROUTER: Router = Router {
    experts: 6,
    chosen: 3,
    weighing: Weighing::SoftmaxOfChosen,
};
const CLAMPED: Activation = Activation::Clamped {
    slope: 1.7,
    limit: 0.5,
};
const SHAPE: [usize; 2] = [128, 768];
const PARTS: usize = 70;

struct Sorted {
    tiles: Vec<ExpertTile>,
    members: Vec<Member>,
    reads: ExpertReads,
}

impl Sorted {
    /// Each member with its expert, in the order of their choices.
    fn choices(&self) -> Vec<(u16, Member)> {
        let members = self.tiles.iter().flat_map(|tile| {
            let members = &self.members[tile.first as usize..][..tile.count.into()];
            members.iter().map(|it| (tile.expert, *it))
        });
        let mut members = Vec::from_iter(members);
        members.sort_by_key(|it| it.1.choice);
        members
    }
}

/// Routes `count` rows, of which the last is a pad row, from two splits of noise and a `bias`.
fn sort(device: &Device, router: Router, count: usize, tile_rows: usize, bias: &[f32]) -> Sorted {
    let (sizes, most_tiles) = (sizes(Bf16), router.most_tiles(count, tile_rows));
    let (pitch, mut bias) = (sizes.pitch(router.experts), bias.to_vec());
    bias.resize(pitch, 0.0);
    let args = route::Named {
        rows: rows(count, count - 1),
        count: Value::Scalar(count as u32),
        sums: input(F32, 2 * count * pitch),
        splits: Value::Scalar(2),
        pitch: Value::Scalar(pitch as u32),
        first_logit: Value::Scalar(if router.is_shared() { 5 } else { 0 }),
        bias: given(&bias),
        expert_scales: input(F32, pitch).only_if(router.weighing == Weighing::SoftmaxOfAll),
        counts: given(&vec![0u32; router.experts + 1]),
        members: input(F32, 2 * router.experts * count),
        tiles: input(F32, 2 * most_tiles),
        tile_rows: Value::Scalar(tile_rows as u32),
        most_tiles: Value::Scalar(most_tiles as u32),
        reads: given(&[ExpertReads::zeroed()]),
    };
    let grid = route::grid(count, device.info().wave_size.max(32) as usize);
    let results = launch(device, sizes, Spec::Route(router), grid, &args.into_list());
    assert!(results[route::AT.counts].iter().all(|it| *it == 0));
    Sorted {
        tiles: pod_collect_to_vec(&results[route::AT.tiles]),
        members: pod_collect_to_vec(&results[route::AT.members]),
        reads: pod_collect_to_vec(&results[route::AT.reads])[0],
    }
}

#[test]
fn the_twin_takes_the_largest_logits_and_the_earlier_of_a_tie() {
    let logits = [0.0, 2f32.ln(), -1.0, 0.0, f32::NEG_INFINITY, 0.0];
    let all = Router {
        weighing: Weighing::SoftmaxOfAll,
        ..ROUTER
    };
    for (router, total) in [(ROUTER, 4.0), (all, 5.0 + (-1f32).exp())] {
        let choices = router.choose(&logits, Some(&[1.0, 1.0, 1.0, 3.0, 1.0, 1.0]));
        for (choice, (expert, share)) in choices.iter().zip([(1, 2.0), (0, 1.0), (3, 3.0)]) {
            assert!(
                choice.0 == expert && (choice.1 - share / total).abs() < 1e-5,
                "{choices:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn route_matches_its_twin() {
    let (device, _) = gpu();
    for (experts, chosen, count, tile_rows, bias) in [
        (128, 8, 64, 8, &[][..]),
        (300, 16, 8, 16, &[]),
        (1, 1, 64, 16, &[]),
        // Every row chooses the same expert, and nobody the others.
        (5, 1, 256, 64, &[0.0, 50.0]),
        (40, 4, 16, 8, &[f32::NEG_INFINITY, -f32::NAN]),
    ] {
        let router = Router {
            experts,
            chosen,
            weighing: match (experts, chosen) {
                (1, _) => Weighing::Sigmoid,
                (_, 16) => Weighing::SoftmaxOfAll,
                _ => Weighing::SoftmaxOfChosen,
            },
        };
        let [ours, twin] =
            [&device, &Device::cpu()].map(|it| sort(it, router, count, tile_rows, bias));
        assert_eq!((&ours.tiles, ours.reads), (&twin.tiles, twin.reads));
        assert_eq!(twin.choices().len(), (count - 1) * chosen);
        for ((expert, a), (its_expert, b)) in ours.choices().into_iter().zip(twin.choices()) {
            assert_eq!((expert, a.row, a.choice), (its_expert, b.row, b.choice));
            match bias.iter().any(|it| it.is_nan()) {
                true => assert!(a.weight.is_nan() && b.weight.is_nan()),
                false => assert!((a.weight - b.weight).abs() < 1e-4, "{a:?}, not {b:?}"),
            }
        }
    }
}

/// Gate and up or down, of every expert, in one type.
#[derive(Clone, Copy)]
struct Case {
    target: Target,
    sizes: Sizes,
    packing: Option<Packing>,
    is_down: bool,
}

impl Case {
    fn each(check: impl Fn(&Device, Self)) {
        let (device, targets) = with_and_without_units();
        let packed = [LAYOUTS[0], LAYOUTS[9]].map(Packing::uniform).into_iter();
        let packed = packed
            .chain([mixes()[1], mixes()[3]])
            .map(|it| (None, Some(it)));
        for (dtype, packing) in packed.chain([Bf16, F32].map(|it| (Some(it), None))) {
            for (&target, is_down) in targets.iter().flat_map(|it| [(it, false), (it, true)]) {
                let sizes = sizes(dtype);
                check(
                    &device,
                    Self {
                        target,
                        sizes,
                        packing,
                        is_down,
                    },
                );
            }
        }
    }

    fn routed(self, count: usize) -> Routed {
        Routed {
            router: ROUTER,
            is_down: self.is_down,
            is_sorted: count > 1,
            awaits_routing: !self.is_down,
        }
    }

    fn weights(self) -> Value {
        let of = |expert| self.packing.map(|it| random_matrix(it, SHAPE, expert).0);
        match (0..ROUTER.experts).map(of).collect::<Option<Vec<_>>>() {
            Some(matrices) => given(&matrices.concat()),
            None => weights(self.sizes.weight_type, ROUTER.experts * SHAPE[0], SHAPE[1]),
        }
    }

    /// One expert has every row, and one has none.
    fn tiles_and_members(count: usize, tile_rows: usize) -> [Value; 2] {
        let sorted = sort(&Device::cpu(), ROUTER, count, tile_rows, &[0.0, -9.0, 2.5]);
        [given(&sorted.tiles), given(&sorted.members)]
    }

    /// Of every choice of `count` rows.
    fn output(self, input: DType, count: usize) -> Value {
        let (dtype, len) = if self.is_down {
            (F32, SHAPE[0])
        } else {
            (input, SHAPE[0] / 2)
        };
        output(
            dtype,
            ROUTER.chosen * count * len,
            ROUTER.chosen * count * len,
        )
    }
}

fn check_fused(device: &Device, case: Case, count: usize) {
    let (
        Case {
            target,
            sizes,
            packing,
            is_down,
        },
        outputs,
    ) = (case, SHAPE[0]);
    let epilogue = match (is_down, count) {
        (false, _) => Epilogue::Gate(CLAMPED),
        (true, 1) => Epilogue::Residual(0.22),
        (true, _) => Epilogue::Plain,
    };
    let mut product =
        target.fused_experts(sizes, count, epilogue, packing, SHAPE, case.routed(count));
    (product.bias, product.parts) = (true, if is_down { 0 } else { PARTS });
    let [tiles, members] = match count {
        1 => [Value::Null, Value::Null],
        _ => Case::tiles_and_members(count, product.rows),
    };
    let most = if packing.is_some() { 512.0 } else { 2.0 };
    let mut values = epilogue::Named {
        weights: case.weights(),
        bias: input(F32, ROUTER.experts * outputs),
        rows: rows(count, count),
        input: input(product.input, ROUTER.chosen * count * SHAPE[1]),
        squares: given(&noise(F32, count * PARTS, (0.0, most))).only_if(!is_down),
        tiles,
        members,
        logits: input(F32, ROUTER.experts),
        expert_scales: input(F32, 64),
        reads: Value::Record(vec![0; size_of::<ExpertReads>()]),
    }
    .into_list();
    let results = case.output(product.input, count);
    values.extend(match epilogue {
        Epilogue::Gate(_) => gating::Named { output: results }.into_list(),
        Epilogue::Plain => plain::Named { output: results }.into_list(),
        _ => residual::Named {
            gain: input(F32, outputs),
            residual: output(F32, outputs, outputs),
            next_input: output(product.input, outputs, outputs),
            next_squares: output(F32, product.blocks(), product.blocks()),
        }
        .into_list(),
    });
    compare(
        device,
        sizes,
        Spec::FusedLinear(product),
        product.grid(count),
        values,
    );
}

#[test]
#[ignore = "needs a GPU"]
fn the_experts_of_one_row_match_their_twin() {
    Case::each(|device, case| check_fused(device, case, 1));
}

#[test]
#[ignore = "needs a GPU"]
fn the_experts_of_a_batch_match_their_twin() {
    Case::each(|device, case| {
        [8, 32]
            .into_iter()
            .for_each(|it| check_fused(device, case, it))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_experts_of_a_prompt_match_their_twin() {
    Case::each(|device, case| {
        for count in [64, 256] {
            let (gate, routed) = ((!case.is_down).then_some(CLAMPED), case.routed(count));
            let kernel = (case.target).tiled_experts(case.sizes, count, case.packing, gate, routed);
            let [tiles, members] = Case::tiles_and_members(count, kernel.tile_rows);
            let args = tiled_linear::Named {
                rows: rows(count, count - 1),
                weights: case.weights(),
                input: input(kernel.input, ROUTER.chosen * count * SHAPE[1]),
                output: case.output(kernel.input, count),
                outputs: Value::Scalar(SHAPE[0] as u32),
                columns: Value::Scalar(SHAPE[1] as u32),
                bias: input(F32, ROUTER.experts * SHAPE[0]).only_if(count == 64),
                tiles,
                members,
            };
            let grid = kernel.grid(count, SHAPE[0], 1);
            compare(
                device,
                case.sizes,
                Spec::TiledLinear(kernel),
                grid,
                args.into_list(),
            );
        }
    });
}
