//! Checks rank 0's batches before another rank runs them, since the kernels check nothing.
//!
//! A decode row takes its position from the device, so the checker keeps each slot's length as the
//! device does. It vouches for memory, not for results: a batch may name any page of the cache.

use super::batch::{Admission, Batch, Correction, History};
use super::limits::Limits;
use crate::model::kernels::top_logprobs::MOST_LISTED;
use crate::model::kernels::{NONE, PAGE_TOKENS, RowRequest, Sequence};
use crate::model::request::{Request, check_biases};

/// The error says what is wrong.
type Checked<T = ()> = Result<T, String>;

pub(crate) struct Checker {
    limits: Limits,
    vocab_size: usize,
    /// `None` until a sequence has been admitted there.
    slots: Vec<Option<Slot>>,
    /// How many tokens each has seen, or `None` until it has been written.
    snapshots: Vec<Option<usize>>,
    /// Whether the last step waits for its masks.
    is_open: bool,
}

#[derive(Clone, Copy)]
struct Slot {
    /// The positions that are in the cache.
    length: usize,
    /// Whether its last row was sampled, so that the device knows the next token and position.
    is_decoding: bool,
}

impl Checker {
    pub fn new(limits: Limits, vocab_size: usize) -> Self {
        Self {
            slots: vec![None; limits.batch],
            snapshots: vec![None; limits.snapshots],
            is_open: false,
            limits,
            vocab_size,
        }
    }

    /// Takes every batch, in the order in which they run. After an error it is of no more use.
    pub fn check(&mut self, batch: &Batch) -> Checked {
        let Limits {
            batch: slots,
            step_tokens,
            ..
        } = self.limits;
        if std::mem::replace(&mut self.is_open, batch.is_masked) {
            // Rank 0 has abandoned its requests, and that step never chose their tokens.
            self.slots.fill(None);
        }
        ensure(!batch.rows.is_empty(), "a step has no rows")?;
        let is_plain = batch.round.is_none() && batch.rows.iter().all(|it| it.ahead == 0);
        ensure(is_plain, "a step has drafts")?;
        at_most("the number of rows", batch.rows.len(), step_tokens)?;
        at_most("the number of admissions", batch.admitted.len(), slots)?;
        (batch.admitted.iter()).try_for_each(|admission| self.admit(admission))?;
        at_most("the number of corrections", batch.corrections.len(), slots)?;
        (batch.corrections.iter()).try_for_each(|correction| self.correct(correction))?;
        let unsampled = batch.rows.len().saturating_sub(batch.sampled_rows.len());
        at_most("the number of scored rows", batch.scored.len(), unsampled)?;
        for scored in &batch.scored {
            below("a scored row", scored.row as usize, batch.rows.len())?;
            below("a scored token", scored.token as usize, self.vocab_size)?;
        }

        let mut sampled = batch.sampled_rows.iter().peekable();
        let mut has_rows = vec![false; slots];
        let mut is_written = vec![false; self.snapshots.len()];
        let (mut end, mut context) = (0, 0);
        for rows in batch.rows.chunk_by(|a, b| a.slot == b.slot) {
            let slot = rows[0].slot as usize;
            below("a row's slot", slot, slots)?;
            ensure(!has_rows[slot], "a sequence's rows are not adjacent")?;
            has_rows[slot] = true;
            end += rows.len();
            let is_decoding = sampled.next_if(|row| **row as usize == end - 1).is_some();
            let length = self.length_after(slot, rows)?;
            let seen = (length + 1 - rows.len()..).zip(rows);
            for (tokens, row) in seen.filter(|it| it.1.snapshot != NONE) {
                let index = self.snapshot_index(row.snapshot)?;
                let ends_page = tokens.is_multiple_of(PAGE_TOKENS);
                ensure(ends_page, "a snapshot's row does not end a page")?;
                ensure(!is_written[index], "a step writes a snapshot twice")?;
                (is_written[index], self.snapshots[index]) = (true, Some(tokens));
            }
            self.slots[slot] = Some(Slot {
                length,
                is_decoding,
            });
            if is_decoding {
                context = context.max(length);
            }
        }
        ensure(
            sampled.next().is_none(),
            "the sampled rows are not last rows of sequences, in order",
        )?;
        ensure(
            batch.context == context,
            "the context is not that of the longest sampled sequence",
        )?;
        ensure(
            !(batch.top_logprobs || batch.is_masked) || !batch.sampled_rows.is_empty(),
            "a step lists the likeliest tokens or has masks, but samples no row",
        )
    }

    /// Takes the masks of the last batch, as the kernels read them.
    pub fn check_masks(&mut self, masks: &[u32]) -> Checked {
        ensure(std::mem::take(&mut self.is_open), "no step waits for masks")?;
        let (slots, words) = (self.limits.batch, self.vocab_size.div_ceil(32));
        at_most("the masks' length", masks.len(), slots * (1 + words))?;
        let places = masks.get(..slots).ok_or("some masks have no place")?;
        (places.iter().filter(|it| **it > 0))
            .try_for_each(|&it| at_most("a mask's end", it as usize + words, masks.len()))
    }

