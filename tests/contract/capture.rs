//! `capture` and `replay`, and the memory of a captured step.

use std::thread;
use std::time::Duration;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        capturing_runs_nothing_and_each_replay_equals_an_eager_step,
        an_empty_step_replays_and_an_unknown_bucket_does_not,
        a_captured_output_is_zero_at_first_and_written_by_every_replay,
        a_failed_step_keeps_the_older_graph,
        a_buffer_of_a_discarded_step_has_no_memory,
        a_recording_belongs_to_its_thread,
        steps_do_not_nest,
        a_buffer_behind_a_pointer_table_is_pinned_once_declared,
        temporaries_share_bytes_only_when_their_lifetimes_are_apart,
        graphs_share_one_arena_in_any_order_of_capture,
        a_reserved_arena_spares_graphs_the_move,
        a_replay_does_not_touch_the_heap;
];

fn capturing_runs_nothing_and_each_replay_equals_an_eager_step(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let step = |state: &Buffer<u32>| {
        let doubled = ops.buffer_from(&[5; 70])?;
        ops.fold(&doubled, state)?;
        ops.fold(state, &ops.plus(&doubled, 3)?)
    };
    let (graph, eager) = (ops.buffer_from(&[1; 70])?, ops.buffer_from(&[1; 70])?);
    engine.capture(0, || step(&graph))?;
    assert_eq!(ops.get(&graph)?, [1; 70]);
    for _ in 0..3 {
        engine.replay(0)?;
        step(&eager)?;
        assert_eq!(ops.get(&graph)?, ops.get(&eager)?);
    }
    assert_eq!(counters(&engine).hits, 3);
    Ok(())
}

fn an_empty_step_replays_and_an_unknown_bucket_does_not(device: &Device) -> Outcome {
    let engine = Engine::<String>::new(device)?;
    engine.capture("empty".into(), || Ok(()))?;
    engine.replay("empty".into())?;
    assert_fails!(engine.replay("other".into()), Error::NotCaptured);
    Ok(())
}

fn a_captured_output_is_zero_at_first_and_written_by_every_replay(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let input = ops.word(1)?;
    drop((ops.word(9)?, ops.word(9)?));
    let outputs = engine.capture(0, || {
        let (addressed, unpooled) = (ops.plus(&input, 2)?, ops.zeros_unpooled(1)?);
        ops.keep(&addressed)?;
        ops.affine(&unpooled, &input, 1, 3)?;
        Ok([ops.plus(&input, 1)?, addressed, unpooled])
    })?;
    let read = || {
        outputs
            .iter()
            .map(|output| Ok(ops.get(output)?[0]))
            .collect::<Result<Vec<_>>>()
    };
    assert_eq!(read()?, [0, 0, 0]);
    for value in [10, 20] {
        ops.write(&input, &[value])?;
        engine.replay(0)?;
        assert_eq!(read()?, [value + 1, value + 2, value + 3]);
    }
    Ok(())
}

fn a_failed_step_keeps_the_older_graph(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    engine.capture(0, || ops.add(&word, 1))?;
    let then = |end: &dyn Fn() -> Result<()>| {
        engine.capture(0, || ops.add(&word, 100).and_then(|()| end()))
    };
    assert_fails!(then(&|| Err(Error::other("mine"))), Error::Other(_));
    assert_fails!(
        then(&|| ops.count_blocks(&word, (0, 0)).or(Ok(()))),
        Error::Spoiled { .. }
    );
    assert_fails!(
        then(&|| ops.write(&word, &[]).or(Ok(()))),
        Error::Spoiled { .. }
    );
    assert!(panics(|| then(&bail)));
    engine.replay(0)?;
    assert_eq!(ops.get(&word)?, [1]);
    Ok(())
}

fn a_buffer_of_a_discarded_step_has_no_memory(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let mut escaped = None;
    let failed = engine.capture(0, || {
        escaped = Some(ops.word(1)?);
        Err::<(), _>(Error::other("mine"))
    });
    assert_fails!(failed, Error::Other(_));
    let escaped = escaped.unwrap();
    assert_fails!(ops.read(&escaped), Error::Unplaced);
    assert_fails!(engine.run(0, || ops.add(&escaped, 1)), Error::Unplaced);
    Ok(())
}

fn a_recording_belongs_to_its_thread(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, other) = (ops.word(0)?, ops.on(&device.stream()?));
    engine.capture(0, || {
        let local = ops.word(1)?;
        thread::scope(|scope| {
            scope.spawn(|| {
                assert_fails!(ops.add(&word, 100), Error::StreamBusy);
                assert_fails!(other.add(&local, 1), Error::Unplaced);
            });
        });
        ops.fold(&word, &local)
    })?;
    engine.replay(0)?;
    assert_eq!(ops.get(&word)?, [1]);
    Ok(())
}

