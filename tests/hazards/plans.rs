//! Results and reports that must not depend on whether a step goes as a graph.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        replay_repeats_the_last_run_under_every_plan,
        replay_never_repeats_an_older_step_than_the_last_run,
        with_graphs_off_run_calls_this_steps_foreign_closure,
        another_stream_in_a_break_sees_the_steps_own_buffers,
        another_stream_waits_for_the_outputs_of_a_replay,
        a_clone_of_a_fork_has_parameters_of_its_own_after_the_join,
        a_parameter_made_beside_a_fork_works_under_every_plan,
        a_patched_buffer_may_be_the_steps_own,
        a_range_binds_every_handle_of_a_parameter,
        a_frozen_feedback_loop_goes_on_replaying_both_graphs,
        memory_that_is_borrowed_again_is_no_change,
        check_accepts_a_step_that_keeps_or_points_to_its_own_buffer,
        check_accepts_the_step_that_run_made_a_graph_of,
        a_foreign_calls_own_error_is_not_blamed_on_the_driver;
];

/// Calls `step` by itself, under `run` with graphs on and off, and by `replay`.
fn under_every_plan(engine: &Engine<u32>, step: impl Fn() -> Result<()>) -> Result<()> {
    step()?;
    for enabled in [true, false] {
        engine.set_enabled(enabled)?;
        (0..3).try_for_each(|_| engine.run(0, &step))?;
    }
    engine.set_enabled(true)?;
    engine.capture(1, &step)?;
    engine.replay(1)
}

/// How often that runs the step.
const PLANS: u32 = 8;

fn replay_repeats_the_last_run_under_every_plan(device: &Device) -> Outcome {
    for (keep_faster, off_from, is_unstable) in [
        (false, 3, false),
        (false, 0, false),
        (true, 99, false),
        (false, 99, true),
    ] {
        let (engine, ops) = rig_with(device, |options| options.keep_faster = keep_faster)?;
        let word = ops.word(0)?;
        for value in 1..=12 {
            engine.set_enabled(value < off_from)?;
            let launches = if is_unstable { value } else { 1 };
            engine.run(0, || (0..launches).try_for_each(|_| ops.fill(&word, value)))?;
            ops.fill(&word, 0)?;
            engine.replay(0)?;
            assert_eq!(ops.get(&word)?, [value]);
        }
        assert!(counters(&engine).eager_runs() > 0);
    }
    Ok(())
}

fn replay_never_repeats_an_older_step_than_the_last_run(device: &Device) -> Outcome {
    for is_frozen in [false, true] {
        let (engine, ops) = rig(device)?;
        let word = ops.word(0)?;
        engine.run(0, || ops.add(&word, 1))?;
        engine.set_frozen(is_frozen)?;
        engine.run(0, || match is_frozen {
            true => ops.add_via(&word, 10, 1),
            false => ops.add(&word, 10).and_then(|()| ops.synchronize()),
        })?;
        assert_fails!(engine.replay(0), Error::NotCaptured);
        assert!(!engine.contains(0)?);
        engine.run(0, || ops.add(&word, 100))?;
        engine.replay(0)?;
        assert_eq!((ops.get(&word)?[0], counters(&engine).captures), (211, 1));
    }
    Ok(())
}

fn with_graphs_off_run_calls_this_steps_foreign_closure(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    // The key leaves the term out. Switching graphs off is how a user finds such a fault.
    let run = |term| {
        engine.run(0, || {
            library.add_with(&ops, (&word, term), |_| Ok(()), |it| it.key(()))
        })
    };
    (0..3).try_for_each(|_| run(1))?;
    engine.set_enabled(false)?;
    run(10).and_then(|()| run(100))?;
    engine.set_enabled(true)?;
    run(1)?;
    assert_eq!((ops.get(&word)?[0], counters(&engine).captures), (114, 1));
    Ok(())
}

fn another_stream_in_a_break_sees_the_steps_own_buffers(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let copier = device.stream()?;
    let (gate, seen) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(Vec::new())));
    under_every_plan(&engine, || {
        let (held, closed) = (ops.clone(), gate.clone());
        ops.eager(move |_| Gate::close(&held).map(|it| *closed.lock() = Some(it)))?;
        let own = ops.word(7)?;
        let (copier, gate, seen) = (copier.clone(), gate.clone(), seen.clone());
        ops.eager(move |stream| {
            let ticket = copier.read(&own)?;
            // A read that does not wait for the held stream has time to go wrong.
            sleep(Duration::from_millis(20));
            drop(gate.lock().take());
            seen.lock().push(ticket.wait()?[0]);
            stream.fill(&own, 0)?;
            stream.synchronize()
        })
    })?;
    assert_eq!(*seen.lock(), [7; PLANS as usize]);
    Ok(())
}

fn another_stream_waits_for_the_outputs_of_a_replay(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (reader, input) = (device.stream()?, ops.word(1)?);
    let output = engine.capture(0, || ops.plus(&input, 1))?;
    assert_eq!(reader.read(&output)?.wait()?, [0]);
    let gate = Gate::close(&ops)?;
    engine.replay(0)?;
    let ticket = reader.read(&output)?;
    sleep(Duration::from_millis(20));
    drop(gate);
    assert_eq!(ticket.wait()?, [2]);
    Ok(())
}

