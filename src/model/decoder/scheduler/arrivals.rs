//! Turns what a step has read back into updates.

use std::time::Duration;

use super::{InFlight, Scheduler};
use crate::model::decoder::masks::Arrival;
use crate::model::execute::Pending;
use crate::model::kernels::top_logprobs::MOST_LISTED;
use crate::model::kernels::{Choice, NONE};
use crate::model::schedule::Round;
use crate::model::{Error, Result, Update};

/// Each row's choice, and its likeliest tokens if any row wants those.
struct Rows {
    choices: Vec<Choice>,
    likeliest: Vec<Choice>,
}

impl Scheduler<'_> {
    /// Waits for a step that has all been queued.
    pub(super) fn receive(&mut self, step: InFlight) -> Result<()> {
        let InFlight { batch, reads, late } = step;
        let groups = batch.scored.chunks(self.decoder.executor.limits.batch);
        for (group, pending) in groups.zip(reads.scores) {
            let rows = self.wait(pending)?;
            for (at, request) in group.iter().map(|it| it.request).enumerate() {
                let logprob = rows.choices[at].logprob;
                if logprob.is_nan() {
                    self.fail(request, Error::NotFinite);
                } else if let Some(likeliest) = self.listed(request, &rows, at) {
                    self.updates.push(Update::PromptLogprob {
                        request,
                        logprob,
                        likeliest,
                    });
                }
            }
        }

        let rows = self.wait(reads.choices.expect("the oldest step has its masks"))?;
        let (round, width) = (batch.round, Round::width(batch.round));
        for (first, request) in (0..).step_by(width).zip(batch.sampled_requests) {
            if let Some((_, logits)) = late.iter().find(|it| it.0 == request)
                && let Some(likeliest) = self.listed(request, &rows, first)
            {
                let logits = self.decoder.with_ranks(None, |_| logits.wait())?;
                let arrival = Arrival {
                    request,
                    round,
                    likeliest,
                };
                self.choose_late(arrival, logits, rows.choices[first]);
                continue;
            }
            let made = rows.choices[first..][..width].iter();
            let end = first + made.take_while(|it| it.token != NONE).count();
            self.batcher.arrive(request, round, end - first);
            for at in first..end {
                if let Some(likeliest) = self.listed(request, &rows, at) {
                    self.accept(request, rows.choices[at], likeliest, at + 1 < end);
                }
            }
        }
        Ok(())
    }

    /// Takes the tokens that the host has chosen, and waits for the first for up to `patience`.
    pub(super) fn receive_late(&mut self, mut patience: Duration) {
        while let Some((arrival, choice)) = self.masks.next_late(std::mem::take(&mut patience)) {
            self.batcher.arrive(arrival.request, arrival.round, 1);
            match choice {
                Ok(choice) => self.accept(arrival.request, choice, arrival.likeliest, false),
                Err(error) => self.fail(arrival.request, error),
            }
        }
    }

    fn wait(&mut self, pending: Pending) -> Result<Rows> {
        self.decoder.with_ranks(None, |_| {
            Ok(Rows {
                choices: pending.choices.wait()?,
                likeliest: pending.likeliest.map_or(Ok(Vec::new()), |it| it.wait())?,
            })
        })
    }

    /// As many of a row's likeliest tokens as its request wants, or `None` if that has ended.
    fn listed(&self, request: usize, rows: &Rows, at: usize) -> Option<Vec<(u32, f32)>> {
        let wanted = self.batcher.request(request)?.0.top_logprobs;
        let listed = rows.likeliest.iter().skip(at * MOST_LISTED).take(wanted);
        Some(listed.map(|it| (it.token, it.logprob)).collect())
    }

    fn choose_late(&mut self, arrival: Arrival, logits: Vec<f32>, unmasked: Choice) {
        let number = arrival.request;
        let (request, prompt_tokens) = self.batcher.request(number).expect("it has not ended");
        let request = request.clone();
        let choose = move |mask: &[u32]| request.choose(prompt_tokens, &logits, mask, unmasked);
        if let Err(error) = self.masks.choose_late(arrival, choose) {
            self.fail(number, error);
        }
    }

    fn accept(&mut self, request: usize, choice: Choice, tokens: Vec<(u32, f32)>, was_draft: bool) {
        if !choice.logprob.is_nan() {
            if let Err(error) = self.masks.push(request, choice.token) {
                return self.fail(request, error);
            }
            if !tokens.is_empty() {
                self.updates.push(Update::TopLogprobs { request, tokens });
            }
        }
        let update = self.batcher.accept(request, choice, was_draft);
        if !matches!(update, Some(Update::Token(token)) if token.finish.is_none()) {
            self.masks.close(request);
        }
        self.updates.extend(update);
    }
}
