//! Ranks run together only if their models are the same in all that decides a result.

use std::thread::sleep;
use std::time::Duration;

use hipgraph::Device;
use hipgraph::model::Checkpoint;
use serde_json::json;

use crate::harness::{Case, Outcome, cases};
use crate::ranks::{OnRanks, SHORT_TIMEOUT};
use crate::scratch::Scratch;
use crate::split::k_quants_with_2_heads;
use crate::split_failures::{assert_ranks_failed, decode, outcome};

pub const CASES: &[Case] = cases![
    Cpu:
        split_ranks_that_differ_in_the_last_byte_of_a_large_tensor_are_refused,
        split_ranks_that_pair_their_rotary_rows_differently_are_refused,
        split_rank_that_hashes_slowly_on_more_threads_is_no_failure;
];

const EMBEDDING: &str = "model.embed_tokens.weight";

/// The tiny Llama with an embedding table of 10 MB, which is hashed in several pieces.
fn large_llama(last_byte: u8) -> Scratch {
    const VOCAB_SIZE: usize = 80_000;
    let model = Scratch::of("llama").set("vocab_size", json!(VOCAB_SIZE));
    model.edit_tensors(|tensors| {
        let (_, shape, bytes) = tensors.get_mut(EMBEDDING).unwrap();
        bytes.resize(bytes.len() / shape[0] * VOCAB_SIZE, 0);
        shape[0] = VOCAB_SIZE;
        *bytes.last_mut().unwrap() = last_byte;
    })
}

fn split_ranks_that_differ_in_the_last_byte_of_a_large_tensor_are_refused(
    device: &Device,
) -> Outcome {
    let case = "split_ranks_that_differ_in_the_last_byte_of_a_large_tensor_are_refused";
    OnRanks::new(case, 2).run(device, |communicator| {
        let model = large_llama(communicator.rank() as u8);
        let loaded = outcome(communicator, &model.open()?, |_| (), |_| Ok(()));
        assert_ranks_failed(loaded, "rank 1 has another model");
        Ok(())
    })
}

/// The two files have the same tensors and sizes. Only the architecture says which rows are pairs.
fn split_ranks_that_pair_their_rotary_rows_differently_are_refused(device: &Device) -> Outcome {
    let case = "split_ranks_that_pair_their_rotary_rows_differently_are_refused";
    OnRanks::new(case, 2).run(device, |communicator| {
        let mut file = k_quants_with_2_heads();
        while communicator.rank() == 1
            && let Some(position) = file.0.windows(5).position(|it| it == b"qwen2")
        {
            file = file.write(position, b"llama");
        }
        let file = file.save();
        let loaded = outcome(communicator, &Checkpoint::open(&file)?, |_| (), |_| Ok(()));
        assert_ranks_failed(loaded, "rank 1 has another model");
        Ok(())
    })
}

fn split_rank_that_hashes_slowly_on_more_threads_is_no_failure(device: &Device) -> Outcome {
    let case = "split_rank_that_hashes_slowly_on_more_threads_is_no_failure";
    let ranks = OnRanks::new(case, 2).impatient();
    ranks.run(device, |communicator| {
        let model = large_llama(0);
        let threads = [1, 5][communicator.rank()];
        (rayon::ThreadPoolBuilder::new().num_threads(threads)).build_global()?;
        if communicator.rank() == 1 {
            // The hashing has to wait for these threads.
            rayon::spawn_broadcast(|_| sleep(SHORT_TIMEOUT + Duration::from_secs(2)));
        }
        Ok(outcome(communicator, &model.open()?, |_| (), decode)?)
    })
}
