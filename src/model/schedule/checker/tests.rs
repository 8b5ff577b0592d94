//! The checker, on a batcher's steps with one thing wrong.

use super::*;
use crate::model::schedule::Scored;
use crate::model::schedule::batcher::Batcher;
use crate::model::schedule::batcher::rig::{hybrid, limits};

const VOCAB_SIZE: usize = 100;

/// The first step reads 3 rows of slot 0, which it samples, and 37 of slot 1. The second has a
/// decode row of slot 0, and the last 27 rows of slot 1, which fill its context.
fn check_damaged(damage: impl FnOnce(&mut [Batch; 3])) -> Checked {
    // A batcher never reads its context's last position, which the cache has room for.
    let mut batcher = Batcher::new(limits(2, 65, 4, 40), Vec::new());
    batcher.submit(Request::new([1; 3], 9));
    batcher.submit(Request::new([2; 64], 9));
    let mut steps = [(); 3].map(|()| batcher.next_batch().unwrap());
    damage(&mut steps);
    let mut checker = Checker::new(limits(2, 64, 4, 40), VOCAB_SIZE);
    steps.iter().try_for_each(|step| checker.check(step))
}

#[test]
fn each_way_to_leave_the_limits_is_refused_by_name() {
    #[track_caller]
    fn refused(wanted: &str, damage: impl FnOnce(&mut [Batch; 3])) {
        let problem = check_damaged(damage).unwrap_err();
        assert!(problem.contains(wanted), "{problem}");
    }
    let admitted = |wanted, damage: fn(&mut Admission)| {
        refused(wanted, |steps| damage(&mut steps[0].admitted[0]));
    };
    let decode_row = |slot| RowRequest::decode(slot, 2 * slot, [0; _]);
    assert_eq!(check_damaged(|_| ()), Ok(()));

    admitted("slot is 2", |it| it.slot = 2);
    admitted("length is 64", |it| it.reused_pages = 2);
    admitted("pages is 1", |it| it.shared_pages[0] = vec![0]);
    admitted("page is 4", |it| {
        (it.reused_pages, it.shared_pages[0]) = (1, vec![4])
    });
    admitted("is 65", |it| it.history = Some((vec![0; 64], vec![0])));
    admitted("is 100", |it| it.history = Some((vec![0], vec![100])));
    admitted("is 21", |it| it.sequence.top_logprobs = 21);
    admitted("temperature", |it| it.sequence.temperature = f32::NAN);
    admitted("logit_bias", |it| it.biases = vec![(100, 1.0)]);
    let scored = |wanted, row, token| {
        let request = 0;
        refused(wanted, |it| {
            it[0].scored.push(Scored {
                row,
                token,
                request,
            })
        });
    };
    scored("row is 40", 40, 0);
    scored("token is 100", 0, 100);
    let corrected = |wanted, slot, token, position| {
        refused(wanted, |it| {
            let sequence = Sequence {
                token,
                position,
                ..it[0].admitted[0].sequence
            };
            it[1].corrections.push(Correction {
                slot,
                sequence,
                history: None,
            });
        });
    };
    corrected("last token", 2, 0, 3);
    corrected("last token", 0, 0, 4);
    corrected("token is 100", 0, 100, 3);
    refused("no sequence", |it| it[0].is_masked = true);
    refused("admissions is 4", |it| {
        it[0].admitted.extend_from_within(..)
    });
    refused("no sequence", |it| it[0].admitted.clear());

    refused("no rows", |it| it[0].rows.clear());
    refused("rows is 41", |it| it[0].rows.push(decode_row(0)));
    refused("slot is 2", |it| it[0].rows[0].slot = 2);
    refused("token is 100", |it| it[0].rows[0].token = 100);
    refused("page is 4", |it| it[0].rows[0].pages[0] = 4);
    refused("another position", |it| it[1].rows[0].token = 1);
    refused("position is 2, not 1", |it| it[0].rows[1].position = 2);
    refused("position is 64", |it| it[2].rows[0] = decode_row(1));
    refused("not adjacent", |it| it[1].rows.push(decode_row(0)));
    refused("decode row", |it| it[1].rows = vec![decode_row(1)]);
    refused("decode row", |it| it[2].rows.push(decode_row(0)));

    for rows in [vec![1], vec![2, 2], vec![39, 2], vec![40]] {
        refused("sampled rows", |it| it[0].sampled_rows = rows);
    }
    refused("context", |it| it[2].context = 65);
    refused("context", |it| it[2].context = 1);
    refused("samples no row", |[.., last]| {
        last.sampled_rows.clear();
        (last.context, last.top_logprobs) = (0, true);
    });
}

#[test]
fn a_snapshot_that_is_out_of_range_or_misplaced_is_refused() {
    // The first step writes slots 1 and 2 after rows 31 and 63, and the second starts from slot 2.
    // The last is a decode row, at position 70.
    let check = |limits: Limits, damage: fn(&mut [Batch; 3])| {
        let mut batcher = Batcher::new(hybrid(1, 3), Vec::new());
        batcher.submit(Request::new([1; 70], 1));
        batcher.submit(Request::new([1; 70], 9));
        let first = batcher.next_batch().unwrap();
        batcher.accept(0, bytemuck::Zeroable::zeroed(), true);
        let [second, third] = [(); 2].map(|()| batcher.next_batch().unwrap());
        let mut steps = [first, second, third];
        damage(&mut steps);
        let mut checker = Checker::new(limits, VOCAB_SIZE);
        steps.iter().try_for_each(|step| checker.check(step))
    };
    let refused = |wanted, damage| {
        let problem = check(hybrid(1, 3), damage).unwrap_err();
        assert!(problem.contains(wanted), "{problem}");
    };
    assert_eq!(check(hybrid(1, 3), |_| ()), Ok(()));
    let problem = check(limits(1, 99, 9, 99), |_| ()).unwrap_err();
    assert!(problem.contains("there are 0"), "{problem}");

    refused("slot is 0", |it| it[0].rows[31].snapshot = 0);
    refused("slot is 4", |it| it[0].rows[31].snapshot = 4);
    refused("end a page", |it| it[0].rows[32].snapshot = 3);
    refused("end a page", |it| it[2].rows[0].snapshot = 3);
    refused("twice", |it| it[0].rows[31].snapshot = 2);
    refused("slot is 0", |it| it[1].admitted[0].snapshot = Some(0));
    refused("slot is 4", |it| it[1].admitted[0].snapshot = Some(4));
    refused("shared prefix", |it| it[1].admitted[0].snapshot = None);
    refused("shared prefix", |it| it[1].admitted[0].snapshot = Some(1));
    refused("shared prefix", |it| it[1].admitted[0].snapshot = Some(3));
}

#[test]
fn masks_must_lie_whole_within_their_buffer() {
    let checked = |masks: &[u32]| {
        let mut checker = Checker::new(limits(2, 64, 4, 40), VOCAB_SIZE);
        checker.is_open = true;
        checker.check_masks(masks)
    };
    assert_eq!(checked(&[0, 2, 1, 1, 1, 1]), Ok(()));
    for (masks, wanted) in [
        (&[0, 3, 1, 1, 1, 1][..], "end is 7"),
        (&[0], "no place"),
        (&[0; 11], "length is 11"),
    ] {
        let problem = checked(masks).unwrap_err();
        assert!(problem.contains(wanted), "{problem}");
    }
}
