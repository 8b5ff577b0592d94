//! A framework's step: capture, replay, its outputs, its errors, and `check`.

use std::sync::Arc;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_frameworks_step_that_allocates_replays_as_it_runs_eagerly,
        the_engine_keeps_a_frameworks_outputs_until_eviction,
        a_framework_steps_own_error_or_panic_comes_back_and_keeps_the_older_graph,
        the_engines_own_calls_keep_their_order_in_a_frameworks_step,
        a_frameworks_step_waits_for_a_buffer_of_another_stream,
        a_frameworks_step_is_refused_reads_waits_and_engine_calls,
        freed_or_reassigned_framework_memory_is_an_error_and_not_a_launch,
        a_frameworks_step_that_replaces_its_state_is_refused,
        check_names_the_kernel_and_argument_that_a_framework_froze,
        check_overlooks_an_address_on_the_hosts_stack,
        step_framework_warms_up_captures_checks_and_then_skips_the_closure,
        step_framework_is_eager_when_the_bucket_can_have_no_graph,
        a_frameworks_bucket_has_statistics_a_picture_and_the_off_switch,
        run_replaces_a_frameworks_graph;
    Cpu:
        a_cpu_library_can_use_the_pools_temporaries,
        each_driver_call_can_fail_in_a_frameworks_step;
];

/// The unit in which a framework's temporaries get memory.
pub const PAGE: usize = 2 << 20;

/// Calls `body` for each style of framework that the device has, with a new engine.
pub fn for_each_style(
    device: &Device,
    body: impl Fn(Engine<u32>, Framework) -> Outcome,
) -> Outcome {
    for &style in Style::all(&Ops::new(device)?) {
        let (engine, ops) = rig(device)?;
        body(engine, Framework::new(&ops, style)?)
            .map_err(|error| format!("{style:?}: {error}"))?;
    }
    Ok(())
}

pub fn on_the_pool(device: &Device) -> Result<(Engine<u32>, Framework)> {
    let (engine, ops) = rig(device)?;
    Ok((engine, Framework::new(&ops, Style::Pool)?))
}

fn a_frameworks_step_that_allocates_replays_as_it_runs_eagerly(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, weight) = (it.tensor(&[0, 0])?, it.tensor(&[1, 2])?);
        let mut calls = 0;
        engine.wrap(0, || {
            calls += 1;
            it.advance(&state, &weight, 4)
        })?;
        assert_eq!((calls, state.get()?), (1, vec![0, 0]));
        // What the step freed is handed out again, and no replay may touch it.
        let bystanders = [it.tensor(&[8, 8])?, it.tensor(&[9, 9])?];
        (0..3).try_for_each(|_| engine.replay(0))?;
        assert_eq!(state.get()?, [Ops::folded([7; 3]), Ops::folded([10; 3])]);
        assert_eq!(
            [bystanders[0].get()?, bystanders[1].get()?],
            [[8, 8], [9, 9]]
        );
        assert_eq!(counters(&engine).replays, 3);
        Ok(())
    })
}

fn the_engine_keeps_a_frameworks_outputs_until_eviction(device: &Device) -> Outcome {
    let ((engine, it), token) = (on_the_pool(device)?, Token::default());
    let input = it.tensor(&[1])?;
    let before = settled_bytes(device)?;
    let step = || {
        Ok((
            it.sum(&it.sum(&input, &input, 0)?, &input, 0)?,
            token.clone(),
        ))
    };
    assert_eq!(engine.wrap(0, step)?.0.get()?, [0]);
    for value in [2, 5] {
        it.ops.write(&input.buffer()?, &[value])?;
        let outputs = engine.replay_framework::<(Tensor, Token)>(0)?;
        assert_eq!(outputs.0.get()?, [3 * value]);
    }
    assert_fails!(engine.replay_framework::<Tensor>(0), Error::InvalidArgument(text) if text.contains("Tensor"));
    assert_fails!(engine.replay_framework::<Tensor>(1), Error::NotCaptured);
    assert_eq!((counters(&engine).replays, token.is_held()), (2, true));
    engine.invalidate(0)?;
    assert_eq!((settled_bytes(device)?, token.is_held()), (before, false));
    Ok(())
}

