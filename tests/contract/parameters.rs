//! Values that change between replays: device parameters, and patched ones.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        replays_in_flight_keep_the_parameters_that_they_started_with,
        arrays_stay_in_order_when_the_host_laps_the_staging_ring,
        parameters_on_many_pages_all_arrive,
        a_value_outside_the_declared_range_is_refused,
        a_parameter_cannot_be_set_in_a_step_or_used_by_another_engine,
        only_the_nodes_whose_value_changed_are_patched,
        a_patched_grid_is_checked_before_anything_runs,
        a_rebound_buffer_is_released_after_the_replays_that_read_it,
        a_renewed_exec_keeps_the_patches_made_long_before;
];

fn replays_in_flight_keep_the_parameters_that_they_started_with(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, param) = (ops.word(0)?, engine.param(0u32)?);
    engine.capture(0, || ops.fold_param(&word, &param))?;
    let gate = Gate::close(&ops)?;
    for value in 1..=20 {
        param.set(value)?;
        if value % 5 == 0 {
            ops.fold_param(&word, &param)?
        } else {
            engine.replay(0)?
        }
    }
    drop(gate);
    assert_eq!((ops.get(&word)?[0], param.get()), (Ops::folded(1..=20), 20));
    assert_eq!(counters(&engine).patches, 0);
    Ok(())
}

fn arrays_stay_in_order_when_the_host_laps_the_staging_ring(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (words, array) = (ops.zeros::<u32>(3)?, engine.param_array(200_000, 7u32)?);
    engine.capture(0, || ops.fold_array(&words, &array))?;
    for value in 0..20 {
        array.set(&[value, value + 1][..1 + value as usize % 2])?;
        engine.replay(0)?;
    }
    let second = (0..20).map(|value| if value % 2 == 0 { 7 } else { value + 1 });
    assert_eq!(
        ops.get(&words)?,
        [
            Ops::folded(0..20),
            Ops::folded(second),
            Ops::folded([7; 20])
        ]
    );
    Ok(())
}

fn parameters_on_many_pages_all_arrive(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let params = (0..2500u32)
        .map(|value| engine.param(value))
        .collect::<Result<Vec<_>>>()?;
    let (word, chosen) = (ops.word(0)?, [0, 1023, 1024, 2499]);
    engine.capture(0, || {
        chosen
            .iter()
            .try_for_each(|&at| ops.fold_param(&word, &params[at]))
    })?;
    engine.replay(0)?;
    params[0].set(5)?;
    params[2499].set(6)?;
    drop(params);
    engine.replay(0)?;
    assert_eq!(
        ops.get(&word)?,
        [Ops::folded([0, 1023, 1024, 2499, 5, 1023, 1024, 6])]
    );
    Ok(())
}

fn a_value_outside_the_declared_range_is_refused(device: &Device) -> Outcome {
    let (engine, _ops) = rig(device)?;
    let param = engine.param(1u32)?.within(1..4)?;
    let array = engine.param_array(2, u32::MAX)?.within(..10)?;
    let patched = Patched::scalar(0.5f32).within(0.0..=1.0)?;
    assert_fails!(param.set(4), Error::OutOfRange { .. });
    assert_fails!(param.clone().within(2..), Error::OutOfRange { .. });
    assert_fails!(array.set(&[1, 10]), Error::OutOfRange { .. });
    assert_fails!(array.set(&[1, 2, 3]), Error::LengthMismatch { .. });
    assert_fails!(patched.set(f32::NAN), Error::OutOfRange { .. });
    assert_eq!(param.get(), 1);
    Ok(())
}

fn a_parameter_cannot_be_set_in_a_step_or_used_by_another_engine(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (param, patched) = (engine.param(0u32)?, Patched::scalar(0u32));
    assert_fails!(engine.capture(0, || param.set(1)), Error::InsideStep { .. });
    assert_fails!(engine.run(0, || param.set(1)), Error::InsideStep { .. });
    assert_fails!(
        engine.capture(0, || patched.set(1)),
        Error::InsideStep { .. }
    );
    let other = ops.on(&device.stream()?);
    assert_fails!(
        other.fold_param(&other.word(0)?, &param),
        Error::InvalidArgument(_)
    );
    Ok(())
}

fn only_the_nodes_whose_value_changed_are_patched(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, a, b) = (ops.word(0)?, Patched::scalar(1u32), Patched::scalar(10u32));
    engine.capture(0, || {
        [&a, &b, &a]
            .into_iter()
            .try_for_each(|term| ops.add(&word, term))
    })?;
    for (term, value, patches) in [(&a, 1, 0), (&b, 20, 1), (&a, 2, 3), (&a, 2, 3)] {
        term.set(value)?;
        engine.replay(0)?;
        assert_eq!(counters(&engine).patches, patches);
    }
    assert_eq!(ops.get(&word)?, [12 + 22 + 24 + 24]);
    Ok(())
}

fn a_patched_grid_is_checked_before_anything_runs(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (total, grid) = (ops.word(0)?, Patched::grid(1));
    engine.capture(0, || {
        ops.add(&total, 100)?;
        ops.count_blocks(&total, Launch::patched(&grid, 1))
    })?;
    grid.set(0)?;
    assert_fails!(engine.replay(0), Error::InvalidLaunch { .. });
    assert_fails!(engine.replay(0), Error::InvalidLaunch { .. });
    grid.set(5)?;
    engine.replay(0)?;
    assert_eq!(ops.get(&total)?, [105]);
    Ok(())
}

fn a_rebound_buffer_is_released_after_the_replays_that_read_it(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, bound) = (ops.word(0)?, Patched::buffer(&ops.word(1)?));
    // SAFETY: these are the kernel's types, and any buffer that can be bound holds a word.
    engine.capture(0, || unsafe {
        ops.launch(&ops.kernel("fold"), (1, 1), &[&word, &bound, &1u32])
    })?;
    assert_fails!(bound.set(&ops.zeros(0)?), Error::LengthMismatch { .. });
    let gate = Gate::close(&ops)?;
    for value in 2..6 {
        engine.replay(0)?;
        bound.set(&ops.buffer_from(&[value, 0])?)?;
        device.memory()?;
    }
    engine.replay(0)?;
    drop(gate);
    assert_eq!(ops.get(&word)?, [Ops::folded(1..6)]);
    assert_eq!(settled_bytes(device)?, 2 * 256);
    Ok(())
}

fn a_renewed_exec_keeps_the_patches_made_long_before(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.patch_budget = 3)?;
    let (word, once, often) = (ops.word(0)?, Patched::scalar(0u32), Patched::scalar(0u32));
    engine.capture(0, || {
        ops.add(&word, &once).and_then(|()| ops.add(&word, &often))
    })?;
    once.set(1000)?;
    for value in 1..=12 {
        often.set(value)?;
        engine.replay(0)?;
    }
    assert_eq!(ops.get(&word)?, [12_078]);
    assert_eq!(
        counters(&engine).renewals,
        if follows_hip(device) { 2 } else { 0 }
    );
    Ok(())
}
