//! Every form of the delta-net, against the twin of the recurrent one.

use bytemuck::{Zeroable, cast_slice};

use super::rig::{Value, given, input, launch, noise, with_and_without_units};
use super::{GREEDY, sizes};
use crate::Device;
use crate::model::kernels::delta::{self, AT, Delta, DeltaHeads, SOLVED_BYTES, TAPS};
use crate::model::kernels::{
    Arguments, NONE, PAGE_TOKENS, Row, RowRequest, Sequence, Spec, Target, Tile,
};
use crate::model::quant::DType::{self, F16, F32};
use crate::model::quant::number::widened;

const LAYERS: usize = 2;

/// A sequence's first position, its rows, and how many of those are accepted. The others hold NaN
/// and infinity.
type Run = (u32, u32, u32);

/// The states after `kernels`, and the last layer's output in the accepted rows.
///
/// A sequence has its own slot, then one that the end of each page asks for, and before those one
/// that every other row asks for in vain. A row's sums depend only on its place among those accepted.
fn run(device: &Device, kernels: &[Delta], first_head: u32, step: &[Run]) -> [Vec<f32>; 2] {
    let (heads, sizes) = (kernels[0].heads, sizes(F16));
    let (mut requests, mut rows, mut runs, mut chunks) = (vec![], vec![], vec![], vec![]);
    let (mut sequences, mut is_accepted) = (vec![GREEDY; step.len()], vec![]);
    let untouched = step.len() as u32;
    let mut slots = untouched + 1;
    for (slot, &(start, count, accepted)) in (0..untouched).rev().zip(step) {
        let (first, position) = (rows.len() as u32, start + accepted);
        runs.push(Tile { first, count });
        sequences[slot as usize] = Sequence {
            start,
            position,
            ..GREEDY
        };
        for position in start..start + count {
            let offset = position as usize % PAGE_TOKENS;
            if position == start || offset == 0 {
                let first = rows.len() as u32;
                let count = ((PAGE_TOKENS - offset) as u32).min(start + count - position);
                chunks.push(Tile { first, count });
            }
            is_accepted.push(position < start + accepted);
            let is_kept = offset == PAGE_TOKENS - 1 && position < start + accepted;
            let (snapshot, length) = (if is_kept { slots } else { untouched }, position + 1);
            slots += u32::from(is_kept);
            requests.push(RowRequest {
                slot,
                // The last page end of the longest prompt asks for none.
                snapshot: if length == 128 { NONE } else { snapshot },
                ..RowRequest::PAD
            });
            rows.push(Row {
                slot,
                length,
                ..Row::zeroed()
            });
        }
    }
    requests.push(RowRequest::PAD);
    rows.push(Row::zeroed());
    runs.push(Tile::zeroed());
    chunks.push(Tile::zeroed());

    let (count, slot_heads) = (rows.len(), LAYERS * heads.values);
    let (pitch, output_pitch) = (heads.joined_pitch(sizes), heads.output_pitch(sizes));
    // From a head that forgets nearly nothing to one that forgets all.
    let rates = Vec::from_iter((0..heads.values).map(|it| -0.002 * 30f32.powi(it as i32 % 4)));
    let states = states(heads, slots as usize * slot_heads);
    let args = delta::Named {
        requests: given(&requests),
        rows: given(&rows),
        runs: given(&runs),
        chunks: given(&chunks),
        sums: Value::Null,
        taps: input(F32, TAPS * heads.channels()),
        rates: given(&rates),
        time_biases: input(F32, heads.values),
        gain: input(F32, heads.value_size),
        first_head: Value::Scalar(first_head),
        states: given(&states),
        slot_heads: Value::Scalar(slot_heads as u32),
        first_state: Value::Null,
        mixed: input(F16, count * heads.channels()),
        solved: input(F16, count * heads.values * SOLVED_BYTES / 2),
        journal: given(&vec![f32::NAN; count * LAYERS * heads.entry_len()]),
        sequences: given(&sequences),
        output: given(&vec![0u8; count * output_pitch * kernels[0].input.bytes()]),
    };
    let (mut values, mut results) = (args.into_list(), Vec::new());
    let is_commit = |it: &&Delta| matches!(it.stage, delta::Stage::Commit(_));
    let of_layer = |layer| (kernels.iter().filter(|it| !is_commit(it))).map(move |it| (layer, it));
    let commit = kernels.iter().filter(is_commit).map(|it| (0, it));
    for (layer, &kernel) in (0..LAYERS).flat_map(of_layer).chain(commit) {
        values[AT.first_state] = Value::Scalar((layer * heads.values) as u32);
        values[AT.sums] = given(&sums(layer, pitch, &is_accepted));
        let grid = kernel.grid(count, [runs.len(), chunks.len()], slot_heads);
        results = launch(device, sizes, Spec::Delta(kernel), grid, &values);
        for at in [AT.states, AT.mixed, AT.solved, AT.journal, AT.output] {
            values[at] = given(&results[at]);
        }
    }
    let slot_bytes = states.len() / slots as usize;
    let [before, after] =
        [&states, &results[AT.states]].map(|it| it.chunks(slot_bytes).nth(step.len()));
    assert!(before == after, "{kernels:?} took a snapshot in vain");
    let output = widened(kernels[0].input, &results[AT.output]);
    let each = output
        .chunks(output_pitch)
        .zip(is_accepted.into_iter().chain([true]));
    let accepted = each.filter(|it| it.1).flat_map(|it| it.0).copied();
    [widened(F32, &results[AT.states]), accepted.collect()]
}

