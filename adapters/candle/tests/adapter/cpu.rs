//! The cache and the example's model, on candle's CPU device.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::llama as stock;
use hipgraph::Ladder;
use hipgraph_candle::{KvCache, KvShape};

use crate::decoder::Decoder;
use crate::fixture::{PROMPT, STEPS, buckets, config};
use crate::random;

const SHAPE: KvShape = KvShape {
    layers: 2,
    batch: 2,
    kv_heads: 1,
    head_size: 1,
};

fn cache(shape: KvShape) -> candle_core::Result<KvCache> {
    KvCache::new(shape, Ladder::list([2, 4, 8]), DType::F32, &Device::Cpu)
}

fn rows<const TOKENS: usize>(rows: [[f32; TOKENS]; 2]) -> Result<Tensor> {
    Ok(Tensor::new(&rows, &Device::Cpu)?.reshape((2, 1, TOKENS, 1))?)
}

#[test]
fn the_bucket_is_the_smallest_that_holds_the_position() -> Result<()> {
    let mut cache = cache(SHAPE)?;
    for (position, bucket) in [2, 2, 4, 4, 8, 8, 8, 8].into_iter().enumerate() {
        assert_eq!(cache.seek(position..position + 1)?, bucket);
    }
    Ok(())
}

#[test]
fn the_mask_hides_later_positions() -> Result<()> {
    let mut cache = cache(SHAPE)?;
    cache.seek(1..3)?;
    let (view, hidden) = (cache.view()?, f32::NEG_INFINITY);
    assert_eq!(view.positions().to_vec1::<u32>()?, [1, 2]);
    assert_eq!(
        view.mask().to_vec2::<f32>()?,
        [[0.0, 0.0, hidden, hidden], [0.0, 0.0, 0.0, hidden]]
    );
    Ok(())
}

#[test]
fn each_sequence_and_layer_keeps_its_own_keys_and_values() -> Result<()> {
    let mut cache = cache(SHAPE)?;
    let append = |cache: &KvCache, layer, keys: Tensor| -> Result<_> {
        let (keys, values) = cache.view()?.append(layer, &keys, &keys.neg()?)?;
        let keys = keys.flatten_all()?.to_vec1::<f32>()?;
        assert_eq!(values.neg()?.flatten_all()?.to_vec1::<f32>()?, keys);
        Ok(keys)
    };
    cache.seek(0..2)?;
    let prompt = append(&cache, 1, rows([[1., 2.], [5., 6.]])?)?;
    assert_eq!(prompt, [1., 2., 5., 6.]);
    cache.seek(2..3)?;
    let next = append(&cache, 1, rows([[3.], [7.]])?)?;
    assert_eq!(next, [1., 2., 3., 0., 5., 6., 7., 0.]);
    let other_layer = append(&cache, 0, rows([[8.], [9.]])?)?;
    assert_eq!(other_layer, [0., 0., 8., 0., 0., 0., 9., 0.]);
    Ok(())
}

#[test]
fn bad_sizes_and_positions_are_refused() -> Result<()> {
    let refused = |error: candle_core::Error, words| {
        assert!(error.to_string().contains(words), "{error}");
    };
    refused(cache(KvShape { batch: 0, ..SHAPE }).unwrap_err(), "above 0");
    let batch = usize::MAX;
    refused(cache(KvShape { batch, ..SHAPE }).unwrap_err(), "smaller");

    let mut cache = cache(SHAPE)?;
    refused(cache.seek(8..9).unwrap_err(), "within 0..8");
    refused(cache.seek(3..3).unwrap_err(), "one or more");
    let (view, one, two) = (cache.view()?, rows([[0.]; 2])?, rows([[0.; 2]; 2])?);
    refused(view.append(2, &one, &one).unwrap_err(), "no layer 2");
    refused(view.append(0, &two, &two).unwrap_err(), "shape mismatch");
    Ok(())
}

#[test]
fn the_model_gives_the_logits_of_candle_transformers_in_every_bucket() -> Result<()> {
    let (config, device) = (config(), &Device::Cpu);
    let weights = random::weights(&config, DType::F32, device)?;
    let reference = stock::Llama::load(weights.clone(), &config)?;
    let mut decoder = Decoder::new(&weights, &config, buckets())?;

    // The second sequence finds the first one's keys in the cache.
    for (prompt, steps) in [(&PROMPT[..], STEPS), (&PROMPT[2..], 16)] {
        let mut cache = stock::Cache::new(true, DType::F32, &config, device)?;
        reference.forward(&Tensor::new(prompt, device)?.unsqueeze(0)?, 0, &mut cache)?;
        decoder.prefill(prompt)?;
        for position in prompt.len()..prompt.len() + steps {
            decoder.write_inputs()?;
            let logits = decoder.model.forward(&decoder.token, &decoder.cache)?;
            let expected = reference.forward(&decoder.token.unsqueeze(0)?, position, &mut cache)?;
            let errors = (&logits - expected.squeeze(0)?)?.abs()?.to_vec1::<f32>()?;
            assert!(errors.iter().all(|&error| error < 1e-4), "at {position}");
            decoder.tokens.push(logits.argmax(0)?.to_scalar()?);
        }
    }
    Ok(())
}
