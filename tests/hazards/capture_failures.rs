//! Captures that go wrong, and calls that would make them.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_fork_that_is_never_joined_leaves_the_stream_usable,
        the_engine_itself_refuses_or_defers_what_a_capture_forbids,
        another_threads_work_neither_breaks_a_capture_nor_enters_it,
        a_capture_that_another_thread_invalidates_runs_eagerly_and_is_retried,
        a_step_may_allocate_and_compile_while_it_is_captured,
        a_library_sets_itself_up_before_the_capture_for_each_stream_and_shape,
        failed_captures_leave_no_stuck_stream_and_no_leak;
    Gpus:
        a_foreign_fork_that_is_never_joined_costs_only_the_graph;
    Amd:
        a_stream_that_a_library_remembers_is_never_destroyed;
];

fn a_fork_that_is_never_joined_leaves_the_stream_usable(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    let forking = |end: &dyn Fn() -> Result<()>| {
        engine.capture(0, || {
            let fork = ops.fork()?;
            ops.on(&fork).add(&word, 1)?;
            std::mem::forget(fork);
            end()
        })
    };
    assert_fails!(forking(&|| Err(Error::other("mine"))), Error::Other(_));
    assert!(panics(|| forking(&bail)));
    ops.add(&word, 10)?;
    forking(&|| Ok(()))?;
    engine.replay(0)?;
    assert_eq!((ops.get(&word)?[0], counters(&engine).hits), (11, 1));
    Ok(())
}

fn a_foreign_fork_that_is_never_joined_costs_only_the_graph(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    let (culprit, mut first) = (library.clone(), true);
    let fork_once = move |call: &ForeignCall| match std::mem::take(&mut first) {
        true => culprit.fork_and_forget(call),
        false => Ok(()),
    };
    engine.capture(0, || {
        library.add_with(&ops, (&word, 1), fork_once, |call| call)
    })?;
    // On a stream that has been reset, HIP can overlook the fork, and the graph then has it.
    let has_graph = follows_hip(device) && engine.plan(0)? == Plan::Replay;
    assert!(has_graph || engine.plan(0)? == Plan::Eager(EagerReason::CaptureFailed));
    ops.add(&word, 10)?;
    ops.zeros_unpooled::<u32>(1)?;
    (0..6).try_for_each(|_| engine.replay(0))?;
    let replays = if has_graph { 6 } else { 2 };
    assert_eq!(
        (ops.get(&word)?[0], counters(&engine).replays),
        (16, replays)
    );
    Ok(())
}

/// As rocBLAS does, the library asks HIP about its last stream when it is given the next. It also
/// has a stream of its own, which a failed capture must not leave capturing.
fn a_stream_that_a_library_remembers_is_never_destroyed(device: &Device) -> Outcome {
    let own = device.stream()?;
    let (side, seen) = (own.as_raw() as usize, Arc::new(Mutex::new(HashSet::new())));
    for (joins, waits) in [(false, false), (true, true), (true, false)].repeat(3) {
        let (engine, ops) = rig(device)?;
        let (word, library) = (ops.word(0)?, Library::new(&ops));
        let (culprit, streams) = (library.clone(), seen.clone());
        let fork = move |call: &ForeignCall| {
            streams.lock().insert(call.stream() as usize);
            culprit.order_after(side as _, call.stream())?;
            // SAFETY: both streams are live, and adding zero to the declared word changes nothing.
            unsafe { culprit.raw_add(side as _, call.addresses()[0].cast(), 0) }?;
            if joins {
                culprit.order_after(call.stream(), side as _)?;
            }
            if waits {
                culprit.synchronize(call);
            }
            Ok(())
        };
        engine.capture(0, || library.add_with(&ops, (&word, 1), fork, |call| call))?;
        assert!(!joins || (engine.plan(0)? == Plan::Replay) != waits);
        drop(engine);
        for stream in seen.lock().iter().chain([&side]) {
            library.wait(*stream as _)?;
        }
    }
    // An engine has two streams, and each round takes those of the last.
    assert!(seen.lock().len() <= 2);
    Ok(())
}

