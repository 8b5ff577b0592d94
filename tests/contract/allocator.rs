//! The pool as a framework's allocator, and the memory of a framework's graphs.

use crate::common::*;
use crate::framework::{PAGE, for_each_style, on_the_pool};

pub const CASES: &[Case] = cases![
    Everywhere:
        memory_taken_by_address_is_aligned_counted_and_reused,
        freeing_what_is_not_a_live_allocation_is_an_error,
        allocating_by_address_is_refused_under_capture_and_makes_run_eager,
        a_frameworks_temporaries_are_reused_within_a_step,
        buckets_share_a_frameworks_scratch_and_eviction_returns_it,
        thirty_two_buckets_need_little_more_scratch_than_the_largest,
        a_graph_whose_memory_was_freed_is_not_built_again,
        a_frameworks_output_is_never_another_buckets_scratch,
        memory_that_a_graph_names_is_not_reused_until_eviction,
        a_free_on_another_thread_during_a_capture_is_noticed,
        the_byte_limit_counts_a_frameworks_outputs_and_not_its_weights,
        a_frameworks_memory_is_level_over_replays_and_evictions;
    Cpu:
        a_free_may_set_off_the_drop_of_other_outputs,
        memory_freed_on_another_stream_waits_for_that_stream,
        a_full_device_fails_a_frameworks_capture_and_not_the_engine,
        a_frameworks_step_that_fits_only_eagerly_runs_eagerly;
];

fn memory_taken_by_address_is_aligned_counted_and_reused(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let (first, empty) = (stream.allocate(1000)?, stream.allocate(0)?);
    assert_eq!(
        (first as usize % 256, settled_bytes(device)?),
        (0, 1024 + 256)
    );
    // SAFETY: nothing has used them.
    unsafe { stream.free(first).and(stream.free(empty)) }?;
    assert_eq!(stream.allocate(1000)?, first);
    assert_fails!(stream.allocate(usize::MAX), Error::OutOfMemory { .. });
    Ok(())
}

fn freeing_what_is_not_a_live_allocation_is_an_error(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let (address, buffer) = (stream.allocate(16)?, stream.zeros::<u32>(1)?);
    // SAFETY: nothing uses the one allocation that is freed.
    let free = |address| unsafe { stream.free(address) };
    assert_fails!(
        free(address.wrapping_byte_add(4)),
        Error::InvalidArgument(_)
    );
    assert_fails!(
        free(stream.address(&buffer)?.cast()),
        Error::InvalidArgument(_)
    );
    free(std::ptr::null_mut())?;
    free(address)?;
    assert_fails!(free(address), Error::InvalidArgument(_));
    Ok(())
}

fn allocating_by_address_is_refused_under_capture_and_makes_run_eager(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    let step = || it.advance(&state, &weight, 0);
    assert_fails!(engine.capture(0, step), Error::InsideStep { cure, .. } if cure.contains("capture_framework"));
    (0..2).try_for_each(|_| engine.run(0, step))?;
    assert_eq!(state.get()?, [Ops::folded([3, 3])]);
    assert_eq!(eager_runs(&engine, EagerReason::HostAction), 2);

    let frees = || {
        it.combine_into(&state, (&state, 1), &weight, 0)
            .map(|()| drop(weight))
    };
    assert_fails!(engine.capture(0, frees), Error::Spoiled { .. });
    Ok(())
}

/// `state = state * 31 + 3 * weight`, by way of the last word of a temporary of `bytes`.
fn advance_via(it: &Framework, [state, weight]: [&Tensor; 2], bytes: usize) -> Result<()> {
    let large = it.empty(bytes / 4)?;
    let last = it.view(large.address + bytes - 4, 1);
    it.combine_into(&last, (weight, 0), weight, 0)?;
    it.advance(state, &last, 0)
}

fn a_frameworks_temporaries_are_reused_within_a_step(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        engine.wrap(0, || {
            (0..20).try_for_each(|_| advance_via(&it, [&state, &weight], PAGE))
        })?;
        engine.replay(0)?;
        assert_eq!(state.get()?, [Ops::folded([3; 20])]);
        assert!((PAGE..=2 * PAGE).contains(&engine.stats()?.scratch_bytes));
        Ok(())
    })
}

