//! `kernels/sampling/sample.hip`. The twins sort where the kernels select.

use std::borrow::Cow;

use super::arguments::arguments;
use super::random::random_bits;
use super::source::{KernelSource, Recipe};
use super::{Choice, Cutoff, Picking, Row, Sequence, Sizes};
use crate::cpu::Call;

const PICK_THREADS: usize = 256;
const PER_THREAD: usize = 8;
const KEY_SCALE: f32 = (1 << 25) as f32;
const LAST_KEY: u32 = (1 << 30) - 1;
const IN_PROMPT: u32 = 1 << 31;

/// The blocks that `pick` gives each row.
pub(crate) fn pick_blocks(sizes: Sizes) -> usize {
    sizes.vocab.div_ceil(PICK_THREADS * PER_THREAD)
}

/// The threads of a kernel that gives each row one block.
pub(super) fn row_threads(sizes: Sizes) -> usize {
    (sizes.vocab / PER_THREAD)
        .next_power_of_two()
        .clamp(64, 1024)
}

/// The rank key of a token that is `min_p` times as likely as the best.
pub(crate) fn min_p_key(min_p: f32) -> u32 {
    rank_key(min_p.ln(), 0.0, 1.0)
}

/// The counts that penalties read, for a sequence that has `chosen` these tokens after `prompt`.
pub(crate) fn counts(vocab_pitch: usize, prompt: &[u32], chosen: &[u32]) -> Vec<u32> {
    let mut counts = vec![0; vocab_pitch];
    for &token in prompt {
        counts[token as usize] = IN_PROMPT;
    }
    for &token in chosen {
        counts[token as usize] += 1;
    }
    counts
}

pub(crate) mod cutoff {
    super::arguments! {
        rows: "const Row*",
        sequences: "const Sequence*",
        logits: "const float*",
        counts: "const u32*",
        /// Null unless rows have drafts.
        text: "const u32*",
        text_pitch: "u32",
        cutoffs: "Cutoff*",
    }
}

pub(crate) mod pick {
    super::arguments! {
        rows: "const Row*",
        logits: "const float*",
        /// Null if no row has a top-k, a top-p or a min-p.
        cutoffs: "const Cutoff*",
        sequences: "Sequence*",
        /// Null for a draft model, which takes no penalties.
        counts: "u32*",
        /// Null if the decoder makes no drafts.
        text: "u32*",
        text_pitch: "u32",
        /// A [`Picking`](super::Picking).
        picking: "u32",
        choices: "Choice*",
        maxima: "Argmax*",
        arrivals: "u32*",
    }
}

pub(super) fn cutoff_source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: row_threads(sizes),
        defines: vec![("CUTOFF", 1)],
        ..Recipe::new("cutoff", "sampling/sample.hip", cutoff::PARAMETERS)
    };
    recipe.build(sizes, move |call| cutoff(sizes, call))
}

pub(super) fn pick_source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: PICK_THREADS,
        defines: vec![("CUTOFF", 0), ("PER_THREAD", PER_THREAD)],
        ..Recipe::new("pick", "sampling/sample.hip", pick::PARAMETERS)
    };
    recipe.build(sizes, move |call| pick(sizes, call))
}

fn rank_key(logit: f32, best: f32, temperature: f32) -> u32 {
    let scaled = (best - logit) * (KEY_SCALE / temperature);
    if scaled < (LAST_KEY + 1) as f32 {
        scaled as u32
    } else {
        LAST_KEY + 1
    }
}

fn penalised<'a>(
    logits: &'a [f32],
    counts: Option<&[u32]>,
    drafts: &[u32],
    sequence: &Sequence,
) -> Cow<'a, [f32]> {
    let Some(mut counts) = counts
        .filter(|_| sequence.has_penalties())
        .map(<[u32]>::to_vec)
    else {
        return logits.into();
    };
    // A draft model's vocabulary may have more padding.
    for &draft in drafts.iter().filter(|it| (**it as usize) < logits.len()) {
        counts[draft as usize] += 1;
    }
    let penalise = |(&logit, &count): (&f32, &u32)| {
        if count == 0 {
            return logit;
        }
        let scale = match logit > 0.0 {
            true => sequence.repetition_penalty.recip(),
            false => sequence.repetition_penalty,
        };
        let cost = match count & !IN_PROMPT {
            0 => 0.0,
            chosen => {
                (chosen as f32).mul_add(sequence.frequency_penalty, sequence.presence_penalty)
            }
        };
        logit.mul_add(scale, -cost)
    };
    logits.iter().zip(&counts).map(penalise).collect()
}

/// A slot's line of the buffer at `position`, unless that is null.
///
/// # Safety
/// The buffer has `pitch` words for each slot, and nothing else borrows them.
#[expect(clippy::mut_from_ref, reason = "as `Call::slice_mut`")]
unsafe fn line_of(call: &Call, position: usize, slot: u32, pitch: usize) -> Option<&mut [u32]> {
    let first = slot as usize * pitch;
    // SAFETY: the caller vouches for the buffer.
    let line = || unsafe { &mut call.slice_mut(position, first + pitch)[first..] };
    (!call.pointer::<u32>(position).is_null()).then(line)
}

fn best_of(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The live rows, each with its position in the step and its logits.
pub(super) fn live<'a>(
    sizes: Sizes,
    rows: &'a [Row],
    logits: &'a [f32],
) -> impl Iterator<Item = (usize, Row, &'a [f32])> {
    let all = rows
        .iter()
        .zip(logits.chunks(sizes.vocab_pitch))
        .enumerate();
    all.map(move |(index, (row, logits))| (index, *row, &logits[..sizes.vocab]))
        .filter(|(_, row, _)| row.length > 0)
}