fn steps_do_not_nest(device: &Device) -> Outcome {
    let (engine, _ops) = rig(device)?;
    let second = Engine::<u32>::new(device)?;
    engine.capture(0, || Ok(()))?;
    assert_fails!(
        engine.capture(1, || engine.replay(0)),
        Error::InsideStep { .. }
    );
    assert_fails!(engine.run(1, || engine.clear()), Error::InsideStep { .. });
    assert_fails!(
        engine.run(1, || second.run(0, || Ok(()))),
        Error::InsideStep { .. }
    );
    assert!(engine.contains(0)? && !engine.contains(1)?);
    Ok(())
}

fn a_buffer_behind_a_pointer_table_is_pinned_once_declared(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (target, output) = (ops.word(42)?, ops.word(0)?);
    let table = ops.buffer_from(&[ops.address(&target)? as u64])?;
    engine.capture(0, || {
        ops.keep(&target)?;
        // SAFETY: the table points at the word that was just declared, and the output is a word.
        unsafe { ops.launch(&ops.kernel("follow"), (1, 1), &[&output, &table]) }
    })?;
    drop(target);
    let _canary = ops.word(7)?;
    engine.replay(0)?;
    assert_eq!(ops.get(&output)?, [42]);
    Ok(())
}

fn temporaries_share_bytes_only_when_their_lifetimes_are_apart(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let state = ops.zeros::<u32>(64)?;
    engine.capture(0, || {
        let long_lived = ops.plus(&state, 1000)?;
        let last = (0..10).try_fold(state.clone(), |value, _| ops.plus(&value, 1))?;
        ops.fold(&long_lived, &last)?;
        ops.copy(&state, &long_lived)
    })?;
    engine.replay(0)?;
    assert_eq!(ops.get(&state)?, [31_010; 64]);
    assert_eq!(engine.stats()?.scratch_bytes, 3 * 256);
    Ok(())
}

fn graphs_share_one_arena_in_any_order_of_capture(device: &Device) -> Outcome {
    for order in [[1, 2, 4], [4, 2, 1], [2, 4, 1], [2, 1, 4]] {
        let (engine, ops) = rig(device)?;
        let word = ops.word(0)?;
        for size in order {
            engine.capture(size, || ops.add_via(&word, size, size as usize * 1024))?;
            engine.replay(size)?;
        }
        assert_eq!(settled_bytes(device)?, 256 + 4 * 4096, "{order:?}");
        order.into_iter().try_for_each(|size| engine.replay(size))?;
        assert_eq!(ops.get(&word)?, [14]);
        engine.clear()?;
        assert_eq!(settled_bytes(device)?, 256);
    }
    Ok(())
}

fn a_reserved_arena_spares_graphs_the_move(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.scratch_bytes = 16_384)?;
    let word = ops.word(0)?;
    for size in 1..=4 {
        engine.capture(size, || ops.add_via(&word, 1, size as usize * 1024))?;
    }
    let stats = engine.stats()?;
    assert_eq!(
        (
            stats.counters.patches,
            stats.evictable_bytes,
            stats.scratch_bytes
        ),
        (0, 0, 16_384)
    );
    Ok(())
}

fn a_replay_does_not_touch_the_heap(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, words) = (ops.word(0)?, ops.zeros::<u32>(2)?);
    let (scalar, array) = (engine.param(0u32)?, engine.param_array(2048, 0u32)?);
    engine.capture(0, || {
        ops.fold_param(&word, &scalar)?;
        ops.fold_array(&words, &array)?;
        ops.add_via(&word, 0, 1)
    })?;
    // A thread's first sleep on any lock of `parking_lot` allocates, once.
    parking_lot::Condvar::new().wait_for(
        &mut parking_lot::Mutex::new(()).lock(),
        Duration::from_millis(1),
    );
    // This is several laps of the staging ring.
    let steps = scaled(8000).max(4);
    for step in 0..steps {
        let before = heap::calls();
        scalar.set(step)?;
        if step % 2 == 0 {
            array.set(&[step])?;
        }
        engine.replay(0)?;
        assert_eq!(heap::calls(), before, "step {step}");
        // A CPU stream's own queue grows when the host is hundreds of steps ahead.
        if is_cpu(device) && step % 50 == 49 {
            ops.synchronize()?;
        }
    }
    assert_eq!(ops.get(&word)?, [Ops::folded(0..steps)]);
    Ok(())
}
