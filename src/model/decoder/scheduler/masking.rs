//! Gives a step its masks, without letting a slow one hold up the other requests.

use std::time::Duration;

use super::Scheduler;
use crate::model::Result;
use crate::model::schedule::{Batch, Round};

/// The masks that are missing are late once the step's body has ended, and none has come for this long.
const GRACE: Duration = Duration::from_micros(100);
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
        let grace = if is_alone { GRACE_ALONE } else { GRACE };
        let mut words = vec![0; executor.limits.batch];
        let firsts = (0..).step_by(Round::width(batch.round));
        let mut missing = Vec::from_iter(batch.sampled_requests.iter().copied().zip(firsts));
        let mut body = None;
        loop {
            let (count, mut patience) = (missing.len(), grace);
            missing.retain(|&(request, index)| {
                match self.masks.wait(request, &mut patience) {
                    Ok(Some(mask)) => {
                        let slot = batch.rows[batch.sampled_rows[index] as usize].slot;
                        words[slot as usize] = words.len() as u32;
                        words.extend_from_slice(&mask.words);
                        return false;
                    }
                    Ok(None) => {}
                    Err(error) => self.fail(request, error),
                }
                self.masks.has(request)
            });
            if missing.is_empty() {
                break;
            }
            match &body {
                None => body = Some(self.decoder.executor.engine.stream().record_event()?),
                Some(body) if missing.len() == count && body.is_done()? => break,
                Some(_) => {}
            }
        }
        let late = missing;
        Ok(Gathered { words, late })
    }
}