fn cutoff(sizes: Sizes, call: &Call) {
    use cutoff::AT;
    let count = call.grid().x as usize;
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, logits, cutoffs) = unsafe {
        (
            call.slice::<Row>(AT.rows, count),
            call.slice::<f32>(AT.logits, count * sizes.vocab_pitch),
            call.slice_mut::<Cutoff>(AT.cutoffs, count),
        )
    };
    for (index, row, logits) in live(sizes, rows, logits) {
        // SAFETY: a live row names one of the sequences.
        let sequence = unsafe {
            call.pointer::<Sequence>(AT.sequences)
                .add(row.slot as usize)
                .read()
        };
        if sequence.temperature == 0.0 {
            continue;
        }
        let text_pitch = call.value::<u32>(AT.text_pitch) as usize;
        // SAFETY: each sequence has a count for every token, and a text unless that is null.
        let [counts, text] = [(AT.counts, sizes.vocab_pitch), (AT.text, text_pitch)]
            .map(|(at, pitch)| unsafe { line_of(call, at, row.slot, pitch) });
        let drafts = text.map(|it| &it[sequence.position as usize + 1..row.length as usize]);
        let logits = penalised(logits, counts.as_deref(), drafts.unwrap_or(&[]), &sequence);
        let best = best_of(&logits);
        let keys = logits
            .iter()
            .map(|logit| rank_key(*logit, best, sequence.temperature));
        let mut keys: Vec<u32> = keys.filter(|key| *key <= LAST_KEY).collect();
        keys.sort_unstable();
        let kth = (sequence.top_k as usize)
            .checked_sub(1)
            .and_then(|k| keys.get(k));
        let mut limit = kth.copied().unwrap_or(LAST_KEY);
        if sequence.top_p < 1.0 {
            keys.retain(|key| *key <= limit);
            let mass = |key: &u32| (-f64::from(*key) / f64::from(KEY_SCALE)).exp();
            let mut left = keys.iter().map(mass).sum::<f64>() * f64::from(sequence.top_p);
            let reaches = |key: &&u32| {
                left -= mass(key);
                left <= 0.0
            };
            limit = keys.iter().find(reaches).copied().unwrap_or(limit);
        }
        let key = limit.min(sequence.min_p_key);
        cutoffs[index] = Cutoff { best, key };
    }
}

fn pick(sizes: Sizes, call: &Call) {
    use pick::AT;
    let count = call.grid().y as usize;
    let text_pitch = call.value::<u32>(AT.text_pitch) as usize;
    let is = |picking: Picking| call.value::<u32>(AT.picking) == picking as u32;
    let has_cutoffs = !call.pointer::<Cutoff>(AT.cutoffs).is_null();
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, logits, cutoffs, choices) = unsafe {
        (
            call.slice::<Row>(AT.rows, count),
            call.slice::<f32>(AT.logits, count * sizes.vocab_pitch),
            has_cutoffs.then(|| call.slice::<Cutoff>(AT.cutoffs, count)),
            call.slice_mut::<Choice>(AT.choices, count),
        )
    };
    for (index, row, logits) in live(sizes, rows, logits) {
        // SAFETY: a live row names one of the sequences, and nothing else borrows it.
        let sequence = unsafe {
            &mut *call
                .pointer::<Sequence>(AT.sequences)
                .add(row.slot as usize)
        };
        let (temperature, cutoff) = (sequence.temperature, cutoffs.map(|all| all[index]));
        // SAFETY: each sequence has a count for every token and a text, unless those are null.
        let [counts, text] = [(AT.counts, sizes.vocab_pitch), (AT.text, text_pitch)]
            .map(|(at, pitch)| unsafe { line_of(call, at, row.slot, pitch) });
        let position = match is(Picking::Draft) {
            true => sequence.position + sequence.drafted,
            false => row.length - 1,
        };
        let drafts = (text.as_deref().filter(|_| !is(Picking::Next)))
            .map(|it| &it[sequence.position as usize + 1..position as usize + 1]);
        let scores = penalised(logits, counts.as_deref(), drafts.unwrap_or(&[]), sequence);
        let mut argmax = (f32::NEG_INFINITY, 0);
        for (token, &logit) in (0u32..).zip(scores.iter()) {
            let mut score = logit;
            if temperature > 0.0 {
                if cutoff.is_some_and(|it| rank_key(logit, it.best, temperature) > it.key) {
                    continue;
                }
                let bits = random_bits(sequence.seed, u64::from(position) << 32 | u64::from(token));
                let uniform = ((bits as f32 + 0.5) / (1u64 << 32) as f32).min(1f32.next_down());
                score -= temperature * (-(-uniform).ln_1p()).ln();
            }
            if score > argmax.0 {
                argmax = (score, token);
            }
        }
        let token = argmax.1;
        if let Some(text) = text.filter(|_| !is(Picking::Verdict)) {
            text[position as usize + 1] = token;
        }
        if is(Picking::Draft) {
            sequence.drafted += 1;
            continue;
        }
        let peak = best_of(logits);
        let total: f64 = logits
            .iter()
            .map(|logit| f64::from((logit - peak).exp()))
            .sum();
        let logprob = logits[token as usize] - peak - total.ln() as f32;
        choices[index] = Choice { token, logprob };
        if is(Picking::Next) {
            sequence.advance(position, 1, token);
            if let Some(counts) = counts.filter(|_| sequence.has_penalties()) {
                counts[token as usize] += 1;
            }
        }
    }
}
