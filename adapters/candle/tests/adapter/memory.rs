//! Memory is level over many replays and evictions.

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::{result, sys};
use hipgraph::EngineOptions;

use crate::fixture::{Fixture, PROMPT, STEPS, capture};

const MIB: u64 = 1 << 20;

#[derive(Debug)]
struct UsedBytes {
    /// What candle's tensors hold, exactly.
    tensors: u64,
    /// All that the driver has handed out, in pages of 2 MiB.
    device: u64,
    /// The process's resident memory.
    host: u64,
}

impl UsedBytes {
    fn measure(test: &Fixture) -> Result<Self> {
        let stream = test.graphs.device().as_cuda_device()?.cuda_stream();
        stream.synchronize()?;
        let (free, total) = stream.context().mem_get_info()?;
        // SAFETY: the context keeps its device open.
        let pool = unsafe { result::device::get_mem_pool(stream.context().cu_device()) }?;
        let mut tensors = 0u64;
        let used = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
        // SAFETY: the pool is the device's own, and this attribute is a `u64`.
        unsafe { sys::cuMemPoolGetAttribute(pool, used, (&raw mut tensors).cast()) }.result()?;

        let status = std::fs::read_to_string("/proc/self/status")?;
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let resident = resident.context("no VmRSS")?.trim_end_matches("kB");
        Ok(Self {
            tensors,
            device: (total - free) as u64,
            host: resident.trim().parse::<u64>()? * 1024,
        })
    }

    fn assert_level(&self, test: &Fixture, over: &str) -> Result<()> {
        let after = Self::measure(test)?;
        println!("over {over}: {self:?} became {after:?}");
        assert_eq!(after.tensors, self.tensors);
        assert!(after.device <= self.device + 2 * MIB);
        assert!(after.host <= self.host + 4 * MIB);
        Ok(())
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn memory_is_level_over_10_000_replays() -> Result<()> {
    let mut test = Fixture::new()?;
    test.assert_usable()?;
    let (before, start) = (UsedBytes::measure(&test)?, test.counters()?.replays);
    for _ in 0..10_000usize.div_ceil(STEPS) {
        test.assert_usable()?;
    }
    let replays = test.counters()?.replays - start;
    assert!(replays >= 10_000);
    before.assert_level(&test, &format!("{replays} replays"))
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn memory_is_level_over_200_evictions() -> Result<()> {
    let mut options = EngineOptions::default();
    options.max_entries = 2;
    let mut test = Fixture::with_options(&options)?;
    // Each of the sequence's four buckets evicts another.
    let decode = |test: &mut Fixture| -> Result<()> {
        let (graphs, decoder) = (&mut test.graphs, &mut test.decoder);
        decoder.prefill(&PROMPT)?;
        for _ in 0..STEPS {
            let bucket = decoder.write_inputs()?;
            if !graphs.engine().contains(bucket)? {
                capture(graphs, bucket, || decoder.next_token())?;
            }
            decoder.tokens.push(graphs.replay(bucket)?.to_scalar()?);
        }
        assert_eq!(decoder.tokens, test.expected);
        Ok(())
    };
    (0..2).try_for_each(|_| decode(&mut test))?;
    let (before, start) = (UsedBytes::measure(&test)?, test.counters()?.evictions);
    (0..50).try_for_each(|_| decode(&mut test))?;
    assert_eq!(test.counters()?.evictions - start, 200);
    before.assert_level(&test, "200 evictions")
}
