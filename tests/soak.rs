//! A million replays and 5,000 captures under a small budget: memory levels off, and returns to
//! where it stood after one warm-up cycle. On a GPU, ask for it with `--include-ignored`. The CPU
//! runs a twentieth of it by default.

mod common;

use common::*;

#[global_allocator]
static HEAP: heap::Counting = heap::Counting;

const CYCLES: u32 = 10;
const BUCKETS: u32 = 24;

fn main() -> std::process::ExitCode {
    harness::run(&[cases![GpusOnRequest: memory_levels_off_and_returns_to_its_baseline]])
}

fn memory_levels_off_and_returns_to_its_baseline(device: &Device) -> Outcome {
    if let Some(faults) = device.faults() {
        // Poisoned memory is never given back.
        faults.poison_freed_memory(false);
    }
    let (engine, ops) = rig_with(device, |options| {
        (options.max_entries, options.max_bytes) = (8, Some(1 << 20));
    })?;
    let (word, position) = (ops.word(0)?, engine.param(0u32)?);
    let (table, term) = (engine.param_array(256, 0u32)?, Patched::scalar(0u32));
    let (captures, replays) = (repeats(device, 5000 / CYCLES).max(BUCKETS), 200);
    let (mut step, mut expected) = (0u32, 0u32);

    let mut cycle = || -> Outcome {
        for capture in 0..captures {
            let bucket = capture % BUCKETS;
            let own = ops.zeros::<u32>(4096 << (bucket % 6))?.view(..1)?;
            engine.capture(bucket, || {
                ops.copy(&own, &word)?;
                ops.fold_param(&own, &position)?;
                ops.fold_array(&own, &table)?;
                ops.add_via(&own, 1, 1024 * (1 + bucket as usize))?;
                ops.affine(&word, &{ own }, 1, &term)
            })?;
            // A CPU stream's queue grows to its longest backlog, so the warm-up must have that too.
            let gate = (is_cpu(device) && step == 0)
                .then(|| Gate::close(&ops))
                .transpose()?;
            for _ in 0..replays {
                position.set(step)?;
                table.set(&[step / 2])?;
                term.set(step / 8)?;
                engine.replay(bucket)?;
                expected = Ops::folded([expected, step, step / 2]).wrapping_add(1 + step / 8);
                step += 1;
            }
            drop(gate);
            assert_eq!(ops.get(&word)?, [expected]);
        }
        Ok(())
    };
    let emptied = || {
        engine.clear()?;
        device.trim()?;
        Usage::now(device)
    };

    cycle()?;
    let baseline = emptied()?.print("after warm-up");
    let mut first = None;
    for number in 1..=CYCLES {
        cycle()?;
        let usage = Usage::now(device)?.print(&format!("cycle {number}"));
        usage.assert_near(*first.get_or_insert(usage), 2 << 20);
    }
    emptied()?
        .print("after clear and trim")
        .assert_near(baseline, 0);

    let counters = counters(&engine);
    println!("{counters:?}");
    assert_eq!(
        (counters.replays, counters.eager_runs()),
        (u64::from(step), 0)
    );
    assert!(counters.evictions > counters.captures / 2);
    Ok(())
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    /// What Rust code holds on the host. On the CPU that includes the device's memory.
    heap_bytes: usize,
    /// The whole process, with the driver's own host memory.
    resident_bytes: usize,
    /// Buffers, graphs and the idle pool.
    pool_bytes: usize,
    /// All that is in use on the device, as its driver sees it.
    device_bytes: usize,
}

impl Usage {
    fn now(device: &Device) -> Outcome<Self> {
        let memory = device.memory()?;
        let status = std::fs::read_to_string("/proc/self/status")?;
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let kibibytes: usize = resident
            .ok_or("no VmRSS")?
            .trim_end_matches("kB")
            .trim()
            .parse()?;
        Ok(Self {
            heap_bytes: heap::live_bytes(),
            resident_bytes: kibibytes << 10,
            pool_bytes: memory.used_bytes + memory.idle_bytes,
            device_bytes: memory.total_bytes - memory.free_bytes,
        })
    }

    fn print(self, when: &str) -> Self {
        let [heap, resident, pool, device] = [
            self.heap_bytes,
            self.resident_bytes,
            self.pool_bytes,
            self.device_bytes,
        ]
        .map(|bytes| bytes >> 10);
        println!("{when:>20}: heap {heap}, resident {resident}, pool {pool}, device {device} KiB");
        self
    }

    /// The pool may have grown by `slack_bytes`. Allocators and drivers work in larger units.
    fn assert_near(self, earlier: Self, slack_bytes: usize) {
        assert!(
            self.pool_bytes <= earlier.pool_bytes + slack_bytes
                && self.heap_bytes <= earlier.heap_bytes + slack_bytes + (64 << 10)
                && self.device_bytes <= earlier.device_bytes + slack_bytes + (8 << 20)
                && self.resident_bytes <= earlier.resident_bytes + slack_bytes + (32 << 20),
            "memory grew from {earlier:?} to {self:?}"
        );
    }
}
