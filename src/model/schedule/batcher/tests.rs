//! The batcher and the pages, against a mock device.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::mock::{END_TOKEN, MockDevice, POISON, solo};
use super::*;
use crate::model::layers::Group;
use crate::model::schedule::Checker;
use crate::model::schedule::options::Pool;

/// A batcher with two steps in flight, as the scheduler keeps it. Another rank must accept each.
struct Rig {
    batcher: Batcher,
    checker: Checker,
    device: MockDevice,
    in_flight: VecDeque<Vec<(usize, Choice, bool)>>,
    requests: Vec<Request>,
    answers: Vec<Vec<u32>>,
    ended: Vec<bool>,
}

impl Rig {
    fn new(limits: Limits) -> Self {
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

    fn submit(&mut self, mut prompt: Vec<u32>, max_tokens: usize, salt: u8) {
        prompt.truncate(self.batcher.limits.context - 1);
        let mut request = Request::new(prompt, max_tokens);
        request.seed = self.requests.len() as u64;
        request.cache_salt[31] = salt;
        request.presence_penalty = (request.seed % 2) as f32;
        assert_eq!(self.batcher.submit(request.clone()), self.requests.len());
        self.requests.push(request);
        self.answers.push(Vec::new());
        self.ended.push(false);
    }

    /// Runs a prompt to its first token, and returns how many of its tokens were in the cache.
    fn reused_by(&mut self, prompt: Vec<u32>, salt: u8) -> u64 {
        let before = self.batcher.usage().reused_tokens;
        self.submit(prompt, 1, salt);
        self.finish().reused_tokens - before
    }

    fn step(&mut self) {
        let limits = self.batcher.limits.clone();
        while self.in_flight.len() < 2
            && let Some(batch) = self.batcher.next_batch()
        {
            // A checker follows the lengths, which it can only while each step adds one.
            assert!(limits.step_yield > 1 || self.checker.check(&batch) == Ok(()));
            let salt_of = |seed: u64| self.requests[seed as usize].cache_salt;
            for admission in &batch.admitted {
                for (group, pages) in admission.shared_pages.iter().enumerate() {
                    let salts = (pages.iter())
                        .map(|&it| salt_of(self.device.writers[&(group, it as usize)]));
                    salts.for_each(|salt| assert_eq!(salt, salt_of(admission.sequence.seed)));
                }
            }
            let rows = batch.sampled_requests.iter().zip(self.device.run(&batch));
            let tokens = rows.flat_map(|(&id, made)| {
                (0..made.len()).map(move |at| (id, made[at], at + 1 == made.len()))
            });
            self.in_flight.push_back(tokens.collect());
        }
        assert!(
            !self.in_flight.is_empty() || !self.ended.contains(&false),
            "it is stuck"
        );
        for (id, choice, is_last) in self.in_flight.pop_front().unwrap_or_default() {
            let update = self.batcher.accept(id, choice, is_last);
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
        for (group, pool) in state.0.iter().enumerate() {
            pool.audit(running.values().map(|it| &it.held.0[group]));
        }
        let mut slots =
            Vec::from_iter(running.values().map(|it| it.slot).chain(free_slots.clone()));
        slots.sort_unstable();
        assert_eq!(slots, Vec::from_iter(0..limits.batch as u32));
    }

    fn finish(&mut self) -> Usage {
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

#[derive(Clone, Debug)]
enum Action {
    /// The first tokens of an earlier request and its answer, and then `tail`.
    Submit {
        after: usize,
        kept: usize,
        tail: Vec<u32>,
        max_tokens: usize,
        salt: u8,
    },
    Cancel(usize),
    Steps(usize),
}

fn actions() -> impl Strategy<Value = Vec<Action>> {
    let token = prop_oneof![400 => 1..3u32, 1 => Just(POISON)];
    let tail = prop::collection::vec(token, 1..70);
    let submit = (0..64usize, 0..200usize, tail, 1..120usize, 0..2u8);
    let action = prop_oneof![
        4 => submit.prop_map(|(after, kept, tail, max_tokens, salt)| Action::Submit { after, kept, tail, max_tokens, salt }),
        1 => (0..64usize).prop_map(Action::Cancel),
        3 => (1..40usize).prop_map(Action::Steps),
    ];
    prop::collection::vec(action, 1..40)
}

pub(crate) fn limits(batch: usize, context: usize, pages: usize, step_tokens: usize) -> Limits {
    grouped(batch, context, &[(None, pages)], step_tokens, 1)
}

/// Each group has its window and its pages.
fn grouped(
    batch: usize,
    context: usize,
    groups: &[(Option<usize>, usize)],
    step_tokens: usize,
    step_yield: usize,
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
        step_yield,
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(13),
        failure_persistence: None,
        cases: 1000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_ends_with_its_own_tokens_and_every_page_comes_back(
        (batch, context, pages, step_tokens) in (1..7usize, 2..260usize, 1..20usize, 1..100usize),
        (window, window_pages, kinds) in (2..100usize, 1..12usize, prop_oneof![Just(0..1), Just(0..2), Just(1..2)]),
        step_yield in prop_oneof![2 => Just(1), 1 => 2..17usize],
        actions in actions(),
    ) {
        let groups = [(None, pages), (Some(window), window_pages)];
        let mut rig = Rig::new(grouped(batch, context, &groups[kinds], step_tokens, step_yield));
        for action in actions {
            let count = rig.requests.len();
            match action {
                Action::Submit { after, kept, tail, max_tokens, salt } => {
                    let earlier = (after.checked_rem(count))
                        .map(|id| [&rig.requests[id].prompt[..], &rig.answers[id]].concat());
                    let start = earlier.into_iter().flatten().take(kept);
                    rig.submit(start.chain(tail).collect(), max_tokens, salt);
                }
                Action::Cancel(id) if count > 0 => {
                    prop_assert_eq!(rig.batcher.remove(id % count), !rig.ended[id % count]);
                    rig.ended[id % count] = true;
                }
                Action::Cancel(_) => {}
                Action::Steps(steps) => (0..steps).for_each(|_| rig.step()),
            }
        }
        rig.finish();
    }
}

#[test]
fn a_small_pool_preempts_and_a_whole_one_never_does() {
    for (pages, preempts) in [(7, true), (4 * 5, false)] {
        let mut rig = Rig::new(limits(4, 160, pages, 64));
        (1..=12).for_each(|token| rig.submit(vec![token; 20], 140, 0));
        assert_eq!(rig.finish().preemptions > 0, preempts);
    }
}

#[test]
fn a_window_s_small_pool_preempts_and_its_prefixes_are_reused() {
    for (pages, preempts) in [(5, true), (4 * 4 + 2, false)] {
        let mut rig = Rig::new(grouped(4, 400, &[(None, 99), (Some(40), pages)], 64, 1));
        (1..=12).for_each(|token| {
            rig.submit(vec![token; 20 + 150 * usize::from(token % 4 == 0)], 140, 0)
        });
        assert_eq!(rig.finish().preemptions > 0, preempts);

        assert_eq!(rig.reused_by(vec![20; 300], 0), 0);
        assert_eq!(rig.reused_by(vec![20; 300], 0), 288);
    }
}

#[test]
fn the_least_recently_used_prefix_is_evicted_first() {
    let mut rig = Rig::new(limits(1, 160, 5, 64));
    let reused = [1, 2, 1, 3, 1, 2].map(|token| rig.reused_by(vec![token; 65], 0));
    assert_eq!(reused, [0, 0, 64, 0, 64, 0]);
}

#[test]
fn a_prompt_is_reused_only_under_its_own_salt() {
    let mut rig = Rig::new(limits(1, 160, 20, 64));
    let reused = [1, 2, 0, 1, 2, 0].map(|salt| rig.reused_by(vec![1; 65], salt));
    assert_eq!(reused, [0, 0, 0, 64, 64, 64]);
}

#[test]
fn a_running_request_has_a_row_in_every_step_of_a_long_prompt() {
    let mut batcher = Batcher::new(limits(2, 1000, 64, 100), Vec::new());
    batcher.submit(Request::new([1], 50));
    batcher.submit(Request::new([2; 900], 1));
    for _ in 0..9 {
        let batch = batcher.next_batch().unwrap();
        assert_eq!((batch.rows.len(), batch.sampled_requests), (100, vec![0]));
    }
}
