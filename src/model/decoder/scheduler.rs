//! The open decode loop: requests come and go, and the host stays a step behind the device.

mod arrivals;
mod masking;

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use super::Decoder;
use super::masks::Masks;
use crate::model::execute::Begun;
use crate::model::schedule::{Batch, Batcher, STEPS_IN_FLIGHT, Usage};
use crate::model::{Error, Request, Result, Update};
use crate::{Counters, Stats, Ticket};

/// How long a step waits when every request has a late mask, before it lets its caller in again.
const IDLE_WAIT: Duration = Duration::from_millis(1);

/// A queued step.
struct InFlight {
    batch: Batch,
    reads: Begun,
    /// The logits of the requests whose masks were late.
    late: Vec<(usize, Ticket<f32>)>,
}

/// Serves requests that come and go at any time. From [`Decoder::scheduler`].
///
/// Each step has a row for every running request, and fills the rest with chunks of prompts. A
/// prompt that starts as an earlier request did, answer included, reuses its pages of the KV cache.
/// When pages run out, the youngest request gives up its own and is read again later. A model with
/// recurrent state reuses pages only as far as it has kept a snapshot of that state.
///
/// ```
/// use hipgraph::Device;
/// use hipgraph::model::{Checkpoint, Decoder, DecoderOptions, Request, Update};
///
/// let checkpoint = Checkpoint::open("tests/fixtures/llama")?;
/// let mut options = DecoderOptions::default();
/// options.max_batch = 4;
/// let mut decoder = Decoder::new(&Device::best()?, &checkpoint, &options, |_| ())?;
///
/// let mut scheduler = decoder.scheduler();
/// let first = scheduler.submit(Request::new([5, 6, 7], 100))?;
/// scheduler.step()?;
/// let second = scheduler.submit(Request::new([8, 9], 3))?;
/// scheduler.cancel(first);
/// while !scheduler.is_idle() {
///     for update in scheduler.step()? {
///         assert!(matches!(update, Update::Token(token) if token.request == second));
///     }
/// }
/// # Ok::<(), hipgraph::model::Error>(())
/// ```
pub struct Scheduler<'a> {
    decoder: &'a mut Decoder,
    batcher: Batcher,
    in_flight: VecDeque<InFlight>,
    masks: Masks,
    /// What the current step has brought so far.
    updates: Vec<Update>,
}

impl<'a> Scheduler<'a> {
    pub(super) fn new(decoder: &'a mut Decoder) -> Self {
        Self {
            batcher: Batcher::new(
                decoder.executor.limits.clone(),
                decoder.config.end_tokens.clone(),
            ),
            decoder,
            in_flight: VecDeque::new(),
            masks: Masks::new(),
            updates: Vec::new(),
        }
    }

    /// Adds a request, and returns its number. They count from 0, and start in that order.
    ///
    /// # Errors
    /// Those of [`Decoder::generate`]. A refused request takes no number and disturbs no other.
    pub fn submit(&mut self, request: Request) -> Result<usize> {
        request.check(&self.decoder.config)?;
        (self.decoder.executor.limits).check_prompt(&request, &self.decoder.options)?;
        if let Some(grammar) = &request.grammar {
            self.masks.open(self.batcher.next_number(), grammar)?;
        }
        Ok(self.batcher.submit(request))
    }

    /// Ends a request at once and frees its pages. Returns false if it had ended already.
    pub fn cancel(&mut self, request: usize) -> bool {
        self.masks.close(request);
        self.batcher.remove(request)
    }

    /// Waits for one step, with the next queued behind it, and returns what it brought. That is
    /// nothing if it only read a part of a prompt, if it waited for a slow grammar, or if there is nothing to do.
    ///
    /// # Errors
    /// The engine's. Every request has then ended, and new ones can be submitted, unless the device
    /// is lost or the ranks of a split model have failed.
    pub fn step(&mut self) -> Result<Vec<Update>> {
        Ok(self.step_unless(|| false)?.unwrap_or_default())
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        let usage = self.usage();
        usage.running + usage.waiting == 0
    }

    /// The queue, the KV cache and the work so far.
    pub fn usage(&self) -> Usage {
        self.batcher.usage()
    }

    /// [`Decoder::stats`], while the decoder is lent to this scheduler.
    ///
    /// # Errors
    /// As for that function.
    pub fn stats(&self) -> Result<Stats> {
        self.decoder.stats()
    }

    /// The counters of [`stats`](Self::stats) alone, which are cheap enough for every step.
    ///
    /// # Errors
    /// As for that function.
    pub fn counters(&self) -> Result<Counters> {
        Ok(self.decoder.executor.counters()?)
    }

    /// As [`step`](Self::step), but queues nothing once `is_stopped`. Returns `None` if there was
    /// no step to wait for.
    pub(super) fn step_unless(
        &mut self,
        is_stopped: impl Fn() -> bool,
    ) -> Result<Option<Vec<Update>>> {
        // After a step that may not have run, the device's sequences cannot be trusted.
        self.advance(is_stopped).inspect_err(|_| {
            self.batcher.clear();
            self.in_flight.clear();
            self.masks.clear();
            self.updates.clear();
        })
    }

    fn advance(&mut self, is_stopped: impl Fn() -> bool) -> Result<Option<Vec<Update>>> {
        // A step's masks follow from the tokens of the step before, so only the oldest can have them.
        self.finish_oldest()?;
        while self.in_flight.len() < STEPS_IN_FLIGHT
            && (self.in_flight.back()).is_none_or(|it| it.reads.choices.is_some())
            && !is_stopped()
            && let Some(batch) = self.batcher.next_batch()
        {
            let (reads, late) = (self.decoder.begin(&batch)?, Vec::new());
            self.in_flight.push_back(InFlight { batch, reads, late });
            self.finish_oldest()?;
        }
        let mut patience = Duration::ZERO;
        if let Some(step) = self.in_flight.pop_front() {
            self.receive(step)?;
        } else {
            self.decoder.check_ranks()?;
            if is_stopped() || !self.masks.has_late() {
                return Ok(None);
            }
            patience = IDLE_WAIT;
        }
        self.receive_late(patience);
        Ok(Some(std::mem::take(&mut self.updates)))
    }

    /// Ends one request with an error, unless it has ended already.
    fn fail(&mut self, request: usize, error: Error) {
        if self.cancel(request) {
            self.updates.push(Update::Failed { request, error });
        }
    }
}

impl fmt::Debug for Scheduler<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scheduler").field(&self.usage()).finish()
    }
}

#[cfg(test)]
mod mask_tests;
#[cfg(test)]
mod tests;
