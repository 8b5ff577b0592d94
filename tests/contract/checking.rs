//! `step_framework` compares a step with its graph, so that a host value gives no stale result.

use crate::common::*;
use crate::framework::{for_each_style, on_the_pool};
use crate::observing::events_of;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_host_value_that_changes_at_every_step_is_never_stale,
        a_row_that_is_picked_on_the_host_is_never_stale,
        a_graph_that_was_captured_ahead_is_checked_twice_in_a_row,
        checks_come_at_growing_intervals,
        a_late_difference_is_an_error_and_later_steps_are_eager,
        a_trusted_step_is_not_checked,
        a_closure_in_the_step_cannot_be_compared_and_so_is_eager,
        a_tensor_that_the_closure_keeps_is_the_one_that_replays_write,
        outputs_that_are_held_are_still_written_after_a_check,
        a_checked_step_that_frees_its_input_still_runs_once,
        a_step_that_replaces_its_state_gives_eagers_results;
    Gpus:
        a_host_value_that_goes_through_pinned_memory_is_never_stale;
];

fn a_host_value_that_changes_at_every_step_is_never_stale(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
        let mut events = String::new();
        for position in 0..8 {
            let step = || it.advance(&state, &weight, position);
            events += &events_of(|| engine.step(0, step).map(drop))?;
            assert_eq!(state.get()?, [Ops::folded(3..position + 4)]);
        }
        let argument = match it.style {
            Style::DriverAndPackedLaunches => 0,
            _ => 2,
        };
        let warning = format!("launch 1 (`combine`), argument {argument}");
        assert_eq!(events.matches(&warning).count(), 1, "{events}");
        let at = stats_of(&engine, 0).last_change.expect("it has changed");
        assert_eq!((&*at.kernel, at.argument), ("combine", Some(argument)));
        assert_eq!(engine.plan(0)?, Plan::Eager(EagerReason::HostValue));
        assert_eq!(eager_runs(&engine, EagerReason::HostValue), 6);
        engine.invalidate(0)?;
        assert_eq!(engine.plan(0)?, Plan::Capture);
        Ok(())
    })
}

fn a_row_that_is_picked_on_the_host_is_never_stale(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, table) = (it.tensor(&[0])?, it.tensor(&[1, 2, 3, 4, 5, 6])?);
        for position in 0..6 {
            // The row is a part of a temporary, whose own address differs in every capture.
            engine.step(0, || {
                let doubled = it.sum(&table, &table, 0)?;
                it.advance(&state, &it.view(doubled.address + 4 * position, 1), 0)
            })?;
        }
        assert_eq!(state.get()?, [Ops::folded([6, 12, 18, 24, 30, 36])]);
        Ok(())
    })
}

fn a_graph_that_was_captured_ahead_is_checked_twice_in_a_row(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    engine.wrap(0, || it.advance(&state, &weight, 0))?;
    for position in 0..5 {
        engine.step(0, || it.advance(&state, &weight, position))?;
    }
    assert_eq!(state.get()?, [Ops::folded(3..8)]);
    Ok(())
}

/// The steps, of `count`, at which the closure was called.
fn calls_among(count: u32, engine: &Engine<u32>, it: &Framework) -> Result<Vec<u32>> {
    let (state, mut calls) = (it.tensor(&[0])?, Vec::new());
    for step in 0..count {
        engine.step(0, || {
            calls.push(step);
            it.fold_words(&state, Words::of(1))
        })?;
    }
    assert_eq!(state.get()?, [Ops::folded(vec![1; count as usize])]);
    Ok(calls)
}

fn checks_come_at_growing_intervals(device: &Device) -> Outcome {
    let ((engine, it), count) = (on_the_pool(device)?, 20 + scaled(10_000));
    let mut expected = vec![0, 1, 2, 19, 148, 1173, 5270, 9367];
    expected.retain(|step| *step < count);
    assert_eq!(calls_among(count, &engine, &it)?, expected);
    let Counters {
        captures, checks, ..
    } = counters(&engine);
    assert_eq!((captures, checks), (1, expected.len() as u64 - 2));
    Ok(())
}

fn a_late_difference_is_an_error_and_later_steps_are_eager(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    let step = |term| engine.step(0, || it.advance(&state, &weight, term));
    (0..19).try_for_each(|_| step(0).map(drop))?;
    assert_fails!(step(1), Error::Mismatch(at) if at.argument == Some(2));
    (1..3).try_for_each(|term| step(term).map(drop))?;
    assert_eq!(
        state.get()?,
        [Ops::folded([3; 19].into_iter().chain([4, 5]))]
    );
    Ok(())
}

