//! Decides what each step reads. It knows no device.
//!
//! The device feeds each chosen token back by itself, so a step is planned before the tokens of the
//! last have landed on the host. Lengths are known ahead and never overshot. After an end token or a
//! cancellation one more step may already be queued. It writes only to pages that were that
//! sequence's own, before any later step does, and its token is dropped.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::options::Limits;
use super::pages::{PagePool, PageTable};
use super::{Finish, Request, Token, Update};
use crate::model::Error;
use crate::model::kernels::{Choice, PAGE_TOKENS, RowRequest, Sequence};

/// The work of one step. A sequence's rows are adjacent, with consecutive positions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Batch {
    pub admitted: Vec<Admission>,
    pub rows: Vec<RowRequest>,
    /// The rows that choose a token, and the request of each.
    pub sampled_rows: Vec<u32>,
    pub sampled_requests: Vec<usize>,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// Whether a sampled row has a top-k, a top-p or a min-p.
    pub cutoff: bool,
    /// Whether a sampled row wants its likeliest tokens listed.
    pub top_logprobs: bool,
}

/// A sequence that takes a slot with this step.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Admission {
    pub slot: usize,
    pub sequence: Sequence,
    /// The start of its page table, which it will not read again.
    pub shared_pages: Vec<u32>,
    /// If it has penalties: its prompt, and what it had chosen before it was preempted.
    pub history: Option<(Vec<u32>, Vec<u32>)>,
}

/// A request that has not ended. Its prompt grows by each token that lands.
struct Job {
    request: Request,
    /// How long the prompt may grow, and why.
    end: (usize, Finish),
    /// Tokens that queued steps will choose.
    in_flight: usize,
    /// The length of the prompt as it was submitted.
    prompt_tokens: usize,
    /// How many of those it found in the cache when it first took a slot.
    reused_tokens: Option<usize>,
}

/// A job that has a slot and pages.
struct Running {
    job: Job,
    slot: u32,
    table: PageTable,
    /// The positions that are in the cache, or will be once the queued steps have run.
    read: usize,
    /// Whether all its tokens have been read, so that the device knows the next.
    is_decoding: bool,
}

impl Running {
    fn wants_decode_row(&self) -> bool {
        self.is_decoding && self.job.request.prompt.len() + self.job.in_flight < self.job.end.0
    }

    fn may_grow(&self) -> bool {
        self.table.pages().len() * PAGE_TOKENS < self.job.end.0 - 1
    }

    fn page_of(&self, position: usize) -> u32 {
        self.table.pages()[position / PAGE_TOKENS]
    }

    fn admission(&self) -> Admission {
        let sequence = self.job.request.sequence();
        let (prompt, chosen) = self.job.request.prompt.split_at(self.job.prompt_tokens);
        Admission {
            slot: self.slot as usize,
            sequence,
            shared_pages: self.table.known_pages().to_vec(),
            history: (sequence.has_penalties()).then(|| (prompt.to_vec(), chosen.to_vec())),
        }
    }

    fn add_decode_row(&mut self, id: usize, batch: &mut Batch) {
        (batch.rows).push(RowRequest::next_of(self.slot, self.page_of(self.read)));
        self.read += 1;
        self.sample_last_row(id, batch);
    }

    /// Adds as much of the prompt as there is room for in a step of `step_tokens`.
    fn add_prompt_rows(&mut self, id: usize, batch: &mut Batch, step_tokens: usize) {
        let prompt = &self.job.request.prompt;
        let end = prompt.len().min(self.read + step_tokens - batch.rows.len());
        batch
            .rows
            .extend((self.read..end).map(|position| RowRequest {
                slot: self.slot,
                position: position as u32,
                token: prompt[position],
                page: self.page_of(position),
            }));
        self.read = end;
        if end == prompt.len() {
            self.is_decoding = true;
            self.sample_last_row(id, batch);
        }
    }

    fn sample_last_row(&mut self, id: usize, batch: &mut Batch) {
        self.job.in_flight += 1;
        batch.sampled_rows.push(batch.rows.len() as u32 - 1);
        batch.sampled_requests.push(id);
        batch.context = batch.context.max(self.read);
        batch.cutoff |= self.job.request.has_cutoff();
        batch.top_logprobs |= self.job.request.top_logprobs > 0;
    }
}

/// What a scheduler holds now, and what it has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Requests that have a place in the batch.
    pub running: usize,
    /// Requests that wait for a place or for pages.
    pub waiting: usize,
    /// The KV cache's pages, of 32 tokens each.
    pub pages: usize,
    /// Those that running requests hold.
    pub held_pages: usize,
    /// Prompt tokens that were read, with those read again after a preemption.
    pub read_tokens: u64,
    /// Prompt tokens that were found in the KV cache instead.
    pub reused_tokens: u64,
    /// How often a request gave up its pages to an older one.
    pub preemptions: u64,
}

/// Requests are numbered as they come. All that run are older than all that wait.
pub(super) struct Batcher {
    limits: Limits,
    end_tokens: Vec<u32>,
    pool: PagePool,
    free_slots: Vec<u32>,
    waiting: BTreeMap<usize, Job>,
    running: BTreeMap<usize, Running>,
    submitted: usize,
    totals: Usage,
}