fn a_framework_steps_own_error_or_panic_comes_back_and_keeps_the_older_graph(
    device: &Device,
) -> Outcome {
    #[derive(Debug, PartialEq)]
    struct Mine(u32);
    for_each_style(device, |engine, it| {
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        engine.wrap(0, || it.advance(&state, &weight, 0))?;
        let failing = || {
            it.advance(&state, &weight, 50)
                .map_or(Ok(()), |()| Err(Mine(7)))
        };
        // SAFETY: the step reaches its tensors through arguments.
        let outcome = unsafe { engine.capture_framework(0, failing) };
        assert_fails!(outcome, StepError::Step(Mine(7)));
        assert!(panics(
            || engine.wrap(0, || it.sum(&state, &weight, 0).map(|_| bail::<()>()))
        ));
        engine.replay(0)?;
        assert_eq!(state.get()?, [3]);
        Ok(())
    })
}

fn the_engines_own_calls_keep_their_order_in_a_frameworks_step(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (ops, state, weight) = (&it.ops, it.tensor(&[0])?, it.tensor(&[1])?);
        let (param, patched) = (engine.param(0)?, Patched::scalar(0u32));
        let outputs = engine.wrap(0, || {
            it.advance(&state, &weight, 0)?;
            ops.fold_param(&state.buffer()?, &param)?;
            let own = ops.buffer_from(&[5])?;
            let temporary = it.sum(&weight, &weight, 0)?;
            ops.add(&temporary.buffer()?, &patched)?;
            it.combine_into(&state, (&state, 31), &temporary, 0)?;
            ops.fold(&state.buffer()?, &own)?;
            ops.plus(&state.buffer()?, 1)
        })?;
        let mut expected = Vec::new();
        for value in [10, 20] {
            param.set(value)?;
            patched.set(value + 1)?;
            engine.replay(0)?;
            expected.extend([3, value, value + 3, 5]);
            assert_eq!(ops.get(&outputs)?, [Ops::folded(expected.clone()) + 1]);
        }
        Ok(())
    })
}

fn a_frameworks_step_waits_for_a_buffer_of_another_stream(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, other) = (it.tensor(&[1])?, it.ops.on(&device.stream()?));
    let input = other.word(6)?;
    engine.wrap(0, || it.ops.fold(&state.buffer()?, &input))?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [37]);
    Ok(())
}

fn a_frameworks_step_is_refused_reads_waits_and_engine_calls(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, other) = (it.tensor(&[1])?, device.stream()?);
    let refused: [&dyn Fn() -> Result<()>; 5] = [
        &|| state.get().map(drop),
        &|| it.ops.synchronize(),
        &|| other.allocate(4).map(drop),
        &|| device.compile(program()).map(drop),
        &|| engine.replay(0),
    ];
    for action in refused {
        assert_fails!(engine.wrap(0, action), Error::InsideStep { .. });
    }
    assert_fails!(
        engine.wrap(0, || Ok(state.get().is_ok())),
        Error::Spoiled { .. }
    );
    engine.wrap(0, || it.advance(&state, &state, 0))?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [34]);
    Ok(())
}

fn freed_or_reassigned_framework_memory_is_an_error_and_not_a_launch(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        // HIP's stream-ordered allocator does not tell.
        if !it.style.uses_the_pool() && follows_hip(device) {
            return Ok(());
        }
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        engine.wrap(0, || it.combine_into(&state, (&state, 1), &weight, 0))?;
        engine.replay(0)?;
        drop(weight);
        let argument = Some(usize::from(it.style != Style::DriverAndPackedLaunches));
        assert_fails!(engine.replay(0), Error::MemoryFreed(at) if at.kernel == "combine" && at.argument == argument);
        let weight = it.tensor(&[100])?;
        engine.set_enabled(false)?;
        assert_fails!(engine.replay(0), Error::MemoryFreed(_));
        engine.set_enabled(true)?;
        assert_eq!(state.get()?, [1]);

        let step = || it.combine_into(&state, (&state, 1), &weight, 0);
        (0..3).try_for_each(|_| engine.step(0, step).map(drop))?;
        assert_eq!((state.get()?, counters(&engine).captures), (vec![301], 2));
        Ok(())
    })
}

