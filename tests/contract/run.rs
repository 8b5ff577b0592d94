//! `run`: what it notices, and what becomes of a step's outputs.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        run_hits_patches_or_captures_according_to_what_changed,
        run_notices_each_change_and_its_undoing_after_many_hits,
        run_undoes_a_patch_that_a_replay_made,
        run_lets_go_of_a_buffer_that_the_step_no_longer_names,
        run_keeps_uploads_up_to_date_without_patching,
        run_follows_buffers_that_shrink_and_grow,
        a_loop_that_drops_its_output_neither_patches_nor_captures,
        a_loop_that_holds_its_previous_output_neither_patches_nor_captures,
        a_loop_that_feeds_its_output_back_settles,
        no_output_that_is_held_is_ever_overwritten,
        an_output_is_not_reused_under_a_reader_on_another_stream,
        an_output_is_not_reused_under_a_step_that_is_still_recording,
        an_output_that_a_captured_graph_reads_is_not_reused,
        replaying_a_run_whose_input_was_reused_is_an_error,
        a_host_action_issues_what_was_recorded_and_leaves_the_rest_eager,
        a_step_that_fails_under_run_leaves_what_eager_would;
];

fn run_hits_patches_or_captures_according_to_what_changed(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (a, b) = (ops.word(0)?, ops.word(0)?);
    let steps = [
        ((&a, 1, 1), (1, 0)),
        ((&a, 1, 1), (1, 0)),
        ((&a, 2, 1), (1, 1)),
        ((&b, 2, 1), (1, 2)),
        ((&b, 2, 2), (2, 2)),
        ((&b, 2, 2), (2, 2)),
    ];
    for ((word, term, launches), expected) in steps {
        engine.run(0, || (0..launches).try_for_each(|_| ops.add(word, term)))?;
        let counters = counters(&engine);
        assert_eq!((counters.captures, counters.patches), expected);
    }
    assert_eq!((ops.get(&a)?[0], ops.get(&b)?[0]), (4, 10));
    assert_eq!((counters(&engine).replays, counters(&engine).hits), (6, 4));
    Ok(())
}

fn run_notices_each_change_and_its_undoing_after_many_hits(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let step = |words: &Buffer<u32>, change: &str| {
        let one_if = |name| u32::from(change == name);
        let (first, second) = (ops.word(1)?, ops.word(2)?);
        let at = one_if("offset") as usize;
        ops.add(&words.view(at..=at)?, 1 + one_if("scalar"))?;
        ops.count_blocks(words, (1 + one_if("grid"), 1))?;
        ops.fold(words, if change == "local" { &second } else { &first })?;
        let launches = 1 + one_if("longer") - one_if("shorter");
        (0..launches).try_for_each(|_| ops.add(words, 7))
    };
    let (words, expected) = (ops.zeros(2)?, ops.zeros(2)?);
    for change in ["scalar", "offset", "grid", "local", "longer", "shorter"] {
        engine.clear()?;
        for change in ["", "", "", change, "", change, change, change, ""] {
            engine.run(0, || step(&words, change))?;
            step(&expected, change)?;
        }
        assert_eq!(ops.get(&words)?, ops.get(&expected)?, "{change}");
    }
    assert!(counters(&engine).hits >= 24);
    Ok(())
}

fn run_undoes_a_patch_that_a_replay_made(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, term) = (ops.word(0)?, Patched::scalar(1u32));
    for _ in 0..3 {
        engine.run(0, || ops.add(&word, &term))?;
    }
    term.set(100)?;
    engine.replay(0)?;
    engine.run(0, || ops.add(&word, 1))?;
    assert_eq!(ops.get(&word)?, [104]);
    Ok(())
}

fn run_lets_go_of_a_buffer_that_the_step_no_longer_names(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let kept = ops.word(0)?;
    let baseline = settled_bytes(device)?;
    let dropped = ops.word(0)?;
    for word in [&dropped, &dropped, &dropped, &kept] {
        engine.run(0, || ops.add(word, 1))?;
    }
    drop(dropped);
    assert_eq!(settled_bytes(device)?, baseline);
    Ok(())
}

fn run_keeps_uploads_up_to_date_without_patching(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (small, large) = (ops.word(0)?, ops.zeros::<u32>(100)?);
    let gate = Gate::close(&ops)?;
    for value in 1..6 {
        engine.run(0, || {
            ops.fold(&small, &ops.word(value)?)?;
            ops.fold(&large, &ops.buffer_from(&[value; 100])?)
        })?;
    }
    drop(gate);
    assert_eq!(ops.get(&small)?, [Ops::folded(1..6)]);
    assert_eq!(ops.get(&large)?, [Ops::folded(1..6); 100]);
    assert_eq!(work(&engine), (1, 0, 0));
    Ok(())
}

fn run_follows_buffers_that_shrink_and_grow(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    for len in [100, 10, 100, 300] {
        let output = engine.run(0, || {
            ops.plus(&ops.buffer_from(&vec![len; len as usize])?, 1)
        })?;
        assert_eq!(ops.get(&output)?, vec![len + 1; len as usize]);
    }
    assert_eq!(counters(&engine).captures, 2);
    Ok(())
}

fn a_loop_that_drops_its_output_neither_patches_nor_captures(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let input = ops.word(0)?;
    for value in 0..10 {
        ops.write(&input, &[value])?;
        assert_eq!(
            ops.get(&engine.run(0, || ops.plus(&input, 1))?)?,
            [value + 1]
        );
    }
    assert_eq!(work(&engine), (1, 0, 0));
    Ok(())
}

