//! Each mistake gives eager's result or an error that names its cause, and the engine decodes
//! correctly afterwards.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::RmsNorm;
use candle_transformers::models::llama as stock;
use hipgraph::EagerReason;
use hipgraph::Error::{MemoryFreed, Mismatch};
use hipgraph_candle::{Error, KvCache};

use crate::fixture::{Fixture, PROMPT, STEPS, buckets, capture, check, config, step};
use crate::random;

/// A bucket that the fixture's decoder does not use.
const OTHER: u32 = 0;

#[track_caller]
fn assert_says(error: &Error, phrases: &[&str]) {
    let message = error.to_string();
    println!("{message}");
    for phrase in phrases {
        assert!(message.contains(phrase), "no `{phrase}` in {error:?}");
    }
}

fn stock_llama(device: &Device) -> Result<stock::Llama> {
    let weights = random::weights(&config(), DType::BF16, device)?;
    Ok(stock::Llama::load(weights, &config())?)
}

/// Warms `attempt` up, and checks that its capture is refused with these words.
fn assert_refused(
    mut attempt: impl FnMut(&Tensor) -> candle_core::Result<Tensor>,
    phrases: &[&str],
) -> Result<()> {
    let mut test = Fixture::new()?;
    let input = Tensor::new(&[1f32, 2.0, 3.0, 4.0], test.graphs.device())?;
    step(&mut test.graphs, OTHER, || attempt(&input))?;
    let error = step(&mut test.graphs, OTHER, || attempt(&input)).unwrap_err();
    assert_says(&error, phrases);
    assert!(!test.graphs.engine().contains(OTHER)?);
    test.assert_usable()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_stock_llama_is_refused_for_its_growing_cache() -> Result<()> {
    let mut test = Fixture::new()?;
    let device = &test.graphs.device().clone();
    let model = stock_llama(device)?;
    let new_cache = || stock::Cache::new(true, DType::BF16, &config(), device);
    let token = Tensor::new(&[[7u32]], device)?;
    let eager = || {
        let logits = model.forward(&token, 0, &mut new_cache()?)?;
        logits.to_vec2::<f32>()
    };
    let expected = eager()?;

    let mut cache = new_cache()?;
    let mut forward = |position| {
        step(&mut test.graphs, OTHER, || {
            model.forward(&token, position, &mut cache)
        })
    };
    assert_eq!(forward(0)?.to_vec2::<f32>()?, expected);
    let error = forward(1).unwrap_err();
    assert_says(&error, &["KV cache", "grows", "KvCache", "discard"]);

    test.graphs.discard(cache);
    assert_eq!(eager()?, expected);
    test.assert_usable()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_tensor_that_the_step_keeps_is_refused() -> Result<()> {
    let mut test = Fixture::new()?;
    let input = Tensor::new(&[1f32, 2.0], test.graphs.device())?;
    let mut kept = Vec::new();
    let refused = capture(&mut test.graphs, OTHER, || {
        kept.push(input.sqr()?);
        input.neg()
    });
    assert_says(&refused.unwrap_err(), &["discard"]);
    test.graphs.discard(kept);
    test.assert_usable()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_dropped_weight_stops_the_replay() -> Result<()> {
    let mut test = Fixture::new()?;
    test.decode(4)?;
    let norm = &mut test.decoder.model.norm;
    let weight = norm.clone().into_inner().weight().copy()?;
    *norm = RmsNorm::new(weight, config().rms_norm_eps);

    let bucket = test.decoder.write_inputs()?;
    let error = test.graphs.replay(bucket).unwrap_err();
    assert!(matches!(error, Error::Engine(MemoryFreed(_))), "{error}");
    assert_says(&error, &["rmsnorm", "weight", "dropped"]);

    capture(&mut test.graphs, bucket, || test.decoder.next_token())?;
    test.decode(STEPS - 4)?;
    test.assert_usable()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_replaced_kv_cache_stops_replay_and_makes_step_capture_again() -> Result<()> {
    let mut test = Fixture::new()?;
    test.decode(4)?;
    let (shape, device) = (test.decoder.model.kv_shape, test.graphs.device());
    // The second of these can get the addresses that the graph knows.
    for _ in 0..2 {
        test.decoder.cache = KvCache::new(shape, buckets(), DType::BF16, device)?;
    }
    test.decoder.prefill(&PROMPT)?;

    let bucket = test.decoder.write_inputs()?;
    let error = test.graphs.replay(bucket).unwrap_err();
    assert!(matches!(error, Error::Engine(MemoryFreed(_))), "{error}");
    assert_says(&error, &["KV cache", "replaced"]);

    test.decode(STEPS)?;
    test.assert_usable()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn check_names_a_frozen_position() -> Result<()> {
    let mut test = Fixture::new()?;
    let device = &test.graphs.device().clone();
    let model = stock_llama(device)?;
    // With its cache off the stock Llama can be captured, and its position is a host number.
    let mut cache = stock::Cache::new(false, DType::BF16, &config(), device)?;
    let token = Tensor::new(&[[7u32]], device)?;
    let graphs = &mut test.graphs;
    capture(graphs, OTHER, || model.forward(&token, 3, &mut cache))?;
    check(graphs, OTHER, || model.forward(&token, 3, &mut cache))?;

    let error = check(graphs, OTHER, || model.forward(&token, 4, &mut cache)).unwrap_err();
    assert!(matches!(error, Error::Engine(Mismatch(_))), "{error}");
    assert_says(&error, &["rope", "argument 1", "position"]);
    test.assert_usable()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_position_that_is_left_on_the_host_makes_the_bucket_eager() -> Result<()> {
    let mut test = Fixture::new()?;
    let table = Tensor::randn(0f32, 1.0, (8, 16), test.graphs.device())?;
    for position in 0..8 {
        let row = || table.narrow(0, position, 1)?.exp();
        let stepped = step(&mut test.graphs, OTHER, row)?;
        assert_eq!(stepped.to_vec2::<f32>()?, row()?.to_vec2::<f32>()?);
    }
    let (_, stats) = test.graphs.engine().stats_by_bucket()?.remove(0);
    assert_eq!(stats.counters.eager[&EagerReason::HostValue], 6);
    let at = stats.last_change.expect("the check has found it");
    assert_eq!((&*at.kernel, at.argument), ("uexp_f32", Some(3)));
    test.assert_usable()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn random_numbers_in_the_step_are_eagers() -> Result<()> {
    let mut test = Fixture::new()?;
    let device = &test.graphs.device().clone();
    let draw = || Tensor::rand(0f32, 1.0, 8, device);
    device.set_seed(1)?;
    let eager = Result::<Vec<_>, _>::from_iter((0..8).map(|_| draw()?.to_vec1::<f32>()))?;
    device.set_seed(1)?;
    for expected in eager {
        let drawn = step(&mut test.graphs, OTHER, draw)?;
        assert_eq!(drawn.to_vec1::<f32>()?, expected);
    }
    println!("{:?}", test.graphs.engine().stats_by_bucket()?);
    test.assert_usable()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_read_in_the_step_is_refused() -> Result<()> {
    assert_refused(
        |x| x / f64::from(x.sum_all()?.to_scalar::<f32>()?),
        &["read a tensor on the host", "read it afterwards"],
    )
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_wait_in_the_step_is_refused() -> Result<()> {
    let attempt = |x: &Tensor| {
        let squares = x.sqr()?;
        x.device().synchronize()?;
        squares.neg()
    };
    assert_refused(attempt, &["waited for the device"])
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_upload_that_changes_is_refused() -> Result<()> {
    let mut position = 0f32;
    let attempt = |x: &Tensor| {
        position += 1.0;
        x.broadcast_add(&Tensor::new(position, x.device())?)
    };
    assert_refused(attempt, &["uploads host data", "slice_set"])
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_large_upload_is_refused() -> Result<()> {
    assert_refused(
        |x| Tensor::new(&[0f32; 2048], x.device()),
        &["more than 4 KiB", "before the step"],
    )
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_shape_that_follows_a_host_position_is_refused() -> Result<()> {
    let mut position = 1;
    let inside = |x: &Tensor| {
        position += 1;
        x.narrow(0, 0, position)?.sum_all()
    };
    assert_refused(inside, &["shapes differ", "host position"])?;
    let at_the_output = |x: &Tensor| {
        position -= 1;
        x.narrow(0, 0, position)?.sqr()
    };
    assert_refused(at_the_output, &["a bucket of its own"])
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_steps_own_error_comes_back_from_the_warm_up_and_the_capture() -> Result<()> {
    let mut test = Fixture::new()?;
    let bucket = test.decoder.write_inputs()?;
    for _ in 0..2 {
        let failed = step(&mut test.graphs, bucket, || {
            test.decoder.next_token()?;
            Err(candle_core::Error::Msg("mine".into()))
        });
        let Err(Error::Candle(candle_core::Error::Msg(message))) = failed else {
            panic!("{failed:?}");
        };
        assert_eq!(message, "mine");
        step(&mut test.graphs, bucket, || test.decoder.next_token())?;
    }
    test.assert_usable()
}
