//! The runtime's own nodes, several ranks, the cost of a launch, and other libraries' resources.

use std::sync::Arc;
use std::time::Duration;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        fills_and_large_copies_keep_their_pattern_and_order_in_a_graph,
        ranks_can_see_and_force_their_plan_and_each_makes_one_collective_a_step,
        a_replay_adds_no_wait_and_call_and_completion_are_timed_apart,
        a_lent_stream_and_buffer_join_a_graph_and_outlive_the_engine;
    Cpu:
        eager_is_kept_exactly_where_it_wins;
];

fn fills_and_large_copies_keep_their_pattern_and_order_in_a_graph(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let len = repeats(device, 1 << 20) as usize;
    let (source, target, unrelated) = (ops.zeros(len)?, ops.zeros(len)?, ops.zeros::<u32>(1)?);
    engine.capture(0, || {
        ops.fill(&source, 0x0102_0304)?;
        ops.add(&source, 1)?;
        ops.copy(&target, &source)?;
        ops.add(&target, 1)
    })?;
    for _ in 0..2 {
        (0..scaled(3000)).try_for_each(|value| ops.fill(&unrelated, value))?;
        engine.replay(0)?;
        assert!(ops.get(&target)?.iter().all(|word| *word == 0x0102_0306));
        ops.fill(&source, 0)?;
        ops.fill(&target, 0)?;
    }
    Ok(())
}

fn ranks_can_see_and_force_their_plan_and_each_makes_one_collective_a_step(
    device: &Device,
) -> Outcome {
    let ranks = [rig(device)?, rig(device)?];
    let library = Library::new(&ranks[0].1);
    // A collective hangs unless every rank makes it equally often, so each rank counts its own.
    let made = [ranks[0].1.word(0)?, ranks[1].1.word(0)?];
    for (rank, (engine, ops)) in ranks.iter().enumerate() {
        for bucket in 0..3 {
            let (culprit, mut fails) = (library.clone(), (rank, bucket) == (1, 2));
            let fail_once = move |call: &ForeignCall| {
                if std::mem::take(&mut fails) {
                    culprit.synchronize(call);
                }
                Ok(())
            };
            engine.capture(bucket, || {
                library.add_with(ops, (&made[rank], 1), fail_once, |call| call)
            })?;
        }
        engine.set_frozen(true)?;
    }
    let plans = |bucket| Outcome::Ok([ranks[0].0.plan(bucket)?, ranks[1].0.plan(bucket)?]);
    assert_eq!(plans(1)?, [Plan::Replay; 2]);
    assert_eq!(
        plans(2)?,
        [Plan::Replay, Plan::Eager(EagerReason::CaptureFailed)]
    );
    assert_eq!(plans(9)?, [Plan::Eager(EagerReason::Frozen); 2]);

    for (step, bucket) in [0, 1, 9, 2, 0, 2].into_iter().enumerate() {
        let all_replay = plans(bucket)? == [Plan::Replay; 2];
        for ((engine, ops), made) in ranks.iter().zip(&made) {
            engine.set_enabled(all_replay)?;
            match engine.replay(bucket) {
                Err(Error::NotCaptured) => engine.run(bucket, || library.add(ops, made, 1))?,
                outcome => outcome?,
            }
            engine.set_enabled(true)?;
            assert_eq!(ops.get(made)?, [step as u32 + 1]);
        }
    }
    assert_eq!(
        ranks.each_ref().map(|(engine, _)| counters(engine).replays),
        [3, 3]
    );
    Ok(())
}

fn a_replay_adds_no_wait_and_call_and_completion_are_timed_apart(device: &Device) -> Outcome {
    for len in [1, repeats(device, 1000) as usize] {
        let (engine, ops) = rig_with(device, |options| options.keep_faster = true)?;
        let (state, launches) = (ops.zeros::<u32>(len)?, scaled(1000));
        engine.capture(0, || (0..launches).try_for_each(|_| ops.add(&state, 1)))?;
        (0..14).try_for_each(|_| engine.replay(0))?;
        let stats = stats_of(&engine, 0);
        for time in [stats.graph_time.unwrap(), stats.eager_time.unwrap()] {
            assert!(Duration::ZERO < time.call && time.call <= time.completion);
        }

        let plain = Engine::with_options(&ops, &EngineOptions::default())?;
        plain.capture(0, || (0..launches).try_for_each(|_| ops.add(&state, 1)))?;
        let gate = Gate::close(&ops)?;
        plain.replay(0)?;
        gate.assert(!ops.record_event()?.is_done()?);
        drop(gate);
        assert_eq!(ops.get(&state)?, vec![15 * launches; len]);
    }
    Ok(())
}

fn eager_is_kept_exactly_where_it_wins(device: &Device) -> Outcome {
    for (graph_is_slow, plan) in [
        (true, Plan::Eager(EagerReason::Slower)),
        (false, Plan::Replay),
    ] {
        let (engine, ops) = rig_with(device, |options| options.keep_faster = true)?;
        let (word, library, eager_stream) =
            (ops.word(0)?, Library::new(&ops), ops.as_raw() as usize);
        let host = library.clone();
        let handicap = move |call: &ForeignCall| {
            let is_slow = graph_is_slow != (call.stream() as usize == eager_stream);
            let delay = Duration::from_millis(if is_slow { 100 } else { 0 });
            host.on_host(call, Arc::new(move || std::thread::sleep(delay)))
        };
        engine.capture(0, || {
            library.add_with(&ops, (&word, 1), handicap, |call| call)
        })?;
        (0..14).try_for_each(|_| engine.replay(0))?;
        assert_eq!(engine.plan(0)?, plan);
    }
    Ok(())
}

fn a_lent_stream_and_buffer_join_a_graph_and_outlive_the_engine(device: &Device) -> Outcome {
    let (kernels, stream_owner, buffer_owner) =
        (Ops::new(device)?, Token::default(), Token::default());
    let (stream, lender) = borrowed_stream(device, &stream_owner)?;
    let (lent, library) = (lender.zeros::<u32>(1)?, Library::new(&kernels));
    let buffer = borrowed_buffer(&lender, &lent, &buffer_owner)?;
    let (raw_stream, raw_word) = (lender.as_raw(), lender.address(&lent)?);
    let (engine, ops) = (
        Engine::with_options(&stream, &EngineOptions::default())?,
        kernels.on(&stream),
    );
    engine.capture(0, || {
        ops.affine(&buffer, &buffer, 10, 0)?;
        library.add(&ops, &{ buffer }, 2)
    })?;
    for _ in 0..2 {
        // SAFETY: `lender` and `lent` keep both alive until the read below has ended.
        unsafe { library.raw_add(raw_stream, raw_word, 1) }?;
        engine.replay(0)?;
    }
    device.trim()?;
    assert!(buffer_owner.is_held() && counters(&engine).hits == 2);
    engine.invalidate(0)?;
    device.trim()?;
    assert!(!buffer_owner.is_held());
    drop((engine, ops, stream));
    assert!(!stream_owner.is_held());
    // SAFETY: as above.
    unsafe { library.raw_add(raw_stream, raw_word, 1) }?;
    assert_eq!(lender.read(&lent)?.wait()?, [133]);
    Ok(())
}
