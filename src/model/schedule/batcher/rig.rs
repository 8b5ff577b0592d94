//! Drives a batcher on the mock device, and checks every answer and every step's books.

use std::collections::VecDeque;

use super::mock::{END_TOKEN, MockDevice, POISON, solo};
use super::*;
use crate::model::layers::Group;
use crate::model::schedule::limits::Pool;
use crate::model::schedule::{Checker, Drafter, Drafting};

/// A batcher with two steps in flight, as the scheduler keeps it. Another rank must accept each.
pub struct Rig {
    pub batcher: Batcher,
    checker: Checker,
    device: MockDevice,
    in_flight: VecDeque<(Batch, Vec<Vec<Choice>>)>,
    pub requests: Vec<Request>,
    pub answers: Vec<Vec<u32>>,
    pub ended: Vec<bool>,
}

impl Rig {
    pub fn new(limits: Limits) -> Self {
        Self {
            batcher: Batcher::new(limits.clone(), vec![END_TOKEN]),
            checker: Checker::new(limits.clone(), POISON as usize + 1),
            device: MockDevice::new(limits),
            in_flight: VecDeque::new(),
            requests: Vec::new(),
            answers: Vec::new(),
            ended: Vec::new(),
        }
    }

    pub fn submit(&mut self, mut prompt: Vec<u32>, max_tokens: usize, salt: u8) {
        prompt.truncate(self.batcher.limits.context - 1);
        let mut request = Request::new(prompt, max_tokens);
        request.cache_salt[31] = salt;
        self.submit_as(request);
    }

    pub fn submit_as(&mut self, mut request: Request) {
        request.seed = self.requests.len() as u64;
        request.presence_penalty = (request.seed % 2) as f32;
        assert_eq!(self.batcher.submit(request.clone()), self.requests.len());
        self.requests.push(request);
        self.answers.push(Vec::new());
        self.ended.push(false);
    }

    /// Runs a prompt to its first token, and returns how many of its tokens were in the cache.
    pub fn reused_by(&mut self, prompt: Vec<u32>, salt: u8) -> u64 {
        let before = self.batcher.usage().reused_tokens;
        self.submit(prompt, 1, salt);
        self.finish().reused_tokens - before
    }

    pub fn step(&mut self) {
        let limits = self.batcher.limits.clone();
        while self.in_flight.len() < 2
            && let Some(batch) = self.batcher.next_batch()
        {
            // A checker follows the lengths, which it can only while each step adds one.
            assert!(limits.drafting.is_on() || self.checker.check(&batch) == Ok(()));
            let salt_of = |seed: u64| self.requests[seed as usize].cache_salt;
            for admission in &batch.admitted {
                if let Some(slot) = admission.snapshot {
                    let writer = self.device.writer_of(slot);
                    assert_eq!(salt_of(writer), salt_of(admission.sequence.seed));
                }
                for (group, pages) in admission.shared_pages.iter().enumerate() {
                    let salts = (pages.iter())
                        .map(|&it| salt_of(self.device.writers[&(group, it as usize)]));
                    salts.for_each(|salt| assert_eq!(salt, salt_of(admission.sequence.seed)));
                }
            }
            let made = self.device.run(&batch);
            self.in_flight.push_back((batch, made));
        }
        assert!(
            !self.in_flight.is_empty() || !self.ended.contains(&false),
            "it is stuck"
        );
        let (batch, made) = self.in_flight.pop_front().unwrap_or_default();
        let mut updates = Vec::new();
        for (&id, made) in batch.sampled_requests.iter().zip(made) {
            self.batcher.arrive(id, batch.round, made.len());
            let mut accept = |at| self.batcher.accept(id, made[at], at + 1 < made.len());
            updates.extend((0..made.len()).map(|at| (id, accept(at))));
        }
        for (id, update) in updates {
            assert_eq!(update.is_none(), self.ended[id]);
            let expected = || solo(&self.requests[id], &limits);
            match update {
                Some(Update::Token(token)) => {
                    self.answers[id].push(token.id);
                    self.ended[id] = token.finish.is_some();
                    assert!(!self.ended[id] || expected().as_ref() == Some(&self.answers[id]));
                }
                Some(Update::Failed { .. }) => {
                    self.ended[id] = true;
                    assert_eq!(expected(), None);
                }
                other => assert!(other.is_none()),
            }
        }
        let Batcher {
            state,
            running,
            free_slots,
            ..
        } = &self.batcher;
        for (group, pool) in state.pools.iter().enumerate() {
            pool.audit(running.values().map(|it| &it.held.tables[group]));
        }
        if let Some(pool) = &state.snapshots {
            pool.audit(running.values().flat_map(|it| &it.held.trail));
        }
        let mut slots =
            Vec::from_iter(running.values().map(|it| it.slot).chain(free_slots.clone()));
        slots.sort_unstable();
        assert_eq!(slots, Vec::from_iter(0..limits.batch as u32));
    }

    pub fn finish(&mut self) -> Usage {
        for _ in 0..100_000 {
            if !self.ended.contains(&false) {
                let usage = self.batcher.usage();
                assert_eq!((usage.running, usage.waiting, usage.held_pages), (0, 0, 0));
                return usage;
            }
            self.step();
        }
        panic!("some request never ends");
    }
}

pub fn limits(batch: usize, context: usize, pages: usize, step_tokens: usize) -> Limits {
    grouped(batch, context, &[(None, pages)], step_tokens, 0)
}

/// Each group has its window and its pages.
pub fn grouped(
    batch: usize,
    context: usize,
    groups: &[(Option<usize>, usize)],
    step_tokens: usize,
    drafts: usize,
) -> Limits {
    let pool = |&(window, pages)| Pool {
        pages,
        ..Pool::new(&Group {
            window,
            token_bytes: 1,
        })
    };
    let pools = Vec::from_iter(groups.iter().map(pool));
    Limits {
        slot_bytes: 0,
        snapshots: 0,
        batch,
        context: pools.iter().map(Pool::context).fold(context, usize::min),
        pools,
        step_tokens: step_tokens.max(batch),
        drafting: Drafting {
            longest: Vec::from_iter((drafts > 0).then_some(Round {
                drafter: Drafter::Ngram,
                drafts,
            })),
            costs: None,
        },
    }
}

/// With recurrent state, and pages to spare.
pub fn hybrid(batch: usize, snapshots: usize) -> Limits {
    Limits {
        slot_bytes: 1,
        snapshots,
        ..limits(batch, 8192, 1024, 256)
    }
}
