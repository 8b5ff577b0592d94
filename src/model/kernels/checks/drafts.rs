//! The kernels that make drafts and accept them.

use bytemuck::Zeroable;

use super::rig::{Card, Case};
use super::values::{GREEDY, Value, given, input, output, record, sizes};
use crate::model::kernels::accept::FORCED_UNIT;
use crate::model::kernels::random::random_bits;
use crate::model::kernels::*;
use crate::model::quant::DType::{Bf16, F16, F32};

/// Two sequences with so many rows each, in slots 2 and 0, and a pad run.
fn round(width: u32) -> [Value; 2] {
    let rows = |slot| {
        (0..width).map(move |ahead| RowRequest {
            ahead,
            ..RowRequest::decode(slot, 1, [1, 0])
        })
    };
    let run = |first, count| Tile { first, count };
    [
        given(&[run(0, width), run(width, width), run(0, 0)]),
        given(&Vec::from_iter(rows(2).chain(rows(0)))),
    ]
}

fn at(positions: [u32; 3]) -> [Sequence; 3] {
    positions.map(|position| Sequence { position, ..GREEDY })
}

pub fn ngrams(_: &Card, cases: &mut Vec<Case>) {
    let pitch = 3000;
    let scattered = |tokens: u32| move |at: u64| random_bits(5, at) % tokens;
    let texts: [&dyn Fn(u64) -> u32; 5] = [
        &scattered(3),
        &scattered(200),
        &|at| at as u32,
        &|at| at as u32 % 5,
        &|at| scattered(9999)(at % 700),
    ];
    for (text, positions) in texts
        .iter()
        .flat_map(|it| [(it, [1, 0, 2984]), (it, [9, 0, 1030])])
    {
        let [runs, requests] = round(16);
        let args = ngram::Named {
            runs,
            requests,
            sequences: given(&at(positions)),
            text: record(&Vec::from_iter((0..3 * pitch).map(text))),
            text_pitch: Value::Scalar(pitch as u32),
        };
        cases.push(Case::comparing(
            sizes(Bf16),
            Spec::Ngram,
            [3, 1, 1],
            args.into_list(),
        ));
    }
}

pub fn acceptance(_: &Card, cases: &mut Vec<Case>) {
    let sizes = sizes(Bf16);
    let text = Vec::from_iter((0..3 * 40).map(|at| at % 40 % 3));
    let mut sequences = at([20, 0, 5]);
    sequences[2].presence_penalty = 1.0;
    for (refused, forced_mean) in (0..16).map(|it| (it, 0)).chain([(0, 5), (9, 7), (3, 32)]) {
        sequences[0].is_masked = u32::from(refused % 4 == 3);
        let choice = |row: u32| Choice {
            token: row % 16 % 3 + u32::from(row == refused || row == 30 - refused),
            logprob: -1.0,
        };
        let [runs, requests] = round(16);
        let args = accept::Named {
            runs,
            requests,
            sequences: record(&sequences),
            text: record(&text),
            text_pitch: Value::Scalar(40),
            counts: record(&vec![1u32; 3 * sizes.vocab_pitch]),
            choices: record(&Vec::from_iter((0..32).map(choice))),
            forced_mean: Value::Scalar(forced_mean * FORCED_UNIT as u32 / 2),
        };
        cases.push(Case::comparing(
            sizes,
            Spec::Accept,
            [3, 1, 1],
            args.into_list(),
        ));
    }
}

pub fn joins(_: &Card, cases: &mut Vec<Case>) {
    let sizes = Sizes::new(Some(Bf16), 1100, 64, 1e-5);
    let (pitch, joined) = (sizes.hidden_pitch, 3 * sizes.pitch(2 * sizes.hidden));
    let row = |slot, length| Row {
        slot,
        length,
        ..Row::zeroed()
    };
    let mut sequences = at([7, 0, 9]);
    sequences[2].drafted = 1;
    for (dtype, is_draft) in [(F32, false), (F16, true), (Bf16, false)] {
        let args = join::Named {
            rows: given(&[row(2, 8), row(0, 7), row(0, 0)]),
            sequences: given(&sequences),
            embedded: input(F32, 3 * pitch + 1),
            residual: output(F32, 3 * pitch, 3 * pitch),
            kept: output(F32, 3 * pitch + 2, 3 * pitch),
            model_gain: input(F32, pitch),
            head_gain: input(F32, pitch + 1).only_if(is_draft),
            embedding_gain: input(F32, pitch + 2),
            hidden_gain: input(F32, pitch + 3),
            output: output(dtype, joined, joined),
        };
        cases.push(Case::comparing(
            sizes,
            Spec::Join(dtype),
            [3, 1, 1],
            args.into_list(),
        ));
    }
}

pub fn embeddings(_: &Card, cases: &mut Vec<Case>) {
    let sizes = sizes(Bf16);
    let embed = embed::Embed {
        input: F32,
        scale: 1.0,
        parts: 0,
        packing: None,
        vocab_share: sizes.vocab,
        groups: 1,
    };
    let sequences = at([31, 0, 32]).map(|it| Sequence {
        start: 30,
        drafted: 1,
        ..it
    });
    for (is_draft, repeats, lead) in [(false, 0, 0), (false, 1, 1), (true, 0, 0), (true, 0, 1)] {
        let ([runs, requests], count) = (round(3), if is_draft { 3 } else { 6 });
        let whole = |len: usize| output(F32, count * len, count * len);
        let args = embed::Named {
            requests,
            runs: runs.only_if(is_draft),
            sequences: given(&sequences),
            repeats: Value::Scalar(repeats),
            text: given(&Vec::from_iter(0..3 * 40u32)),
            text_pitch: Value::Scalar(40),
            lead: Value::Scalar(lead),
            embedding: input(Bf16, sizes.vocab_pitch * sizes.hidden_pitch),
            first_token: Value::Scalar(0),
            gain: input(F32, sizes.hidden_pitch),
            frequencies: input(F32, sizes.rope_pairs),
            tables: record(&[4u32, 0, 5, 0, 6, 0]),
            table_pitch: Value::Scalar(2),
            rows: record(&[Row::zeroed(); 6]),
            rope: whole(2 * sizes.rope_pairs),
            residual: whole(sizes.hidden_pitch),
            input: whole(sizes.hidden_pitch),
            squares: whole(1),
        };
        cases.push(Case::comparing(
            sizes,
            Spec::Embed(embed),
            [count, 1, 1],
            args.into_list(),
        ));
    }
}
