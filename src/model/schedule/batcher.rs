//! Decides what each step reads. It knows no device.
//!
//! The device feeds each chosen token back by itself, so a step is planned before the tokens of the
//! last have reached the host. A step yields from one token for a sequence to one for each of its rows, so a
//! window slides by the tokens that have arrived, and pages are reserved for the most that can. What a
//! step wrote past the tokens that it yielded is overwritten later.
//!
//! After an end token or a cancellation one more step may already be queued. It writes only to pages
//! that were that sequence's own, before any later step does, and its tokens are dropped. The
//! same goes for its slot of recurrent state and its unpublished snapshots.

use std::collections::BTreeMap;

use super::batch::Batch;
use super::job::{Job, Running};
use super::limits::Limits;
use super::pages::Prefixes;
use super::policy::Policy;
use super::speculation::Round;
use super::state::{Lengths, State};
use crate::model::error::Error;
use crate::model::kernels::Choice;
use crate::model::request::{Finish, Request, Token, Update};

/// What a scheduler holds now, and what it has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Requests that have a place in the batch.
    pub running: usize,
    /// Requests that wait for a place or for pages.
    pub waiting: usize,
    /// The KV cache's pages, of 32 tokens each. Layers that have a window count theirs apart.
    pub pages: usize,
    /// Those that running requests hold.
    pub held_pages: usize,
    /// Prompt tokens that were read, with those read again after a preemption.
    pub read_tokens: u64,
    /// Prompt tokens that were found in the KV cache instead.
    pub reused_tokens: u64,
    /// How often a request gave up its pages to an older one.
    pub preemptions: u64,
    /// Drafts that were checked.
    pub drafted_tokens: u64,
    /// Those that became tokens.
    pub accepted_tokens: u64,
}

/// Requests are numbered as they come. All that run are older than all that wait.
pub(crate) struct Batcher {
    limits: Limits,
    end_tokens: Vec<u32>,
    state: State,
    free_slots: Vec<u32>,
    waiting: BTreeMap<usize, Job>,
    running: BTreeMap<usize, Running>,
    submitted: usize,
    totals: Usage,
    policy: Policy,
}