fn a_trusted_step_is_not_checked(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.check_framework_steps = false)?;
    let it = Framework::new(&ops, Style::Pool)?;
    assert_eq!(calls_among(30, &engine, &it)?, [0, 1]);
    Ok(())
}

fn a_closure_in_the_step_cannot_be_compared_and_so_is_eager(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (ops, library) = (&it.ops, &it.library);
    let (word, keyed) = (ops.word(0)?, ops.word(0)?);
    for term in 1..=5 {
        let with_no_key = || library.add_with(ops, (&word, term), |_| Ok(()), |call| call);
        engine.step(0, with_no_key)?;
        engine.step(1, || library.add(ops, &keyed, 2))?;
    }
    assert_eq!((ops.get(&word)?[0], ops.get(&keyed)?[0]), (15, 10));
    assert_eq!(stats_of(&engine, 1).counters.replays, 4);
    Ok(())
}

fn a_tensor_that_the_closure_keeps_is_the_one_that_replays_write(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (input, mut all, mut last, mut own) = (it.tensor(&[0])?, Vec::new(), None, None);
    for value in 0..25 {
        it.ops.write(&input.buffer()?, &[value])?;
        engine.step(0, || it.sum(&input, &input, 1).map(|it| all.push(it)))?;
        engine.step(1, || it.sum(&input, &input, 2).map(|it| last = Some(it)))?;
        engine.step(2, || {
            (it.ops.plus(&input.buffer()?, 3)).map(|it| own = Some(it))
        })?;
        assert_eq!(all.last().unwrap().get()?, [2 * value + 1]);
        assert_eq!(last.as_ref().unwrap().get()?, [2 * value + 2]);
        assert_eq!(it.ops.get(own.as_ref().unwrap())?, [value + 3]);
    }
    assert_eq!(counters(&engine).replays, 3 * 24);
    Ok(())
}

fn outputs_that_are_held_are_still_written_after_a_check(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let input = it.tensor(&[0])?;
    let step = || it.sum(&input, &input, 0);
    let output = engine.wrap(0, step)?;
    for value in 0..25 {
        it.ops.write(&input.buffer()?, &[value])?;
        engine.step(0, step)?;
        assert_eq!(output.get()?, [2 * value]);
    }
    assert_eq!(counters(&engine).checks, 3);
    Ok(())
}

fn a_checked_step_that_frees_its_input_still_runs_once(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (state, mut input) = (it.tensor(&[0])?, Some(it.tensor(&[1])?));
    for is_last in [false, false, true] {
        engine.step(0, || {
            it.advance(&state, input.as_ref().expect("it is called once"), 0)?;
            input.take_if(|_| is_last);
            Ok(())
        })?;
    }
    assert_eq!(state.get()?, [Ops::folded([3; 3])]);
    Ok(())
}

fn a_step_that_replaces_its_state_gives_eagers_results(device: &Device) -> Outcome {
    let (engine, it) = on_the_pool(device)?;
    let (mut cache, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    let other = it.tensor(&[0])?;
    for steps in 1..20 {
        engine.step(0, || it.sum(&cache, &weight, 0).map(|grown| cache = grown))?;
        // This one writes the scratch that the buckets share.
        engine.step(1, || it.advance(&other, &weight, 50))?;
        assert_eq!(cache.get()?, [steps]);
    }
    assert_eq!(eager_runs(&engine, EagerReason::Unstable), 18);
    Ok(())
}

fn a_host_value_that_goes_through_pinned_memory_is_never_stale(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (it, pinned) = (
        Framework::new(&ops, Style::Driver)?,
        device.pinned::<u32>(1)?,
    );
    let (state, host) = (it.tensor(&[0])?, ops.address(&pinned)?);
    for position in 0..6 {
        engine.step(0, || {
            let input = it.empty(1)?;
            // SAFETY: both sides have a word, and the read below has waited for the last copy.
            unsafe {
                host.write(position);
                (it.library).copy(ops.as_raw(), input.address, host as usize, 4)?;
            }
            it.advance(&state, &input, 0)
        })?;
        assert_eq!(state.get()?, [Ops::folded((0..=position).map(|it| 3 * it))]);
    }
    Ok(())
}
