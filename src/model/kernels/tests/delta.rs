//! Both forms of the delta-net, against the twin of the recurrent one.

use bytemuck::Zeroable;

use super::rig::{Value, given, input, launch, noise, with_and_without_units};
use super::sizes;
use crate::Device;
use crate::model::kernels::delta::{self, AT, Delta, DeltaHeads, SOLVED_BYTES, TAPS};
use crate::model::kernels::{Arguments, NONE, PAGE_TOKENS, Row, RowRequest, Spec, Target, Tile};
use crate::model::quant::DType::{self, F16, F32};
use crate::model::quant::number::widened;

/// The states and the output after `kernels`. Each sequence gives its first position and its rows, and
/// takes a snapshot at the end of every page.
fn run(
    device: &Device,
    kernels: &[Delta],
    first_head: u32,
    sequences: &[(u32, u32)],
) -> [Vec<f32>; 2] {
    let (heads, sizes) = (kernels[0].heads, sizes(F16));
    let (mut requests, mut rows, mut runs, mut chunks) = (vec![], vec![], vec![], vec![]);
    let mut slots = sequences.len() as u32;
    for (slot, &(start, count)) in (0..slots).rev().zip(sequences) {
        let first = rows.len() as u32;
        runs.push(Tile { first, count });
        for position in start..start + count {
            let offset = position as usize % PAGE_TOKENS;
            if position == start || offset == 0 {
                let (first, count) = (rows.len() as u32, (PAGE_TOKENS - offset) as u32);
                let count = count.min(start + runs[runs.len() - 1].count - position);
                chunks.push(Tile { first, count });
            }
            let ends_page = offset == PAGE_TOKENS - 1;
            let (snapshot, length) = (if ends_page { slots } else { NONE }, position + 1);
            slots += u32::from(ends_page);
            requests.push(RowRequest {
                slot,
                snapshot,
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

    let (count, slot_heads) = (rows.len(), heads.values + 3);
    // From a head that forgets nearly nothing to one that forgets all.
    let rates = Vec::from_iter((0..heads.values).map(|it| -0.002 * 30f32.powi(it as i32 % 4)));
    let args = delta::Named {
        requests: given(&requests),
        rows: given(&rows),
        runs: given(&runs),
        chunks: given(&chunks),
        sums: given(&noise(F32, count * heads.joined_pitch(sizes), (-2.0, 2.0))),
        taps: input(F32, TAPS * heads.channels()),
        rates: given(&rates),
        time_biases: input(F32, heads.values),
        gain: input(F32, heads.value_size),
        first_head: Value::Scalar(first_head),
        states: given(&states(heads, slots as usize * slot_heads)),
        slot_heads: Value::Scalar(slot_heads as u32),
        first_state: Value::Scalar(2),
        mixed: input(F16, count * heads.channels()),
        solved: input(F16, count * heads.values * SOLVED_BYTES / 2),
        output: input(kernels[0].input, count * heads.output_pitch(sizes)),
    };
    let (mut values, mut results) = (args.into_list(), Vec::new());
    for &kernel in kernels {
        let grid = kernel.grid(count, runs.len(), chunks.len());
        results = launch(device, sizes, Spec::Delta(kernel), grid, &values);
        for at in [AT.states, AT.mixed, AT.solved] {
            values[at] = given(&results[at]);
        }
    }
    [
        widened(F32, &results[AT.states]),
        widened(kernels[0].input, &results[AT.output]),
    ]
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

fn check(device: &Device, target: Target, has_runs: bool, sequences: &[(u32, u32)]) {
    // The last two are a rank's heads, of which some read no key head and some the same.
    for ([keys, values, ratio], [key_size, value_size], is_tiled, first_head) in [
        ([2, 6, 3], [128, 128], false, 0),
        ([2, 4, 2], [64, 32], true, 0),
        ([3, 5, 5], [32, 64], false, 3),
        ([4, 3, 3], [32, 128], true, 6),
    ] {
        let heads = DeltaHeads {
            keys,
            values,
            key_size,
            value_size,
            ratio,
            is_tiled,
        };
        let kernels = target.delta(sizes(F16), heads, 64, has_runs);
        let mut twin = Target::new("cpu", 1, 1).delta(sizes(F16), heads, 64, has_runs);
        twin[0].input = kernels[0].input;
        let ours = run(device, &kernels, first_head, sequences);
        let twins = run(&Device::cpu(), &twin, first_head, sequences);
        // The chunked form rounds its operands to 16 bits.
        let rounding = kernels[0].is_chunked().then_some(kernels[0].operands);
        let tolerance = |dtype| match dtype {
            F32 => 2e-4,
            F16 => 8e-3,
            DType::Bf16 => 6e-2,
        };
        let types = [F32, kernels[0].input].map(|it| rounding.unwrap_or(it));
        for ((ours, twin), dtype) in ours.iter().zip(&twins).zip(types) {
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
#[ignore = "needs a GPU"]
fn a_decode_step_matches_its_twin() {
    let (device, targets) = with_and_without_units();
    check(&device, targets[0], false, &[(0, 1), (63, 1), (40, 1)]);
}

#[test]
#[ignore = "needs a GPU"]
fn prompts_match_the_recurrent_twin() {
    let (device, targets) = with_and_without_units();
    // Many chunks; a decode row; chunks shorter than the history, before and after a snapshot.
    for target in [targets[0], targets[targets.len() - 1]] {
        check(
            &device,
            target,
            true,
            &[(0, 140), (9, 1), (30, 3), (63, 35)],
        );
    }
}