fn a_loop_that_holds_its_previous_output_neither_patches_nor_captures(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let input = ops.word(0)?;
    let mut previous = ops.word(0)?;
    for value in 0..10 {
        ops.write(&input, &[value])?;
        let output = engine.run(0, || ops.plus(&input, 1))?;
        assert_eq!(
            (ops.get(&previous)?[0], ops.get(&output)?[0]),
            (value, value + 1)
        );
        previous = output;
    }
    assert_eq!(work(&engine), (2, 0, 0));
    Ok(())
}

fn a_loop_that_feeds_its_output_back_settles(device: &Device) -> Outcome {
    for moves_input in [false, true] {
        let (engine, ops) = rig(device)?;
        let (mut state, mut settled) = (ops.word(0)?, None);
        for step in 0..12 {
            state = match moves_input {
                true => engine.run(0, || ops.plus(&{ state }, 1))?,
                false => engine.run(0, || ops.plus(&state, 1))?,
            };
            if step >= 3 {
                assert_eq!(*settled.get_or_insert(work(&engine)), work(&engine));
            }
        }
        assert_eq!(ops.get(&state)?, [12]);
        assert_eq!(counters(&engine).replays, 12);
    }
    Ok(())
}

fn no_output_that_is_held_is_ever_overwritten(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let input = ops.buffer_from(&[0, 0])?;
    let step = |value| engine.run(value % 2, || ops.plus(&input, value))?.view(1..);
    let outputs = (0..12).map(step).collect::<Result<Vec<_>>>()?;
    for (value, output) in outputs.iter().enumerate() {
        assert_eq!(ops.get(output)?, [value as u32]);
    }
    Ok(())
}

fn an_output_is_not_reused_under_a_reader_on_another_stream(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (other, input) = (ops.on(&device.stream()?), ops.word(1)?);
    let output = engine.run(0, || ops.plus(&input, 0))?;
    ops.synchronize()?;
    let gate = Gate::close(&other)?;
    let ticket = other.read(&output)?;
    drop(output);
    ops.write(&input, &[2])?;
    let next = ops.read(&engine.run(0, || ops.plus(&input, 0))?)?;
    gate.assert(!next.is_done()?);
    drop(gate);
    assert_eq!((ticket.wait()?[0], next.wait()?[0]), (1, 2));
    Ok(())
}

fn an_output_is_not_reused_under_a_step_that_is_still_recording(device: &Device) -> Outcome {
    let (producer, ops) = rig(device)?;
    let (consumer, other) = rig(device)?;
    let produce = |value| producer.run(0, || ops.word(value));
    let output = produce(1)?;
    let consumed = consumer.run(0, || {
        let copy = other.plus(&{ output }, 0)?;
        std::thread::scope(|scope| scope.spawn(|| ops.get(&produce(2)?)).join().unwrap())?;
        Ok(copy)
    })?;
    assert_eq!(other.get(&consumed)?, [1]);
    Ok(())
}

fn an_output_that_a_captured_graph_reads_is_not_reused(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, output) = (ops.word(0)?, engine.run(0, || ops.word(1))?);
    engine.capture(1, || ops.copy(&word, &{ output }))?;
    engine.run(0, || ops.word(2))?;
    engine.replay(1)?;
    assert_eq!(ops.get(&word)?, [1]);
    Ok(())
}

fn replaying_a_run_whose_input_was_reused_is_an_error(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, output) = (ops.word(0)?, engine.run(0, || ops.word(1))?);
    engine.run(1, || ops.fold(&word, &{ output }))?;
    engine.replay(1)?;
    engine.run(0, || ops.word(2))?;
    assert_fails!(engine.replay(1), Error::Stale);
    assert_eq!(ops.get(&word)?, [32]);
    Ok(())
}

fn a_host_action_issues_what_was_recorded_and_leaves_the_rest_eager(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    let output = engine.run(0, || {
        ops.add_via(&word, 1, 1)?;
        let local = ops.plus(&word, 1)?;
        ops.plus(&local, ops.get(&local)?[0])
    })?;
    assert_eq!((ops.get(&word)?[0], ops.get(&output)?[0]), (1, 4));
    assert_eq!(eager_runs(&engine, EagerReason::HostAction), 1);
    assert!(!engine.contains(0)?);
    Ok(())
}

fn a_step_that_fails_under_run_leaves_what_eager_would(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    let then =
        |end: &dyn Fn() -> Result<()>| engine.run(0, || ops.add(&word, 1).and_then(|()| end()));
    then(&|| Ok(()))?;
    assert_fails!(then(&|| Err(Error::other("mine"))), Error::Other(_));
    then(&|| {
        ops.count_blocks(&word, (0, 0))
            .or_else(|_| ops.add(&word, 10))
    })?;
    assert!(panics(|| then(&bail)));
    then(&|| Ok(()))?;
    assert_eq!(ops.get(&word)?, [15]);
    assert_eq!(work(&engine), (1, 0, 2));
    Ok(())
}

/// Captures, patches and eager runs so far.
fn work(engine: &Engine<u32>) -> (u64, u64, u64) {
    let counters = counters(engine);
    (counters.captures, counters.patches, counters.eager_runs())
}
