//! Routing, and the routes that the products with experts are given.

use bytemuck::{Zeroable, pod_collect_to_vec};

use super::rig::{Card, Case, Outcome, Rig, expect};
use super::values::{Value, given, input, rows, sizes};
use crate::model::kernels::choose::{Router, Weighing};
use crate::model::kernels::structs::{ExpertReads, ExpertTile, Member};
use crate::model::kernels::{Arguments, Spec, route};
use crate::model::quant::DType::{Bf16, F32};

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
fn sort(
    rig: &Rig,
    router: Router,
    count: usize,
    tile_rows: usize,
    bias: &[f32],
) -> Outcome<Sorted> {
    let (sizes, most_tiles) = (rig.sizes, router.most_tiles(count, tile_rows));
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
    let grid = route::grid(count, rig.device.info().wave_size.max(32) as usize);
    let results = rig.launch(Spec::Route(router), grid, &args.into_list())?;
    let is_reset = results[route::AT.counts].iter().all(|it| *it == 0);
    expect(is_reset, || "its counts are not left at zero".into())?;
    Ok(Sorted {
        tiles: pod_collect_to_vec(&results[route::AT.tiles]),
        members: pod_collect_to_vec(&results[route::AT.members]),
        reads: pod_collect_to_vec(&results[route::AT.reads])[0],
    })
}

fn sort_by_twin(router: Router, count: usize, tile_rows: usize, bias: &[f32]) -> Outcome<Sorted> {
    Rig::on_cpu(sizes(Bf16), &[Spec::Route(router)], |rig| {
        sort(rig, router, count, tile_rows, bias)
    })
}

/// How many experts a product's case has weights for. No row chooses a later one.
pub(super) fn used_experts(router: Router) -> usize {
    router.experts.min(router.chosen + 3)
}

/// One expert has every row, and one has none.
pub(super) fn tiles_and_members(
    router: Router,
    count: usize,
    tile_rows: usize,
) -> Outcome<[Value; 2]> {
    let mut bias = vec![0.0, -9.0, 2.5];
    bias.resize(used_experts(router), 0.0);
    bias.resize(router.experts, -50.0);
    let sorted = sort_by_twin(router, count, tile_rows, &bias)?;
    Ok([given(&sorted.tiles), given(&sorted.members)])
}

pub fn routes(_: &Card, cases: &mut Vec<Case>) {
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
        let check = move |rig: &Rig| check(rig, router, count, tile_rows, bias);
        cases.push(Case::new(sizes(Bf16), [Spec::Route(router)], check));
    }
}

fn check(rig: &Rig, router: Router, count: usize, tile_rows: usize, bias: &[f32]) -> Outcome {
    let ours = sort(rig, router, count, tile_rows, bias)?;
    let twin = sort_by_twin(router, count, tile_rows, bias)?;
    let [found, wanted] = [&ours, &twin].map(|it| (&it.tiles, it.reads));
    expect(found == wanted, || {
        format!("its tiles are {found:?}, not {wanted:?}")
    })?;
    assert_eq!(twin.choices().len(), (count - 1) * router.chosen);
    for (found @ (expert, a), wanted @ (its_expert, b)) in
        ours.choices().into_iter().zip(twin.choices())
    {
        let weighs_alike = match bias.iter().any(|it| it.is_nan()) {
            true => a.weight.is_nan() && b.weight.is_nan(),
            false => (a.weight - b.weight).abs() < 1e-4,
        };
        let agree = weighs_alike && (expert, a.row, a.choice) == (its_expert, b.row, b.choice);
        expect(agree, || format!("a choice is {found:?}, not {wanted:?}"))?;
    }
    Ok(())
}