fn a_frameworks_step_that_replaces_its_state_is_refused(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (mut cache, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        let outcome = engine.wrap(0, || it.sum(&cache, &weight, 0).map(|grown| cache = grown));
        assert_fails!(outcome, error @ Error::Uncapturable { .. } if error.to_string().contains("KV cache"));
        assert!(!engine.contains(0)?);
        cache = it.tensor(&[0])?;
        engine.wrap(0, || it.advance(&cache, &weight, 0))?;
        engine.replay(0)?;
        assert_eq!(cache.get()?, [3]);
        Ok(())
    })
}

fn check_names_the_kernel_and_argument_that_a_framework_froze(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, weight, spare) = (it.tensor(&[0])?, it.tensor(&[1])?, it.tensor(&[2])?);
        let step = |state: &Tensor, position| {
            it.advance(state, &weight, position)?;
            (it.style.uses_the_pool().then(|| it.sum(state, state, 0))).transpose()
        };
        assert_fails!(engine.compare(0, || step(&state, 5)), Error::NotCaptured);
        engine.wrap(0, || step(&state, 5))?;
        engine.compare(0, || step(&state, 5))?;

        let Err(Error::Mismatch(frozen)) = engine.compare(0, || step(&state, 6)) else {
            panic!("the position is frozen")
        };
        let argument = if it.style == Style::DriverAndPackedLaunches {
            0
        } else {
            2
        };
        assert_eq!(
            (frozen.launch, &*frozen.kernel, frozen.argument),
            (1, "combine", Some(argument))
        );
        assert_fails!(engine.compare(0, || step(&spare, 5)), Error::Mismatch(at) if (at.launch, at.argument) == (2, Some(0)));
        engine.replay(0)?;
        assert_eq!((state.get()?, spare.get()?), (vec![8], vec![2]));
        Ok(())
    })
}

fn check_overlooks_an_address_on_the_hosts_stack(device: &Device) -> Outcome {
    static ELSEWHERE: u32 = 3;
    let (engine, it) = on_the_pool(device)?;
    let on_stack = [1u32, 2];
    // SAFETY: with a length of zero, the kernel reads through neither pointer.
    let step = |pointer: *const u32| unsafe {
        (it.ops).launch(&it.ops.kernel("fold"), (1, 1), &[&pointer, &pointer, &0u32])
    };
    engine.wrap(0, || step(&on_stack[0]))?;
    engine.compare(0, || step(std::hint::black_box(&on_stack[1])))?;
    assert_fails!(engine.compare(0, || step(&ELSEWHERE)), Error::Mismatch(_));
    Ok(())
}

fn step_framework_warms_up_captures_checks_and_then_skips_the_closure(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    let mut calls = 0;
    for steps in 1..=5 {
        let output = engine.step(0, || {
            calls += 1;
            it.advance(&state, &weight, 0)?;
            it.sum(&state, &weight, 0)
        })?;
        assert_eq!(output.get()?, [Ops::folded(vec![3; steps]) + 1]);
    }
    let warm_ups = eager_runs(&engine, EagerReason::WarmUp);
    assert_eq!((calls, warm_ups, counters(&engine).replays), (3, 1, 4));
    Ok(())
}

fn step_framework_is_eager_when_the_bucket_can_have_no_graph(device: &Device) -> Outcome {
    use EagerReason::{Disabled, Frozen, OverBudget, Overflow};
    for reason in [Disabled, Frozen, OverBudget, Overflow] {
        let (engine, ops) = rig_with(device, |options| {
            options.max_entries = 1;
            options.max_bytes = (reason == OverBudget).then_some(100);
        })?;
        let it = Framework::new(&ops, Style::Pool)?;
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        engine.set_enabled(reason != Disabled)?;
        engine.set_frozen(reason == Frozen)?;
        let terms = Vec::from_iter((0..12).map(|step| step % 2));
        for &term in &terms {
            engine.step(term, || it.advance(&state, &weight, term))?;
        }
        assert_eq!(
            state.get()?,
            [Ops::folded(terms.iter().map(|term| term + 3))]
        );
        assert!(eager_runs(&engine, reason) >= 4, "{reason}");
        assert_eq!(
            counters(&engine).replays + counters(&engine).eager_runs(),
            12
        );
    }
    Ok(())
}

