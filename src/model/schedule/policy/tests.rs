//! The rounds that a batcher takes when it is to take only those that pay.

use super::super::batcher::rig::limits;
use super::super::{Batcher, Costs, Drafter, Drafting, Limits, Pace, Round};
use crate::model::Request;
use crate::model::kernels::Choice;

/// A dense model on a GPU, with a draft head.
fn costs() -> Costs {
    Costs {
        pace: Pace {
            several: 1.2,
            each_row: 0.03,
            pads: true,
            launch_bytes: 0.0,
        },
        step: 100.0,
        experts: 0.0,
        expert_share: 1.0,
        state: 0.0,
        caches: Vec::new(),
        draft: 8.0,
    }
}

/// The rounds of so many `steps`. `accepts` says whether a step's drafts are right, and `token` gives
/// the token at a position.
fn rounds(
    sequences: usize,
    steps: usize,
    accepts: impl Fn(usize) -> bool,
    token: impl Fn(u32) -> u32,
) -> Vec<Option<Round>> {
    let longest = [(Drafter::Ngram, 7), (Drafter::Model, 3)];
    let drafting = Drafting {
        longest: Vec::from(longest.map(|(drafter, drafts)| Round { drafter, drafts })),
        costs: Some(costs()),
    };
    let limits = Limits {
        drafting,
        ..limits(sequences, 1 << 16, 1 << 16, 256)
    };
    let (mut batcher, mut lengths) = (Batcher::new(limits, Vec::new()), vec![0; sequences]);
    (0..sequences).for_each(|_| _ = batcher.submit(Request::new([1], 1 << 15)));
    let step = |step| {
        let batch = batcher.next_batch().unwrap();
        let yielded = if accepts(step) {
            Round::width(batch.round)
        } else {
            1
        };
        for id in batch.sampled_requests {
            batcher.arrive(id, batch.round, yielded);
            for _ in 0..yielded {
                lengths[id] += 1;
                let (token, logprob) = (token(lengths[id]), 0.0);
                batcher.accept(id, Choice { token, logprob }, false);
            }
        }
        batch.round
    };
    (0..steps).map(step).collect()
}

#[test]
fn refused_drafts_cost_under_a_hundredth_and_are_tried_again() {
    let rounds = rounds(1, 3000, |step| step >= 2000, |at| at);
    let cost = |round: &Option<Round>| round.map_or(100.0, |it| super::cost(&costs(), 1, it, 0));
    let spent: f32 = rounds[..1000].iter().map(cost).sum();
    assert!((100_100.0..101_000.0).contains(&spent), "{spent}");
    assert_eq!(
        rounds[2999].map(|it| (it.drafter, it.drafts)),
        Some((Drafter::Model, 3))
    );
}

#[test]
fn rounds_shorten_as_the_batch_grows() {
    let drafts = |sequences| {
        let rounds = rounds(sequences, 400, |step| step % 5 > 0, |at| at);
        rounds[399].map_or(0, |it| it.drafts)
    };
    assert_eq!([1, 20, 33].map(drafts), [3, 2, 0]);
}

#[test]
fn a_text_that_repeats_takes_n_grams_until_it_stops() {
    let rounds = rounds(1, 200, |_| true, |at| if at < 800 { at % 50 } else { at });
    let drafter = |step: usize| rounds[step].map(|it| it.drafter);
    let wanted = [Drafter::Model, Drafter::Ngram, Drafter::Model].map(Some);
    assert_eq!([5, 50, 199].map(drafter), wanted);
}
