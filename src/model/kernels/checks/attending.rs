//! Attention, on a cache whose pages are out of order and hold NaN outside each sequence's window.

use bytemuck::Zeroable;
use half::f16;

use super::rig::{Card, Case, Outcome, Rig};
use super::values::{Value, given, input, noise, output, rotation, sizes};
use crate::model::kernels::attention::{self, Attention, Scores};
use crate::model::kernels::rotate::Rotation;
use crate::model::kernels::{Arguments, Heads, PAGE_TOKENS, Row, Sizes, Spec, Tile};
use crate::model::quant::DType;

fn scores([queries, kv, size]: [usize; 3]) -> Scores {
    Scores {
        heads: Heads::new(sizes(DType::Bf16), queries, kv, size, false),
        scale: (size as f32).sqrt().recip(),
        window: None,
        has_sinks: false,
    }
}

fn case(kernel: Attention, splits: usize, sequences: &[(usize, usize)]) -> Case {
    let sizes = Sizes {
        rope_pairs: 260,
        ..sizes(kernel.input)
    };
    let sequences = sequences.to_vec();
    Case::new(sizes, [Spec::Attention(kernel)], move |rig| {
        check(rig, kernel, splits, &sequences)
    })
}

/// The case for any flash attention: every stage is used twice, and every query, split and window.
pub(super) fn of_flash(sizes: Sizes, kernel: Attention) -> Case {
    /// A longer window would take the twin too long to leave.
    const LONGEST_WINDOW: usize = 4096;
    let stages = kernel.pipeline.map_or(1, |it| it.stages);
    let (splits, length) = match kernel.merges {
        true => (2, kernel.least_share() + stages * kernel.keys + 5),
        false => (1, kernel.tokens + stages * kernel.keys + 5),
    };
    let window = kernel.scores.window.filter(|it| *it <= LONGEST_WINDOW);
    let sequences = [(length, kernel.tokens), (window.unwrap_or(0) + 35, 1)];
    // Its weights are rounded to f16 even if its output is not.
    let rounding = if kernel.input == DType::F32 {
        10.0
    } else {
        1.0
    };
    Case::new(sizes, [Spec::Attention(kernel)], move |rig| {
        let slack = rig.slack * rounding;
        check(&Rig { slack, ..*rig }, kernel, splits, &sequences)
    })
}

/// Each sequence gives its length, and how many of its last positions are rows of the step.
fn check(rig: &Rig, kernel: Attention, splits: usize, sequences: &[(usize, usize)]) -> Outcome {
    let (sizes, heads) = (rig.sizes, kernel.scores.heads);
    let pages_of = |length: usize| length.div_ceil(PAGE_TOKENS);
    let table_pitch = sequences
        .iter()
        .map(|it| pages_of(it.0))
        .fold(0, usize::max);
    let pages = table_pitch * sequences.len();
    let tables = Vec::from_iter((0..pages as u32).rev());
    let cache = noise(DType::F16, heads.cache_index(pages, 0, 0), (-1.0, 1.0));
    let mut cache: Vec<f16> = bytemuck::pod_collect_to_vec(&cache);
    // In a prompt, the splits share a tile.
    let tile_tokens = if kernel.tokens > 1 {
        kernel.tokens * splits
    } else {
        1
    };
    let (mut rows, mut tiles) = (Vec::new(), Vec::new());
    for (slot, &(length, count)) in sequences.iter().enumerate() {
        let oldest = (length - count + 1).saturating_sub(kernel.scores.window.unwrap_or(length));
        for position in (0..oldest).chain(length..table_pitch * PAGE_TOKENS) {
            let page = tables[slot * table_pitch + position / PAGE_TOKENS] as usize;
            for kv_head in 0..heads.kv {
                let key = heads.cache_index(page, position % PAGE_TOKENS, kv_head);
                cache[key..key + 2 * heads.pitch].fill(f16::NAN);
            }
        }
        let lengths = Vec::from_iter((length - count + 1) as u32..=length as u32);
        for lengths in lengths.chunks(tile_tokens) {
            let (first, count) = (rows.len() as u32, lengths.len() as u32);
            tiles.push(Tile { first, count });
            let place = |position: usize| {
                tables[slot * table_pitch + position / PAGE_TOKENS] * PAGE_TOKENS as u32
                    + (position % PAGE_TOKENS) as u32
            };
            rows.extend(lengths.iter().map(|&length| Row {
                slot: slot as u32,
                length,
                place: place(length as usize - 1),
                settled: if count == 1 { length - 1 } else { 0 },
            }));
        }
    }
    rows.push(Row::zeroed());
    tiles.push(Tile::zeroed());

    let count = rows.len();
    // Whatever the scale, a few keys outweigh the rest.
    let most = 6.0 / (kernel.scores.scale * (heads.size as f32).sqrt());
    let mut queries = noise(
        DType::F32,
        count * heads.queries * heads.pitch,
        (-most, most),
    );
    for head in queries.chunks_mut(4 * heads.pitch) {
        head[4 * heads.size..].fill(0);
    }
    let attended = count * heads.attended_pitch;
    let args = attention::Named {
        rows: given(&rows),
        tiles: given(&tiles),
        tables: given(&tables),
        table_pitch: Value::Scalar(table_pitch as u32),
        joined: input(DType::F32, count * heads.joined_pitch),
        bias: input(DType::F32, heads.joined_pitch),
        gains: input(DType::F32, 2 * heads.size),
        rope: input(DType::F32, count * 2 * sizes.rope_pairs),
        queries: given(&queries),
        cache: given(&cache),
        sinks: given(&noise(DType::F32, heads.queries, (0.0, 9.0)))
            .only_if(kernel.scores.has_sinks),
        output: output(kernel.input, attended, attended),
        partials: input(DType::F32, count * splits * kernel.partial_len()),
        arrivals: given(&vec![0u32; count * heads.queries]),
    };
    let grid = kernel.grid(splits, tiles.len());
    rig.compare(Spec::Attention(kernel), grid, &args.into_list())
}

