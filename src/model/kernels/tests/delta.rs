//! The delta-net's twins against each other.

use crate::model::kernels::Spec;
use crate::model::kernels::checks::delta::{Step, cpu, expected, run, shapes};
use crate::model::kernels::checks::rig::Rig;
use crate::model::kernels::checks::values::sizes;
use crate::model::kernels::delta::Delta;
use crate::model::quant::DType::F16;

fn run_twins(kernels: [Delta; 2], step: &Step) -> [Vec<f32>; 2] {
    Rig::on_cpu(sizes(F16), &kernels.map(Spec::Delta), |rig| {
        run(rig, &kernels, step)
    })
    .unwrap()
}

#[test]
fn a_round_is_exactly_its_accepted_rows() {
    for (accepted, (heads, first_head)) in (1..=16).zip(shapes().into_iter().cycle()) {
        // Pages end in the sixth row, the first, none and the last.
        let runs = vec![
            (26, 16, accepted),
            (63, 4, 1 + accepted % 4),
            (0, 1, 1),
            (29, 3, 1 + accepted % 3),
        ];
        let kernels = cpu().delta_round(sizes(F16), heads, 64);
        let step = Step {
            runs,
            first_head,
            layers: 2,
        };
        let is_equal =
            run_twins(kernels, &step) == expected(sizes(F16), kernels[0], &step).unwrap();
        assert!(is_equal, "{heads:?}: {:?}", step.runs);
    }
}

#[test]
fn a_snapshot_is_the_state_at_the_end_of_the_page() {
    let (heads, first_head) = shapes()[1];
    let kernels = cpu().delta_round(sizes(F16), heads, 4);
    let step = Step {
        runs: vec![(30, 4, 2)],
        first_head,
        layers: 2,
    };
    // The slots are the sequence's, the untouched one and the snapshot.
    let [states, _] = run_twins(kernels, &step);
    let slots = Vec::from_iter(states.chunks(states.len() / 3));
    assert!(slots[2] == slots[0]);
}

on_a_gpu! {
    a_decode_step_matches_its_twin: delta::decode_steps,
    prompts_match_the_recurrent_twin: delta::prompts,
    rounds_match_the_recurrent_twin: delta::rounds,
}