fn buckets_share_a_frameworks_scratch_and_eviction_returns_it(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        let before = settled_bytes(device)?;
        for pages in [2, 8, 4] {
            engine.wrap(pages, || {
                advance_via(&it, [&state, &weight], pages as usize * PAGE)
            })?;
        }
        let pages_held = || settled_bytes(device).map(|bytes| (bytes - before).div_ceil(PAGE));
        // The small temporaries take one more.
        assert_eq!(pages_held()?, 8 + 1);
        [2, 4, 8].into_iter().try_for_each(|it| engine.replay(it))?;
        engine.invalidate(8)?;
        assert_eq!(pages_held()?, 4 + 1);
        engine.replay(4)?;
        assert_eq!(state.get()?, [Ops::folded([3; 4])]);
        engine.clear()?;
        assert_eq!(pages_held()?, 0);
        Ok(())
    })
}

/// By the driver's own count, outputs and graphs included.
fn thirty_two_buckets_need_little_more_scratch_than_the_largest(device: &Device) -> Outcome {
    // On HIP 6.4 each exec takes 1 MiB, which is not scratch.
    const UNIT: usize = 4 << 20;
    for_each_style(device, |engine, it| {
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        let free_after = |buckets: std::ops::RangeInclusive<u32>| {
            for bucket in buckets.flat_map(|bucket| [bucket; 4]) {
                engine.step(bucket, || {
                    advance_via(&it, [&state, &weight], bucket as usize * UNIT)?;
                    (it.style.uses_the_pool().then(|| it.sum(&state, &state, 0))).transpose()
                })?;
            }
            if !it.style.uses_the_pool() {
                // Only this makes the driver's pool let go of what the warm-ups took.
                it.library.wait(it.ops.as_raw())?;
            }
            device.trim()?;
            device.memory().map(|it| it.free_bytes as f64)
        };
        // Whatever the driver sets up once is not scratch.
        free_after(1..=1)?;
        engine.clear()?;
        let before = free_after(std::ops::RangeInclusive::new(1, 0))?;
        let all = before - free_after(1..=32)?;
        assert_eq!(
            (engine.stats()?.entries, counters(&engine).replays),
            (32, 99)
        );
        engine.clear()?;
        let ratio = all / (32 * UNIT) as f64;
        println!(
            "{:?}: 32 buckets take {ratio:.2} times the largest",
            it.style
        );
        assert!((0.9..=1.5).contains(&ratio));
        assert_eq!(state.get()?, [Ops::folded([3; 132])]);
        Ok(())
    })
}

fn a_graph_whose_memory_was_freed_is_not_built_again(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let style = if is_cpu(device) {
        Style::Pool
    } else {
        Style::PoolAndRawLaunches
    };
    let old = Framework::new(&ops, style)?;
    let (small, other) = (old.tensor(&[1])?, ops.word(1)?);
    engine.wrap(0, || {
        old.advance(&small, &small, 0)?;
        ops.add_via(&small.buffer()?, 1, 1)
    })?;
    drop((old, small));
    device.trim()?;
    // The arena grows, and so moves.
    engine.wrap(1, || ops.add_via(&other, 1, 1024))?;
    let stale = stats_of(&engine, 0).counters;
    assert_eq!((stale.captures, stale.patches), (1, 0));
    assert_fails!(engine.replay(0), Error::MemoryFreed(_));
    Ok(())
}

fn a_frameworks_output_is_never_another_buckets_scratch(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    engine.wrap(0, || it.advance(&state, &weight, 0))?;
    let output = engine.wrap(1, || it.sum(&weight, &weight, 40))?;
    engine.wrap(2, || it.advance(&state, &weight, 0))?;
    [1, 0, 2]
        .into_iter()
        .try_for_each(|bucket| engine.replay(bucket))?;
    assert_eq!(output.get()?, [42]);
    Ok(())
}

fn memory_that_a_graph_names_is_not_reused_until_eviction(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1; 256])?);
    engine.wrap(0, || it.combine_into(&state, (&state, 1), &weight, 0))?;
    let (address, held) = (weight.address, settled_bytes(device)?);
    drop(weight);
    assert_ne!(it.empty(256)?.address, address);
    assert_eq!(
        (settled_bytes(device)?, engine.stats()?.evictable_bytes),
        (held, 1024)
    );
    engine.invalidate(0)?;
    assert_eq!(settled_bytes(device)?, held - 1024);
    Ok(())
}

fn a_free_on_another_thread_during_a_capture_is_noticed(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    let outcome = engine.wrap(0, || {
        it.combine_into(&state, (&state, 1), &weight, 0)?;
        std::thread::spawn(|| drop(weight)).join().unwrap();
        it.advance(&state, &state, 0)
    });
    assert_fails!(outcome, Error::Uncapturable { cause, .. } if cause.contains("argument 1"));
    assert_eq!(settled_bytes(device)?, 256);
    Ok(())
}

