//! Which buckets get a graph: ladders, limits, fallbacks and switches.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        buckets_captured_ahead_of_time_serve_every_shape,
        the_entry_limit_evicts_the_graph_used_longest_ago,
        the_byte_limit_counts_only_what_eviction_would_free,
        a_graph_over_the_byte_limit_is_refused_or_run_eagerly,
        eviction_waits_for_nothing_and_frees_after_the_last_replay,
        a_cycle_longer_than_the_cache_overflows_to_eager,
        a_cycle_larger_than_the_byte_limit_overflows_to_eager,
        a_bucket_whose_structure_keeps_changing_goes_eager_and_recovers,
        a_bucket_that_keeps_patching_many_nodes_goes_eager_on_hip,
        a_frozen_engine_patches_but_neither_captures_nor_evicts,
        plan_follows_the_cache_and_changes_nothing,
        with_graphs_off_every_call_keeps_its_meaning,
        keep_faster_times_real_steps_both_ways_and_keeps_the_winner;
    Cpu:
        ladders_round_up_and_refuse_a_size_past_the_top;
];

fn ladders_round_up_and_refuse_a_size_past_the_top(_: &Device) -> Outcome {
    let ladders = [
        (Ladder::exact(3), vec![1, 2, 3]),
        (Ladder::powers_of_two(3, 20), vec![4, 8, 16, 20]),
        (Ladder::steps(8, 20), vec![8, 16, 20]),
        (Ladder::list([9, 0, 2, 9]), vec![2, 9]),
        (Ladder::list([]), vec![]),
    ];
    for (ladder, rungs) in ladders {
        assert_eq!(ladder.rungs().collect::<Vec<_>>(), rungs);
        for size in 0..25 {
            let lowest = rungs.iter().copied().find(|rung| *rung >= size);
            assert_eq!(ladder.round_up(size).ok(), lowest, "{ladder:?} at {size}");
        }
    }
    assert_eq!(
        Ladder::steps(1 << 31, u32::MAX).rungs().collect::<Vec<_>>(),
        [1 << 31, u32::MAX]
    );
    Ok(())
}

fn buckets_captured_ahead_of_time_serve_every_shape(device: &Device) -> Outcome {
    let ladders = Ladders {
        batch: Ladder::powers_of_two(1, 4),
        context: Ladder::steps(16, 32),
    };
    let ops = Ops::new(device)?;
    let (engine, word) = (
        Engine::with_options(&ops, &EngineOptions::default())?,
        ops.word(0)?,
    );
    for bucket in ladders.buckets() {
        engine.capture(bucket, || {
            ops.fill(&word, 100 * bucket.batch + bucket.context)
        })?;
    }
    engine.set_frozen(true)?;
    engine.replay(ladders.round_up(Bucket {
        batch: 3,
        context: 17,
    })?)?;
    assert_eq!((ops.get(&word)?[0], engine.stats()?.entries), (432, 6));
    assert_fails!(
        ladders.round_up(Bucket {
            batch: 1,
            context: 33
        }),
        Error::OutOfRange { .. }
    );
    Ok(())
}

fn the_entry_limit_evicts_the_graph_used_longest_ago(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 2)?;
    let word = ops.word(0)?;
    let capture = |bucket| engine.capture(bucket, || ops.add(&word, 1));
    capture(0)?;
    capture(1)?;
    engine.replay(0)?;
    capture(2)?;
    assert!(engine.contains(0)? && engine.contains(2)?);
    assert_fails!(engine.replay(1), Error::NotCaptured);
    assert_eq!(stats_of(&engine, 1).counters.evictions, 1);
    assert_fails!(
        rig_with(device, |options| options.max_entries = 0),
        Error::InvalidArgument(_)
    );
    Ok(())
}

fn the_byte_limit_counts_only_what_eviction_would_free(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_bytes = Some(10_000))?;
    let weights = ops.zeros::<u32>(4096)?;
    for bucket in 0..4 {
        let own = ops.zeros::<u32>(1024)?;
        engine.capture(bucket, || ops.fold(&{ own }, &weights))?;
    }
    let stats = engine.stats()?;
    assert_eq!(
        (
            stats.entries,
            stats.evictable_bytes,
            stats.counters.evictions
        ),
        (2, 8192, 2)
    );
    assert_eq!(stats_of(&engine, 3).pinned_bytes, 16_384 + 4096);
    assert_eq!(settled_bytes(device)?, 16_384 + 8192);
    Ok(())
}

fn a_graph_over_the_byte_limit_is_refused_or_run_eagerly(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_bytes = Some(1000))?;
    let word = ops.word(0)?;
    let step = || ops.add_via(&word, 1, 1024);
    assert_fails!(
        engine.capture(0, step),
        Error::OverBudget {
            bytes: 4096,
            limit_bytes: 1000,
            ..
        }
    );
    (0..8).try_for_each(|_| engine.run(0, step))?;
    assert_eq!(
        (
            ops.get(&word)?[0],
            eager_runs(&engine, EagerReason::OverBudget)
        ),
        (8, 8)
    );
    Ok(())
}

fn eviction_waits_for_nothing_and_frees_after_the_last_replay(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 1)?;
    let (word, input) = (ops.word(0)?, ops.word(6)?);
    engine.capture(0, || ops.fold(&word, &{ input }))?;
    let gate = Gate::close(&ops)?;
    engine.replay(0)?;
    engine.capture(1, || ops.add(&word, 1))?;
    gate.assert(device.memory()?.used_bytes == 512);
    drop(gate);
    assert_eq!(ops.get(&word)?, [6]);
    assert_eq!(device.memory()?.used_bytes, 256);
    Ok(())
}

