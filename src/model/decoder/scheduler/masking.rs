//! Gives a step its masks, without letting a slow one hold up the other requests.

use std::time::Duration;

use super::Scheduler;
use crate::Event;
use crate::model::Result;
use crate::model::schedule::{Batch, Round};

/// A mask is late once it has been awaited for this long, and the step's body has ended.
const GRACE: Duration = Duration::from_micros(200);
/// The same for a request that is alone. It holds up only those that have yet to come.
const GRACE_ALONE: Duration = Duration::from_millis(20);

/// A step's masks, as the kernels read them.
struct Gathered {
    words: Vec<u32>,
    /// The requests that have none, each with the index of its logits.
    late: Vec<(usize, usize)>,
}

impl Scheduler<'_> {
    /// If the oldest step waits for its masks, queues those and the rest of it.
    pub(super) fn finish_oldest(&mut self) -> Result<()> {
        if (self.in_flight.front()).is_none_or(|it| it.reads.choices.is_some()) {
            return Ok(());
        }
        let mut step = self.in_flight.pop_front().expect("there is an oldest step");
        let Gathered { words, late } = self.gather(&step.batch)?;
        step.reads.choices = Some(self.decoder.finish(&step.batch, &words)?);
        for (request, index) in late {
            self.batcher.mark_late(request);
            let logits = (self.decoder.executor).read_logits(index, self.decoder.config.vocab_size);
            step.late.push((request, logits?));
        }
        self.in_flight.push_front(step);
        Ok(())
    }

    fn gather(&mut self, batch: &Batch) -> Result<Gathered> {
        let (usage, executor) = (self.usage(), &self.decoder.executor);
        let is_alone = usage.running + usage.waiting == 1;
        let mut grace = if is_alone { GRACE_ALONE } else { GRACE };
        let (mut words, mut late) = (vec![0; executor.limits.batch], Vec::new());
        let mut body: Option<Event> = None;
        let firsts = (0..).step_by(Round::width(batch.round));
        for (index, &request) in firsts.zip(&batch.sampled_requests) {
            let slot = batch.rows[batch.sampled_rows[index] as usize].slot as usize;
            while self.masks.has(request) {
                match (self.masks.wait(request, grace), &body) {
                    (Ok(Some(mask)), _) => {
                        words[slot] = words.len() as u32;
                        words.extend_from_slice(&mask.words);
                        break;
                    }
                    (Err(error), _) => self.fail(request, error),
                    (Ok(None), None) => {
                        body = Some(self.decoder.executor.engine.stream().record_event()?);
                    }
                    (Ok(None), Some(body)) if body.is_done()? => {
                        late.push((request, index));
                        grace = Duration::ZERO;
                        break;
                    }
                    (Ok(None), Some(_)) => {}
                }
            }
        }
        Ok(Gathered { words, late })
    }
}
