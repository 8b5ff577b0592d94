//! Values that must change between replays, and state that must not.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        device_parameters_patch_nothing_and_take_no_memory,
        device_memory_stays_bounded_over_200_000_patches,
        the_first_and_last_kernel_of_a_long_graph_see_this_steps_input,
        a_frozen_scalar_is_named_and_a_parameter_crosses_the_bucket_edge,
        random_numbers_follow_the_seed_through_replays_and_eviction,
        a_step_runs_once_through_warm_up_capture_hit_eviction_and_failure,
        pad_rows_touch_neither_real_rows_nor_the_cache;
    GpusOnRequest:
        a_patch_at_full_memory_never_runs_the_old_value;
];

fn device_parameters_patch_nothing_and_take_no_memory(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, position) = (ops.word(0)?, engine.param(0u32)?);
    engine.capture(0, || {
        (0..32).try_for_each(|_| ops.fold_param(&word, &position))
    })?;
    engine.replay(0)?;
    ops.get(&word)?;
    let (before, steps) = (device.memory()?, repeats(device, 100_000));
    for step in 0..steps {
        position.set(step)?;
        engine.replay(0)?;
    }
    assert_eq!(
        ops.get(&word)?,
        [Ops::folded((0..steps).flat_map(|step| [step; 32]))]
    );
    let after = device.memory()?;
    assert!(
        after.free_bytes + GROWTH_BYTES > before.free_bytes,
        "{before:?} then {after:?}"
    );
    assert_eq!(
        (counters(&engine).patches, counters(&engine).captures),
        (0, 1)
    );
    Ok(())
}

fn device_memory_stays_bounded_over_200_000_patches(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (total, grid) = (ops.word(0)?, Patched::grid(2));
    engine.capture(0, || {
        (0..32).try_for_each(|_| ops.count_blocks(&total, Launch::patched(&grid, 1)))
    })?;
    engine.replay(0)?;
    ops.get(&total)?;
    let start_bytes = device.memory()?.free_bytes;
    let (steps, mut expected, mut growth_bytes) = (scaled(200_000 / 32).max(70), 64, 0);
    for step in 0..steps {
        grid.set(1 + step % 2)?;
        engine.replay(0)?;
        expected += 32 * (1 + step % 2);
        if step % 16 == 0 {
            ops.synchronize()?;
            growth_bytes =
                growth_bytes.max(start_bytes.saturating_sub(device.memory()?.free_bytes));
        }
    }
    assert_eq!(ops.get(&total)?, [expected]);
    let Counters {
        patches,
        renewals,
        replays,
        ..
    } = counters(&engine);
    if !is_cpu(device) {
        eprintln!("{patches} patches, {renewals} renewals, at most {growth_bytes} more bytes");
    }
    assert_eq!(
        (patches, replays),
        (32 * u64::from(steps), u64::from(steps) + 1)
    );
    assert!(growth_bytes < GROWTH_BYTES, "{growth_bytes}");
    let budget = EngineOptions::default().patch_budget as u64;
    assert_eq!(
        renewals,
        if follows_hip(device) {
            (patches - 32) / (budget + 32)
        } else {
            0
        }
    );
    Ok(())
}

fn a_patch_at_full_memory_never_runs_the_old_value(device: &Device) -> Outcome {
    if let Some(faults) = device.faults() {
        faults.set_memory_limit(32 << 20);
    }
    let (engine, ops) = rig(device)?;
    let (word, term) = (ops.word(0)?, Patched::scalar(0u32));
    engine.capture(0, || ops.affine(&word, &word, 31, &term))?;
    let replay = |value| term.set(value).and_then(|()| engine.replay(0));
    replay(0)?;
    ops.synchronize()?;

    // The CPU is filled to the last byte. A vendor's runtime is left a little for its own needs.
    let (spare_bytes, smallest) = if is_cpu(device) {
        (0, 256)
    } else {
        (8 << 20, 2 << 20)
    };
    let (mut filler, mut bytes) = (Vec::new(), 1usize << 36);
    while bytes >= smallest {
        let fits = bytes + spare_bytes <= device.memory()?.free_bytes;
        // SAFETY: nothing reads the filler.
        match fits.then(|| unsafe { ops.empty::<u8>(bytes) }) {
            Some(Ok(buffer)) => filler.push(buffer),
            Some(Err(Error::OutOfMemory { .. })) | None => bytes /= 2,
            Some(Err(error)) => return Err(error.into()),
        }
    }
    (1..=50).try_for_each(replay)?;
    let low_memory_runs = if follows_hip(device) { 50 } else { 0 };
    assert_eq!(eager_runs(&engine, EagerReason::LowMemory), low_memory_runs);
    drop(filler);
    replay(51)?;
    assert_eq!(ops.get(&word)?, [Ops::folded(0..=51)]);
    assert_eq!(counters(&engine).eager_runs(), low_memory_runs);
    Ok(())
}

fn the_first_and_last_kernel_of_a_long_graph_see_this_steps_input(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let seen = ops.zeros::<u32>(5)?;
    let word = |index| seen.view(index..=index);
    let (position, uploaded) = (engine.param(0u32)?, ops.word(0)?);
    engine.capture(0, || {
        ops.fold_param(&word(0)?, &position)?;
        ops.fold(&word(1)?, &uploaded)?;
        (0..496).try_for_each(|_| ops.fold_param(&word(2)?, &position))?;
        ops.fold(&word(3)?, &uploaded)?;
        ops.fold_param(&word(4)?, &position)
    })?;
    let steps = repeats(device, 10_000).max(3);
    for step in 1..=steps {
        position.set(step)?;
        ops.write(&uploaded, &[step])?;
        engine.replay(0)?;
    }
    let (once, middle) = (
        Ops::folded(1..=steps),
        Ops::folded((1..=steps).flat_map(|step| [step; 496])),
    );
    assert_eq!(ops.get(&seen)?, [once, once, middle, once, once]);
    assert_eq!(counters(&engine).hits, u64::from(steps));
    Ok(())
}

