//! Every form of the delta-net, against the twin of the recurrent one.

use bytemuck::{Zeroable, cast_slice};

use super::rig::{Card, Case, Outcome, Rig, expect};
use super::values::{GREEDY, Value, given, input, noise, sizes};
use crate::model::kernels::delta::{self, AT, Delta, DeltaHeads, SOLVED_BYTES, TAPS};
use crate::model::kernels::{
    Arguments, NONE, PAGE_TOKENS, Row, RowRequest, Sequence, Sizes, Spec, Target, Tile,
};
use crate::model::quant::DType::{self, F16, F32};
use crate::model::quant::number::widened;

/// A sequence's first position, its rows, and how many of those are accepted. The others hold NaN
/// and infinity.
type Run = (u32, u32, u32);

/// What a delta-net's kernels are given.
#[derive(Clone)]
pub struct Step {
    pub runs: Vec<Run>,
    pub first_head: u32,
    pub layers: usize,
}

/// The states after `kernels`, and the last layer's output in the accepted rows.
///
/// A sequence has its own slot, then one that the end of each page asks for, and before those one
/// that every other row asks for in vain. A row's sums depend only on its place among those accepted.
pub fn run(rig: &Rig, kernels: &[Delta], step: &Step) -> Outcome<[Vec<f32>; 2]> {
    let (heads, sizes) = (kernels[0].heads, rig.sizes);
    let Step {
        runs: ref step,
        first_head,
        layers,
    } = *step;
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

    let (count, slot_heads) = (rows.len(), layers * heads.values);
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
        journal: given(&vec![f32::NAN; count * layers * heads.entry_len()]),
        sequences: given(&sequences),
        output: given(&vec![0u8; count * output_pitch * kernels[0].input.bytes()]),
    };
    let (mut values, mut results) = (args.into_list(), Vec::new());
    let is_commit = |it: &&Delta| matches!(it.stage, delta::Stage::Commit(_));
    let of_layer = |layer| (kernels.iter().filter(|it| !is_commit(it))).map(move |it| (layer, it));
    let commit = kernels.iter().filter(is_commit).map(|it| (0, it));
    for (layer, &kernel) in (0..layers).flat_map(of_layer).chain(commit) {
        values[AT.first_state] = Value::Scalar((layer * heads.values) as u32);
        values[AT.sums] = given(&sums(layer, pitch, &is_accepted));
        let grid = kernel.grid(count, [runs.len(), chunks.len()], slot_heads);
        results = rig.launch(Spec::Delta(kernel), grid, &values)?;
        for at in [AT.states, AT.mixed, AT.solved, AT.journal, AT.output] {
            values[at] = given(&results[at]);
        }
    }
    let slot_bytes = states.len() / slots as usize;
    let [before, after] =
        [&states, &results[AT.states]].map(|it| it.chunks(slot_bytes).nth(step.len()));
    expect(before == after, || {
        format!("a snapshot is taken in vain\nin {kernels:?}")
    })?;
    let output = widened(kernels[0].input, &results[AT.output]);
    let each = output
        .chunks(output_pitch)
        .zip(is_accepted.into_iter().chain([true]));
    let accepted = each.filter(|it| it.1).flat_map(|it| it.0).copied();
    Ok([widened(F32, &results[AT.states]), accepted.collect()])
}

