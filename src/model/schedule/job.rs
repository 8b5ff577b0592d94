//! One request in the batcher: how far it has come, and the rows that it adds to a step.

use std::ops::Range;

use super::batch::{Admission, Batch, Correction, History, Scored};
use super::echo::Echo;
use super::pages::Prefixes;
use super::state::{Held, State};
use crate::model::kernels::{NONE, PAGE_TOKENS, RowRequest, Sequence};
use crate::model::request::{Finish, Request};

/// A request that has not ended. Its prompt grows by each token that is accepted.
pub(super) struct Job {
    pub request: Request,
    /// How long the prompt may grow, and why.
    pub end: (usize, Finish),
    pub prefixes: Prefixes,
    /// The queued steps that choose tokens for it, and the drafts in those.
    pub in_flight: usize,
    pub drafts_in_flight: usize,
    /// Its drafts that have been checked, and those that became tokens.
    pub drafted: usize,
    pub accepted: usize,
    /// The length of the prompt as it was submitted.
    pub prompt_tokens: usize,
    /// How many of those it found in the cache when it first took a slot.
    pub reused_tokens: Option<usize>,
    /// The rows of the prompt that have yet to be scored.
    pub unscored: Range<usize>,
    /// Whether it sits out until the host has chosen its next token.
    pub is_late: bool,
}

impl Job {
    pub fn keeps_drafts(&self) -> bool {
        self.request.grammar.is_none()
    }

    fn history(&self, gets_drafts: bool) -> Option<History> {
        let (prompt, chosen) = self.request.prompt.split_at(self.prompt_tokens);
        (gets_drafts || self.request.sequence().has_penalties())
            .then(|| (prompt.to_vec(), chosen.to_vec()))
    }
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
    /// Whether the device has another last token than the job.
    pub needs_correction: bool,
    /// The last end of a page that a decode row may have reached, and the slot of its snapshot.
    snapshot: (usize, u32),
    echo: Echo,
}

impl Running {
    /// The first `reused` of its tokens are in the cache.
    pub fn new(job: Job, slot: u32, held: Held, reused: usize) -> Self {
        Self {
            snapshot: (job.request.prompt.len(), NONE),
            job,
            slot,
            held,
            prefilled: reused,
            is_decoding: false,
            needs_correction: false,
            echo: Echo::default(),
        }
    }

    /// How far it has surely come: no later row is before this position.
    pub fn settled(&self) -> usize {
        match self.is_decoding {
            true => self.job.request.prompt.len() - 1,
            false => self.prefilled,
        }
    }

    /// Whether the queued steps may leave it short of its last token, and surely leave it room.
    pub fn wants_rows(&self, context: usize) -> bool {
        let may_be_short = self.job.request.prompt.len() + self.job.in_flight < self.job.end.0;
        may_be_short && !self.job.is_late && (!self.is_decoding || self.room(context) > 0)
    }

    /// How many rows the `context` has room for, if every queued draft is accepted.
    pub fn room(&self, context: usize) -> usize {
        context - 1 - self.reach(0)
    }

    /// How many positions it can have written after its next step, of `width` rows if it is decoding.
    pub fn reach(&self, width: usize) -> usize {
        let (job, tokens) = (&self.job, self.job.request.prompt.len());
        match self.is_decoding {
            true => tokens - 1 + job.in_flight + job.drafts_in_flight + width,
            false => tokens,
        }
    }

    /// See [`Echo::rate`].
    pub fn echo(&mut self) -> f32 {
        match self.job.keeps_drafts() {
            true => self.echo.rate(&self.job.request.prompt, self.job.end.0),
            false => 0.0,
        }
    }

    pub fn admission(&self, gets_drafts: bool) -> Admission {
        Admission {
            slot: self.slot as usize,
            sequence: self.job.request.sequence(),
            reused_pages: self.prefilled / PAGE_TOKENS,
            shared_pages: self.held.pages_before(self.prefilled),
            snapshot: self.held.trail.as_ref().and_then(|it| it.start),
            history: self.job.history(gets_drafts),
            biases: self.job.request.logit_bias.clone(),
        }
    }

    pub fn take_correction(&mut self, gets_drafts: bool) -> Option<Correction> {
        let (request, position) = (&self.job.request, self.job.request.prompt.len() - 1);
        std::mem::take(&mut self.needs_correction).then(|| Correction {
            slot: self.slot as usize,
            sequence: Sequence {
                token: request.prompt[position],
                position: position as u32,
                ..request.sequence()
            },
            history: self.job.history(gets_drafts),
        })
    }

    pub fn add_decode_rows(
        &mut self,
        id: usize,
        batch: &mut Batch,
        state: &mut State,
        width: usize,
    ) {
        let reach = self.reach(width);
        let (entry, pages) = ((reach - 1) / PAGE_TOKENS, self.held.pages_of(reach - 1));
        let mut row = RowRequest::decode(self.slot, entry as u32, pages);
        // Only the device knows which row ends a page, so all that may do so name the snapshot.
        let page_end = reach - reach % PAGE_TOKENS;
        if page_end > self.snapshot.0 {
            let slot = state.snapshot(&mut self.held, &self.job.prefixes, page_end - 1);
            self.snapshot = (page_end, slot);
        }
        if self.settled() + self.job.in_flight < self.snapshot.0 {
            row.snapshot = self.snapshot.1;
        }
        for ahead in 0..width as u32 {
            batch.rows.push(RowRequest { ahead, ..row });
        }
        self.sample(id, batch, width, reach);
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
        let unscored = &mut self.job.unscored;
        while unscored.start < end.min(unscored.end) {
            batch.scored.push(Scored {
                row: (batch.rows.len() + unscored.start - self.prefilled) as u32,
                token: prompt[unscored.start + 1],
                request: id,
            });
            unscored.start += 1;
        }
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
            self.sample(id, batch, 1, end);
        }
    }

    /// Has the last `width` rows choose tokens.
    fn sample(&mut self, id: usize, batch: &mut Batch, width: usize, length: usize) {
        self.job.in_flight += 1;
        self.job.drafts_in_flight += width - 1;
        let end = batch.rows.len() as u32;
        batch.sampled_rows.extend(end - width as u32..end);
        batch.sampled_requests.push(id);
        batch.context = batch.context.max(length);
        batch.cutoff |= self.job.request.has_cutoff();
        batch.top_logprobs |= self.job.request.top_logprobs > 0;
        batch.is_masked |= self.job.request.grammar.is_some();
    }
}
