//! Steps as they really are: breaks, forks, foreign calls, and several in one graph.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_break_runs_between_the_pieces_at_every_replay,
        run_calls_this_steps_break_with_this_steps_buffers,
        an_error_in_a_break_ends_that_replay_only,
        a_fork_follows_its_parent_and_is_joined_eagerly_and_in_a_graph,
        several_steps_can_share_one_graph,
        capture_warms_a_foreign_call_up_on_the_stream_that_it_captures,
        run_captures_a_foreign_call_again_when_its_key_or_address_changes,
        run_makes_a_foreign_call_with_no_key_a_break,
        a_foreign_call_follows_its_temporary_when_the_arena_grows,
        a_foreign_call_cannot_reach_into_the_engine_while_it_is_captured,
        a_foreign_call_declares_only_memory;
    Cpu:
        no_piece_is_launched_unless_all_were_built;
];

fn a_break_runs_between_the_pieces_at_every_replay(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, term) = (ops.word(0)?, Patched::scalar(1u32));
    engine.capture(0, || {
        ops.add(&word, 1)?;
        double_on_host(&ops, &word)?;
        double_on_host(&ops, &word)?;
        ops.add(&word, &term)
    })?;
    engine.replay(0)?;
    term.set(2)?;
    engine.replay(0)?;
    assert_eq!((ops.get(&word)?[0], counters(&engine).hits), (26, 2));
    Ok(())
}

fn run_calls_this_steps_break_with_this_steps_buffers(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (input, word) = (ops.word(3)?, ops.word(0)?);
    for value in 0..6 {
        engine.run(0, || {
            let local = ops.plus(&input, 0)?;
            let shared = local.clone();
            ops.eager(move |stream| {
                stream.write(&shared, &[stream.read(&shared)?.wait()?[0] + value])
            })?;
            ops.fold(&word, &local)
        })?;
    }
    assert_eq!(ops.get(&word)?, [Ops::folded(3..9)]);
    assert_eq!(
        (counters(&engine).captures, counters(&engine).patches),
        (1, 0)
    );
    Ok(())
}

fn an_error_in_a_break_ends_that_replay_only(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, mut errors) = (ops.word(0)?, vec![Error::other("mine")]);
    engine.capture(0, || {
        ops.add(&word, 1)?;
        ops.eager(move |_| errors.pop().map_or(Ok(()), Err))?;
        ops.add(&word, 10)
    })?;
    assert_fails!(engine.replay(0), Error::Other(_));
    engine.replay(0)?;
    assert_eq!(ops.get(&word)?, [12]);
    Ok(())
}

fn no_piece_is_launched_unless_all_were_built(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    let (saboteur, mut first) = (device.clone(), true);
    let fail_this_piece = move |_: &ForeignCall| {
        if std::mem::take(&mut first) {
            faults(&saboteur).fail_next("graph_instantiate");
        }
        Ok(())
    };
    engine.capture(0, || {
        ops.add(&word, 1)?;
        double_on_host(&ops, &word)?;
        library.add_with(&ops, (&word, 5), fail_this_piece, |call| call)
    })?;
    engine.replay(0)?;
    assert_eq!(
        (
            ops.get(&word)?[0],
            eager_runs(&engine, EagerReason::CaptureFailed)
        ),
        (7, 1)
    );
    Ok(())
}

fn a_fork_follows_its_parent_and_is_joined_eagerly_and_in_a_graph(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (input, param) = (ops.word(1)?, engine.param(0u32)?);
    let step = || {
        let start = ops.plus(&input, 1)?;
        let fork = ops.fork()?;
        let side = ops.on(&fork).plus(&start, 10)?;
        ops.on(&fork).fold_param(&side, &param)?;
        let main = ops.plus(&start, 20)?;
        fork.join()?;
        ops.fold(&main, &side).map(|()| main)
    };
    for value in 0..4 {
        param.set(value)?;
        let gate = Gate::close(&ops)?;
        let output = if value < 2 {
            step()?
        } else {
            engine.run(0, step)?
        };
        drop(gate);
        assert_eq!(ops.get(&output)?, [22 * 31 + 12 * 31 + value]);
    }
    assert_eq!(counters(&engine).replays, 2);
    let _fork = ops.fork()?;
    assert_fails!(param.set(9), Error::InvalidArgument(_));
    Ok(())
}

fn several_steps_can_share_one_graph(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (position, log) = (ops.word(0)?, ops.word(0)?);
    let step = || {
        ops.fold(&log, &position)
            .and_then(|()| ops.add_via(&position, 1, 64))
    };
    engine.capture(4, || (0..4).try_for_each(|_| step()))?;
    engine.capture(1, step)?;
    [4, 1, 4]
        .into_iter()
        .try_for_each(|steps| engine.replay(steps))?;
    assert_eq!(
        (ops.get(&log)?[0], engine.stats()?.scratch_bytes),
        (Ops::folded(0..9), 256)
    );
    Ok(())
}

