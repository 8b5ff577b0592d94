//! Replay against eager, on the tiny Llama.

use hanzo_ml::{DType, Device, Result, Tensor};

use crate::llama::{CONTEXT, Llama};
use crate::{gpu, graphs, values};

const BUCKET: u32 = CONTEXT as u32 / 2;

/// Feeds a fixed text through both buckets. No logits are read until the end.
fn decode(model: &Llama, mut step: impl FnMut(u32) -> Result<Tensor>) -> Result<Vec<Vec<f32>>> {
    let mut logits = Vec::new();
    for position in 0..CONTEXT as u32 {
        model.set_inputs((5 * position + 3) % 23, position)?;
        logits.push(step((position + 1).next_multiple_of(BUCKET))?);
    }
    let read = |it: &Tensor| values(&it.to_device(&Device::Cpu)?.to_dtype(DType::F32)?);
    logits.iter().map(read).collect()
}

fn eagerly(device: &Device, dtype: DType) -> Result<Vec<Vec<f32>>> {
    let model = Llama::new(device, dtype)?;
    decode(&model, |length| model.step(length as usize))
}

fn replay_equals_eager(dtype: DType, distance_from_the_cpu: f32) -> Result<()> {
    let (_turn, device) = gpu()?;
    let model = Llama::new(&device, dtype)?;
    let mut graphs = graphs(&device, |length| model.step(*length as usize))?;

    let replayed = decode(&model, |length| Ok(graphs.step(length)?))?;

    let counters = graphs.engine().counters().unwrap();
    let buckets = graphs.engine().stats_by_bucket();
    let counts = (counters.captures, counters.checks, counters.replays);
    assert_eq!(counts, (2, 2, CONTEXT as u64 - 2), "{buckets:#?}");
    assert_eq!(replayed, eagerly(&device, dtype)?);
    let on_cpu = eagerly(&Device::Cpu, DType::F32)?.concat();
    for (here, there) in replayed.concat().into_iter().zip(on_cpu) {
        let distance = (here - there).abs();
        assert!(distance < distance_from_the_cpu, "{here} is not {there}");
    }
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn a_llama_in_f32_equals_eager_across_a_bucket_edge() -> Result<()> {
    replay_equals_eager(DType::F32, 1e-4)
}

#[test]
#[ignore = "needs an AMD GPU"]
fn a_llama_in_f16_equals_eager_across_a_bucket_edge() -> Result<()> {
    replay_equals_eager(DType::F16, 0.05)
}
