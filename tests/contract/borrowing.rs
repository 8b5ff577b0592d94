//! Streams, memory and functions that belong to another library.

use std::ptr::null_mut;
use std::time::Duration;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_borrowed_stream_is_captured_on_and_given_back,
        a_borrowed_buffers_owner_is_held_until_the_last_replay_ends,
        null_and_misaligned_handles_are_refused,
        a_failed_capture_on_a_borrowed_stream_is_reported;
    Cpu:
        a_stuck_stream_frees_nothing_that_its_queued_work_uses;
    Gpus:
        a_borrowed_function_is_captured_patched_and_held;
];

fn a_borrowed_stream_is_captured_on_and_given_back(device: &Device) -> Outcome {
    let (kernels, token) = (Ops::new(device)?, Token::default());
    let (stream, lender) = borrowed_stream(device, &token)?;
    let (ops, library) = (kernels.on(&stream), Library::new(&kernels));
    let (engine, word) = (
        Engine::with_options(&stream, &EngineOptions::default())?,
        ops.word(0)?,
    );
    let raw = lender.as_raw() as usize;
    let on_that_stream = move |call: &ForeignCall| {
        assert_eq!(call.stream() as usize, raw);
        Ok(())
    };
    engine.capture(0, || {
        library.add_with(&ops, (&word, 2), on_that_stream, |call| call)
    })?;
    engine.replay(0)?;
    engine.replay(0)?;
    assert_eq!(counters(&engine).replays, 2);
    assert!(token.is_held());
    drop((engine, ops, stream));
    assert!(!token.is_held());
    assert_eq!(lender.read(&word)?.wait()?, [4]);
    Ok(())
}

fn a_borrowed_buffers_owner_is_held_until_the_last_replay_ends(device: &Device) -> Outcome {
    let ((engine, ops), token) = (rig(device)?, Token::default());
    let lent = ops.word(1)?;
    let borrowed = borrowed_buffer(&ops, &lent, &token)?;
    engine.capture(0, || ops.add(&borrowed, 1))?;
    drop(borrowed);
    device.trim()?;
    assert!(token.is_held());
    let gate = Gate::close(&ops)?;
    engine.replay(0)?;
    engine.invalidate(0)?;
    device.memory()?;
    gate.assert(token.is_held());
    drop(gate);
    device.trim()?;
    assert!(!token.is_held());
    assert_eq!(ops.get(&lent)?, [2]);
    Ok(())
}

fn a_borrowed_function_is_captured_patched_and_held(device: &Device) -> Outcome {
    let ((engine, ops), token) = (rig(device)?, Token::default());
    let (lent, total) = (ops.kernel("count_blocks"), ops.word(0)?);
    // SAFETY: the owner keeps the function's module loaded on this device.
    let kernel = unsafe { device.borrow_kernel("lent", lent.as_raw(), (lent, token.clone())) }?;
    for blocks in [1, 2] {
        // SAFETY: the kernel takes one pointer, and touches one word.
        engine.run(0, || unsafe { ops.launch(&kernel, (blocks, 1), &[&total]) })?;
    }
    drop(kernel);
    device.trim()?;
    assert!(token.is_held());
    engine.replay(0)?;
    assert_eq!(ops.get(&total)?, [5]);
    engine.clear()?;
    device.trim()?;
    assert!(!token.is_held());
    Ok(())
}

fn null_and_misaligned_handles_are_refused(device: &Device) -> Outcome {
    // SAFETY: the engine refuses the null stream, so it is never used.
    let stream = unsafe { device.borrow_stream(null_mut(), ()) };
    assert_fails!(stream, Error::InvalidArgument(_));
    for address in [0usize, 2, usize::MAX - 3] {
        // SAFETY: the engine refuses these pointers, so they are never used.
        let buffer = unsafe { device.borrow_buffer(address as *mut u32, 2, ()) };
        assert_fails!(buffer, Error::InvalidArgument(_));
    }
    Ok(())
}

fn a_stuck_stream_frees_nothing_that_its_queued_work_uses(device: &Device) -> Outcome {
    for is_frameworks in [false, true] {
        let (kernels, token) = (Ops::new(device)?, Token::default());
        let (stream, lender) = borrowed_stream(device, &token)?;
        let (ops, library) = (kernels.on(&stream), Library::new(&kernels));
        let engine = Engine::<u32>::with_options(&stream, &EngineOptions::default())?;
        let (word, seen) = (ops.word(1)?, kernels.word(0)?);
        engine.capture(0, || ops.fold(&seen, &word))?;
        let gate = Gate::close(&ops)?;
        engine.replay(0)?;
        // A capture that waits for the stream needs the gate to open by itself.
        let (done, wait_for_done) = std::sync::mpsc::channel::<()>();
        let opener = std::thread::spawn(move || {
            let _ = wait_for_done.recv_timeout(Duration::from_millis(500));
            drop(gate);
        });
        let spoiler = device.clone();
        let spoil = move || {
            faults(&spoiler).invalidate_captures();
            Ok(())
        };
        let stuck = match is_frameworks {
            true => engine.wrap(1, spoil).map(drop),
            false => engine.capture(1, || {
                library.add_with(&ops, (&word, 1), move |_| spoil(), |it| it)
            }),
        };
        assert_fails!(stuck, Error::StreamStuck { .. });
        drop((engine, ops, stream, word));
        let successor = kernels.word(1000)?;
        kernels.synchronize()?;
        drop(done);
        opener.join().unwrap();
        // The stuck stream can be waited for in no way.
        while kernels.get(&seen)? == [0] {
            std::thread::yield_now();
        }
        assert_eq!(kernels.get(&seen)?, [1]);
        drop((successor, lender));
    }
    Ok(())
}

fn a_failed_capture_on_a_borrowed_stream_is_reported(device: &Device) -> Outcome {
    let (kernels, token) = (Ops::new(device)?, Token::default());
    let (stream, _lender) = borrowed_stream(device, &token)?;
    let (ops, library) = (kernels.on(&stream), Library::new(&kernels));
    let (engine, word) = (
        Engine::with_options(&stream, &EngineOptions::default())?,
        ops.word(0)?,
    );
    ops.synchronize()?;
    let culprit = library.clone();
    let illegal = move |call: &ForeignCall| {
        culprit.synchronize(call);
        Ok(())
    };
    match engine.capture(0, || {
        library.add_with(&ops, (&word, 1), illegal, |call| call)
    }) {
        // CUDA, and HIP from 7.14, leave the stream usable.
        Ok(()) => {
            assert!(!is_cpu(device));
            engine.replay(0)?;
            assert_eq!(eager_runs(&engine, EagerReason::CaptureFailed), 1);
            assert_eq!(ops.get(&word)?, [1]);
        }
        stuck => {
            assert!(follows_hip(device));
            assert_fails!(stuck, Error::StreamStuck { .. });
            assert_eq!(kernels.get(&word)?, [0]);
        }
    }
    drop((engine, ops, stream, word));
    assert_eq!(settled_bytes(device)?, 0);
    Ok(())
}
