//! Bytes in a framework's arguments that only look like addresses change no result and raise no error.

use std::cell::Cell;

use crate::common::*;
use crate::framework::for_each_style;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_number_that_equals_a_temporarys_address_stays_as_it_is,
        an_end_pointer_stays_with_its_beginning,
        an_old_address_in_padding_costs_a_capture_and_is_no_error,
        padding_that_changes_makes_a_step_eager_and_is_no_error,
];

fn a_number_that_equals_a_temporarys_address_stays_as_it_is(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, number) = (it.tensor(&[0])?, Cell::new(0));
        for bucket in 0..3 {
            engine.wrap(bucket, || {
                let (_before, temporary) = (it.empty(1000)?, it.empty(256 << bucket)?);
                number.set(temporary.address + 4);
                it.fold_words(&state, Words::of(number.get()))
            })?;
            it.ops.write(&state.buffer()?, &[0])?;
            engine.replay(bucket)?;
            assert_eq!(state.get()?, [Words::of(number.get()).result()]);
        }
        Ok(())
    })
}

fn an_end_pointer_stays_with_its_beginning(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let state = it.tensor(&[0])?;
        // Whichever way an allocator goes, some of these end where another begins.
        let step = || {
            let hole = it.empty(192)?;
            let first = it.empty(512)?;
            it.fold_words(&state, Words::ends_of(&hole))?;
            drop(hole);
            let (second, third) = (it.empty(256)?, it.empty(192)?);
            let output = it.style.uses_the_pool().then(|| it.empty(512));
            for tensor in [&third, &second, &first] {
                it.fold_words(&state, Words::ends_of(tensor))?;
            }
            output.transpose()
        };
        (0..5).try_for_each(|_| engine.step(0, step).map(drop))?;
        assert_eq!(
            state.get()?,
            [Ops::folded([768, 768, 1024, 2048].repeat(5))]
        );
        assert_eq!(counters(&engine).replays, 4);
        Ok(engine.compare(0, step)?)
    })
}

fn an_old_address_in_padding_costs_a_capture_and_is_no_error(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let (state, mut unrelated) = (it.tensor(&[0])?, Some(it.tensor(&[0])?));
        let padding = unrelated.as_ref().map_or(0, |it| it.address);
        for step in 0..40 {
            unrelated.take_if(|_| step == 10);
            let words = Words {
                padding,
                ..Words::of(5)
            };
            engine.step(0, || it.fold_words(&state, words))?;
        }
        assert_eq!(state.get()?, [Ops::folded([5; 40])]);
        assert!(counters(&engine).replays >= 38);
        Ok(())
    })
}

fn padding_that_changes_makes_a_step_eager_and_is_no_error(device: &Device) -> Outcome {
    for_each_style(device, |engine, it| {
        let state = it.tensor(&[0])?;
        let unrelated = it.tensor(&[0; 40])?;
        for step in 0..40 {
            let mut words = Words::of(5);
            words.padding = unrelated.address + 4 * step;
            engine.step(0, || it.fold_words(&state, words))?;
        }
        assert_eq!(state.get()?, [Ops::folded([5; 40])]);
        assert_eq!(eager_runs(&engine, EagerReason::HostValue), 38);
        Ok(())
    })
}
