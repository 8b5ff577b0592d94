//! Checks rank 0's batches before another rank runs them, since the kernels check nothing.
//!
//! A decode row takes its position from the device, so the checker keeps each slot's length as the
//! device does. It vouches for memory, not for results: a batch may name any page of the cache.

use super::batch::{Admission, Batch};
use super::options::Limits;
use crate::model::kernels::top_logprobs::MOST_LISTED;
use crate::model::kernels::{NONE, PAGE_TOKENS, RowRequest};
use crate::model::request::Request;

/// The error says what is wrong.
type Checked<T = ()> = Result<T, String>;

pub(crate) struct Checker {
    limits: Limits,
    vocab_size: usize,
    /// `None` until a sequence has been admitted there.
    slots: Vec<Option<Slot>>,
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
        ensure(!batch.rows.is_empty(), "a step has no rows")?;
        at_most("the number of rows", batch.rows.len(), step_tokens)?;
        at_most("the number of admissions", batch.admitted.len(), slots)?;
        (batch.admitted.iter()).try_for_each(|admission| self.admit(admission))?;

        let mut sampled = batch.sampled_rows.iter().peekable();
        let mut has_rows = vec![false; slots];
        let (mut end, mut context) = (0, 0);
        for rows in batch.rows.chunk_by(|a, b| a.slot == b.slot) {
            let slot = rows[0].slot as usize;
            below("a row's slot", slot, slots)?;
            ensure(!has_rows[slot], "a sequence's rows are not adjacent")?;
            has_rows[slot] = true;
            end += rows.len();
            let is_decoding = sampled.next_if(|row| **row as usize == end - 1).is_some();
            let length = self.length_after(slot, rows)?;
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
            !batch.top_logprobs || !batch.sampled_rows.is_empty(),
            "a step lists the likeliest tokens, but samples no row",
        )
    }

    /// The sequence's token and position need no check: its first sampled row replaces them.
    fn admit(&mut self, admission: &Admission) -> Checked {
        let (limits, sequence) = (&self.limits, admission.sequence);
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
        if let Some((prompt, chosen)) = &admission.history {
            let tokens = prompt.len() + chosen.len();
            at_most("a history's length", tokens, limits.context)?;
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
        settings.check_sampling().map_err(|it| it.to_string())?;
        self.slots[admission.slot] = Some(Slot {
            length,
            is_decoding: false,
        });
        Ok(())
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
mod tests {
    use super::*;
    use crate::model::schedule::batcher::Batcher;
    use crate::model::schedule::batcher::tests::limits;

    const VOCAB_SIZE: usize = 100;

    /// The first step reads 3 rows of slot 0, which it samples, and 37 of slot 1. The second has a
    /// decode row of slot 0, and the last 27 rows of slot 1, which fill its context.
    fn check_damaged(damage: impl FnOnce(&mut [Batch; 3])) -> Checked {
        // A batcher never reads its context's last position, which the cache has room for.
        let mut batcher = Batcher::new(limits(2, 65, 4, 40), Vec::new());
        batcher.submit(Request::new([1; 3], 9));
        batcher.submit(Request::new([2; 64], 9));
        let mut steps = [(); 3].map(|()| batcher.next_batch().unwrap());
        damage(&mut steps);
        let mut checker = Checker::new(limits(2, 64, 4, 40), VOCAB_SIZE);
        steps.iter().try_for_each(|step| checker.check(step))
    }

    #[test]
    fn each_way_to_leave_the_limits_is_refused_by_name() {
        #[track_caller]
        fn refused(wanted: &str, damage: impl FnOnce(&mut [Batch; 3])) {
            let problem = check_damaged(damage).unwrap_err();
            assert!(problem.contains(wanted), "{problem}");
        }
        let admitted = |wanted, damage: fn(&mut Admission)| {
            refused(wanted, |steps| damage(&mut steps[0].admitted[0]));
        };
        let decode_row = |slot| RowRequest::decode(slot, 2 * slot, [0; _]);
        assert_eq!(check_damaged(|_| ()), Ok(()));

        admitted("slot is 2", |it| it.slot = 2);
        admitted("length is 64", |it| it.reused_pages = 2);
        admitted("pages is 1", |it| it.shared_pages[0] = vec![0]);
        admitted("page is 4", |it| {
            (it.reused_pages, it.shared_pages[0]) = (1, vec![4])
        });
        admitted("is 65", |it| it.history = Some((vec![0; 64], vec![0])));
        admitted("is 100", |it| it.history = Some((vec![0], vec![100])));
        admitted("is 21", |it| it.sequence.top_logprobs = 21);
        admitted("temperature", |it| it.sequence.temperature = f32::NAN);
        refused("admissions is 4", |it| {
            it[0].admitted.extend_from_within(..)
        });
        refused("no sequence", |it| it[0].admitted.clear());

        refused("no rows", |it| it[0].rows.clear());
        refused("rows is 41", |it| it[0].rows.push(decode_row(0)));
        refused("slot is 2", |it| it[0].rows[0].slot = 2);
        refused("token is 100", |it| it[0].rows[0].token = 100);
        refused("page is 4", |it| it[0].rows[0].pages[0] = 4);
        refused("another position", |it| it[1].rows[0].token = 1);
        refused("position is 2, not 1", |it| it[0].rows[1].position = 2);
        refused("position is 64", |it| it[2].rows[0] = decode_row(1));
        refused("not adjacent", |it| it[1].rows.push(decode_row(0)));
        refused("decode row", |it| it[1].rows = vec![decode_row(1)]);
        refused("decode row", |it| it[2].rows.push(decode_row(0)));

        for rows in [vec![1], vec![2, 2], vec![39, 2], vec![40]] {
            refused("sampled rows", |it| it[0].sampled_rows = rows);
        }
        refused("context", |it| it[2].context = 65);
        refused("context", |it| it[2].context = 1);
        refused("samples no row", |[.., last]| {
            last.sampled_rows.clear();
            (last.context, last.top_logprobs) = (0, true);
        });
    }
}
