//! What a follower does with a message that the stand-in for RCCL has damaged on its way.

use std::thread::sleep;
use std::time::Duration;

use hipgraph::Device;
use hipgraph::model::{Decoder, DecoderOptions, Speculation};
use serde::Serialize;

use crate::harness::{Case, Outcome, cases};
use crate::ranks::{OnRanks, shared_file};
use crate::split_failures::assert_ranks_failed;
use crate::tiny;

/// The numbers of the orders' variants.
const STEP: u32 = 0;
const CAPTURE: u32 = 1;
const MASKS: u32 = 4;
const FAR: u32 = 1 << 30;
const NONE: u32 = u32::MAX;

macro_rules! damaged_orders {
    ($($case:ident: $order:expr => $wanted:literal;)*) => {
        pub const CASES: &[Case] = cases![Cpu: $($case,)* split_follower_refuses_impossible_options;];
        $(fn $case(device: &Device) -> Outcome {
            refuses(device, stringify!($case), &$order, $wanted)
        })*
    };
}
damaged_orders! {
    split_follower_refuses_a_slot_past_the_batch: step([FAR, 0, 0, 5, 0, 0, NONE]) => "slot is 1073741824";
    split_follower_refuses_a_position_past_the_context: step([0, FAR, 0, 5, 0, 0, NONE]) => "position is 1073741824";
    split_follower_refuses_a_page_past_the_cache: step([0, 0, 0, 5, FAR, 0, NONE]) => "page is 1073741824";
    split_follower_refuses_a_snapshot_past_the_slots: step([0, 0, 0, 5, 0, 0, FAR]) => "snapshot's slot is 1073741824";
    split_follower_refuses_a_row_of_a_draft: step([0, 0, FAR, 5, 0, 0, NONE]) => "has drafts";
    split_follower_refuses_an_unknown_bucket: message((CAPTURE, FAR)) => "graph is 1073741824";
    split_follower_refuses_masks_for_no_step: message((MASKS, vec![FAR])) => "no step waits";
    split_follower_refuses_an_unknown_order: message(FAR) => "rank 0 sent";
    split_follower_refuses_an_endless_message: u64::MAX.to_le_bytes() => "length is 18446744073709551615";
}

fn message(body: impl Serialize) -> Vec<u8> {
    let body = postcard::to_allocvec(&body).unwrap();
    [&(body.len() as u64).to_le_bytes(), &body[..]].concat()
}

/// An eager step that admits a greedy sequence to slot 0, and samples one `row`: a slot, a position,
/// how far ahead it is, a token, two pages and a snapshot.
fn step(row: [u32; 7]) -> Vec<u8> {
    let sequence = (
        [0u32; 5],
        [0f32, 1.0],
        [0u32; 2],
        [1f32, 0.0, 0.0],
        [0u32; 3],
    );
    let admission = (
        0usize,
        sequence,
        0usize,
        [&[0u32; 0][..]; 2],
        [None::<()>; 2],
        &[0u32; 0][..],
    );
    let sampled = (vec![0u32], vec![0usize]);
    let (rows, round) = (vec![row], None::<()>);
    let (corrections, scored) = (&[0u32; 0][..], &[0u32; 0][..]);
    let batch = (
        vec![admission],
        corrections,
        rows,
        round,
        sampled,
        1usize,
        [false; 3],
        scored,
    );
    message((STEP, true, batch))
}

/// Rank 1 gets `order` in place of rank 0's first.
fn refuses(device: &Device, case: &str, order: &[u8], wanted: &str) -> Outcome {
    let ranks = OnRanks::new(case, 2).impatient();
    ranks.run(device, |communicator| {
        let (checkpoint, damaged) = (tiny("llama")?, shared_file("damaged"));
        if communicator.rank() == 1 {
            let damage = |_| std::fs::write(&damaged, order).unwrap();
            let ended = Decoder::follow(communicator, &checkpoint, damage);
            assert_ranks_failed(ended.map(drop), wanted);
            return Ok(());
        }
        let options = DecoderOptions::default();
        let _idle = Decoder::lead(communicator, &checkpoint, &options, |_| ())?;
        while damaged.exists() {
            communicator.check()?;
            sleep(Duration::from_millis(10));
        }
        communicator.abort("there is no need to wait for the timeout");
        Ok(())
    })
}

fn split_follower_refuses_impossible_options(device: &Device) -> Outcome {
    OnRanks::new("split_follower_refuses_impossible_options", 2).run(device, |communicator| {
        let checkpoint = tiny("llama")?;
        let error = if communicator.rank() == 1 {
            let (max_batch, max_graphs) = (usize::MAX, 64usize);
            let options = (max_batch, 2048usize, [None::<()>; 3], true, max_graphs);
            let drafting = (Speculation::Off, [None::<()>; 2]);
            std::fs::write(shared_file("damaged"), message((options, drafting)))?;
            Decoder::follow(communicator, &checkpoint, |_| ()).unwrap_err()
        } else {
            let options = DecoderOptions::default();
            Decoder::lead(communicator, &checkpoint, &options, |_| ()).unwrap_err()
        };
        assert!(error.to_string().contains("max_batch"), "{error}");
        Ok(())
    })
}