fn capture_warms_a_foreign_call_up_on_the_stream_that_it_captures(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library, calls) = (ops.word(1)?, Library::new(&ops), Calls::default());
    engine.capture(0, || {
        ops.affine(&word, &word, 10, 0)?;
        library.add_with(&ops, (&word, 2), calls.note("body"), |call| {
            call.warm_up(calls.note("warm-up"))
        })
    })?;
    engine.replay(0)?;
    engine.replay(0)?;
    assert_eq!(ops.get(&word)?, [122]);
    let stream = calls.0.lock()[0].1;
    assert_eq!(*calls.0.lock(), [("warm-up", stream), ("body", stream)]);
    Ok(())
}

fn run_captures_a_foreign_call_again_when_its_key_or_address_changes(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (a, b, library) = (ops.word(0)?, ops.word(0)?, Library::new(&ops));
    for (word, term, captures) in [(&a, 1, 1), (&a, 10, 2), (&b, 10, 3)] {
        (0..4).try_for_each(|_| engine.run(0, || library.add(&ops, word, term)))?;
        assert_eq!(counters(&engine).captures, captures);
    }
    assert_eq!((ops.get(&a)?[0], ops.get(&b)?[0]), (44, 40));
    assert_eq!(
        (
            eager_runs(&engine, EagerReason::WarmUp),
            counters(&engine).replays
        ),
        (2, 10)
    );
    Ok(())
}

fn run_makes_a_foreign_call_with_no_key_a_break(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    for term in 1..5 {
        engine.run(0, || {
            ops.affine(&word, &word, 31, 0)?;
            library.add_with(&ops, (&word, term), |_| Ok(()), |call| call)
        })?;
    }
    assert_eq!(
        (ops.get(&word)?[0], counters(&engine).hits),
        (Ops::folded(1..5), 3)
    );
    Ok(())
}

fn a_foreign_call_follows_its_temporary_when_the_arena_grows(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    engine.capture(0, || {
        let temporary = ops.plus(&word, 1)?;
        library.add(&ops, &temporary, 10)?;
        ops.copy(&word, &temporary)
    })?;
    engine.replay(0)?;
    engine.capture(1, || ops.add_via(&word, 100, 4096))?;
    assert_eq!(settled_bytes(device)?, 256 + 16_384);
    engine.replay(0)?;
    assert_eq!((ops.get(&word)?[0], counters(&engine).hits), (22, 2));
    Ok(())
}

fn a_foreign_call_cannot_reach_into_the_engine_while_it_is_captured(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    let (inner, event, mut doomed) = (
        ops.clone(),
        ops.record_event()?,
        Some(ops.zeros_unpooled::<u8>(1)?),
    );
    let meddle = move |_: &ForeignCall| {
        drop(doomed.take());
        event.is_done()?;
        assert_fails!(event.wait(), Error::InsideStep { .. });
        assert_fails!(inner.word(0), Error::InsideStep { .. });
        assert_fails!(inner.device().trim(), Error::InsideStep { .. });
        assert_fails!(inner.device().stream(), Error::InsideStep { .. });
        Ok(())
    };
    engine.capture(0, || {
        library.add_with(&ops, (&word, 1), meddle, |call| call)
    })?;
    engine.replay(0)?;
    assert_eq!((ops.get(&word)?[0], counters(&engine).hits), (1, 1));
    Ok(())
}

fn a_foreign_call_declares_only_memory(device: &Device) -> Outcome {
    // SAFETY: the closure queues nothing.
    let declared = unsafe {
        device
            .stream()?
            .foreign(Foreign::new("idle", |_| Ok(())), &[&1u32])
    };
    assert_fails!(declared, Error::InvalidArgument(_));
    Ok(())
}

fn double_on_host(ops: &Ops, word: &Buffer<u32>) -> Result<()> {
    let word = word.clone();
    ops.eager(move |stream| stream.write(&word, &[2 * stream.read(&word)?.wait()?[0]]))
}

/// Which closures were called, and on which streams.
#[derive(Default)]
struct Calls(Arc<Mutex<Vec<(&'static str, usize)>>>);

impl Calls {
    fn note(&self, name: &'static str) -> impl FnMut(&ForeignCall) -> Result<()> + use<> {
        let calls = self.0.clone();
        move |call| {
            calls.lock().push((name, call.stream() as usize));
            Ok(())
        }
    }
}
