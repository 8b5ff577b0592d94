//! Users' `Drop` code, which the engine runs when it lets go of a closure or an owner.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_break_that_panics_when_dropped_leaves_no_half_updated_graph,
        two_closures_may_panic_when_dropped_together,
        a_closure_may_wait_for_its_stream_when_dropped,
        a_closure_that_is_dropped_during_a_capture_stays_out_of_the_graph,
        whatever_a_user_hands_over_may_call_the_engine_when_dropped,
        a_closure_that_owns_its_stream_is_dropped_with_the_last_other_clone,
        a_closure_that_owns_a_busy_stream_is_dropped_once_that_has_finished,
        a_foreign_call_that_panics_outlives_the_work_that_it_queued,
        a_stream_that_is_dropped_in_a_captured_call_still_finishes_its_work;
];

fn a_break_that_panics_when_dropped_leaves_no_half_updated_graph(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let step = |to: &Buffer<u32>, on_drop: fn()| {
        engine.run(0, || {
            ops.fill(to, 7)?;
            ops.eager(OnDrop::new(on_drop).in_break())
        })
    };
    let (old, new) = (ops.word(0)?, ops.word(0)?);
    step(&old, bail)?;
    assert!(panics(|| step(&new, || ())));
    drop(old);
    let bystander = ops.word(0)?;
    step(&new, || ())?;
    assert_eq!((ops.get(&new)?[0], ops.get(&bystander)?[0]), (7, 0));
    Ok(())
}

fn two_closures_may_panic_when_dropped_together(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, token) = (ops.word(0)?, Token::default());
    engine.capture(0, || {
        ops.eager(OnDrop::new(bail).in_break())?;
        ops.eager(OnDrop::new(bail).in_break())?;
        let held = token.clone();
        ops.eager(OnDrop::new(|| drop(held)).in_break())
    })?;
    assert!(panics(|| engine.clear()));
    assert!(!token.is_held() && !engine.contains(0)?);
    engine.run(0, || ops.add(&word, 1))?;
    assert_eq!(ops.get(&word)?, [1]);
    Ok(())
}

fn a_closure_may_wait_for_its_stream_when_dropped(device: &Device) -> Outcome {
    let (ops, (done, finished)) = (Ops::new(device)?, mpsc::channel());
    let work = move || -> Result<()> {
        let (words, stream) = (ops.zeros::<u32>(1024)?, ops.clone());
        let handle = OnDrop::new(move || done.send(stream.synchronize()).unwrap());
        handle.in_foreign_call(&ops)?;
        ops.record_event()?.wait()?;
        // A stream's first long write makes its staging ring, under the stream's lock.
        ops.write(&words, &[1; 1024])
    };
    // A thread that deadlocks is left behind.
    let worker = thread::spawn(work);
    finished.recv_timeout(Duration::from_secs(20))??;
    Ok(worker.join().unwrap()?)
}

fn a_closure_that_is_dropped_during_a_capture_stays_out_of_the_graph(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (workspace, output) = (ops.word(5)?, ops.word(0)?);
    let (stream, to_clear) = (ops.clone(), workspace.clone());
    OnDrop::new(move || stream.fill(&to_clear, 0).unwrap()).in_foreign_call(&ops)?;
    let ticket = ops.read(&output)?;
    ticket.wait()?;
    engine.capture(0, || {
        // An allocation looks for what the device has finished with.
        engine.param(1u32)?;
        ops.fill(&output, 1)
    })?;
    ops.synchronize()?;
    assert_eq!(ops.get(&workspace)?, [0]);
    ops.fill(&workspace, 9)?;
    engine.replay(0)?;
    assert_eq!(
        (ops.get(&workspace)?[0], stats_of(&engine, 0).launches),
        (9, 1)
    );
    Ok(())
}