fn a_cycle_longer_than_the_cache_overflows_to_eager(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 3)?;
    let word = ops.word(0)?;
    let laps = |buckets: u32, laps| {
        (0..buckets * laps).try_for_each(|step| engine.run(step % buckets, || ops.add(&word, 1)))
    };
    laps(5, 6)?;
    assert_eq!(
        (counters(&engine).captures, counters(&engine).hits),
        (5, 15)
    );
    assert_eq!(eager_runs(&engine, EagerReason::Overflow), 10);

    // Once the workload moves on, the buckets that overflowed get their graphs.
    laps(2, 3)?;
    assert_eq!(
        (engine.plan(0)?, engine.plan(1)?),
        (Plan::Replay, Plan::Replay)
    );
    assert_eq!(ops.get(&word)?, [36]);
    Ok(())
}

fn a_cycle_larger_than_the_byte_limit_overflows_to_eager(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_bytes = Some(10_000))?;
    let input = ops.zeros::<u32>(1024)?;
    let lap = || (0..6).try_for_each(|bucket| engine.run(bucket, || ops.plus(&input, 1)).map(drop));
    lap()?;
    lap()?;
    let captures = counters(&engine).captures;
    (0..3).try_for_each(|_| lap())?;
    assert_eq!(counters(&engine).captures, captures);
    assert!(counters(&engine).hits > 0 && eager_runs(&engine, EagerReason::Overflow) > 0);
    Ok(())
}

fn a_bucket_whose_structure_keeps_changing_goes_eager_and_recovers(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    let run = |launches| engine.run(0, || (0..launches).try_for_each(|_| ops.add(&word, 1)));
    (0..60).try_for_each(|step| run(1 + step % 2))?;
    let stats = stats_of(&engine, 0);
    assert!(stats.counters.captures < 10 && stats.counters.eager[&EagerReason::Unstable] > 50);
    assert!(stats.last_change.unwrap().detail.contains("launches"));
    (0..70).try_for_each(|_| run(1))?;
    assert_eq!((engine.plan(0)?, ops.get(&word)?[0]), (Plan::Replay, 160));
    Ok(())
}

fn a_bucket_that_keeps_patching_many_nodes_goes_eager_on_hip(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    for term in 0..10 {
        engine.run(0, || (0..20).try_for_each(|_| ops.add(&word, term)))?;
    }
    assert_eq!(ops.get(&word)?, [900]);
    assert_eq!(
        eager_runs(&engine, EagerReason::ManyPatches) > 0,
        follows_hip(device)
    );
    assert_eq!(stats_of(&engine, 0).last_change.unwrap().argument, Some(4));
    Ok(())
}

fn a_frozen_engine_patches_but_neither_captures_nor_evicts(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 1)?;
    let word = ops.word(0)?;
    engine.run(0, || ops.add(&word, 1))?;
    engine.set_frozen(true)?;
    assert_fails!(engine.capture(1, || Ok(())), Error::Frozen);
    engine.run(1, || ops.add(&word, 10))?;
    engine.run(0, || ops.add_via(&word, 100, 1))?;
    engine.run(0, || ops.add(&word, 1000))?;
    assert_eq!((counters(&engine).captures, counters(&engine).hits), (1, 1));
    assert_eq!(
        (eager_runs(&engine, EagerReason::Frozen), ops.get(&word)?[0]),
        (2, 1111)
    );
    engine.set_frozen(false)?;
    assert_eq!(engine.plan(2)?, Plan::Capture);
    Ok(())
}

fn plan_follows_the_cache_and_changes_nothing(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    assert_eq!(engine.plan(0)?, Plan::Capture);
    assert!(engine.stats_by_bucket()?.is_empty());
    (0..3).try_for_each(|bucket| engine.run(bucket, || ops.add(&word, 1)))?;
    assert!(engine.invalidate(0)? && !engine.invalidate(0)?);
    assert_eq!(
        (engine.plan(0)?, engine.plan(1)?),
        (Plan::Capture, Plan::Replay)
    );
    engine.clear()?;
    assert_eq!(
        (engine.plan(1)?, engine.stats()?.entries),
        (Plan::Capture, 0)
    );
    Ok(())
}

fn with_graphs_off_every_call_keeps_its_meaning(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, term) = (ops.word(0)?, Patched::scalar(1u32));
    engine.capture(0, || ops.add(&word, &term))?;
    engine.set_enabled(false)?;
    engine.capture(1, || ops.add_via(&word, 10, 1))?;
    term.set(2)?;
    engine.replay(0)?;
    engine.replay(1)?;
    engine.run(2, || ops.add(&word, 100))?;
    assert_eq!(engine.plan(0)?, Plan::Eager(EagerReason::Disabled));
    assert_eq!(
        (
            counters(&engine).replays,
            eager_runs(&engine, EagerReason::Disabled)
        ),
        (0, 3)
    );
    engine.set_enabled(true)?;
    engine.replay(0)?;
    engine.replay(1)?;
    assert_eq!((counters(&engine).replays, ops.get(&word)?[0]), (2, 124));
    Ok(())
}

fn keep_faster_times_real_steps_both_ways_and_keeps_the_winner(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.keep_faster = true)?;
    let word = ops.word(0)?;
    (0..20).try_for_each(|_| engine.run(0, || ops.add(&word, 1)))?;
    let stats = stats_of(&engine, 0);
    let (graph, eager) = (stats.graph_time.unwrap(), stats.eager_time.unwrap());
    let eager_won = eager.completion < graph.completion;
    assert_eq!(
        engine.plan(0)?,
        if eager_won {
            Plan::Eager(EagerReason::Slower)
        } else {
            Plan::Replay
        }
    );
    assert_eq!(
        (eager_runs(&engine, EagerReason::Timing), ops.get(&word)?[0]),
        (7, 20)
    );
    Ok(())
}
