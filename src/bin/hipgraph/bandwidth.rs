//! Measures how fast a device reads its own memory.

use std::time::{Duration, Instant};

use hipgraph::cpu::Call;
use hipgraph::{Backend, Device, Program, Result};
use rayon::prelude::*;

const THREADS: usize = 256;
const LOADS: usize = 4;
const BLOCK_WORDS: usize = THREADS * LOADS * 4;
/// The buffer grows until a read takes this long, so that a slow device is soon done.
const ENOUGH_TIME: Duration = Duration::from_millis(100);

/// The best of several reads of a buffer far larger than any cache, in bytes a second.
pub fn measure(device: &Device) -> Result<f64> {
    let program = Program::new(include_str!("../../../kernels/engine/bandwidth.hip"))
        .named("bandwidth")
        .define("THREADS", THREADS)
        .define("LOADS", LOADS)
        .cpu("read_all", read_all);
    let (stream, kernel) = (
        device.stream()?,
        device.compile(program)?.kernel("read_all")?,
    );
    let most_bytes = if device.info().backend == Backend::Cpu {
        1 << 30
    } else {
        4 << 30
    };
    let most_bytes = usize::min(most_bytes, device.memory()?.free_bytes / 2);

    let (sink, mut blocks) = (stream.zeros::<u32>(1)?, 1);
    loop {
        let words = stream.zeros_unpooled::<u32>(blocks * BLOCK_WORDS)?;
        stream.fill(&words, 0x9e37_79b9)?;
        let mut best = Duration::MAX;
        for _ in 0..5 {
            let (start, wall) = (stream.record_event()?, Instant::now());
            // SAFETY: the buffer has a block's worth of words for each block.
            unsafe { stream.launch(&kernel, (blocks as u32, THREADS as u32), &[&words, &sink]) }?;
            let time = stream.record_event()?.elapsed_since(&start)?;
            best = best.min(if time.is_zero() { wall.elapsed() } else { time });
        }
        let bytes = words.len() * size_of::<u32>();
        if 8 * bytes > most_bytes || best > ENOUGH_TIME {
            drop(words);
            return device.trim().map(|()| bytes as f64 / best.as_secs_f64());
        }
        blocks *= 8;
    }
}

fn read_all(call: &Call) {
    // SAFETY: the launch passes a block's worth of words for each block, and one word more.
    let (words, sink) = unsafe {
        let words = call.slice::<u32>(0, call.grid().x as usize * BLOCK_WORDS);
        (words, call.slice_mut::<u32>(1, 1))
    };
    let fold = |block: &[u32]| block.iter().fold(0, |folded, word| folded ^ word);
    sink[0] = words
        .par_chunks(BLOCK_WORDS)
        .map(fold)
        .reduce(|| 0, |a, b| a | b);
}