impl Batcher {
    pub fn new(limits: Limits, end_tokens: Vec<u32>) -> Self {
        Self {
            end_tokens,
            state: State::new(&limits),
            free_slots: (0..limits.batch as u32).rev().collect(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            submitted: 0,
            totals: Usage::default(),
            policy: Policy::default(),
            limits,
        }
    }

    /// The request is valid, and its prompt is shorter than the context.
    pub fn submit(&mut self, request: Request) -> usize {
        let longest = self.limits.context;
        let end = match request.prompt.len().saturating_add(request.max_tokens) {
            wanted if wanted <= longest => (wanted, Finish::MaxTokens),
            _ => (longest, Finish::ContextFull),
        };
        let job = Job {
            unscored: 0..(request.prompt.len() - 1) * usize::from(request.prompt_logprobs),
            is_late: false,
            prompt_tokens: request.prompt.len(),
            prefixes: Prefixes::new(request.cache_salt),
            request,
            end,
            in_flight: 0,
            drafts_in_flight: 0,
            drafted: 0,
            accepted: 0,
            reused_tokens: None,
        };
        self.waiting.insert(self.submitted, job);
        self.submitted += 1;
        self.submitted - 1
    }

    /// Returns false if there is no such request, or it has ended.
    pub fn remove(&mut self, id: usize) -> bool {
        self.waiting
            .remove(&id)
            .or_else(|| self.release(id))
            .is_some()
    }

    /// Forgets every request, and all that the cache holds.
    pub fn clear(&mut self) {
        *self = Self {
            submitted: self.submitted,
            totals: self.totals,
            ..Self::new(self.limits.clone(), std::mem::take(&mut self.end_tokens))
        };
    }

    pub fn usage(&self) -> Usage {
        Usage {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: self.limits.pools.iter().map(|it| it.pages).sum(),
            held_pages: self.state.held_pages(),
            ..self.totals
        }
    }

    /// Decode rows first, then the prompts that were begun, then new ones. Returns `None` if
    /// nothing can be done until more tokens have arrived.
    pub fn next_batch(&mut self) -> Option<Batch> {
        let (context, step_tokens) = (self.limits.context, self.limits.step_tokens);
        let round = self.next_round();
        self.make_room(Round::width(round));
        // A step with a prompt has no drafts, so whether one starts must be known first.
        let mut newcomer = round.and_then(|_| self.admit());
        let mut batch = Batch {
            round: round.filter(|_| newcomer.is_none()),
            ..Batch::default()
        };
        let width = Round::width(batch.round);
        for (&id, running) in &mut self.running {
            if running.is_decoding && running.wants_rows(context) {
                (batch.corrections).extend(running.take_correction(self.limits.drafting.is_on()));
                running.add_decode_rows(id, &mut batch, &mut self.state, width);
            }
        }
        let decode_rows = batch.rows.len();
        for (&id, running) in self.running.iter_mut().filter(|it| !it.1.is_decoding) {
            running.add_prompt_rows(id, &mut batch, &mut self.state, step_tokens);
        }
        while batch.round.is_none()
            && batch.rows.len() < step_tokens
            && let Some((id, mut running)) = newcomer.take().or_else(|| self.admit())
        {
            (batch.admitted).push(running.admission(self.limits.drafting.is_on()));
            running.add_prompt_rows(id, &mut batch, &mut self.state, step_tokens);
            self.running.insert(id, running);
        }
        self.totals.read_tokens += (batch.rows.len() - decode_rows) as u64;
        (!batch.rows.is_empty()).then_some(batch)
    }

    /// A request with its answer so far, and the length of its own prompt. `None` if it has ended.
    pub fn request(&self, id: usize) -> Option<(&Request, usize)> {
        let running = self.running.get(&id).map(|it| &it.job);
        let job = running.or_else(|| self.waiting.get(&id))?;
        Some((&job.request, job.prompt_tokens))
    }

    /// The number that the next request gets.
    pub fn next_number(&self) -> usize {
        self.submitted
    }

    /// Learns that the last step to be planned has no mask for a request, so that the token which the
    /// device chooses is void. The request has no more rows until another [arrives](Self::arrive).
    pub fn mark_late(&mut self, id: usize) {
        if let Some(running) = self.running.get_mut(&id) {
            (running.job.is_late, running.needs_correction) = (true, true);
        }
    }

    /// Learns that the oldest queued step has `yielded` so many tokens for a request.
    pub fn arrive(&mut self, id: usize, round: Option<Round>, yielded: usize) {
        let running = self.running.get_mut(&id).map(|it| &mut it.job);
        let Some(job) = running.or_else(|| self.waiting.get_mut(&id)) else {
            return;
        };
        job.in_flight -= 1;
        job.drafts_in_flight -= Round::width(round) - 1;
        job.is_late = false;
        if let Some(round) = round.filter(|_| job.keeps_drafts()) {
            job.drafted += round.drafts;
            self.totals.drafted_tokens += round.drafts as u64;
            self.policy.observe(round, yielded - 1);
        }
    }

    /// Takes the next of those, and whether it `was_draft`. Returns `None` if the request has ended.
    pub fn accept(&mut self, id: usize, choice: Choice, was_draft: bool) -> Option<Update> {
        if choice.logprob.is_nan() {
            let (request, error) = (id, Error::NotFinite);
            return self.remove(id).then_some(Update::Failed { request, error });
        }
        let job = match self.running.get_mut(&id) {
            Some(Running { job, held, .. }) => {
                // A finite logit shows that the keys, values and states that led to it are sound.
                job.prefixes.extend(&job.request.prompt);
                self.state.publish(held, &job.prefixes);
                job
            }
            None => self.waiting.get_mut(&id)?,
        };
        job.accepted += usize::from(was_draft);
        self.totals.accepted_tokens += u64::from(was_draft);
        job.request.prompt.push(choice.token);
        let stops = job.request.stop_at_end_token || job.request.grammar.is_some();
        let finish = if stops && self.end_tokens.contains(&choice.token) {
            Some(Finish::EndToken)
        } else {
            (job.request.prompt.len() == job.end.0).then_some(job.end.1)
        };
        let token = Token {
            request: id,
            id: choice.token,
            logprob: choice.logprob,
            finish,
            reused_tokens: job.reused_tokens.unwrap_or(0),
            drafted: job.drafted,
            accepted: job.accepted,
        };
        if finish.is_some() {
            self.remove(id);
        }
        Some(Update::Token(token))
    }

    fn next_round(&mut self) -> Option<Round> {
        if !self.limits.drafting.is_on() || self.running.values().any(|it| !it.is_decoding) {
            return None;
        }
        let running = self.running.values_mut();
        let mut sequences = Vec::from_iter(running.filter(|it| it.wants_rows(self.limits.context)));
        self.policy.choose(&self.limits, &mut sequences)
    }

    /// Slides each window, and gives each sequence pages for its next rows, oldest first. When one
    /// has none for a single row, the youngest is preempted: it gives up its pages, and is prefilled
    /// again later.
    fn make_room(&mut self, width: usize) {
        let (mut short, context) = (Vec::new(), self.limits.context);
        for (&id, running) in &mut self.running {
            let position = running.settled();
            self.state.slide(&mut running.held, position);
            if running.wants_rows(context) && running.held.room() < running.reach(width) {
                short.push(id);
            }
        }
        for id in short {
            while let Some(running) = self.running.get_mut(&id) {
                let reach = running.reach(width);
                self.state.grow(&mut running.held, reach);
                let least = if running.is_decoding {
                    reach
                } else {
                    running.prefilled + 1
                };
                if running.held.room() >= least {
                    break;
                }
                let youngest = *self.running.keys().next_back().unwrap_or(&id);
                let job = self.release(youngest);
                self.waiting.extend(job.map(|job| (youngest, job)));
                self.totals.preemptions += 1;
            }
        }
    }

    /// Starts the oldest job that waits, if there is a slot and room for its prompt.
    fn admit(&mut self) -> Option<(usize, Running)> {
        let slot = *self.free_slots.last()?;
        let mut oldest = self.waiting.first_entry()?;
        if oldest.get().in_flight > 0 {
            return None;
        }
        let others = self.running.values().map(|it| (&it.held, it.job.end.0 - 1));
        let job = oldest.get_mut();
        job.prefixes.extend(&job.request.prompt);
        let lengths = Lengths {
            submitted: job.prompt_tokens,
            now: job.request.prompt.len(),
            first_wanted: (job.unscored.clone().next()).unwrap_or(job.request.prompt.len() - 1),
        };
        let (held, reused) = self.state.admit(&job.prefixes, lengths, others)?;
        let (id, mut job) = oldest.remove_entry();
        self.free_slots.pop();
        job.reused_tokens.get_or_insert(reused);
        self.totals.reused_tokens += reused as u64;
        Some((id, Running::new(job, slot, held, reused)))
    }

    fn release(&mut self, id: usize) -> Option<Job> {
        let running = self.running.remove(&id)?;
        self.state.release(running.held);
        self.free_slots.push(running.slot);
        Some(running.job)
    }
}

#[cfg(test)]
mod mock;
#[cfg(test)]
mod reuse_tests;
#[cfg(test)]
pub(super) mod rig;
#[cfg(test)]
mod tests;
