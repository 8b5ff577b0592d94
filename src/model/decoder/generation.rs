//! The decode loop: sequences join and leave the batch, and the host stays a step behind the device.
//!
//! The device feeds each chosen token back by itself, so the next step is queued before the last is
//! read. Lengths are known ahead and never overshot. After an end token one more step may already
//! be queued; it touches only that sequence's own slot, and its token is dropped.

use std::collections::VecDeque;
use std::iter::FusedIterator;
use std::sync::atomic::{AtomicBool, Ordering};

use super::plan::{Kind, MAX_ROWS};
use super::{Decoder, Finish, Request, Token};
use crate::model::kernels::{Choice, RowRequest};
use crate::model::{Error, Result};
use crate::{Stats, Ticket};

const STEPS_IN_FLIGHT: usize = 2;

/// A sequence that has a slot, and steps still to be queued.
struct Active {
    request: usize,
    /// The context of its next step.
    context: u32,
    /// The context of its last step, and why that is the last.
    last: (u32, Finish),
    cutoff: bool,
}

/// A queued step: its choices, and for each row the request and whether length ends it there.
struct InFlight {
    choices: Ticket<Choice>,
    rows: Vec<(usize, Option<Finish>)>,
}

/// The tokens of a batch of requests, as they are made. From [`Decoder::generate`].
///
/// The tokens of one request come in order, mixed with those of the others. An error ends it.
#[must_use = "tokens are made as the iterator is read"]
pub struct Generation<'a> {
    decoder: &'a mut Decoder,
    requests: Vec<Request>,
    admitted: usize,
    finished: Vec<bool>,
    slots: Vec<Option<Active>>,
    in_flight: VecDeque<InFlight>,
    ready: VecDeque<Token>,
    stop: Option<&'a AtomicBool>,
    ended: bool,
}

impl<'a> Generation<'a> {
    /// The requests have been validated.
    pub(super) fn new(decoder: &'a mut Decoder, requests: Vec<Request>) -> Self {
        Self {
            slots: (0..decoder.state.slots).map(|_| None).collect(),
            decoder,
            admitted: 0,
            finished: vec![false; requests.len()],
            requests,
            in_flight: VecDeque::new(),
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

    /// [`Decoder::stats`], while the decoder is lent to this generation.
    ///
    /// # Errors
    /// As for that function.
    pub fn stats(&self) -> Result<Stats> {
        self.decoder.stats()
    }

    fn is_stopped(&self) -> bool {
        self.stop.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    /// Reads all but the last token of the next request's prompt into `slot`. Returns `None` if
    /// it was stopped first.
    fn admit(&mut self, slot: usize) -> Result<Option<Active>> {
        let request = &self.requests[self.admitted];
        let sequence = request.sequence();
        let row = |(position, &token)| RowRequest {
            slot: slot as u32,
            position,
            token,
        };
        let rows: Vec<_> = (0..sequence.position)
            .zip(&request.prompt)
            .map(row)
            .collect();
        for chunk in rows.chunks(MAX_ROWS) {
            // A stop would have to wait for every step that the host had queued ahead.
            if self.stop.is_some() && chunk[0].position > 0 {
                self.decoder.engine.stream().synchronize()?;
            }
            if self.is_stopped() {
                return Ok(None);
            }
            self.decoder
                .step(Kind::Prompt, chunk, chunk[0].position + chunk.len() as u32)?;
        }
        let decoder = &*self.decoder;
        let place = decoder.state.sequences.view(slot..=slot)?;
        decoder.engine.stream().write(&place, &[sequence])?;

        let (capacity, context) = (decoder.state.capacity, sequence.position + 1);
        let wanted = u32::try_from(request.max_tokens - 1)
            .map_or(u32::MAX, |more| more.saturating_add(context));
        self.admitted += 1;
        Ok(Some(Active {
            request: self.admitted - 1,
            context,
            last: if wanted <= capacity {
                (wanted, Finish::MaxTokens)
            } else {
                (capacity, Finish::ContextFull)
            },
            cutoff: sequence.temperature > 0.0 && (sequence.top_k > 0 || sequence.top_p < 1.0),
        }))
    }

    /// Fills the free slots and queues one step. Returns `None` if none can be queued now.
    fn queue_step(&mut self) -> Result<Option<InFlight>> {
        for slot in 0..self.slots.len() {
            self.slots[slot]
                .take_if(|active| self.finished[active.request] || active.context > active.last.0);
            if self.slots[slot].is_none() && self.admitted < self.requests.len() {
                // A prefill can take long, so the tokens that are on their way are given out first.
                if !self.in_flight.is_empty() {
                    return Ok(None);
                }
                self.slots[slot] = self.admit(slot)?;
            }
            if self.is_stopped() {
                return Ok(None);
            }
        }
        let (mut requests, mut rows) = (Vec::new(), Vec::new());
        let (mut context, mut cutoff) = (0, false);
        for (slot, active) in (0..).zip(&mut self.slots) {
            let Some(active) = active else { continue };
            requests.push(RowRequest::next_of(slot));
            rows.push((
                active.request,
                (active.context == active.last.0).then_some(active.last.1),
            ));
            context = active.context.max(context);
            cutoff |= active.cutoff;
            active.context += 1;
        }
        if rows.is_empty() {
            return Ok(None);
        }
        self.decoder
            .step(Kind::Decode { cutoff }, &requests, context)?;
        let choices = self
            .decoder
            .engine
            .stream()
            .read(&self.decoder.state.choices)?;
        Ok(Some(InFlight { choices, rows }))
    }

    fn next_token(&mut self) -> Result<Option<Token>> {
        while self.ready.is_empty() {
            while self.in_flight.len() < STEPS_IN_FLIGHT
                && let Some(step) = self.queue_step()?
            {
                self.in_flight.push_back(step);
            }
            let Some(step) = self.in_flight.pop_front() else {
                return Ok(None);
            };
            for (choice, (request, by_length)) in step.choices.wait()?.into_iter().zip(step.rows) {
                if self.finished[request] {
                    continue;
                }
                let ends = self.requests[request].stop_at_end_token
                    && self.decoder.config.end_tokens.contains(&choice.token);
                let finish = ends.then_some(Finish::EndToken).or(by_length);
                self.finished[request] = finish.is_some();
                self.ready.push_back(Token {
                    request,
                    id: choice.token,
                    logprob: choice.logprob,
                    finish,
                });
            }
        }
        match self.ready.pop_front() {
            Some(token) if token.logprob.is_nan() => Err(Error::NotFinite),
            token => Ok(token),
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

impl std::fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let finished = self.finished.iter().filter(|done| **done).count();
        write!(
            f,
            "Generation({finished} of {} finished)",
            self.requests.len()
        )
    }
}