fn whatever_a_user_hands_over_may_call_the_engine_when_dropped(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 1)?;
    let (engine, lent) = (Arc::new(engine), ops.word(0)?);
    let (made, welcomed) = (AtomicU32::new(0), Arc::new(AtomicU32::new(0)));
    let guard = || {
        made.fetch_add(1, SeqCst);
        let (engine, welcomed) = (Arc::downgrade(&engine), welcomed.clone());
        OnDrop::new(move || {
            let engine = engine.upgrade().unwrap();
            // Another thread gets in too, so this one holds no lock.
            let stats = || engine.stats().is_ok();
            let is_free = stats() && thread::scope(|scope| scope.spawn(stats).join().unwrap());
            welcomed.fetch_add(is_free.into(), SeqCst);
        })
    };
    let address = ops.address(&lent)?;
    let step = || {
        // SAFETY: `lent` outlives the engine's use of it, and is used on this stream alone.
        let borrowed = unsafe { device.borrow_buffer(address, 1, guard()) }?;
        ops.add(&borrowed, 1)?;
        guard().in_foreign_call(&ops)?;
        ops.eager(guard().in_break())
    };
    for bucket in [0, 0, 0, 1] {
        engine.run(bucket, step)?;
    }
    engine.capture(2, step)?;
    assert_fails!(engine.check(2, || Ok(guard())), Error::Mismatch(_));
    assert_fails!(
        engine.capture(2, || step().and(Err::<(), _>(Error::Frozen))),
        Error::Frozen
    );
    let ignoring_a_failure = || Ok((guard(), ops.write(&lent, &[])));
    assert_fails!(engine.capture(2, ignoring_a_failure), Error::Spoiled { .. });
    engine.run(3, || step().and_then(|()| ops.synchronize()))?;
    engine.clear()?;
    device.trim()?;
    assert_eq!(
        (welcomed.load(SeqCst), ops.get(&lent)?[0]),
        (made.load(SeqCst), 5)
    );
    Ok(())
}

fn a_closure_that_owns_its_stream_is_dropped_with_the_last_other_clone(device: &Device) -> Outcome {
    let (stream, token) = (device.stream()?, Token::default());
    let owned = (stream.clone(), token.clone());
    OnDrop::new(|| drop(owned)).in_foreign_call(&stream)?;
    stream.record_event()?.wait()?;
    drop(stream);
    assert!(!token.is_held());
    Ok(())
}

fn a_closure_that_owns_a_busy_stream_is_dropped_once_that_has_finished(device: &Device) -> Outcome {
    let (ops, (done, dropped)) = (Ops::new(device)?, mpsc::channel());
    let (gate, owned) = (Gate::close(&ops)?, ops.clone());
    OnDrop::new(move || {
        drop(owned);
        done.send(()).unwrap();
    })
    .in_foreign_call(&ops)?;
    drop(ops);
    gate.assert(dropped.try_recv().is_err());
    drop(gate);
    Ok(dropped.recv_timeout(Duration::from_secs(20))?)
}

fn a_foreign_call_that_panics_outlives_the_work_that_it_queued(device: &Device) -> Outcome {
    let (ops, workspace) = (Ops::new(device)?, Token::default());
    let (gate, owned) = (Gate::close(&ops)?, workspace.clone());
    let call = Foreign::new("panics", move |_| {
        assert!(owned.is_held());
        bail()
    });
    // SAFETY: the closure queues nothing.
    assert!(panics(|| unsafe { ops.foreign(call, &[]) }));
    gate.assert(workspace.is_held());
    drop(gate);
    ops.synchronize()?;
    assert!(!workspace.is_held());
    Ok(())
}

fn a_stream_that_is_dropped_in_a_captured_call_still_finishes_its_work(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (loader, library) = (ops.on(&device.stream()?), Library::new(&ops));
    let (word, has_slept) = (loader.word(5)?, Arc::new(AtomicBool::new(false)));
    let slept = has_slept.clone();
    let sleep = Arc::new(move || {
        thread::sleep(Duration::from_millis(200));
        slept.store(true, SeqCst);
    });
    let slow = Foreign::new("slow", move |call| library.on_host(call, sleep.clone()));
    // SAFETY: the work goes on the stream that is handed over, and touches no device memory.
    unsafe { loader.foreign(slow, &[]) }?;
    let (ticket, mut loader) = (loader.read(&word)?, Some(loader));
    let dropping = Foreign::new("dropping", move |_| {
        loader.take();
        Ok(())
    });
    // SAFETY: the closure queues nothing.
    engine.capture(0, || unsafe { ops.foreign(dropping, &[]) })?;
    assert_eq!((ticket.wait()?[0], has_slept.load(SeqCst)), (5, true));
    Ok(())
}
