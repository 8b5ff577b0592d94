//! `kernels/sampling/sample.hip`. The twins sort where the kernels select.

use std::borrow::Cow;

use super::arguments::arguments;
use super::random::random_bits;
use super::source::{KernelSource, Recipe};
use super::{Choice, Cutoff, Row, Sequence, Sizes};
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
        counts: "u32*",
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

fn penalised<'a>(logits: &'a [f32], counts: &[u32], sequence: &Sequence) -> Cow<'a, [f32]> {
    if !sequence.has_penalties() {
        return logits.into();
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
    logits.iter().zip(counts).map(penalise).collect()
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
        let first = row.slot as usize * sizes.vocab_pitch;
        // SAFETY: each sequence has a count for every token.
        let counts = unsafe { call.slice::<u32>(AT.counts, first + sizes.vocab) };
        let logits = penalised(logits, &counts[first..], &sequence);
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
        // SAFETY: a live row names one of the sequences, and no other row names the same.
        let sequence = unsafe {
            &mut *call
                .pointer::<Sequence>(AT.sequences)
                .add(row.slot as usize)
        };
        let (temperature, cutoff) = (sequence.temperature, cutoffs.map(|all| all[index]));
        let first = row.slot as usize * sizes.vocab_pitch;
        // SAFETY: each sequence has a count for every token, and nothing else borrows them.
        let counts = unsafe { call.slice_mut::<u32>(AT.counts, first + sizes.vocab) };
        let scores = penalised(logits, &counts[first..], sequence);
        let mut argmax = (f32::NEG_INFINITY, 0);
        for (token, &logit) in (0u32..).zip(scores.iter()) {
            let mut score = logit;
            if temperature > 0.0 {
                if cutoff.is_some_and(|it| rank_key(logit, it.best, temperature) > it.key) {
                    continue;
                }
                let bits = random_bits(
                    sequence.seed,
                    u64::from(row.length - 1) << 32 | u64::from(token),
                );
                let uniform = ((bits as f32 + 0.5) / (1u64 << 32) as f32).min(1f32.next_down());
                score -= temperature * (-(-uniform).ln_1p()).ln();
            }
            if score > argmax.0 {
                argmax = (score, token);
            }
        }
        let (token, peak) = (argmax.1, best_of(logits));
        let total: f64 = logits
            .iter()
            .map(|logit| f64::from((logit - peak).exp()))
            .sum();
        let logprob = logits[token as usize] - peak - total.ln() as f32;
        choices[index] = Choice { token, logprob };
        (sequence.token, sequence.position) = (token, row.length);
        if sequence.has_penalties() {
            counts[first + token as usize] += 1;
        }
    }
}