pub fn plain(card: &Card, cases: &mut Vec<Case>) {
    let target = card.own;
    // One span; several; splits, some of them empty; a head that leaves lanes idle; a pad row's splits.
    for (head_size, count, length, context, splits) in [
        (64, 1, 70, 256, 1),
        (128, 1, 300, 512, 1),
        (64, 1, 400, 4096, 6),
        (20, 8, 600, 1024, 1),
        (20, 16, 270, 512, 2),
        (128, 8, 400, 512, 1),
        (256, 8, 600, 1024, 4),
        (512, 1, 400, 4096, 3),
        (328, 64, 70, 256, 1),
    ] {
        let input = target.input(sizes(DType::Bf16), count);
        let kernel = target.decode_attention(scores([4, 1, head_size]), input, count, context);
        for rotation in [None, Some(rotation(sizes(DType::Bf16), head_size))] {
            cases.push(case(
                Attention { rotation, ..kernel },
                splits,
                &[(length, 1), (3, 1)],
            ));
        }
    }
    // A prompt on a card without matrix units.
    cases.push(case(
        card.plain
            .prefill_attention(scores([4, 1, 136]), DType::Bf16),
        1,
        &[(35, 5)],
    ));
}

pub fn flash_prompts(card: &Card, cases: &mut Vec<Case>) {
    for target in card.targets() {
        // Whole and short tiles; a later chunk; a decode row; a group that leaves queries unused.
        for (dtype, head_size, [heads, kv_heads], sequences) in [
            (DType::Bf16, 64, [4, 1], &[(37, 37), (260, 1)][..]),
            (DType::F16, 128, [4, 2], &[(200, 11)]),
            (DType::Bf16, 256, [8, 4], &[(150, 70), (90, 1)]),
            (DType::F16, 136, [4, 1], &[(35, 5)]),
            (DType::F16, 20, [7, 1], &[(1, 1), (75, 21)]),
            (DType::Bf16, 512, [8, 1], &[(150, 70), (90, 1)]),
            (DType::F16, 328, [2, 1], &[(35, 35)]),
        ] {
            let kernel = target.prefill_attention(scores([heads, kv_heads, head_size]), dtype);
            cases.push(case(kernel, 1 + head_size / 256, sequences));
        }
    }
}

pub fn flash_decode_rows(card: &Card, cases: &mut Vec<Case>) {
    let target = card.own;
    // Some have splits, of which the short sequence leaves all but one empty. On NVIDIA, the last two
    // share out those of the pad row.
    for (dtype, head_size, rows, length, context, splits) in [
        (DType::F16, 128, 64, 130, 256, 1),
        (DType::F16, 10, 64, 32, 256, 1),
        (DType::Bf16, 64, 64, 600, 4096, 3),
        (DType::Bf16, 256, 64, 600, 4096, 2),
        (DType::Bf16, 128, 8, 900, 4096, 7),
        (DType::F16, 64, 16, 100, 4096, 1),
    ] {
        let kernel = target.decode_attention(scores([4, 1, head_size]), dtype, rows, context);
        cases.push(case(kernel, splits, &[(length, 1), (3, 1)]));
        if rows == 8 {
            // A lone row then has all the splits.
            cases.push(case(kernel, splits, &[(length, 1)]));
        }
    }
}

pub fn gated(card: &Card, cases: &mut Vec<Case>) {
    let heads = Heads::new(sizes(DType::Bf16), 6, 2, 256, true);
    let scores = Scores {
        heads,
        ..scores([6, 2, 256])
    };
    for target in card.with_and_without_units() {
        for (rows, splits) in [(1, 1), (1, 2), (8, 2), (64, 2)] {
            let mut kernel = target.decode_attention(scores, DType::Bf16, rows, 2048);
            let rotation = Rotation {
                heads,
                ..rotation(sizes(DType::Bf16), 256)
            };
            kernel.rotation = kernel.can_rotate().then_some(rotation);
            cases.push(case(kernel, splits, &[(600, 1), (3, 1)]));
        }
        let kernel = target.prefill_attention(scores, DType::Bf16);
        cases.push(case(kernel, 1, &[(90, 50), (33, 1)]));
    }
}

pub fn windows_and_sinks(card: &Card, cases: &mut Vec<Case>) {
    for target in card.with_and_without_units() {
        // Less than a tile; no whole number of pages; long enough to be split.
        for (head_size, window, splits) in [(64, 3, 1), (256, 40, 1), (128, 1100, 2)] {
            let scores = Scores {
                window: Some(window),
                has_sinks: window != 40,
                ..scores([4, 2, head_size])
            };
            for rows in [1, 8, 64] {
                let kernel = target.decode_attention(scores, DType::Bf16, rows, window);
                let sequences = [window + 75, window + 1, window, 2].map(|length| (length, 1));
                cases.push(case(kernel, splits, &sequences));
            }
            let kernel = target.prefill_attention(scores, DType::Bf16);
            cases.push(case(
                kernel,
                1,
                &[(window + 150, 90), (70, 70), (window + 32, 1)],
            ));
        }
    }
}
