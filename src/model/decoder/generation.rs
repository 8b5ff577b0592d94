//! A fixed set of requests, as an iterator over a [`Scheduler`].

use std::collections::VecDeque;
use std::iter::FusedIterator;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Scheduler;
use crate::Stats;
use crate::model::{Result, Token, Update};

/// The tokens of a batch of requests, as they are made. From
/// [`Decoder::generate`](super::Decoder::generate).
///
/// The tokens of one request come in order, mixed with those of the others. An error ends it.
#[must_use = "tokens are made as the iterator is read"]
#[derive(Debug)]
pub struct Generation<'a> {
    scheduler: Scheduler<'a>,
    ready: VecDeque<Update>,
    stop: Option<&'a AtomicBool>,
    ended: bool,
}

impl<'a> Generation<'a> {
    pub(super) fn new(scheduler: Scheduler<'a>) -> Self {
        Self {
            scheduler,
            ready: VecDeque::new(),
            stop: None,
            ended: false,
        }
    }

    /// Queues no more steps once `flag` is set, even in the middle of a prompt's prefill. The
    /// iterator gives the tokens of the steps that were already queued, and ends.
    pub fn stop_on(mut self, flag: &'a AtomicBool) -> Self {
        self.stop = Some(flag);
        self
    }

    /// Ends a request at once: no more of its tokens come.
    pub fn cancel(&mut self, request: usize) {
        self.scheduler.cancel(request);
        (self.ready).retain(|it| !matches!(it, Update::Token(token) if token.request == request));
    }

    /// [`Decoder::stats`](super::Decoder::stats), while the decoder is lent to this generation.
    ///
    /// # Errors
    /// As for that function.
    pub fn stats(&self) -> Result<Stats> {
        self.scheduler.stats()
    }

    fn next_token(&mut self) -> Result<Option<Token>> {
        let is_stopped = || self.stop.is_some_and(|flag| flag.load(Ordering::Relaxed));
        loop {
            match self.ready.pop_front() {
                Some(Update::Token(token)) => return Ok(Some(token)),
                Some(Update::Failed { error, .. }) => return Err(error),
                Some(Update::TopLogprobs { .. } | Update::PromptLogprob { .. }) => {}
                None => match self.scheduler.step_unless(is_stopped)? {
                    Some(updates) => self.ready = updates.into(),
                    None => return Ok(None),
                },
            }
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        if self.ended {
            return None;
        }
        let next = self.next_token().transpose();
        self.ended = !matches!(next, Some(Ok(_)));
        next
    }
}

impl FusedIterator for Generation<'_> {}
