//! One timed pass through a batch of prompts.

use std::time::{Duration, Instant};

use hipgraph::model::{Decoder, Request, Token, Update};

use crate::Result;
use crate::args::Mode;

/// The times of a pass. With speculation, each of its steps is a round.
pub struct Run {
    pub mode: Mode,
    /// Until every prompt's first token had reached the host.
    pub prompt_time: Duration,
    /// From then on, from each step's tokens to the next's.
    pub step_times: Vec<Duration>,
    /// The tokens that those steps made.
    pub step_tokens: usize,
    /// How many requests each of those steps made tokens for, added up.
    step_requests: usize,
}

impl Run {
    /// Reads the prompts, and then times steps until some request has got `timed_tokens` from them.
    /// Drafts take requests on at different speeds, and so none is gone by then.
    pub fn time(
        decoder: &mut Decoder,
        mode: Mode,
        requests: &[Request],
        timed_tokens: usize,
    ) -> Result<(Vec<Token>, Self)> {
        decoder.set_mode(mode.into());
        let (requests, batch) = (requests.to_vec(), requests.len());
        let (mut tokens, mut clock) = (Vec::new(), vec![Instant::now()]);
        let mut scheduler = decoder.scheduler();
        for request in requests {
            scheduler.submit(request)?;
        }
        let (mut counts, mut step_requests) = (vec![0; batch], 0);
        while !scheduler.is_idle() && counts.iter().all(|count| *count < timed_tokens) {
            let before = tokens.len();
            for update in scheduler.step()? {
                match update {
                    Update::Token(token) => tokens.push(token),
                    Update::Failed { error, .. } => return Err(error.into()),
                    _ => {}
                }
            }
            let (made, is_timed) = (&tokens[before..], clock.len() > 1);
            if is_timed {
                made.iter().for_each(|token| counts[token.request] += 1);
                step_requests += made.chunk_by(|a, b| a.request == b.request).count();
            }
            // The last request's prompt is the last to be read.
            if is_timed || made.iter().any(|token| token.request == batch - 1) {
                clock.push(Instant::now());
            }
        }
        // A step may still be queued, which the next pass must not wait for.
        for request in 0..batch {
            scheduler.cancel(request);
        }
        scheduler.step()?;

        let mut gaps = clock.windows(2).map(|pair| pair[1] - pair[0]);
        let run = Self {
            mode,
            prompt_time: gaps.next().unwrap_or_default(),
            step_times: gaps.collect(),
            step_tokens: counts.iter().sum(),
            step_requests,
        };
        Ok((tokens, run))
    }

    /// The mean tokens that a step made for a request.
    pub fn tokens_per_round(&self) -> f64 {
        self.step_tokens as f64 / self.step_requests as f64
    }
}
