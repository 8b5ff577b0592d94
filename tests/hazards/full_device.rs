//! A device that holds a step, and little else. Sizes are in units of which it has 100.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Cpu:
        captures_fit_in_any_order_if_the_largest_does,
        a_capture_that_does_not_fit_leaves_the_others_ready,
        run_grows_its_arena_in_any_order_and_stays_a_graph,
        run_gives_up_the_outputs_that_other_buckets_keep,
        run_gives_up_its_arena_before_a_captured_graph,
        run_evicts_a_captured_graph_last_and_not_while_frozen,
        run_evicts_a_bucket_if_either_of_its_graphs_keeps_memory,
        run_goes_eager_when_only_eager_fits,
        a_step_that_has_gone_eager_gets_memory_back_too,
        run_gets_back_what_a_cached_break_owns,
        run_lets_go_of_what_the_step_itself_has_dropped,
        any_allocation_gets_back_what_run_keeps,
        buckets_that_keep_evicting_one_another_go_eager;
];

const UNIT_WORDS: usize = 256;

/// An engine, and a word to work on.
fn small_rig(device: &Device) -> Result<(Engine<u32>, Ops, Buffer<u32>)> {
    faults(device).set_memory_limit(100 * UNIT_WORDS * size_of::<u32>());
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    Ok((engine, ops, word))
}

fn buffer(ops: &Ops, units: u32) -> Result<Buffer<u32>> {
    ops.zeros(units as usize * UNIT_WORDS)
}

/// Adds 1 to `word` through a temporary.
fn with_temporary(ops: &Ops, word: &Buffer<u32>, units: u32) -> Result<()> {
    ops.add_via(word, 1, units as usize * UNIT_WORDS)
}

const ORDERS: [[u32; 3]; 4] = [[48, 56, 96], [96, 56, 48], [56, 96, 48], [48, 96, 56]];

fn captures_fit_in_any_order_if_the_largest_does(device: &Device) -> Outcome {
    for order in ORDERS {
        let (engine, ops, word) = small_rig(device)?;
        for units in order {
            engine.capture(units, || with_temporary(&ops, &word, units))?;
            engine.replay(units)?;
        }
        engine.set_frozen(true)?;
        order
            .into_iter()
            .try_for_each(|units| engine.replay(units))?;
        assert_eq!(
            (ops.get(&word)?[0], counters(&engine).hits),
            (6, 6),
            "{order:?}"
        );
    }
    Ok(())
}

fn a_capture_that_does_not_fit_leaves_the_others_ready(device: &Device) -> Outcome {
    let (engine, ops, word) = small_rig(device)?;
    let _weights = buffer(&ops, 32)?;
    engine.capture(0, || with_temporary(&ops, &word, 48))?;
    assert_fails!(
        engine.capture(0, || with_temporary(&ops, &word, 80)),
        Error::OutOfMemory { .. }
    );
    faults(device).fail_next("allocate");
    engine.replay(0)?;
    assert_fails!(
        buffer(&ops, 1),
        Error::Driver {
            call: "allocate",
            ..
        }
    );
    assert_eq!((ops.get(&word)?[0], counters(&engine).hits), (1, 1));
    Ok(())
}

fn run_grows_its_arena_in_any_order_and_stays_a_graph(device: &Device) -> Outcome {
    for order in ORDERS {
        let (engine, ops, word) = small_rig(device)?;
        for units in order.repeat(2) {
            engine.run(units, || with_temporary(&ops, &word, units))?;
        }
        assert_eq!(
            (ops.get(&word)?[0], counters(&engine).replays),
            (6, 6),
            "{order:?}"
        );
    }
    Ok(())
}

fn run_gives_up_the_outputs_that_other_buckets_keep(device: &Device) -> Outcome {
    let ((first, ops, _), (second, other, _)) = (small_rig(device)?, small_rig(device)?);
    first.run(0, || buffer(&ops, 64))?;
    first.run(1, || buffer(&ops, 72))?;
    second.run(0, || buffer(&other, 80))?;
    let Counters {
        replays, evictions, ..
    } = counters(&first);
    assert_eq!((replays, evictions, counters(&second).replays), (2, 2, 1));
    Ok(())
}

fn run_gives_up_its_arena_before_a_captured_graph(device: &Device) -> Outcome {
    let (engine, ops, word) = small_rig(device)?;
    engine.capture(0, || with_temporary(&ops, &word, 64))?;
    engine.run(1, || buffer(&ops, 64))?;
    engine.replay(0)?;
    assert_eq!(
        (ops.get(&word)?[0], stats_of(&engine, 0).counters.evictions),
        (1, 0)
    );
    Ok(())
}

