//! The kernels that turn logits into tokens.

use bytemuck::pod_collect_to_vec;

use super::rig::{Card, Case, Outcome, Rig, expect};
use super::values::{GREEDY, Value, given, input, noise, record, rows, sizes};
use crate::model::kernels::random::random_bits;
use crate::model::kernels::sample::{cutoff, pick, pick_blocks, scored};
use crate::model::kernels::top_logprobs::MOST_LISTED;
use crate::model::kernels::*;
use crate::model::quant::DType::{Bf16, F32};

pub fn cutoff_and_pick(_: &Card, cases: &mut Vec<Case>) {
    // More than the cutoff can keep in shared memory, and no whole number of its loads.
    let sizes = Sizes::new(Some(Bf16), 120, 17_001, 1e-5);
    cases.push(Case::new(sizes, [Spec::Cutoff, Spec::Pick], choose));
}

fn choose(rig: &Rig) -> Outcome {
    let sizes = rig.sizes;
    let logits = noise(F32, 2 * sizes.vocab_pitch, (-9.0, 9.0));
    let every = |step| (0..sizes.vocab as u32).step_by(step);
    let chosen = Vec::from_iter(every(3).chain(every(5)));
    let mut counts = vec![7; sizes.vocab_pitch];
    counts.extend(draw::counts(
        sizes.vocab_pitch,
        &Vec::from_iter(every(2)),
        &chosen,
    ));
    let cases = [
        (0.0, 0, 1.0, 0.0, [1.0, 0.0, 0.0]),
        (1.0, 40, 1.0, 0.0, [1.0, 0.0, 0.0]),
        (0.5, 0, 0.8, 0.0, [1.0, 0.0, 0.0]),
        (4.0, 900, 0.3, 0.0, [1.0, 0.0, 0.0]),
        (4.0, 5000, 0.9, 0.0, [1.0, 0.0, 0.0]),
        (0.1, 20_000, 1.0, 0.0, [1.0, 0.0, 0.0]),
        (1e4, 7, 0.5, 0.0, [1.0, 0.0, 0.0]),
        (2.0, 900, 1.0, 0.9, [1.0, 0.0, 0.0]),
        (0.0, 0, 1.0, 0.0, [1.0, -0.5, -0.3]),
        (3.0, 1, 1.0, 0.0, [0.7, 0.1, 0.3]),
        (1.0, 50, 0.9, 0.01, [1.3, 0.4, 0.2]),
    ];
    // Many of the drafts are among the likeliest tokens, and one comes twice.
    let floats: Vec<f32> = pod_collect_to_vec(&logits);
    let mut likeliest = Vec::from_iter(every(1));
    likeliest.sort_by(|a, b| floats[*b as usize].total_cmp(&floats[*a as usize]));
    let text = Vec::from_iter(
        [0; 20]
            .into_iter()
            .chain([0, 0, 3, 0, 0, 1, 2, 9, 4].map(|it| likeliest[it]))
            .chain([0; 11]),
    );
    let pickings = [
        Picking::Next,
        Picking::Verdict,
        Picking::Draft,
        Picking::Given,
    ];
    let biases = noise(F32, 2 * sizes.vocab_pitch, (-4.0, 4.0));
    // Slot 1's mask follows the places. One allows a quarter of the tokens, and the other three.
    let dense =
        (0..sizes.vocab.div_ceil(32) as u64).map(|it| random_bits(1, it) & random_bits(2, it));
    let dense = Vec::from_iter([0, 2].into_iter().chain(dense));
    let mut sparse = vec![0; dense.len()];
    (sparse[1], sparse[2], sparse[dense.len() - 1]) = (2, 0x8001, 1 << (17_000 % 32));
    let steerings = [(0, None), (1, None), (0, Some(&dense)), (1, Some(&sparse))];
    let all = (cases.into_iter())
        .flat_map(|case| pickings.map(|it| (case, it)))
        .flat_map(|case| steerings.map(|it| (case, it)));
    for (((temperature, top_k, top_p, min_p, penalties), picking), (is_biased, masks)) in all {
        let [repetition_penalty, presence_penalty, frequency_penalty] = penalties;
        let sequence = Sequence {
            temperature,
            top_k,
            top_p,
            min_p_key: draw::min_p_key(min_p),
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            position: 1,
            is_biased,
            is_masked: masks.is_some().into(),
            drafted: if picking == Picking::Draft { 5 } else { 0 },
            ..GREEDY
        };
        let scored = || scored::Named {
            rows: rows(2, 1),
            sequences: record(&[sequence; 2]),
            logits: given(&logits),
            biases: given(&biases),
            counts: record(&counts).only_if(picking != Picking::Given),
            masks: given(masks.unwrap_or(&dense)),
            text: record(&text),
            text_pitch: Value::Scalar(20),
            picking: Value::Scalar(picking as u32),
        };
        let cutoffs = record(&[0u32; 4]);
        let args = (scored(), cutoff::Named { cutoffs });
        let values = args.into_list();
        let ours = rig.launch(Spec::Cutoff, [2, 1, 1], &values)?;
        let twins = rig.launch_twin(Spec::Cutoff, [2, 1, 1], &values)?;
        let [ours, cutoffs] = [ours, twins].map(|mut it| it.remove(cutoff::AT.cutoffs));
        expect(ours == cutoffs, || {
            format!("the cutoffs for {sequence:?} are {ours:?}, not {cutoffs:?}")
        })?;

        let blocks = pick_blocks(sizes);
        let args = pick::Named {
            cutoffs: given(&cutoffs).only_if(temperature > 0.0),
            choices: record(&[77u32, 0, 0, 0]),
            maxima: input(F32, 2 * 4 * blocks),
            arrivals: given(&[0u32; 2]),
        };
        let args = (scored(), args).into_list();
        rig.compare(Spec::Pick, [blocks, 2, 1], &args)?;
    }
    Ok(())
}

pub fn likeliest_tokens(_: &Card, cases: &mut Vec<Case>) {
    let sizes = sizes(Bf16);
    let distinct: Vec<f32> = pod_collect_to_vec(&noise(F32, 3 * sizes.vocab_pitch, (-9.0, 9.0)));
    let tied = Vec::from_iter(distinct.iter().map(|it| (it * 16.0).round() / 16.0));
    // The best tokens are then all in one thread's share.
    let mut crowded = distinct.clone();
    (crowded.iter_mut().step_by(1024)).for_each(|it| *it += 30.0);
    for (logits, top_logprobs) in [(&distinct, 0), (&distinct, 20), (&tied, 20), (&crowded, 7)] {
        let choice = Choice {
            token: 5,
            logprob: -40.0,
        };
        let args = top_logprobs::Named {
            rows: rows(3, 2),
            sequences: given(&[
                GREEDY,
                Sequence {
                    top_logprobs,
                    ..GREEDY
                },
            ]),
            logits: given(logits),
            choices: given(&[
                choice,
                Choice {
                    token: if top_logprobs == 7 { NONE } else { 9 },
                    ..choice
                },
                choice,
            ]),
            likeliest: record(&[choice; 3 * MOST_LISTED]),
        };
        cases.push(Case::comparing(
            sizes,
            Spec::TopLogprobs,
            [3, 1, 1],
            args.into_list(),
        ));
    }
}