fn a_frameworks_bucket_has_statistics_a_picture_and_the_off_switch(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        engine.wrap(0, || it.advance(&state, &weight, 0))?;
        let picture = engine.to_dot(0)?;
        let count = |word| picture.matches(word).count();
        assert_eq!((count("combine"), count("temporary")), (3, 2));
        assert_eq!(stats_of(&engine, 0).launches, 3);
        assert!((512..=PAGE).contains(&engine.stats()?.scratch_bytes));
        engine.set_enabled(false)?;
        engine.replay(0)?;
        // CUDA's memory nodes have memory only inside a graph.
        let can_be_eager = it.style.uses_the_pool() || follows_hip(device);
        assert_eq!(
            (state.get()?, eager_runs(&engine, EagerReason::Disabled)),
            (vec![3], can_be_eager.into())
        );
        engine.set_frozen(true)?;
        assert_fails!(engine.wrap(1, || Ok(())), Error::Frozen);
        Ok(())
    })
}

fn run_replaces_a_frameworks_graph(device: &Device) -> Outcome {
    let ((engine, it), token) = (on_the_pool(device)?, Token::default());
    let word = it.ops.word(0)?;
    engine.wrap(0, || it.ops.add(&word, 1).map(|()| token.clone()))?;
    engine.run(0, || it.ops.add(&word, 2))?;
    engine.replay(0)?;
    assert_fails!(engine.replay_framework::<Token>(0), Error::NotCaptured);
    device.trim()?;
    assert_eq!((it.ops.get(&word)?, token.is_held()), (vec![4], false));
    Ok(())
}

fn a_cpu_library_can_use_the_pools_temporaries(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    let step = || {
        let temporary = it.sum(&weight, &weight, 0)?;
        // SAFETY: the temporary is freed later on the same stream.
        unsafe { (it.library).raw_add(it.ops.as_raw(), temporary.address as *mut u32, 5) }?;
        it.combine_into(&state, (&state, 31), &temporary, 0)
    };
    engine.wrap(0, step)?;
    engine.compare(0, step)?;
    let bystander = it.tensor(&[9])?;
    (0..2).try_for_each(|_| engine.replay(0))?;
    assert_eq!(
        (state.get()?[0], bystander.get()?[0]),
        (Ops::folded([7, 7]), 9)
    );
    Ok(())
}

fn each_driver_call_can_fail_in_a_frameworks_step(device: &Device) -> Outcome {
    let work = || -> Result<()> {
        let (engine, it) = on_the_pool(device)?;
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        let step = || {
            it.advance(&state, &weight, 0)
                .and_then(|()| it.sum(&state, &weight, 0))
        };
        let outputs: Vec<Arc<Tensor>> = (0..3)
            .map(|_| engine.step(0, step))
            .collect::<Result<_>>()?;
        assert_eq!(outputs[2].get()?, [Ops::folded([3; 3]) + 1]);
        // A capture that the driver failed has left the bucket eager.
        match eager_runs(&engine, EagerReason::CaptureFailed) {
            0 => engine.compare(0, step),
            _ => Ok(()),
        }
    };
    let faults = faults(device);
    for failing in 0.. {
        let start = faults.calls();
        faults.fail_after(failing);
        if let Err(error) = work() {
            assert!(
                error.to_string().contains("injected fault"),
                "call {failing}: {error}"
            );
        }
        let reached = faults.calls() - start > failing;
        faults.fail_after(u64::MAX);
        assert_eq!(
            (settled_bytes(device)?, faults.live_objects()),
            (0, 0),
            "call {failing}"
        );
        if !reached {
            assert!(failing > 50, "the workload makes only {failing} calls");
            break;
        }
    }
    Ok(())
}
