//! One request in the batcher: how far it has come, and the rows that it adds to a step.

use super::batch::{Admission, Batch};
use super::pages::Prefixes;
use super::state::{Held, State};
use crate::model::kernels::{PAGE_TOKENS, RowRequest};
use crate::model::request::{Finish, Request};

/// A request that has not ended. Its prompt grows by each token that is accepted.
pub(super) struct Job {
    pub request: Request,
    /// How long the prompt may grow, and why.
    pub end: (usize, Finish),
    pub prefixes: Prefixes,
    /// The queued steps that choose tokens for it.
    pub in_flight: usize,
    /// The length of the prompt as it was submitted.
    pub prompt_tokens: usize,
    /// How many of those it found in the cache when it first took a slot.
    pub reused_tokens: Option<usize>,
}

/// A job that has a slot and state.
pub(super) struct Running {
    pub job: Job,
    pub slot: u32,
    pub held: Held,
    /// How much of its prompt is in the cache, or will be once the queued steps have run.
    pub prefilled: usize,
    /// Whether that is all, so that the device knows the next token.
    pub is_decoding: bool,
}

impl Running {
    /// How far it has surely come: no later row is before this position.
    pub fn settled(&self) -> usize {
        match self.is_decoding {
            true => self.job.request.prompt.len() - 1,
            false => self.prefilled,
        }
    }

    /// Whether the queued steps may leave it short of its last token.
    pub fn wants_rows(&self) -> bool {
        self.job.request.prompt.len() + self.job.in_flight < self.job.end.0
    }

    /// How many positions it can have written after its next step, if that has room for them.
    pub fn reach(&self, step_yield: usize) -> usize {
        let (job, tokens) = (&self.job, self.job.request.prompt.len());
        match self.is_decoding {
            true => (tokens - 1 + (job.in_flight + 1) * step_yield).min(job.end.0 - 1),
            false => tokens,
        }
    }

    pub fn admission(&self) -> Admission {
        let sequence = self.job.request.sequence();
        let (prompt, chosen) = self.job.request.prompt.split_at(self.job.prompt_tokens);
        Admission {
            slot: self.slot as usize,
            sequence,
            reused_pages: self.prefilled / PAGE_TOKENS,
            shared_pages: self.held.pages_before(self.prefilled),
            snapshot: self.held.trail.as_ref().and_then(|it| it.start),
            history: (sequence.has_penalties()).then(|| (prompt.to_vec(), chosen.to_vec())),
        }
    }

    pub fn add_decode_row(
        &mut self,
        id: usize,
        batch: &mut Batch,
        state: &mut State,
        step_yield: usize,
    ) {
        let reach = self.reach(step_yield);
        let (entry, pages) = ((reach - 1) / PAGE_TOKENS, self.held.pages_of(reach - 1));
        let mut row = RowRequest::decode(self.slot, entry as u32, pages);
        // Otherwise only the device knows the row's position.
        if step_yield == 1 {
            row.snapshot = state.snapshot(&mut self.held, &self.job.prefixes, reach - 1);
        }
        batch.rows.push(row);
        self.sample_last_row(id, batch, reach);
    }

    /// Adds as much of the prompt as there is room for, in its pages and in a step of `step_tokens`.
    pub fn add_prompt_rows(
        &mut self,
        id: usize,
        batch: &mut Batch,
        state: &mut State,
        step_tokens: usize,
    ) {
        let prompt = &self.job.request.prompt;
        let end = self.prefilled + step_tokens - batch.rows.len();
        let end = end.min(prompt.len()).min(self.held.room());
        batch
            .rows
            .extend((self.prefilled..end).map(|position| RowRequest {
                slot: self.slot,
                position: position as u32,
                ahead: 0,
                token: prompt[position],
                pages: self.held.pages_of(position),
                snapshot: state.snapshot(&mut self.held, &self.job.prefixes, position),
            }));
        self.prefilled = end;
        if end == prompt.len() {
            self.is_decoding = true;
            self.sample_last_row(id, batch, end);
        }
    }

    fn sample_last_row(&mut self, id: usize, batch: &mut Batch, length: usize) {
        self.job.in_flight += 1;
        batch.sampled_rows.push(batch.rows.len() as u32 - 1);
        batch.sampled_requests.push(id);
        batch.context = batch.context.max(length);
        batch.cutoff |= self.job.request.has_cutoff();
        batch.top_logprobs |= self.job.request.top_logprobs > 0;
    }
}