/// With a pad row at the end.
fn sums(layer: usize, pitch: usize, is_accepted: &[bool]) -> Vec<u8> {
    let count = is_accepted.iter().filter(|it| **it).count() + 1;
    let finite = noise(F32, count * pitch + layer, (-2.0, 2.0));
    let mut finite = finite.chunks(4 * pitch);
    let refused = [f32::NAN, f32::INFINITY].repeat(pitch / 2);
    let row = |is_accepted: &bool| match is_accepted {
        true => finite.next().unwrap(),
        false => cast_slice(&refused),
    };
    Vec::from_iter(is_accepted.iter().chain(&[true]).map(row)).concat()
}

/// Heads that share keys have the same history of them, so here all have one history.
fn states(heads: DeltaHeads, count: usize) -> Vec<u8> {
    let (mut states, len) = (
        noise(F32, count * heads.state_len(), (-0.5, 0.5)),
        4 * heads.state_len(),
    );
    let history = 4 * heads.key_size * heads.value_size..len;
    (1..count).for_each(|it| states.copy_within(history.clone(), it * len + history.start));
    states
}

/// Each with its `first_head`. The last two are a rank's heads, of which some read no key head and
/// some the same.
fn shapes() -> [(DeltaHeads, u32); 4] {
    [
        ([2, 6, 3], [128, 128], false, 0),
        ([2, 4, 2], [64, 32], true, 0),
        ([3, 5, 5], [32, 64], false, 3),
        ([4, 3, 3], [32, 128], true, 6),
    ]
    .map(
        |([keys, values, ratio], [key_size, value_size], is_tiled, first_head)| {
            let heads = DeltaHeads {
                keys,
                values,
                key_size,
                value_size,
                ratio,
                is_tiled,
            };
            (heads, first_head)
        },
    )
}

fn cpu() -> Target {
    Target::new("cpu", 1, 1)
}

/// What the recurrent twin makes of the accepted rows alone.
fn expected(like: Delta, first_head: u32, step: &[Run]) -> [Vec<f32>; 2] {
    let step = Vec::from_iter(step.iter().map(|&(start, _, count)| (start, count, count)));
    let mut twin = cpu().delta(sizes(F16), like.heads, 64, true);
    twin[0].input = like.input;
    run(&Device::cpu(), &twin, first_head, &step)
}

fn check(device: &Device, kernels_for: impl Fn(DeltaHeads) -> Vec<Delta>, step: &[Run]) {
    for (heads, first_head) in shapes() {
        let kernels = kernels_for(heads);
        let ours = run(device, &kernels, first_head, step);
        let twins = expected(kernels[0], first_head, step);
        // The chunked form rounds its operands to 16 bits.
        let rounding = kernels[0].is_chunked().then_some(kernels[0].operands);
        let tolerance = |dtype| match dtype {
            F32 => 2e-4,
            F16 => 8e-3,
            DType::Bf16 => 6e-2,
        };
        let types = [F32, kernels[0].input].map(|it| rounding.unwrap_or(it));
        for ((ours, twin), dtype) in ours.iter().zip(&twins).zip(types) {
            assert_eq!(ours.len(), twin.len());
            for (at, (a, b)) in ours.iter().zip(twin).enumerate() {
                let agree = (a - b).abs() <= tolerance(dtype) * b.abs().max(1.0);
                assert!(
                    agree,
                    "{kernels:?}: element {at} of {} is {a:e}, not {b:e}",
                    ours.len()
                );
            }
        }
    }
}

#[test]
fn a_round_is_exactly_its_accepted_rows() {
    for (accepted, (heads, first_head)) in (1..=16).zip(shapes().into_iter().cycle()) {
        // Pages end in the sixth row, the first, none and the last.
        let step = [
            (26, 16, accepted),
            (63, 4, 1 + accepted % 4),
            (0, 1, 1),
            (29, 3, 1 + accepted % 3),
        ];
        let kernels = cpu().delta_round(sizes(F16), heads, 64);
        let ours = run(&Device::cpu(), &kernels, first_head, &step);
        let is_equal = ours == expected(kernels[0], first_head, &step);
        assert!(is_equal, "{heads:?}: {step:?}");
    }
}

#[test]
fn a_snapshot_is_the_state_at_the_end_of_the_page() {
    let (heads, first_head) = shapes()[1];
    let kernels = cpu().delta_round(sizes(F16), heads, 4);
    // The slots are the sequence's, the untouched one and the snapshot.
    let [states, _] = run(&Device::cpu(), &kernels, first_head, &[(30, 4, 2)]);
    let slots = Vec::from_iter(states.chunks(states.len() / 3));
    assert!(slots[2] == slots[0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_decode_step_matches_its_twin() {
    let (device, targets) = with_and_without_units();
    let kernels = |heads| targets[0].delta(sizes(F16), heads, 64, false);
    check(&device, kernels, &[(0, 1, 1), (63, 1, 1), (40, 1, 1)]);
}

#[test]
#[ignore = "needs a GPU"]
fn prompts_match_the_recurrent_twin() {
    let (device, targets) = with_and_without_units();
    // Many chunks; a decode row; chunks shorter than the history, before and after a snapshot.
    let step = [(0, 140), (9, 1), (30, 3), (63, 35)].map(|(start, count)| (start, count, count));
    for target in [targets[0], targets[targets.len() - 1]] {
        check(&device, |it| target.delta(sizes(F16), it, 64, true), &step);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rounds_match_the_recurrent_twin() {
    let (device, targets) = with_and_without_units();
    // A page ends before the last accepted row, in it, in a refused one, or not at all.
    let long = [(26, 16, 16), (63, 9, 1), (29, 5, 2), (0, 1, 1)];
    for (rows, step) in [(64, &long[..]), (4, &[(30, 4, 3)])] {
        let kernels = |heads| targets[0].delta_round(sizes(F16), heads, rows).to_vec();
        check(&device, kernels, step);
    }
}
