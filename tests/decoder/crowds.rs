//! Requests that are submitted, cancelled and preempted at random, and share prefixes.

use std::collections::BTreeMap;

use hipgraph::Device;
use hipgraph::model::{Checkpoint, Request};

use crate::harness::{Case, Outcome, cases, scaled};
use crate::scheduling::{drain, matches_solo, page_bytes, request, step};
use crate::{load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        requests_that_come_and_go_at_random_match_their_solo_runs;
];

fn requests_that_come_and_go_at_random_match_their_solo_runs(device: &Device) -> Outcome {
    come_and_go_at_random(device, "llama")
}

pub fn come_and_go_at_random(device: &Device, family: &str) -> Outcome {
    let checkpoint = tiny(family)?;
    let crowd = Crowd {
        batch: 6,
        cache_bytes: 9 * page_bytes(checkpoint.config()),
        requests: 24,
        stretch: 1,
    };
    crowd.comes_and_goes(device, &checkpoint)
}

pub struct Crowd {
    pub batch: usize,
    pub cache_bytes: usize,
    pub requests: u32,
    /// What their lengths are multiplied by.
    pub stretch: usize,
}

impl Crowd {
    pub fn comes_and_goes(&self, device: &Device, checkpoint: &Checkpoint) -> Outcome {
        let mut decoder = load(device, checkpoint, |options| {
            (options.max_batch, options.max_step_tokens) = (self.batch, Some(70));
            options.kv_cache_bytes = Some(self.cache_bytes);
        })?;
        assert_eq!(decoder.max_batch(), self.batch);
        let mut state = 13u64;
        let mut below = |limit: usize| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            (state >> 33) as usize % limit
        };
        let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
        let (mut requests, mut cancelled) = (Vec::<Request>::new(), BTreeMap::new());
        let count = scaled(self.requests) as usize;
        for id in 0..count {
            let earlier = id
                .checked_sub(1 + below(3))
                .map(|it| &requests[it].prompt[..]);
            let start = earlier
                .into_iter()
                .flatten()
                .copied()
                .take(below(2) * 70 * self.stretch);
            let tail =
                Vec::from_iter((0..(1 + below(45)) * self.stretch).map(|_| below(320) as u32));
            let next = request(start.chain(tail), (1 + below(90)) * self.stretch);
            assert_eq!(scheduler.submit(next.clone())?, id);
            requests.push(next);
            for _ in 0..below(12) * self.stretch {
                assert_eq!(step(&mut scheduler, &mut answers)?, [0; 0]);
            }
            let victim = id.saturating_sub(below(6));
            if below(4) == 0 && scheduler.cancel(victim) {
                cancelled.insert(victim, answers.get(&victim).map_or(0, Vec::len));
            }
        }
        drain(&mut scheduler, &mut answers)?;
        let usage = scheduler.usage();
        println!("{usage:?}, {} cancelled", cancelled.len());
        let has_seen_all =
            usage.preemptions > 0 && usage.reused_tokens > 0 && !cancelled.is_empty();
        assert!(has_seen_all || count < self.requests as usize);
        // Two decode steps, two prefill steps and the two ends of those, with contexts up to 256.
        assert!(scheduler.stats()?.counters.captures <= 6 || self.stretch > 1);

        let mut solo = load(device, checkpoint, |_| ())?;
        for (id, request) in requests.iter().enumerate() {
            let tokens = answers.remove(&id).unwrap_or_default();
            assert_eq!(
                tokens.len(),
                *cancelled.get(&id).unwrap_or(&request.max_tokens)
            );
            matches_solo(&mut solo, &request.prompt, &tokens)?;
        }
        Ok(())
    }
}