    /// The sequence's token and position need no check: its first sampled row replaces them.
    fn admit(&mut self, admission: &Admission) -> Checked {
        let limits = &self.limits;
        below("an admitted slot", admission.slot, limits.batch)?;
        let length = admission.reused_pages.saturating_mul(PAGE_TOKENS);
        below("a shared prefix's length", length, limits.context)?;
        for (pages, pool) in admission.shared_pages.iter().zip(&limits.pools) {
            at_most(
                "the number of shared pages",
                pages.len(),
                admission.reused_pages,
            )?;
            (pages.iter()).try_for_each(|&it| below("a shared page", it as usize, pool.pages))?;
        }
        let seen = match admission.snapshot {
            Some(slot) => self.snapshots[self.snapshot_index(slot)?],
            None if limits.slot_bytes > 0 => Some(0),
            None => Some(length),
        };
        ensure(
            seen == Some(length),
            "an admitted sequence's recurrent state is not that of its shared prefix",
        )?;
        self.check_sequence(&admission.sequence, admission.history.as_ref())?;
        check_biases(&admission.biases, self.vocab_size).map_err(|it| it.to_string())?;
        self.slots[admission.slot] = Some(Slot {
            length,
            is_decoding: false,
        });
        Ok(())
    }

    fn correct(&self, correction: &Correction) -> Checked {
        let Sequence {
            token, position, ..
        } = correction.sequence;
        let slot = self.slots.get(correction.slot).copied().flatten();
        let is_in_place = slot.is_some_and(|it| it.length == position as usize);
        ensure(
            is_in_place,
            "a correction is not of a sequence's last token",
        )?;
        below("a correction's token", token as usize, self.vocab_size)?;
        self.check_sequence(&correction.sequence, correction.history.as_ref())
    }

    fn check_sequence(&self, sequence: &Sequence, history: Option<&History>) -> Checked {
        if let Some((prompt, chosen)) = history {
            let tokens = prompt.len() + chosen.len();
            at_most("a history's length", tokens, self.limits.context)?;
            for &token in prompt.iter().chain(chosen) {
                below("a history's token", token as usize, self.vocab_size)?;
            }
        }
        let most_listed = MOST_LISTED.min(self.vocab_size);
        at_most("top_logprobs", sequence.top_logprobs as usize, most_listed)?;
        let settings = Request {
            temperature: sequence.temperature,
            top_p: sequence.top_p,
            repetition_penalty: sequence.repetition_penalty,
            presence_penalty: sequence.presence_penalty,
            frequency_penalty: sequence.frequency_penalty,
            ..Request::new([], 1)
        };
        settings.check_sampling().map_err(|it| it.to_string())
    }

    fn snapshot_index(&self, slot: u32) -> Checked<usize> {
        let (first, count) = (self.limits.batch, self.snapshots.len());
        let index = (slot as usize).checked_sub(first).filter(|&it| it < count);
        index.ok_or_else(|| {
            format!("a snapshot's slot is {slot}, and there are {count} from {first}")
        })
    }

    /// Checks the rows of one sequence, and returns its length with them.
    fn length_after(&self, slot: usize, rows: &[RowRequest]) -> Checked<usize> {
        let before = self.slots[slot].ok_or("a row's slot has no sequence")?;
        for (position, row) in (before.length..).zip(rows) {
            if row.position == NONE {
                ensure(
                    before.is_decoding && rows.len() == 1,
                    "a decode row does not follow a sampled row of an earlier step",
                )?;
                let is_right = row.token as usize == position / PAGE_TOKENS;
                ensure(is_right, "a decode row's page is for another position")?;
            } else if row.position as usize == position {
                below("a row's token", row.token as usize, self.vocab_size)?;
            } else {
                let given = row.position;
                return Err(format!("a row's position is {given}, not {position}"));
            }
            below("a row's position", position, self.limits.context)?;
            for (&page, pool) in row.pages.iter().zip(&self.limits.pools) {
                below("a row's page", page as usize, pool.pages)?;
            }
        }
        Ok(before.length + rows.len())
    }
}

pub(crate) fn below(what: &str, value: usize, end: usize) -> Checked {
    at_most(what, value, end - 1)
}

fn at_most(what: &str, value: usize, most: usize) -> Checked {
    match value <= most {
        true => Ok(()),
        false => Err(format!("{what} is {value}, and the limit is {most}")),
    }
}

fn ensure(holds: bool, problem: &str) -> Checked {
    holds.then_some(()).ok_or_else(|| problem.into())
}

#[cfg(test)]
mod tests;
