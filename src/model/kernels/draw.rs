//! How a token is drawn from a row of logits, on the host. The twins of `sample.hip` are built on it,
//! and a request whose mask came too late for the device gets its token here.

use std::borrow::Cow;

use super::random::random_bits;
use super::{Choice, Cutoff, Sequence};

const KEY_SCALE: f32 = (1 << 25) as f32;
const LAST_KEY: u32 = (1 << 30) - 1;
const IN_PROMPT: u32 = 1 << 31;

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

/// What is added to each token's logit.
pub(crate) fn biases(vocab_pitch: usize, given: &[(u32, f32)]) -> Vec<f32> {
    let mut biases = vec![0.0; vocab_pitch];
    for &(token, bias) in given {
        biases[token as usize] += bias;
    }
    biases
}

/// Whether `token` has its bit in `mask`.
pub(crate) fn allows(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

/// What turns a sequence's logits into the scores that it chooses by.
#[derive(Clone, Copy)]
pub(crate) struct Scoring<'a> {
    pub sequence: &'a Sequence,
    pub biases: Option<&'a [f32]>,
    pub counts: Option<&'a [u32]>,
    /// Those before the row, which the counts lack.
    pub drafts: &'a [u32],
    pub mask: Option<&'a [u32]>,
}

impl Scoring<'_> {
    /// The token after `position`, as `pick` would choose it, after `cutoff` if it `has_cutoff`.
    pub fn choose(self, logits: &[f32], position: u32, has_cutoff: bool) -> u32 {
        let (scores, sequence) = (self.scores(logits), self.sequence);
        let cutoff = has_cutoff.then(|| cutoff(&scores, sequence));
        token(&scores, sequence, cutoff, position)
    }

    pub(super) fn scores(self, logits: &[f32]) -> Cow<'_, [f32]> {
        let mut scores = Cow::from(logits);
        if let Some(biases) = self.biases.filter(|_| self.sequence.is_biased != 0) {
            (scores.to_mut().iter_mut().zip(biases)).for_each(|(score, bias)| *score += bias);
        }
        if let Some(counts) = self.counts.filter(|_| self.sequence.has_penalties()) {
            for ((token, score), count) in (0..).zip(scores.to_mut()).zip(counts) {
                let drafted = self.drafts.iter().filter(|it| **it == token).count();
                *score = penalised(*score, count + drafted as u32, self.sequence);
            }
        }
        if let Some(mask) = self.mask {
            let refused = (0..).zip(scores.to_mut()).filter(|it| !allows(mask, it.0));
            refused.for_each(|(_, score)| *score = f32::NEG_INFINITY);
        }
        scores
    }
}

fn penalised(logit: f32, count: u32, sequence: &Sequence) -> f32 {
    if count == 0 {
        return logit;
    }
    let scale = match logit > 0.0 {
        true => sequence.repetition_penalty.recip(),
        false => sequence.repetition_penalty,
    };
    let cost = match count & !IN_PROMPT {
        0 => 0.0,
        chosen => (chosen as f32).mul_add(sequence.frequency_penalty, sequence.presence_penalty),
    };
    logit.mul_add(scale, -cost)
}

fn rank_key(logit: f32, best: f32, temperature: f32) -> u32 {
    let scaled = (best - logit) * (KEY_SCALE / temperature);
    if scaled < (LAST_KEY + 1) as f32 {
        scaled as u32
    } else {
        LAST_KEY + 1
    }
}

fn best_of(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The tokens that top-k, top-p and min-p leave.
pub(super) fn cutoff(scores: &[f32], sequence: &Sequence) -> Cutoff {
    let best = best_of(scores);
    let keys = (scores.iter()).map(|score| rank_key(*score, best, sequence.temperature));
    let mut keys: Vec<u32> = keys.filter(|key| *key <= LAST_KEY).collect();
    let mut limit = LAST_KEY;
    if (1..=keys.len()).contains(&(sequence.top_k as usize)) {
        limit = *keys.select_nth_unstable(sequence.top_k as usize - 1).1;
    }
    if sequence.top_p < 1.0 {
        keys.retain(|key| *key <= limit);
        keys.sort_unstable();
        let mass = |key: &u32| (-f64::from(*key) / f64::from(KEY_SCALE)).exp();
        let mut left = keys.iter().map(mass).sum::<f64>() * f64::from(sequence.top_p);
        let reaches = |key: &&u32| {
            left -= mass(key);
            left <= 0.0
        };
        limit = keys.iter().find(reaches).copied().unwrap_or(limit);
    }
    let key = limit.min(sequence.min_p_key);
    Cutoff { best, key }
}

/// The best of the `scores` after the noise of `position`.
pub(super) fn token(
    scores: &[f32],
    sequence: &Sequence,
    cutoff: Option<Cutoff>,
    position: u32,
) -> u32 {
    let (temperature, mut argmax) = (sequence.temperature, (f32::NEG_INFINITY, 0));
    for (token, mut score) in (0u32..).zip(scores.iter().copied()) {
        if temperature > 0.0 && score > f32::NEG_INFINITY {
            if cutoff.is_some_and(|it| rank_key(score, it.best, temperature) > it.key) {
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
    argmax.1
}

/// `token`, with its log-probability.
pub(super) fn choice(logits: &[f32], token: u32) -> Choice {
    let peak = best_of(logits);
    let total: f64 = logits.iter().map(|it| f64::from((it - peak).exp())).sum();
    let logprob = logits[token as usize] - peak - total.ln() as f32;
    Choice { token, logprob }
}