fn a_frozen_scalar_is_named_and_a_parameter_crosses_the_bucket_edge(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, ladder) = (ops.word(0)?, Ladder::powers_of_two(128, 256));
    engine.capture(128, || ops.add(&word, 100))?;
    assert_fails!(
        engine.check(128, || ops.add(&word, 101)),
        Error::Mismatch(found) if found.kernel == "affine" && found.argument == Some(4)
    );

    let length = engine.param(100u32)?.within(..=256)?;
    for bucket in ladder.rungs() {
        engine.capture(bucket, || ops.fold_param(&word, &length))?;
    }
    for value in 127..=130 {
        length.set(value)?;
        engine.replay(ladder.round_up(value)?)?;
    }
    assert_eq!(ops.get(&word)?, [Ops::folded(127..=130)]);
    assert_eq!(
        [128, 256].map(|bucket| stats_of(&engine, bucket).counters.replays),
        [2, 2]
    );
    assert_fails!(length.set(257), Error::OutOfRange { .. });
    assert_fails!(ladder.round_up(257), Error::OutOfRange { .. });
    Ok(())
}

fn random_numbers_follow_the_seed_through_replays_and_eviction(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (seed, state, sample) = (engine.param(0u32)?, ops.word(0)?, ops.word(0)?);
    let step = || {
        ops.affine(&state, &state, 1_664_525, 1_013_904_223)?;
        ops.copy(&sample, &state)?;
        ops.fold_param(&sample, &seed)
    };
    let tokens = scaled(100).max(6);
    let generate = |with_seed, graph: bool| -> Result<Vec<u32>> {
        seed.set(with_seed)?;
        ops.fill(&state, 0)?;
        let token = |index| {
            if graph && index % (tokens / 2) == 0 {
                engine.clear()?;
                engine.capture(0, step)?;
            }
            if graph {
                engine.replay(0)?
            } else {
                step()?
            }
            Ok(ops.get(&sample)?[0])
        };
        (0..tokens).map(token).collect()
    };
    let replayed = generate(1, true)?;
    assert!(replayed.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(replayed, generate(1, false)?);
    assert_ne!(replayed, generate(2, true)?);
    Ok(())
}

fn a_step_runs_once_through_warm_up_capture_hit_eviction_and_failure(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 1)?;
    let (counter, library) = (ops.word(0)?, Library::new(&ops));
    let mut closure_calls = 0;
    for step in 0..10 {
        if step == 3 {
            engine.capture(1, || Ok(()))?;
        }
        // After the eviction: an overflow, a warm-up, and a capture that this spoils.
        let (culprit, mut calls) = (library.clone(), 0);
        let spoil_the_capture = move |call: &ForeignCall| {
            calls += 1;
            if step == 4 && calls == 2 {
                culprit.synchronize(call);
            }
            Ok(())
        };
        engine.run(0, || {
            closure_calls += 1;
            library.add_with(&ops, (&counter, 1), spoil_the_capture, |call| call.key(()))
        })?;
    }
    assert_eq!((ops.get(&counter)?[0], closure_calls), (10, 10));
    let counters = stats_of(&engine, 0).counters;
    assert_eq!(
        (counters.captures, counters.hits, counters.evictions),
        (1, 1, 1)
    );
    assert_eq!(counters.eager[&EagerReason::CaptureFailed], 4);
    Ok(())
}

fn pad_rows_touch_neither_real_rows_nor_the_cache(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (rows, slots) = (
        engine.param_array(8, 0f32)?,
        engine.param_array(8, 0u32)?.within(..16)?,
    );
    let (cache, sum) = (ops.zeros::<f32>(16)?, ops.zeros::<f32>(1)?);
    let args: [&dyn Arg; 6] = [&cache, &sum, &rows, &slots, slots.live_count(), &8u32];
    // SAFETY: these are the kernel's types, both arrays hold 8, and every slot is in the cache.
    engine.capture(8, || unsafe {
        ops.launch(&ops.kernel("store_rows"), (1, 8), &args)
    })?;
    rows.set(&[1., 2., 3., 4., 5., f32::NAN, f32::NAN, f32::NAN])?;
    slots.set(&[0, 1, 2, 3, 4, 5, 6, 7])?;
    engine.replay(8)?;
    assert!(ops.get(&sum)?[0].is_nan());
    ops.write(&cache.view(5..8)?, &[6., 7., 8.])?;

    rows.set(&[10., 20., 30., 40., 50.])?;
    slots.set(&[8, 9, 10, 11, 12])?;
    engine.replay(8)?;
    assert_eq!(ops.get(&sum)?, [150.]);
    assert_eq!(
        ops.get(&cache)?,
        [
            1., 2., 3., 4., 5., 6., 7., 8., 10., 20., 30., 40., 50., 0., 0., 0.
        ]
    );
    Ok(())
}

/// Room for one exec's patch budget. Without renewals, 200,000 patches take 25 MiB or more on HIP.
const GROWTH_BYTES: usize = 16 << 20;
