//! The adapter's tests. They need an AMD GPU, so they are ignored unless asked for.

mod hazards;
mod llama;
mod memory;
mod replay;

use std::sync::{Mutex, MutexGuard, PoisonError};

use hanzo_ml::{Device, Result, Tensor};
use hipgraph_hanzo::Graphs;

/// A new device, and the lock that makes tests take turns: one's upload would ruin another's capture.
fn gpu() -> Result<(MutexGuard<'static, ()>, Device)> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Ok((turn, Device::new_rocm(0)?))
}

fn graphs<'a>(
    device: &Device,
    step: impl Fn(&u32) -> Result<Tensor> + Send + Sync + 'a,
) -> Result<Graphs<'a>> {
    // SAFETY: tests take turns. Those that keep or drop a tensor behind a lock do so in the ways
    // that the adapter is meant to survive.
    Ok(unsafe { Graphs::new(device, step) }?)
}

fn replays(graphs: &Graphs) -> u64 {
    graphs.engine().counters().unwrap().replays
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.flatten_all()?.to_vec1()
}