impl Batcher {
    pub fn new(limits: Limits, end_tokens: Vec<u32>) -> Self {
        Self {
            limits,
            end_tokens,
            pool: PagePool::new(limits.pages),
            free_slots: (0..limits.batch as u32).rev().collect(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            submitted: 0,
            totals: Usage::default(),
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
            prompt_tokens: request.prompt.len(),
            request,
            end,
            in_flight: 0,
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
            .or_else(|| self.unseat(id))
            .is_some()
    }

    /// Forgets every request, and all that the cache holds.
    pub fn clear(&mut self) {
        *self = Self {
            submitted: self.submitted,
            totals: self.totals,
            ..Self::new(self.limits, std::mem::take(&mut self.end_tokens))
        };
    }

    pub fn usage(&self) -> Usage {
        Usage {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: self.limits.pages,
            held_pages: self.pool.held(),
            ..self.totals
        }
    }

    /// Decode rows first, then the prompts that were begun, then new ones. Returns `None` if
    /// nothing can be done until more tokens have landed.
    pub fn next_batch(&mut self) -> Option<Batch> {
        self.grow_tables();
        let (mut batch, step_tokens) = (Batch::default(), self.limits.step_tokens);
        for (&id, running) in &mut self.running {
            if running.wants_decode_row() {
                running.add_decode_row(id, &mut batch);
            }
        }
        let decode_rows = batch.rows.len();
        for (&id, running) in self.running.iter_mut().filter(|it| !it.1.is_decoding) {
            running.add_prompt_rows(id, &mut batch, step_tokens);
        }
        while batch.rows.len() < step_tokens
            && let Some((id, mut running)) = self.admit()
        {
            batch.admitted.push(running.admission());
            running.add_prompt_rows(id, &mut batch, step_tokens);
            self.running.insert(id, running);
        }
        self.totals.read_tokens += (batch.rows.len() - decode_rows) as u64;
        (!batch.rows.is_empty()).then_some(batch)
    }

    /// How many of the likeliest tokens a request wants listed, or 0 if it has ended.
    pub fn top_logprobs(&self, id: usize) -> usize {
        let running = self.running.get(&id).map(|it| &it.job);
        let job = running.or_else(|| self.waiting.get(&id));
        job.map_or(0, |it| it.request.top_logprobs)
    }

    /// Takes the token that the oldest queued step chose for a request. Returns `None` if the
    /// request has ended.
    pub fn land(&mut self, id: usize, choice: Choice) -> Option<Update> {
        if choice.logprob.is_nan() {
            let (request, error) = (id, Error::NotFinite);
            return self.remove(id).then_some(Update::Failed { request, error });
        }
        let job = match self.running.get_mut(&id) {
            Some(Running { job, table, .. }) => {
                // A finite logit shows that no key or value before it is damaged.
                self.pool.publish(table, &job.request.prompt);
                job
            }
            None => self.waiting.get_mut(&id)?,
        };
        job.in_flight -= 1;
        job.request.prompt.push(choice.token);
        let finish = if job.request.stop_at_end_token && self.end_tokens.contains(&choice.token) {
            Some(Finish::EndToken)
        } else {
            (job.request.prompt.len() == job.end.0).then_some(job.end.1)
        };
        let reused_tokens = job.reused_tokens.unwrap_or(0);
        if finish.is_some() {
            self.remove(id);
        }
        Some(Update::Token(Token {
            request: id,
            id: choice.token,
            logprob: choice.logprob,
            finish,
            reused_tokens,
        }))
    }

    /// Gives a page to each sequence whose next row opens one, oldest first. When there is none,
    /// the youngest sequence is preempted: it gives up its pages, and is read again later.
    fn grow_tables(&mut self) {
        let is_full = |it: &Running| it.read == it.table.pages().len() * PAGE_TOKENS;
        let full = (self.running.iter()).filter(|(_, it)| it.wants_decode_row() && is_full(it));
        for id in Vec::from_iter(full.map(|(id, _)| *id)) {
            while let Some(running) = self.running.get_mut(&id)
                && !self.pool.grow(&mut running.table)
            {
                let youngest = *self.running.keys().next_back().unwrap_or(&id);
                let job = self.unseat(youngest);
                self.waiting.extend(job.map(|job| (youngest, job)));
                self.totals.preemptions += 1;
            }
        }
    }

    /// Seats the oldest job that waits, if there is a slot, pages for its whole prompt, and one to
    /// spare for each sequence that may grow.
    fn admit(&mut self) -> Option<(usize, Running)> {
        let slot = *self.free_slots.last()?;
        let oldest = self.waiting.first_entry()?;
        if oldest.get().in_flight > 0 {
            return None;
        }
        let spare = self.running.values().filter(|it| it.may_grow()).count();
        let request = &oldest.get().request;
        let table = self.pool.open(&request.prompt, request.cache_salt, spare)?;
        let ((id, mut job), read) = (
            oldest.remove_entry(),
            table.known_pages().len() * PAGE_TOKENS,
        );
        self.free_slots.pop();
        job.reused_tokens.get_or_insert(read);
        self.totals.reused_tokens += read as u64;
        let running = Running {
            job,
            slot,
            table,
            read,
            is_decoding: false,
        };
        Some((id, running))
    }

    fn unseat(&mut self, id: usize) -> Option<Job> {
        let running = self.running.remove(&id)?;
        self.pool.close(running.table);
        self.free_slots.push(running.slot);
        Some(running.job)
    }
}

#[cfg(test)]
mod tests;