/// With a pad row at the end.
fn sums(layer: usize, pitch: usize, is_accepted: &[bool]) -> Vec<u8> {
    let count = is_accepted.iter().filter(|it| **it).count() + 1;
    let finite = noise(F32, count * pitch + layer, (-2.0, 2.0));
    let mut finite = finite.chunks(4 * pitch);
    let refused = [f32::NAN, f32::INFINITY].repeat(pitch / 2);
    let row = |is_accepted: &bool| match is_accepted {
        true => finite.next().expect("there is one for each"),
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
pub fn shapes() -> [(DeltaHeads, u32); 4] {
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

pub fn cpu() -> Target {
    Target::new("cpu", 1, 1)
}

/// What the recurrent twin makes of the accepted rows alone.
pub fn expected(sizes: Sizes, like: Delta, step: &Step) -> Outcome<[Vec<f32>; 2]> {
    let mut step = step.clone();
    step.runs.iter_mut().for_each(|run| run.1 = run.2);
    let mut twin = cpu().delta(sizes, like.heads, 64, true);
    twin[0].input = like.input;
    Rig::on_cpu(sizes, &[Spec::Delta(twin[0])], |rig| run(rig, &twin, &step))
}

fn check(rig: &Rig, kernels: &[Delta], step: &Step) -> Outcome {
    let ours = run(rig, kernels, step)?;
    let twins = expected(rig.sizes, kernels[0], step)?;
    // The chunked form rounds its operands to 16 bits.
    let rounding = kernels[0].is_chunked().then_some(kernels[0].operands);
    let types = [F32, kernels[0].input].map(|it| rounding.unwrap_or(it));
    for ((ours, twin), dtype) in ours.iter().zip(&twins).zip(types) {
        let tolerance = match dtype {
            F32 => 2e-4,
            F16 => 8e-3,
            DType::Bf16 => 6e-2,
        };
        let len = ours.len();
        assert_eq!(len, twin.len());
        for (at, (&a, &b)) in ours.iter().zip(twin).enumerate() {
            expect(rig.is_close(a, b, tolerance), || {
                format!("element {at} of {len} is {a:e}, not {b:e}\nin {kernels:?}")
            })?;
        }
    }
    Ok(())
}

fn case(sizes: Sizes, kernels: Vec<Delta>, step: Step) -> Case {
    let specs = Vec::from_iter(kernels.iter().copied().map(Spec::Delta));
    Case::new(sizes, specs, move |rig| check(rig, &kernels, &step))
}

/// The case for any kernels of the chunked form: more chunks than stages, and short ones at each end.
pub(super) fn of_chunked(sizes: Sizes, kernels: Vec<Delta>) -> Case {
    let step = Step {
        runs: vec![(94, 70, 70)],
        first_head: 0,
        layers: 1,
    };
    case(sizes, kernels, step)
}

fn in_each_shape(kernels_for: impl Fn(DeltaHeads) -> Vec<Delta>, runs: &[Run]) -> [Case; 4] {
    shapes().map(|(heads, first_head)| {
        let step = Step {
            runs: runs.to_vec(),
            first_head,
            layers: 2,
        };
        case(sizes(F16), kernels_for(heads), step)
    })
}

pub fn decode_steps(card: &Card, cases: &mut Vec<Case>) {
    let kernels = |heads| card.own.delta(sizes(F16), heads, 64, false);
    cases.extend(in_each_shape(kernels, &[(0, 1, 1), (63, 1, 1), (40, 1, 1)]));
}

pub fn prompts(card: &Card, cases: &mut Vec<Case>) {
    // Many chunks; a decode row; chunks shorter than the history, before and after a snapshot.
    let runs = [(0, 140), (9, 1), (30, 3), (63, 35)].map(|(start, count)| (start, count, count));
    for target in [card.own, card.plain] {
        cases.extend(in_each_shape(
            |it| target.delta(sizes(F16), it, 64, true),
            &runs,
        ));
    }
}

pub fn rounds(card: &Card, cases: &mut Vec<Case>) {
    // A page ends before the last accepted row, in it, in a refused one, or not at all.
    let long = [(26, 16, 16), (63, 9, 1), (29, 5, 2), (0, 1, 1)];
    for (rows, runs) in [(64, &long[..]), (4, &[(30, 4, 3)])] {
        let kernels = |heads| card.own.delta_round(sizes(F16), heads, rows).to_vec();
        cases.extend(in_each_shape(kernels, runs));
    }
}
