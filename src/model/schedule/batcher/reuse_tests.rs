//! How much a model with recurrent state reuses, and which snapshots it keeps.

use super::mock::POISON;
use super::rig::{Rig, hybrid, limits};
use super::*;

/// `start`, and so many of `token`.
fn then(start: &[u32], token: u32, count: usize) -> Vec<u32> {
    [start, &vec![token; count]].concat()
}

impl Rig {
    /// Submits a prompt whose reply has so many `tokens`, with no end token among them.
    fn ask(&mut self, prompt: &[u32], tokens: usize) {
        self.submit_as(Request {
            stop_at_end_token: false,
            ..Request::new(prompt, tokens)
        });
    }

    /// Returns how many tokens were read, and the prompt with its reply.
    fn turn(&mut self, prompt: &[u32], tokens: usize) -> (u64, Vec<u32>) {
        let before = self.batcher.usage().read_tokens;
        self.ask(prompt, tokens);
        let read = self.finish().read_tokens - before;
        (read, [prompt, self.answers.last().unwrap()].concat())
    }
}

#[test]
fn a_turn_reads_little_of_the_last_even_if_that_one_s_end_is_rewritten() {
    for (snapshots, rewritten) in [(1, 16), (2, 2), (4, 4)] {
        for length in [4096, 4097, 4111, 4112, 4127] {
            let mut rig = Rig::new(hybrid(1, snapshots));
            let mut prompt = vec![1; length];
            rig.turn(&prompt, 70);
            for token in 2..5 {
                prompt = then(&prompt[..prompt.len() - rewritten], token, 50);
                let (read, _) = rig.turn(&prompt, 70);
                assert!(read < 50 + 48, "{read} after {length}, with {snapshots}");
            }
        }
    }
}

#[test]
fn without_snapshots_nothing_is_reused() {
    let mut rig = Rig::new(hybrid(1, 0));
    assert_eq!([(); 2].map(|()| rig.turn(&[1; 200], 40).0), [200, 200]);
}

#[test]
fn a_kept_reply_is_not_read_again_even_when_old_prompts_fill_the_slots() {
    let mut rig = Rig::new(hybrid(1, 4));
    (1..9).for_each(|token| drop(rig.turn(&[token; 60], 1)));
    let (_, mut chat) = rig.turn(&[9; 100], 200);
    for _ in 0..4 {
        let (read, longer) = rig.turn(&then(&chat, 9, 50), 200);
        assert!(read <= 50 + 32, "{read}");
        chat = longer;
    }
}

#[test]
fn a_shared_system_prompt_is_read_twice_and_then_outlasts_its_users() {
    let mut rig = Rig::new(hybrid(1, 4));
    let read = [2, 3, 4, 5, 6, 7, 8].map(|it| rig.turn(&then(&[1; 320], it, 100), 70).0);
    assert_eq!(read, [420, 420, 100, 100, 100, 100, 100]);
}

#[test]
fn a_lone_snapshot_goes_to_the_prompt_s_end_and_not_to_a_branch() {
    let mut rig = Rig::new(hybrid(1, 1));
    let read = [2, 3, 3].map(|it| rig.turn(&then(&[1; 320], it, 120), 1).0);
    assert_eq!(read, [440, 440, 24]);
}

#[test]
fn a_busy_chat_leaves_another_s_snapshot_alone() {
    let mut rig = Rig::new(hybrid(1, 3));
    rig.turn(&[1; 120], 1);
    (1..6).for_each(|turns| drop(rig.turn(&vec![2; 100 * turns], 150)));
    assert_eq!(rig.turn(&[1; 120], 1).0, 24);
}

#[test]
fn equal_prompts_that_are_read_together_take_one_snapshot() {
    let mut rig = Rig::new(hybrid(4, 2));
    rig.turn(&[1; 60], 1);
    (0..4).for_each(|_| rig.ask(&[2; 60], 1));
    rig.finish();
    assert_eq!([1, 2].map(|it| rig.reused_by(vec![it; 60], 0)), [32, 32]);
}

#[test]
fn the_least_recently_used_snapshot_is_evicted_first() {
    let mut rig = Rig::new(hybrid(1, 2));
    let reused = [1, 2, 1, 3, 1, 2].map(|token| rig.reused_by(vec![token; 60], 0));
    assert_eq!(reused, [0, 0, 32, 0, 32, 0]);
}

#[test]
fn a_preempted_request_goes_on_from_near_its_end() {
    let mut rig = Rig::new(Limits {
        pools: limits(2, 8192, 16, 256).pools,
        ..hybrid(2, 4)
    });
    rig.ask(&[1; 50], 220);
    rig.ask(&[2; 40], 300);
    let usage = rig.finish();
    assert_eq!(usage.preemptions, 1);
    assert!(usage.read_tokens <= 90 + 64, "{usage:?}");
}

#[test]
fn a_request_that_fails_or_is_cancelled_before_its_first_token_leaves_no_snapshot() {
    for is_cancelled in [false, true] {
        let mut rig = Rig::new(hybrid(1, 4));
        // The pages are there, with no snapshot before the 608th token.
        rig.turn(&[1; 630], 1);
        rig.ask(&then(&then(&[1; 128], POISON, 1), 1, 500), 1);
        rig.step();
        rig.ended[1] = is_cancelled && rig.batcher.remove(1);
        rig.finish();
        assert_eq!(rig.reused_by(vec![1; 150], 0), 0);
    }
}

#[test]
fn a_prompt_that_was_read_again_is_evicted_from_its_end() {
    let mut rig = Rig::new(Limits {
        pools: limits(1, 8192, 12, 256).pools,
        ..hybrid(1, 8)
    });
    let [first, second] = [2, 3].map(|it| then(&[1; 64], it, 90));
    for prompt in [&first, &second, &vec![4; 280]] {
        rig.turn(prompt, 1);
    }
    assert_eq!(rig.reused_by(second, 0), 64);
}