fn run_evicts_a_captured_graph_last_and_not_while_frozen(device: &Device) -> Outcome {
    let (engine, ops, word) = small_rig(device)?;
    engine.capture(0, || ops.add(&word, 1))?;
    engine.capture(1, || buffer(&ops, 64))?;
    assert_fails!(buffer(&ops, 64), Error::OutOfMemory { .. });
    engine.set_frozen(true)?;
    assert_fails!(
        engine.run(2, || buffer(&ops, 64)),
        Error::OutOfMemory { .. }
    );
    engine.set_frozen(false)?;
    engine.run(2, || buffer(&ops, 64))?;
    assert!(engine.contains(0)? && !engine.contains(1)?);
    Ok(())
}

fn run_evicts_a_bucket_if_either_of_its_graphs_keeps_memory(device: &Device) -> Outcome {
    let (engine, ops, _) = small_rig(device)?;
    let captured = engine.capture(0, || buffer(&ops, 40))?;
    // The captured output is still held, so this makes a second graph.
    let _held = engine.run(0, || buffer(&ops, 40))?;
    drop(captured);
    engine.run(1, || buffer(&ops, 48))?;
    assert_eq!(stats_of(&engine, 0).counters.evictions, 1);
    Ok(())
}

fn run_goes_eager_when_only_eager_fits(device: &Device) -> Outcome {
    let (engine, ops, word) = small_rig(device)?;
    let bytes = vec![3u32; 64 * UNIT_WORDS];
    for _ in 0..8 {
        // A graph would need its temporary, its output and its copy of the bytes all at once.
        let output = engine.run(0, || {
            with_temporary(&ops, &word, 64).and_then(|()| ops.buffer_from(&bytes))
        })?;
        assert_eq!(ops.get(&output)?, bytes);
    }
    assert_eq!(
        (
            ops.get(&word)?[0],
            eager_runs(&engine, EagerReason::LowMemory)
        ),
        (8, 8)
    );
    Ok(())
}

fn a_step_that_has_gone_eager_gets_memory_back_too(device: &Device) -> Outcome {
    let (engine, ops, word) = small_rig(device)?;
    for bucket in [0, 1] {
        engine.run(0, || buffer(&ops, 64))?;
        engine.run(bucket, || {
            ops.synchronize()
                .and_then(|()| with_temporary(&ops, &word, 72))
        })?;
    }
    assert_eq!(ops.get(&word)?, [2]);
    Ok(())
}

fn run_gets_back_what_a_cached_break_owns(device: &Device) -> Outcome {
    let (engine, ops, word) = small_rig(device)?;
    for bucket in (0..3).cycle().take(30) {
        engine.run(bucket, || {
            let (own, inner, word) = (buffer(&ops, 64 + 8 * bucket)?, ops.clone(), word.clone());
            ops.eager(move |_| inner.add(&own, 1).and_then(|()| inner.add(&word, 1)))
        })?;
    }
    assert_eq!(ops.get(&word)?, [30]);
    Ok(())
}

fn run_lets_go_of_what_the_step_itself_has_dropped(device: &Device) -> Outcome {
    let (engine, ops, word) = small_rig(device)?;
    let input = engine.run(0, || buffer(&ops, 64))?;
    engine.run(1, || {
        ops.add(&{ input }, 1)?;
        with_temporary(&ops, &word, 72)
    })?;
    engine.run(2, || {
        ops.address(&buffer(&ops, 64)?)?;
        with_temporary(&ops, &word, 72)?;
        ops.zeros_unpooled::<u32>(80 * UNIT_WORDS).map(drop)
    })?;
    assert_eq!(ops.get(&word)?, [2]);
    Ok(())
}

fn any_allocation_gets_back_what_run_keeps(device: &Device) -> Outcome {
    let (engine, ops, word) = small_rig(device)?;
    engine.run(0, || with_temporary(&ops, &word, 64))?;
    assert_fails!(buffer(&ops, 200), Error::OutOfMemory { .. });
    assert!(
        engine.contains(0)?,
        "nothing is given up for what can never fit"
    );
    buffer(&ops, 80)?;
    assert_fails!(engine.replay(0), Error::NotCaptured);
    Ok(())
}

fn buckets_that_keep_evicting_one_another_go_eager(device: &Device) -> Outcome {
    let (engine, ops, _) = small_rig(device)?;
    (0..200).try_for_each(|step| engine.run(step % 2, || buffer(&ops, 64)).map(drop))?;
    assert!(counters(&engine).captures < 30, "{:?}", counters(&engine));
    Ok(())
}
