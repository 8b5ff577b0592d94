//! Driver calls that fail, and a device that is lost.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Cpu:
        each_driver_call_can_fail_and_leave_the_engine_usable_with_nothing_leaked,
        a_failed_capture_or_patch_is_counted_and_tried_again,
        a_lost_device_fails_every_later_call_and_leaks_nothing,
        a_loss_is_reported_only_once_no_kernel_can_touch_memory;
];

fn each_driver_call_can_fail_and_leave_the_engine_usable_with_nothing_leaked(
    device: &Device,
) -> Outcome {
    let faults = faults(device);
    let rig = || {
        rig_with(device, |options| {
            (options.max_entries, options.patch_budget) = (3, 1)
        })
    };
    for failing in 0.. {
        let start = faults.calls();
        faults.fail_after(failing);
        let (engine, ops) = rig().or_else(|_| rig())?;
        // It checks its own results, so a failure that it does not report must have been harmless.
        if let Err(error) = use_everything(&engine, &ops) {
            assert!(
                error.to_string().contains("injected fault"),
                "call {failing}: {error}"
            );
            use_everything(&engine, &ops)
                .map_err(|error| format!("after call {failing}: {error}"))?;
        }
        drop((engine, ops));
        let reached = faults.calls() - start > failing;
        faults.fail_after(u64::MAX);
        assert_eq!(
            (settled_bytes(device)?, faults.live_objects()),
            (0, 0),
            "call {failing}"
        );
        if !reached {
            assert!(failing > 100, "the workload makes only {failing} calls");
            break;
        }
    }
    Ok(())
}

fn a_failed_capture_or_patch_is_counted_and_tried_again(device: &Device) -> Outcome {
    for call in [
        "capture_begin",
        "capture_end",
        "graph_instantiate",
        "exec_patch",
    ] {
        let (engine, ops) = rig(device)?;
        let (word, term) = (ops.word(0)?, Patched::scalar(0u32));
        faults(device).fail_next(call);
        engine.capture(0, || ops.add(&word, &term))?;
        for value in 1..=8 {
            term.set(value)?;
            engine.replay(0)?;
        }
        assert_eq!((ops.get(&word)?[0], engine.plan(0)?), (36, Plan::Replay));
        assert_eq!(eager_runs(&engine, EagerReason::CaptureFailed), 4);
        assert!(stats_of(&engine, 0).last_failure.unwrap().contains(call));
    }
    Ok(())
}

fn a_lost_device_fails_every_later_call_and_leaks_nothing(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    engine.capture(0, || ops.add(&word, 1))?;
    let gate = Gate::close(&ops)?;
    cpu::enqueue(ops.as_raw(), bail)?;
    let ticket = ops.read(&word)?;
    drop(gate);
    assert_fails!(ops.synchronize(), Error::DeviceLost { cause, .. } if cause.contains("deliberate"));
    assert_fails!(engine.replay(0), Error::DeviceLost { .. });
    assert_fails!(
        engine.run(1, || ops.add(&word, 1)),
        Error::DeviceLost { .. }
    );
    assert_fails!(ops.word(0), Error::DeviceLost { .. });
    assert_fails!(device.stream(), Error::DeviceLost { .. });
    drop((engine, ops, word));
    assert_fails!(ticket.wait(), Error::DeviceLost { .. });
    drop(ticket);
    device.trim()?;
    assert_eq!(faults(device).live_objects(), 0);
    Ok(())
}

fn a_loss_is_reported_only_once_no_kernel_can_touch_memory(device: &Device) -> Outcome {
    let (faulty, busy) = (device.stream()?, device.stream()?);
    let (started, ended) = (Arc::new(Barrier::new(2)), Arc::new(AtomicBool::new(false)));
    let (start, end) = (started.clone(), ended.clone());
    cpu::enqueue(busy.as_raw(), move || {
        start.wait();
        std::thread::sleep(Duration::from_millis(100));
        end.store(true, SeqCst);
    })?;
    started.wait();
    cpu::enqueue(faulty.as_raw(), bail)?;
    assert_fails!(faulty.synchronize(), Error::DeviceLost { .. });
    assert!(ended.load(SeqCst));
    Ok(())
}

/// Makes every kind of driver call, and panics if a result is wrong.
fn use_everything(engine: &Engine<u32>, ops: &Ops) -> Result<()> {
    engine.clear()?;
    let (library, start) = (Library::new(ops), ops.record_event()?);
    let (word, large) = (
        ops.zeros_unpooled::<u32>(1)?,
        ops.buffer_from(&[3u32; 100])?,
    );
    let (param, term) = (engine.param(0u32)?, Patched::scalar(0u32));
    engine.capture(0, || {
        ops.fold_param(&word, &param)?;
        ops.eager(|stream| stream.synchronize())?;
        ops.add_via(&word, 0, 1)?;
        ops.add(&word, &term)
    })?;
    for value in 1..5 {
        param.set(value)?;
        term.set(value)?;
        engine.replay(0)?;
    }
    let mut state = word.clone();
    for _ in 0..4 {
        state = engine.run(1, || ops.plus(&ops.plus(&state, 1)?, 1))?;
    }
    for bucket in [2, 2, 3, 3] {
        engine.run(bucket, || {
            ops.add_via(&large, 1, 1000)?;
            library.add(ops, &large, 1)
        })?;
    }
    let fork = ops.fork()?;
    ops.on(&fork).add(&state, 1)?;
    fork.join()?;
    let pinned = ops.device().pinned::<u32>(1)?;
    ops.copy(&pinned, &state)?;
    assert_eq!(pinned.to_vec()?, [Ops::folded([2, 4, 6, 8]) + 9]);
    assert_eq!(ops.get(&large)?[..2], [11, 7]);
    ops.record_event()?.elapsed_since(&start)?;
    ops.device().trim()
}