fn the_engine_itself_refuses_or_defers_what_a_capture_forbids(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, other) = (ops.word(0)?, ops.on(&device.stream()?));
    let (pinned, event) = (device.pinned::<u32>(1)?, other.record_event()?);
    let forbidden: [(&str, &dyn Fn() -> Result<()>); 6] = [
        ("read a buffer", &|| ops.read(&word).map(drop)),
        ("wait for the stream", &|| ops.synchronize()),
        ("use another stream", &|| other.add(&word, 1)),
        ("record an event", &|| ops.record_event().map(drop)),
        ("wait for an event", &|| ops.wait_event(&event)),
        ("touch pinned memory", &|| pinned.write(&[1])),
    ];
    for (name, call) in forbidden {
        let outcome = engine.capture(0, || {
            ops.add(&word, 1)?;
            assert_fails!(call(), Error::InsideStep { action, .. } if action.starts_with(name));
            Ok(())
        });
        assert_fails!(outcome, Error::Spoiled { cause, .. } if cause.contains(name));
        assert!(!engine.contains(0)?);
    }

    let freed = ops.zeros_unpooled::<u32>(1)?;
    engine.capture(0, || {
        ops.add(&freed, 2)?;
        ops.fold(&word, &{ freed })?;
        device.trim()
    })?;
    engine.replay(0)?;
    assert_eq!((ops.get(&word)?[0], counters(&engine).hits), (2, 1));
    Ok(())
}

fn another_threads_work_neither_breaks_a_capture_nor_enters_it(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let other = ops.on(&device.stream()?);
    let (word, theirs) = (ops.word(0)?, other.word(0)?);
    let (stream, buffer, event) = (other.clone(), theirs.clone(), other.record_event()?);
    let meanwhile = move |_: &ForeignCall| {
        on_another_thread(|| {
            event.is_done()?;
            stream.zeros_unpooled::<u32>(1)?;
            stream.copy(
                &buffer,
                &stream.plus(&stream.buffer_from(&[7; 100])?, 0)?.view(..1)?,
            )?;
            stream.read(&buffer)?.is_done()?;
            stream.device().memory().map(drop)
        })
    };
    engine.capture(0, || {
        Library::new(&ops).add_with(&ops, (&word, 1), meanwhile, |call| call)
    })?;
    assert_eq!(other.get(&theirs)?, [7]);
    other.add(&theirs, 1)?;
    other.synchronize()?;
    engine.replay(0)?;
    assert_eq!((ops.get(&word)?[0], other.get(&theirs)?[0]), (1, 8));
    assert_eq!(
        (counters(&engine).hits, stats_of(&engine, 0).pinned_bytes),
        (1, 256)
    );
    Ok(())
}

fn a_capture_that_another_thread_invalidates_runs_eagerly_and_is_retried(
    device: &Device,
) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library, calls) = (ops.word(0)?, Library::new(&ops), Arc::new(Mutex::new(0)));
    for _ in 0..10 {
        let (culprit, device, calls) = (library.clone(), device.clone(), calls.clone());
        let copy_during_the_capture = move |call: &ForeignCall| {
            *calls.lock() += 1;
            if *calls.lock() != 2 {
                return Ok(());
            }
            let address = call.addresses()[0] as usize;
            on_another_thread(|| {
                // This makes the device current on the thread.
                device.memory()?;
                // SAFETY: the address is that of the word, which the step pins.
                unsafe { culprit.blocking_copy(address) };
                Ok(())
            })
        };
        engine.run(0, || {
            library.add_with(&ops, (&word, 1), copy_during_the_capture, |call| {
                call.key(())
            })?;
            ops.add(&word, 10)
        })?;
    }
    assert_eq!((ops.get(&word)?[0], engine.plan(0)?), (110, Plan::Replay));
    // CUDA lets another thread copy. On HIP the stream is replaced, and so is warmed up again.
    if follows_hip(device) {
        assert_eq!(eager_runs(&engine, EagerReason::CaptureFailed), 4);
        assert_eq!(eager_runs(&engine, EagerReason::WarmUp), 2);
    }
    Ok(())
}

