//! Tickets, events, the ways of waiting for them, and threads.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_ticket_keeps_its_bytes_through_later_replays,
        a_ticket_waits_for_earlier_work_and_not_for_later,
        an_event_orders_two_streams_without_holding_the_host,
        events_time_the_work_between_them,
        tickets_and_events_can_be_awaited,
        a_pending_task_is_woken_when_its_read_arrives,
        every_wait_mode_waits_for_the_work,
        every_handle_works_from_any_thread,
        threads_that_share_an_engine_take_turns,
        engines_on_several_threads_capture_at_once;
];

fn a_ticket_keeps_its_bytes_through_later_replays(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    engine.capture(0, || ops.add(&word, 1))?;
    let replay_and_read = |_| engine.replay(0).and_then(|()| ops.read(&word));
    let tickets = (0..40).map(replay_and_read).collect::<Result<Vec<_>>>()?;
    drop((engine, ops, word));
    for (index, ticket) in tickets.iter().enumerate().rev() {
        assert_eq!(ticket.wait()?, [index as u32 + 1]);
    }
    Ok(())
}

fn a_ticket_waits_for_earlier_work_and_not_for_later(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let word = ops.word(1)?;
    let before = ops.read(&word)?;
    let gate = Gate::close(&ops)?;
    ops.add(&word, 1)?;
    let after = ops.read(&word)?;
    assert_eq!(before.wait()?, [1]);
    gate.assert(!after.is_done()?);
    drop(gate);
    assert_eq!(after.wait()?, [2]);
    assert!(after.is_done()?);
    Ok(())
}

fn an_event_orders_two_streams_without_holding_the_host(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let other = ops.on(&device.stream()?);
    let word = other.word(1)?;
    let gate = Gate::close(&ops)?;
    ops.add(&word, 2)?;
    let event = ops.record_event()?;
    other.wait_event(&event)?;
    other.affine(&word, &word, 10, 0)?;
    let ticket = other.read(&word)?;
    gate.assert(!event.is_done()? && !ticket.is_done()?);
    drop(gate);
    assert_eq!(ticket.wait()?, [30]);
    Ok(())
}

fn events_time_the_work_between_them(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let start = ops.record_event()?;
    start.wait()?;
    thread::sleep(Duration::from_millis(5));
    ops.zeros::<u32>(1000)?;
    let end = ops.record_event()?;
    assert!(end.elapsed_since(&start)? > Duration::ZERO);
    assert_eq!(start.elapsed_since(&end)?, Duration::ZERO);
    Ok(())
}

fn tickets_and_events_can_be_awaited(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let word = ops.word(4)?;
    pollster::block_on(async {
        ops.add(&word, 1)?;
        ops.record_event()?.await?;
        assert_eq!(ops.read(&word)?.await?, [5]);
        Ok(())
    })
}

fn a_pending_task_is_woken_when_its_read_arrives(device: &Device) -> Outcome {
    struct Bell(mpsc::Sender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let ops = Ops::new(device)?;
    let (word, (bell, rung)) = (ops.word(4)?, mpsc::channel());
    let waker = Waker::from(Arc::new(Bell(bell)));
    let gate = Gate::close(&ops)?;
    let mut ticket = pin!(ops.read(&word)?);
    let pending = ticket
        .as_mut()
        .poll(&mut Context::from_waker(&waker))
        .is_pending();
    gate.assert(pending);
    drop(gate);
    if pending {
        rung.recv_timeout(Duration::from_secs(60))?;
    }
    assert!(ticket.is_done()?);
    Ok(())
}

fn every_wait_mode_waits_for_the_work(device: &Device) -> Outcome {
    for mode in [WaitMode::Spin, WaitMode::Yield, WaitMode::Block] {
        let ops = Ops::new(&reopen(device, |options| options.wait_mode = Some(mode))?)?;
        let word = ops.word(1)?;
        let gate = Gate::close(&ops)?;
        ops.add(&word, 1)?;
        let ticket = ops.read(&word)?;
        let opener = thread::spawn(move || {
            thread::sleep(Duration::from_millis(5));
            drop(gate);
        });
        assert_eq!(ticket.wait()?, [2], "{mode:?}");
        opener.join().unwrap();
    }
    Ok(())
}

fn every_handle_works_from_any_thread(device: &Device) -> Outcome {
    fn on_a_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(body).join().unwrap())
    }
    let (engine, ops) = on_a_new_thread(|| rig(device))?;
    let word = on_a_new_thread(|| ops.word(0))?;
    let param = on_a_new_thread(|| engine.param(0u32))?;
    on_a_new_thread(|| engine.capture(0, || ops.fold_param(&word, &param)))?;
    on_a_new_thread(|| param.set(8))?;
    on_a_new_thread(|| engine.replay(0))?;
    let ticket = on_a_new_thread(|| ops.read(&word))?;
    on_a_new_thread(|| drop((word, param, engine, ops)));
    assert_eq!(on_a_new_thread(|| ticket.wait())?, [8]);
    assert_eq!(settled_bytes(device)?, 0);
    Ok(())
}

fn threads_that_share_an_engine_take_turns(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 2)?;
    let (word, steps) = (ops.word(0)?, repeats(device, 1000));
    thread::scope(|scope| {
        for bucket in 0..4 {
            let (engine, ops, word) = (&engine, &ops, &word);
            scope.spawn(move || {
                for _ in 0..steps {
                    engine.run(bucket, || ops.add_via(word, 1, 8)).unwrap();
                }
            });
        }
    });
    assert_eq!(ops.get(&word)?, [4 * steps]);
    Ok(())
}

fn engines_on_several_threads_capture_at_once(device: &Device) -> Outcome {
    let (kernels, steps) = (Ops::new(device)?, repeats(device, 400));
    let work = || -> Result<Vec<u32>> {
        let ops = kernels.on(&device.stream()?);
        let (engine, word) = (
            Engine::with_options(&ops, &EngineOptions::default())?,
            ops.word(0)?,
        );
        for step in 0..steps {
            engine.capture(step % 3, || ops.add_via(&word, 1, 64 << (step % 5)))?;
            engine.replay(step % 3)?;
            ops.get(&ops.plus(&word, 0)?)?;
        }
        assert_eq!(counters(&engine).eager_runs(), 0);
        ops.get(&word)
    };
    thread::scope(|scope| {
        for worker in [(); 3].map(|()| scope.spawn(work)) {
            assert_eq!(worker.join().unwrap()?, [steps]);
        }
        Ok(())
    })
}
