//! A step that a graph can repeat gives what it gives eagerly.

use anyhow::Result;
use candle_core::{DType, Tensor};
use hipgraph::EagerReason;

use crate::fixture::{Fixture, PROMPT, STEPS, buckets, capture, check, step};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn replay_gives_eagers_tokens_across_bucket_edges() -> Result<()> {
    let mut test = Fixture::new()?;
    test.decode(STEPS)?;
    let counters = test.counters()?;
    // Each of the four buckets has one warm-up.
    assert_eq!(
        (counters.eager_runs(), counters.replays),
        (4, STEPS as u64 - 4)
    );

    test.assert_usable()?;
    assert_eq!(test.counters()?.captures, counters.captures);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn replay_gives_eagers_logits_and_leaves_earlier_ones_alone() -> Result<()> {
    let mut test = Fixture::new()?;
    let (graphs, decoder) = (&mut test.graphs, &mut test.decoder);
    let mut pairs = Vec::new();
    for _ in 0..STEPS {
        let bucket = decoder.write_inputs()?;
        let logits = || decoder.model.forward(&decoder.token, &decoder.cache);
        let (replayed, eager) = (step(graphs, bucket, logits)?, logits()?);
        decoder.tokens.push(eager.argmax(0)?.to_scalar()?);
        pairs.push((replayed, eager));
    }
    let values = |logits: Tensor| logits.to_dtype(DType::F32)?.to_vec1::<f32>();
    for (replayed, eager) in pairs {
        assert_eq!(values(replayed)?, values(eager)?);
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn buckets_captured_ahead_of_time_replay_without_the_step() -> Result<()> {
    let mut test = Fixture::new()?;
    let (graphs, decoder) = (&mut test.graphs, &mut test.decoder);
    for bucket in buckets().rungs() {
        decoder.cache.seek(bucket as usize - 1..bucket as usize)?;
        capture(graphs, bucket, || decoder.next_token())?;
    }
    let captures = graphs.engine().stats()?.counters.captures;
    for _ in 0..STEPS {
        let bucket = decoder.write_inputs()?;
        decoder.tokens.push(graphs.replay(bucket)?.to_scalar()?);
    }
    assert_eq!(decoder.tokens, test.expected);
    test.assert_usable()?;
    assert_eq!(test.counters()?.captures, captures);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_strided_output_and_a_constant_upload_are_replayed() -> Result<()> {
    let mut test = Fixture::new()?;
    let device = &test.graphs.device().clone();
    let input = Tensor::zeros((2, 2), DType::F32, device)?;
    for x in [1f32, 2.0, 3.0, 4.0] {
        input.slice_set(&Tensor::new(&[[x, 0.0], [-x, 0.0]], device)?, 0, 0)?;
        let output = step(&mut test.graphs, 0, || {
            input.broadcast_add(&Tensor::new(10f32, device)?)?.t()
        })?;
        assert_eq!(output.to_vec2::<f32>()?, [[10.0 + x, 10.0 - x], [10.0; 2]]);
    }
    assert_eq!(test.counters()?.replays, 3);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn check_passes_at_another_position_in_the_bucket() -> Result<()> {
    let mut test = Fixture::new()?;
    test.decode(6)?;
    let bucket = test.decoder.write_inputs()?;
    check(&mut test.graphs, bucket, || test.decoder.next_token())?;
    test.decode(STEPS - 6)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn with_graphs_off_every_step_is_eager() -> Result<()> {
    let mut test = Fixture::new()?;
    test.decode(6)?;
    let replays = test.counters()?.replays;
    test.graphs.engine().set_enabled(false)?;
    test.decoder.prefill(&PROMPT)?;
    test.decode(STEPS)?;
    let counters = test.counters()?;
    assert_eq!(counters.replays, replays);
    assert_eq!(counters.eager[&EagerReason::Disabled], STEPS as u64);

    test.graphs.engine().set_enabled(true)?;
    test.assert_usable()
}

/// Each graph's temporaries lie at other addresses, and in some bucket the inner size is the upper
/// half of one of them.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_inner_size_that_looks_like_an_address_changes_no_product() -> Result<()> {
    let mut test = Fixture::new()?;
    let device = &test.graphs.device().clone();
    for k in 62..=128 {
        let a = Tensor::randn(0f32, 1.0, (256, k), device)?;
        let b = Tensor::randn(0f32, 1.0, (k, 256), device)?;
        let product = || (&a * 2.0)?.matmul(&b);
        let eager = product()?.to_vec2::<f32>()?;
        for _ in 0..4 {
            let stepped = step(&mut test.graphs, k as u32, product)?;
            assert!(stepped.to_vec2::<f32>()? == eager, "k = {k}");
        }
    }
    assert_eq!(test.counters()?.replays, 3 * 67);
    Ok(())
}
