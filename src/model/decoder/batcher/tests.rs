//! The batcher and the page pool, against a mock device whose cache holds a hash of each position's
//! whole prefix. Reading any page that is not the sequence's own changes the tokens that it chooses.

use std::collections::{HashMap, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::decoder::ranks::Checker;
use crate::model::kernels::NONE;

const END_TOKEN: u32 = 0;
/// In a prompt, it makes every later logit NaN.
const POISON: u32 = 1000;

fn extend_hash(hash: u64, token: u32) -> u64 {
    (hash ^ u64::from(token) ^ 0x9e37)
        .wrapping_mul(0x2545_f491_4f6c_dd1d)
        .rotate_left(23)
}

/// What the mock model chooses after these cached hashes and tokens.
fn choose(cached: &[(u64, u32)], seed: u64) -> Choice {
    let sum = (cached.iter()).fold(seed, |sum, (hash, _)| extend_hash(sum ^ hash, 1));
    let is_poisoned = cached.iter().any(|(_, token)| *token == POISON);
    Choice {
        token: (sum % 97) as u32,
        logprob: if is_poisoned { f32::NAN } else { -1.0 },
    }
}

/// What a request gets with no pages and no others: its tokens, or `None` for a failure.
fn solo(request: &Request, context: usize) -> Option<Vec<u32>> {
    let mut cached: Vec<(u64, u32)> = Vec::new();
    let mut tokens = request.prompt.clone();
    for position in 0..context - 1 {
        let before = cached.last().map_or(0, |it| it.0);
        cached.push((extend_hash(before, tokens[position]), tokens[position]));
        if cached.len() == tokens.len() {
            let choice = Some(choose(&cached, request.seed)).filter(|it| !it.logprob.is_nan())?;
            tokens.push(choice.token);
            let is_last = tokens.len() == request.prompt.len() + request.max_tokens;
            if is_last || choice.token == END_TOKEN {
                break;
            }
        }
    }
    Some(tokens.split_off(request.prompt.len()))
}

#[derive(Default)]
struct MockDevice {
    cache: HashMap<(u32, usize), (u64, u32)>,
    tables: HashMap<(u32, usize), u32>,
    sequences: HashMap<u32, Sequence>,
    /// The seed of the sequence that last wrote each page, which is its request's number.
    writers: HashMap<u32, u64>,
}

impl MockDevice {
    fn cached(&self, slot: u32, position: usize) -> (u64, u32) {
        let page = self.tables[&(slot, position / PAGE_TOKENS)];
        self.cache[&(page, position % PAGE_TOKENS)]
    }

    fn run(&mut self, batch: &Batch, limits: Limits) -> Vec<Choice> {
        assert!(batch.rows.len() <= limits.step_tokens && batch.sampled_rows.len() <= limits.batch);
        for admission in &batch.admitted {
            let slot = admission.slot as u32;
            self.sequences.insert(slot, admission.sequence);
            let entries = admission.shared_pages.iter().enumerate();
            (self.tables).extend(entries.map(|(index, page)| ((slot, index), *page)));
        }
        let mut lengths = Vec::new();
        for row in &batch.rows {
            let sequence = self.sequences[&row.slot];
            let (position, token) = match row.position {
                NONE => (sequence.position as usize, sequence.token),
                position => (position as usize, row.token),
            };
            assert!(position < limits.context && (row.page as usize) < limits.pages);
            if position.is_multiple_of(PAGE_TOKENS) {
                (self.tables).insert((row.slot, position / PAGE_TOKENS), row.page);
            }
            let before = (position.checked_sub(1)).map_or(0, |it| self.cached(row.slot, it).0);
            let entry = (extend_hash(before, token), token);
            self.cache.insert((row.page, position % PAGE_TOKENS), entry);
            self.writers.insert(row.page, sequence.seed);
            lengths.push(position + 1);
        }
        let pick = |&index: &u32| {
            let (slot, length) = (batch.rows[index as usize].slot, lengths[index as usize]);
            assert!(length <= batch.context);
            let cached = Vec::from_iter((0..length).map(|position| self.cached(slot, position)));
            let sequence = self.sequences.get_mut(&slot).unwrap();
            let choice = choose(&cached, sequence.seed);
            (sequence.token, sequence.position) = (choice.token, length as u32);
            choice
        };
        batch.sampled_rows.iter().map(pick).collect()
    }
}

/// A batcher with two steps in flight, as the scheduler keeps it. Another rank must accept each.
struct Rig {
    batcher: Batcher,
    checker: Checker,
    device: MockDevice,
    in_flight: VecDeque<Vec<(usize, Choice)>>,
    requests: Vec<Request>,
    answers: Vec<Vec<u32>>,
    ended: Vec<bool>,
}

impl Rig {
    fn new(limits: Limits) -> Self {
        Self {
            batcher: Batcher::new(limits, vec![END_TOKEN]),
            checker: Checker::new(limits, POISON as usize + 1),
            device: MockDevice::default(),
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

    fn step(&mut self) {
        let limits = self.batcher.limits;
        while self.in_flight.len() < 2
            && let Some(batch) = self.batcher.next_batch()
        {
            assert_eq!(self.checker.check(&batch), Ok(()));
            let salt_of = |seed: u64| self.requests[seed as usize].cache_salt;
            for admission in &batch.admitted {
                for page in &admission.shared_pages {
                    let writer = self.device.writers[page];
                    assert_eq!(salt_of(writer), salt_of(admission.sequence.seed));
                }
            }
            let choices = self.device.run(&batch, limits);
            (self.in_flight).push_back(batch.sampled_requests.into_iter().zip(choices).collect());
        }
        assert!(
            !self.in_flight.is_empty() || !self.ended.contains(&false),
            "it is stuck"
        );
        for (id, choice) in self.in_flight.pop_front().unwrap_or_default() {
            let update = self.batcher.land(id, choice);
            assert_eq!(update.is_none(), self.ended[id]);
            let expected = || solo(&self.requests[id], limits.context);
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
            pool,
            running,
            free_slots,
            ..
        } = &self.batcher;
        pool.audit(running.values().map(|it| &it.table));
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

fn limits(batch: usize, context: usize, pages: usize, step_tokens: usize) -> Limits {
    Limits {
        batch,
        context: context.min(pages * PAGE_TOKENS),
        pages,
        step_tokens: step_tokens.max(batch),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(13),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_ends_with_its_own_tokens_and_every_page_comes_back(
        (batch, context, pages, step_tokens) in (1..7usize, 2..260usize, 1..20usize, 1..100usize),
        actions in actions(),
    ) {
        let mut rig = Rig::new(limits(batch, context, pages, step_tokens));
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
fn the_least_recently_used_prefix_is_evicted_first() {
    let mut rig = Rig::new(limits(1, 160, 5, 64));
    let mut reused = Vec::new();
    for token in [1, 2, 1, 3, 1, 2] {
        let before = rig.batcher.usage().reused_tokens;
        rig.submit(vec![token; 65], 1, 0);
        reused.push(rig.finish().reused_tokens - before);
    }
    assert_eq!(reused, [0, 0, 64, 0, 64, 0]);
}

#[test]
fn a_prompt_is_reused_only_under_its_own_salt() {
    let mut rig = Rig::new(limits(1, 160, 20, 64));
    let mut reused = Vec::new();
    for salt in [1, 2, 0, 1, 2, 0] {
        let before = rig.batcher.usage().reused_tokens;
        rig.submit(vec![1; 65], 1, salt);
        reused.push(rig.finish().reused_tokens - before);
    }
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