fn a_clone_of_a_fork_has_parameters_of_its_own_after_the_join(device: &Device) -> Outcome {
    let (parent, ops) = rig(device)?;
    let side = ops.on(&*ops.fork()?);
    let engine = Engine::<u32>::with_options(&side, &EngineOptions::default())?;
    let (word, param) = (side.word(0)?, engine.param(3u32)?);
    param.set(5)?;
    engine.run(0, || side.fold_param(&word, &param))?;
    assert_eq!(side.get(&word)?, [5]);
    assert_fails!(
        side.fold_param(&word, &parent.param(1)?),
        Error::InvalidArgument(_)
    );
    assert_ne!(ops.fork()?.as_raw(), side.as_raw());
    Ok(())
}

fn a_parameter_made_beside_a_fork_works_under_every_plan(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    under_every_plan(&engine, || {
        let fork = ops.fork()?;
        ops.on(&fork).fold_param(&word, &engine.param(4)?)
    })?;
    assert_eq!(ops.get(&word)?, [Ops::folded([4; PLANS as usize])]);
    Ok(())
}

fn a_patched_buffer_may_be_the_steps_own(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    under_every_plan(&engine, || {
        let own = Patched::buffer(&ops.word(4)?);
        // SAFETY: these are the kernel's types, and both buffers hold a word.
        unsafe { ops.launch(&ops.kernel("fold"), (1, 1), &[&word, &own, &1u32]) }
    })?;
    assert_eq!(ops.get(&word)?, [Ops::folded([4; PLANS as usize])]);
    assert_eq!(counters(&engine).patches, 0);
    Ok(())
}

fn a_range_binds_every_handle_of_a_parameter(device: &Device) -> Outcome {
    let (engine, _ops) = rig(device)?;
    let (param, array) = (engine.param(1u32)?, engine.param_array(2, 0u32)?);
    let patched = Patched::scalar(1u32);
    drop((
        param.clone().within(..8)?,
        array.clone().within(..8)?,
        patched.clone().within(..8)?,
    ));
    assert_fails!(param.set(8), Error::OutOfRange { .. });
    assert_fails!(array.set(&[8]), Error::OutOfRange { .. });
    assert_fails!(patched.set(8), Error::OutOfRange { .. });
    assert_fails!(param.clone().within(5..), Error::OutOfRange { .. });
    param.set(2)?;
    Ok(())
}

fn a_frozen_feedback_loop_goes_on_replaying_both_graphs(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (mut state, library) = (ops.word(0)?, Library::new(&ops));
    let mut warmed = counters(&engine);
    for step in 0..60 {
        if step == 40 {
            engine.set_frozen(true)?;
            warmed = counters(&engine);
        }
        state = engine.run(0, || {
            let next = ops.plus(&state, 0)?;
            library.add(&ops, &next, 1).map(|()| next)
        })?;
    }
    assert_eq!(
        (ops.get(&state)?[0], counters(&engine).hits - warmed.hits),
        (60, 20)
    );
    Ok(())
}

fn memory_that_is_borrowed_again_is_no_change(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let lent = ops.word(0)?;
    let address = ops.address(&lent)?;
    let owners: Vec<Token> = (0..10).map(|_| Token::default()).collect();
    for owner in &owners {
        engine.run(0, || {
            (0..20).try_for_each(|_| {
                // SAFETY: `lent` outlives the engine's use of it, and is used on this stream alone.
                ops.add(
                    &unsafe { device.borrow_buffer(address, 1, owner.clone()) }?,
                    1,
                )
            })
        })?;
    }
    device.trim()?;
    let Counters { hits, patches, .. } = counters(&engine);
    assert_eq!((ops.get(&lent)?[0], hits, patches), (200, 9, 0));
    // The graph keeps the owner that it was last given, and no other.
    assert_eq!(owners.iter().position(Token::is_held), Some(9));
    Ok(())
}

fn check_accepts_a_step_that_keeps_or_points_to_its_own_buffer(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let output = ops.word(0)?;
    let keeping = || {
        let own = ops.word(3)?;
        ops.keep(&own).and_then(|()| ops.copy(&output, &own))
    };
    let pointing = || {
        let own = ops.word(4)?;
        let table = ops.buffer_from(&[ops.address(&own)? as u64])?;
        // SAFETY: the table points at a word that `address` has declared, and the output is a word.
        unsafe { ops.launch(&ops.kernel("follow"), (1, 1), &[&output, &table]) }
    };
    for (step, expected) in [(&keeping as &dyn Fn() -> Result<()>, 3), (&pointing, 4)] {
        engine.capture(0, step)?;
        engine.check(0, step)?;
        engine.replay(0)?;
        assert_eq!(ops.get(&output)?, [expected]);
    }
    Ok(())
}

fn check_accepts_the_step_that_run_made_a_graph_of(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    let with_no_key = || library.add_with(&ops, (&word, 1), |_| Ok(()), |call| call);
    engine.run(0, with_no_key)?;
    engine.check(0, with_no_key)?;
    assert_eq!(ops.get(&word)?, [1]);
    Ok(())
}

fn a_foreign_calls_own_error_is_not_blamed_on_the_driver(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    let failing = |_: &ForeignCall| Err(Error::other("bad shape"));
    engine.capture(0, || {
        library.add_with(&ops, (&word, 1), failing, |call| call)
    })?;
    assert_eq!(engine.plan(0)?, Plan::Eager(EagerReason::StepFailed));
    let failure = stats_of(&engine, 0).last_failure;
    assert_eq!(
        failure.unwrap(),
        "the foreign call `library add` failed: bad shape"
    );
    assert_fails!(engine.replay(0), Error::Other(cause) if cause.to_string() == "bad shape");
    Ok(())
}
