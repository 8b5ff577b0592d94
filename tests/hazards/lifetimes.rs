//! Memory that a graph still needs, and memory that it no longer does.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_workspace_that_is_outgrown_stays_with_its_graph_until_eviction,
        a_trim_leaves_the_temporaries_of_a_live_graph_alone,
        a_captured_upload_owns_its_bytes,
        dropping_a_graph_and_its_buffer_in_either_order_harms_no_later_call,
        a_held_output_survives_other_buckets_and_later_runs,
        the_cache_levels_off_and_clears_to_its_baseline;
];

fn a_workspace_that_is_outgrown_stays_with_its_graph_until_eviction(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, workspace) = (ops.word(5)?, ops.zeros::<u32>(256)?);
    engine.capture(1, || {
        ops.fill(&workspace, 2)?;
        ops.fold(&word, &workspace)
    })?;
    drop(workspace);
    let _larger = ops.zeros::<u32>(1024)?;
    let canaries = Canaries::new(&ops, 256)?;
    engine.replay(1)?;
    canaries.check(&ops)?;
    assert_eq!(ops.get(&word)?, [157]);
    let before = settled_bytes(device)?;
    engine.invalidate(1)?;
    assert_eq!(before - settled_bytes(device)?, 1024);
    Ok(())
}

fn a_trim_leaves_the_temporaries_of_a_live_graph_alone(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let state = ops.zeros::<u32>(256)?;
    engine.capture(0, || ops.add_via(&state, 3, 256))?;
    drop(ops.zeros::<u32>(64)?);
    assert_fails!(ops.zeros::<u8>(1 << 46), Error::OutOfMemory { .. });
    assert_eq!(
        device.memory()?.idle_bytes,
        0,
        "the failed allocation trims"
    );
    let canaries = Canaries::new(&ops, 256)?;
    engine.replay(0)?;
    canaries.check(&ops)?;
    assert_eq!(ops.get(&state)?, [3; 256]);
    Ok(())
}

fn a_captured_upload_owns_its_bytes(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    for len in [1, 1000] {
        let state = ops.zeros::<u32>(len)?;
        engine.capture(0, || {
            let mut temporary = vec![4; len];
            let uploaded = ops.buffer_from(&temporary)?;
            temporary.fill(9);
            ops.fold(&state, &uploaded)
        })?;
        for expected in [4, 128] {
            Canaries::new(&ops, len)?;
            engine.replay(0)?;
            assert_eq!(ops.get(&state)?, vec![expected; len]);
        }
    }
    Ok(())
}

fn dropping_a_graph_and_its_buffer_in_either_order_harms_no_later_call(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    for graph_first in [false, true] {
        let buffer = ops.word(0)?;
        engine.capture(0, || ops.add(&buffer, 1))?;
        let gate = Gate::close(&ops)?;
        engine.replay(0)?;
        if graph_first {
            engine.clear()?;
        }
        drop(buffer);
        engine.clear()?;
        let ticket = ops.read(&ops.plus(&ops.word(10)?, 1)?)?;
        drop(gate);
        assert_eq!(ticket.wait()?, [11]);
        assert_eq!(settled_bytes(device)?, 0);
    }
    Ok(())
}

fn a_held_output_survives_other_buckets_and_later_runs(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let input = ops.word(1)?;
    let step = |term| ops.plus(&ops.plus(&input, term)?, term);
    let (a, b) = (
        engine.capture(0, || step(10))?,
        engine.capture(1, || step(20))?,
    );
    engine.replay(0)?;
    engine.replay(1)?;
    assert_eq!((ops.get(&a)?[0], ops.get(&b)?[0]), (21, 41));

    // A captured output is where that bucket's replays write. A ticket keeps one replay's result.
    let (ticket, held) = (ops.read(&a)?, engine.run(2, || step(30))?);
    ops.write(&input, &[2])?;
    engine.replay(0)?;
    assert_eq!((ticket.wait()?[0], ops.get(&a)?[0]), (21, 22));

    let later = [engine.run(2, || step(30))?, engine.run(0, || step(40))?];
    assert_eq!((ops.get(&later[0])?[0], ops.get(&later[1])?[0]), (62, 82));
    assert_eq!((ops.get(&held)?[0], ops.get(&a)?[0]), (61, 22));
    Ok(())
}

fn the_cache_levels_off_and_clears_to_its_baseline(device: &Device) -> Outcome {
    const LIMIT_BYTES: usize = 16 << 10;
    let (engine, ops) = rig_with(device, |options| {
        (options.max_entries, options.max_bytes) = (8, Some(LIMIT_BYTES));
    })?;
    let word = ops.word(0)?;
    let serve = |key: u32| {
        // Runs of small graphs meet the entry limit, and runs of large ones the byte limit.
        let own = ops.zeros::<u32>(if key % 20 < 10 { 1 } else { 1024 })?;
        engine.capture(key, || {
            ops.add(&{ own }, 1)
                .and_then(|()| ops.add_via(&word, 1, 64))
        })?;
        engine.replay(key)
    };
    let objects = || device.faults().map_or(0, cpu::Faults::live_objects);
    let keys = scaled(5000).max(60);
    (0..20).try_for_each(serve)?;
    ops.synchronize()?;
    let free_bytes = device.memory()?.free_bytes;
    for key in 20..keys {
        serve(key)?;
        if key % 10 == 9 {
            ops.synchronize()?;
            let (stats, memory) = (engine.stats()?, device.memory()?);
            assert!(
                stats.entries <= 8 && memory.used_bytes <= 256 + LIMIT_BYTES,
                "{stats:?}"
            );
            assert!(
                memory.free_bytes + (32 << 20) > free_bytes && objects() < 150,
                "{memory:?}"
            );
        }
    }
    assert_eq!(ops.get(&word)?, [keys]);
    assert!(engine.stats_by_bucket()?.len() <= 8 + 1024);
    engine.clear()?;
    assert_eq!(settled_bytes(device)?, 256);
    drop((engine, ops, word));
    assert_eq!((settled_bytes(device)?, objects()), (0, 0));
    Ok(())
}

/// Buffers that take any memory of their size which was given up too soon.
struct Canaries(Vec<Buffer<u32>>);

impl Canaries {
    const VALUE: u32 = 0xCA7A;

    fn new(ops: &Ops, len: usize) -> Result<Self> {
        let canaries = (0..4).map(|_| ops.buffer_from(&vec![Self::VALUE; len]));
        canaries.collect::<Result<_>>().map(Self)
    }

    fn check(&self, ops: &Ops) -> Result<()> {
        for canary in &self.0 {
            assert_eq!(ops.get(canary)?, vec![Self::VALUE; canary.len()]);
        }
        Ok(())
    }
}