fn a_step_may_allocate_and_compile_while_it_is_captured(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    device.trim()?;
    engine.capture(0, || {
        let fresh = Ops::of(device, program().define("UNSEEN", 1))?.on(&ops);
        fresh.add_via(&word, 1, 12_345)
    })?;
    (0..3).try_for_each(|_| engine.replay(0))?;
    assert_eq!((ops.get(&word)?[0], counters(&engine).hits), (3, 3));
    Ok(())
}

fn a_library_sets_itself_up_before_the_capture_for_each_stream_and_shape(
    device: &Device,
) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library, workspace) = (ops.word(0)?, Library::new(&ops), Token::default());
    let ready = Arc::new(Mutex::new(HashSet::new()));
    let lazily = |shape: u32| {
        let (library, ready, workspace) = (library.clone(), ready.clone(), workspace.clone());
        move |call: &ForeignCall| {
            assert!(workspace.is_held());
            let is_new = ready.lock().insert((call.stream() as usize, shape));
            if is_new { library.set_up() } else { Ok(()) }
        }
    };
    for shape in [1, 1, 1, 10, 10, 10] {
        engine.run(shape, || {
            library.add_with(&ops, (&word, shape), lazily(shape), |call| call.key(shape))
        })?;
    }
    engine.capture(100, || {
        library.add_with(&ops, (&word, 100), lazily(100), |call| {
            call.warm_up(lazily(100))
        })
    })?;
    engine.replay(100)?;
    assert_eq!((ops.get(&word)?[0], ready.lock().len()), (133, 3));
    assert_eq!(counters(&engine).eager, [(EagerReason::WarmUp, 2)].into());
    device.trim()?;
    assert!(workspace.is_held());
    drop(engine);
    assert!(!workspace.is_held());
    Ok(())
}

fn failed_captures_leave_no_stuck_stream_and_no_leak(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, library) = (ops.word(0)?, Library::new(&ops));
    let then = |end: &dyn Fn() -> Result<()>| {
        engine.capture(0, || ops.add_via(&word, 1, 1000).and_then(|()| end()))
    };
    let invalidating = || {
        let culprit = library.clone();
        let illegal = move |call: &ForeignCall| {
            culprit.synchronize(call);
            Ok(())
        };
        library.add_with(&ops, (&word, 1), illegal, |call| call)
    };
    let panicking = || library.add_with(&ops, (&word, 1), |_| bail(), |call| call);
    let baseline = settled_bytes(device)?;
    for _ in 0..scaled(100).max(3) {
        assert_fails!(then(&|| Err(Error::other("mine"))), Error::Other(_));
        assert!(panics(|| then(&bail)) && panics(|| then(&panicking)));
        assert!(!engine.contains(0)?);
        // The recording is sound, so it stays, to be replayed eagerly.
        then(&invalidating)?;
        assert_eq!(engine.plan(0)?, Plan::Eager(EagerReason::CaptureFailed));
        engine.invalidate(0)?;
        assert_eq!(settled_bytes(device)?, baseline);
    }
    ops.synchronize()?;
    ops.add(&word, 10)?;
    then(&|| Ok(()))?;
    engine.replay(0)?;
    assert_eq!(
        (
            ops.get(&word)?[0],
            counters(&engine).captures,
            counters(&engine).hits
        ),
        (11, 1, 1)
    );
    Ok(())
}

fn on_another_thread(body: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    thread::scope(|scope| scope.spawn(body).join().unwrap())
}
