//! `kernels/sampling/sample.hip`. The twins leave their arithmetic to [`draw`].

use bytemuck::Pod;

use super::arguments::arguments;
use super::draw::{self, Scoring};
use super::source::{KernelSource, Recipe};
use super::{Choice, Cutoff, Picking, Row, Sequence, Sizes};
use crate::cpu::Call;

const PICK_THREADS: usize = 256;
const PER_THREAD: usize = 8;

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

/// What both kernels make scores of.
pub(crate) mod scored {
    super::arguments! {
        rows: "const Row*",
        sequences: "Sequence*",
        logits: "const float*",
        /// Both are null for a draft model, and for given tokens.
        biases: "const float*",
        counts: "u32*",
        /// Null for drafts, and for given tokens. It starts with the place of each slot's mask, or 0
        /// if that has none in this step.
        masks: "const u32*",
        /// Null if the decoder makes no drafts.
        text: "u32*",
        text_pitch: "u32",
        /// A [`Picking`](super::Picking).
        picking: "u32",
    }
}

pub(crate) mod cutoff {
    super::arguments! {
        [after super::scored::PARAMETERS]
        cutoffs: "Cutoff*",
    }
}

pub(crate) mod pick {
    super::arguments! {
        [after super::scored::PARAMETERS]
        /// Null if no row has a top-k, a top-p or a min-p.
        cutoffs: "const Cutoff*",
        choices: "Choice*",
        maxima: "Argmax*",
        arrivals: "u32*",
    }
}

pub(super) fn cutoff_source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: row_threads(sizes),
        defines: vec![("CUTOFF", 1)],
        macros: vec![("SCORED", scored::PARAMETERS.declared())],
        ..Recipe::new("cutoff", "sampling/sample.hip", cutoff::PARAMETERS)
    };
    recipe.build(sizes, move |call| cutoff(sizes, call))
}

pub(super) fn pick_source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: PICK_THREADS,
        defines: vec![("CUTOFF", 0), ("PER_THREAD", PER_THREAD)],
        macros: vec![("SCORED", scored::PARAMETERS.declared())],
        ..Recipe::new("pick", "sampling/sample.hip", pick::PARAMETERS)
    };
    recipe.build(sizes, move |call| pick(sizes, call))
}

/// A slot's line of the buffer at `position`, unless that is null.
///
/// # Safety
/// The buffer has `pitch` words for each slot, and nothing else borrows them.
#[expect(clippy::mut_from_ref, reason = "as `Call::slice_mut`")]
unsafe fn line_of<T: Pod>(
    call: &Call,
    position: usize,
    slot: u32,
    pitch: usize,
) -> Option<&mut [T]> {
    let first = slot as usize * pitch;
    // SAFETY: the caller vouches for the buffer.
    let line = || unsafe { &mut call.slice_mut(position, first + pitch)[first..] };
    (!call.pointer::<T>(position).is_null()).then(line)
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

/// A live row, with all that the kernels have of its sequence.
struct Live<'a> {
    index: usize,
    logits: &'a [f32],
    /// That of the token before the one that it chooses.
    position: u32,
    sequence: &'a mut Sequence,
    biases: Option<&'a mut [f32]>,
    counts: Option<&'a mut [u32]>,
    mask: Option<&'a [u32]>,
    text: Option<&'a mut [u32]>,
    follows_drafts: bool,
}

impl Live<'_> {
    fn scoring(&self) -> Scoring<'_> {
        let drafts = self.sequence.position as usize + 1..self.position as usize + 1;
        let text = self.text.as_deref().filter(|_| self.follows_drafts);
        Scoring {
            sequence: self.sequence,
            biases: self.biases.as_deref(),
            counts: self.counts.as_deref(),
            drafts: text.map_or(&[], |it| &it[drafts]),
            mask: self.mask,
        }
    }
}

fn is(call: &Call, picking: Picking) -> bool {
    call.value::<u32>(scored::AT.picking) == picking as u32
}

fn for_each_live(sizes: Sizes, call: &Call, count: usize, mut work: impl FnMut(Live<'_>)) {
    use scored::AT;
    let text_pitch = call.value::<u32>(AT.text_pitch) as usize;
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, logits) = unsafe {
        (
            call.slice::<Row>(AT.rows, count),
            call.slice::<f32>(AT.logits, count * sizes.vocab_pitch),
        )
    };
    for (index, row, logits) in live(sizes, rows, logits) {
        let slot = row.slot as usize;
        // SAFETY: a live row names one of the sequences, each of which has a line in the buffers that
        // are not null. A mask's place is that of a whole mask. Nothing else borrows any of them.
        work(unsafe {
            let sequence = &mut call.slice_mut::<Sequence>(AT.sequences, slot + 1)[slot];
            let is_masked = sequence.is_masked != 0 && !call.pointer::<u32>(AT.masks).is_null();
            let place = is_masked.then(|| call.slice::<u32>(AT.masks, slot + 1)[slot] as usize);
            let mask = |at| &call.slice(AT.masks, at + sizes.vocab.div_ceil(32))[at..];
            Live {
                index,
                logits,
                position: match is(call, Picking::Draft) {
                    true => sequence.position + sequence.drafted,
                    false => row.length - 1,
                },
                sequence,
                biases: line_of(call, AT.biases, row.slot, sizes.vocab_pitch),
                counts: line_of(call, AT.counts, row.slot, sizes.vocab_pitch),
                mask: place.filter(|it| *it > 0).map(mask),
                text: line_of(call, AT.text, row.slot, text_pitch),
                follows_drafts: !is(call, Picking::Next),
            }
        });
    }
}

fn cutoff(sizes: Sizes, call: &Call) {
    let count = call.grid().x as usize;
    // SAFETY: each row has a cutoff.
    let cutoffs = unsafe { call.slice_mut::<Cutoff>(cutoff::AT.cutoffs, count) };
    for_each_live(sizes, call, count, |row| {
        if row.sequence.temperature > 0.0 {
            cutoffs[row.index] = draw::cutoff(&row.scoring().scores(row.logits), row.sequence);
        }
    });
}

fn pick(sizes: Sizes, call: &Call) {
    use pick::AT;
    let count = call.grid().y as usize;
    let has_cutoffs = !call.pointer::<Cutoff>(AT.cutoffs).is_null();
    // SAFETY: each row has a choice, and a cutoff unless those are null.
    let (cutoffs, choices) = unsafe {
        (
            has_cutoffs.then(|| call.slice::<Cutoff>(AT.cutoffs, count)),
            call.slice_mut::<Choice>(AT.choices, count),
        )
    };
    for_each_live(sizes, call, count, |row| {
        let token = if is(call, Picking::Given) {
            choices[row.index].token
        } else {
            let (scores, cutoff) = (
                row.scoring().scores(row.logits),
                cutoffs.map(|it| it[row.index]),
            );
            draw::token(&scores, row.sequence, cutoff, row.position)
        };
        if let Some(text) = row
            .text
            .filter(|_| is(call, Picking::Next) || is(call, Picking::Draft))
        {
            text[row.position as usize + 1] = token;
        }
        if is(call, Picking::Draft) {
            row.sequence.drafted += 1;
            return;
        }
        choices[row.index] = draw::choice(row.logits, token);
        if is(call, Picking::Next) {
            row.sequence.advance(row.position, 1, token);
            if let Some(counts) = row.counts.filter(|_| row.sequence.has_penalties()) {
                counts[token as usize] += 1;
            }
        }
    });
}
