//! Checks that replays take no device memory.

use std::error::Error;
use std::hash::Hash;

use hipgraph::Engine;

const REPLAYS: usize = 200;

/// Calls `replay` with each index, and waits after each: that is when HIP 7.2 leaks the
/// allocations of a graph that has memory nodes. Every bucket must have been replayed before.
pub fn check_that_memory_is_level(
    engine: &Engine<impl Hash + Eq>,
    mut replay: impl FnMut(usize) -> Result<(), Box<dyn Error>>,
) -> Result<(), Box<dyn Error>> {
    let stream = engine.stream();
    stream.synchronize()?;
    let (before, hits_before) = (stream.device().memory()?, engine.stats()?.counters.hits);
    for index in 0..REPLAYS {
        replay(index)?;
        stream.synchronize()?;
    }
    let (after, counters) = (stream.device().memory()?, engine.stats()?.counters);

    if counters.hits - hits_before != REPLAYS as u64 {
        return Err(format!("not every step was a replay: {counters:?}").into());
    }
    // The driver's figure is the whole card's, so another process can move it too.
    if after.free_bytes < before.free_bytes || after.used_bytes > before.used_bytes {
        return Err(format!("{REPLAYS} replays took memory, from {before:?} to {after:?}").into());
    }
    println!(
        "Memory is level: {} bytes free before {REPLAYS} replays, and {} after.",
        before.free_bytes, after.free_bytes
    );
    Ok(())
}