fn the_byte_limit_counts_a_frameworks_outputs_and_not_its_weights(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_bytes = Some(1000))?;
    let it = Framework::new(&ops, Style::Pool)?;
    let weight = it.tensor(&[1; 1024])?;
    engine.wrap(0, || ops.add(&weight.buffer()?, 1))?;
    assert_eq!(engine.stats()?.evictable_bytes, 0);
    assert_fails!(
        engine.wrap(1, || it.sum(&weight, &weight, 0)),
        Error::OverBudget { bytes: PAGE, .. }
    );
    engine.replay(0)?;
    assert_eq!(weight.get()?, [2; 1024]);
    Ok(())
}

fn a_frameworks_memory_is_level_over_replays_and_evictions(device: &Device) -> Outcome {
    for &style in Style::all(&Ops::new(device)?) {
        let (engine, ops) = rig_with(device, |options| options.max_entries = 1)?;
        let it = Framework::new(&ops, style)?;
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        let step = || {
            let large = it.empty(1 << 18)?;
            it.combine_into(&large, (&weight, 1), &weight, 0)?;
            it.combine_into(&state, (&state, 1), &large, 0)
        };
        let free_after = |rounds: u32| {
            for round in 0..rounds {
                engine.wrap(round % 2, step)?;
                (0..50).try_for_each(|_| {
                    (engine.step(round % 2, step)).and_then(|_| ops.synchronize())
                })?;
            }
            device.trim().and_then(|()| device.memory())
        };
        let rounds = 2 * scaled(100);
        let (early, late) = (free_after(4)?, free_after(rounds)?);
        let Counters {
            replays, evictions, ..
        } = counters(&engine);
        let steps = 50 * (4 + rounds);
        assert_eq!((state.get()?[0], replays), (2 * steps, u64::from(steps)));
        assert_eq!(evictions, u64::from(3 + rounds));
        println!("{style:?}: {early:?}, then {late:?}");
        assert_eq!(late.used_bytes, early.used_bytes, "{style:?}");
        // HIP 6.4 takes and returns one block of 2 MiB by turns. A leak here would be 1 MiB each time.
        assert!(
            late.free_bytes + (2 << 20) >= early.free_bytes,
            "{style:?}: {early:?}, then {late:?}"
        );
    }
    Ok(())
}

fn a_free_may_set_off_the_drop_of_other_outputs(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let stream: &Stream = &it.ops;
    // A `Tensor` has a clone of the stream, whose own drop would get there first.
    let make = || stream.allocate(PAGE).map(|address| address as usize);
    let addresses = Result::<Vec<_>>::from_iter((0..80).map(|_| engine.wrap(0, make)))?;
    engine.wrap(0, || it.empty(1))?;
    it.ops.synchronize()?;
    let gate = Gate::close(&it.ops)?;
    engine.clear()?;
    drop(gate);
    // Retired resources are dropped in batches, so one of these frees also drops the graph's output.
    for address in addresses {
        // SAFETY: no work uses it.
        unsafe { stream.free(*address as *mut _) }?;
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(settled_bytes(device)?, 0);
    Ok(())
}

fn memory_freed_on_another_stream_waits_for_that_stream(device: &Device) -> Outcome {
    let (ops, other) = (Ops::new(device)?, Ops::new(device)?);
    let address = ops.allocate(4)?;
    let gate = Gate::close(&other)?;
    // SAFETY: no work uses it.
    unsafe { other.free(address) }?;
    assert_ne!(ops.allocate(4)?, address);
    drop(gate);
    other.synchronize().and(ops.synchronize())?;
    assert_eq!(ops.allocate(4)?, address);
    Ok(())
}

fn a_full_device_fails_a_frameworks_capture_and_not_the_engine(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    faults(device).set_memory_limit(1 << 20);
    assert_fails!(
        engine.wrap(0, || it.empty(1 << 20)),
        Error::OutOfMemory { .. }
    );
    engine.wrap(0, || it.advance(&state, &weight, 0))?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [3]);
    Ok(())
}

fn a_frameworks_step_that_fits_only_eagerly_runs_eagerly(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    faults(device).set_memory_limit(1 << 20);
    let step = || {
        it.advance(&state, &weight, 0)?;
        [160 << 10, 128 << 10]
            .into_iter()
            .try_for_each(|len| it.empty(len).map(drop))
    };
    (0..6).try_for_each(|_| engine.step(0, step).map(drop))?;
    assert_eq!(state.get()?, [Ops::folded([3; 6])]);
    assert_eq!(eager_runs(&engine, EagerReason::LowMemory), 5);
    Ok(())
}
