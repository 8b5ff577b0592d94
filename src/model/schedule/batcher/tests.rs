//! The batcher and the pages, against a mock device.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::mock::POISON;
use super::rig::{Rig, grouped, limits};
use super::*;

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

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(13),
        failure_persistence: None,
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_ends_with_its_own_tokens_and_every_page_comes_back(
        (batch, context, pages, step_tokens) in (1..7usize, 2..260usize, 1..20usize, 1..100usize),
        (window, window_pages, kinds) in (2..100usize, 1..12usize, prop_oneof![Just(0..1), Just(0..2), Just(1..2)]),
        drafts in prop_oneof![Just(0), 1..16usize],
        snapshots in prop::option::of(0..9usize),
        actions in actions(),
    ) {
        let groups = [(None, pages), (Some(window), window_pages)];
        let mut rig = Rig::new(Limits {
            slot_bytes: usize::from(snapshots.is_some()),
            snapshots: snapshots.unwrap_or(0),
            ..grouped(batch, context, &groups[kinds], step_tokens, drafts)
        });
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
        let mut rig = Rig::new(grouped(4, 400, &[(None, 99), (Some(40), pages)], 64, 0));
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
