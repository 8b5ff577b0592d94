//! What safe code can do from two threads or two streams at once.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        an_output_is_not_handed_out_again_under_a_replay_that_is_being_queued,
        an_output_is_not_handed_out_again_as_a_patched_parameter_leaves_it,
        a_replay_sees_an_array_and_its_live_count_from_the_same_set;
    Cpu:
        transfers_that_race_on_the_cpu_take_turns,
        the_host_takes_turns_with_a_twin_on_pinned_memory;
];

/// Replays a step that writes its input, an output of another engine. The user lets go of that input
/// `before` the replay or `during` a break in it. Returns what that engine's next output then holds.
fn output_made_during_a_replay<I: Arg + Sync>(
    device: &Device,
    wrap: impl FnOnce(Buffer<u32>) -> I,
    before: impl FnOnce(I) -> Option<I>,
    during: impl FnOnce(Option<I>, &Ops) -> Result<()>,
) -> Result<u32> {
    let ((producer, ops), (consumer, other)) = (rig(device)?, rig(device)?);
    let produce = |value| producer.run(0, || ops.word(value));
    let (pause, is_armed) = (Arc::new(Barrier::new(2)), Arc::new(AtomicBool::new(false)));
    let input = wrap(produce(1)?);
    consumer.run(0, || {
        let (pause, is_armed) = (pause.clone(), is_armed.clone());
        other.eager(move |_| {
            if is_armed.load(SeqCst) {
                pause.wait();
                pause.wait();
            }
            Ok(())
        })?;
        // SAFETY: the kernel takes one pointer, and touches one word.
        unsafe { other.launch(&other.kernel("count_blocks"), (100, 1), &[&input]) }
    })?;
    other.synchronize()?;
    let input = before(input);
    is_armed.store(true, SeqCst);
    let fresh = thread::scope(|scope| {
        let replay = scope.spawn(|| consumer.replay(0));
        pause.wait();
        let fresh = during(input, &ops).and_then(|()| produce(2));
        let waited = ops.synchronize();
        pause.wait();
        replay.join().unwrap().and(waited).and(fresh)
    })?;
    other.synchronize()?;
    Ok(ops.get(&fresh)?[0])
}

fn an_output_is_not_handed_out_again_under_a_replay_that_is_being_queued(
    device: &Device,
) -> Outcome {
    assert_eq!(
        output_made_during_a_replay(device, |it| it, |_| None, |_, _| Ok(()))?,
        2
    );
    Ok(())
}

fn an_output_is_not_handed_out_again_as_a_patched_parameter_leaves_it(device: &Device) -> Outcome {
    let rebind = |input: Option<Patched<Buffer<u32>>>, ops: &Ops| input.unwrap().set(&ops.word(0)?);
    assert_eq!(
        output_made_during_a_replay(device, |it| Patched::buffer(&it), Some, rebind)?,
        2
    );
    Ok(())
}

/// The array is `[1]`, or only its pad of 0, so its element always equals its live count.
fn a_replay_sees_an_array_and_its_live_count_from_the_same_set(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (elements, counts) = (ops.word(0)?, ops.word(0)?);
    let array = engine.param_array(1, 0u32)?;
    engine.capture(0, || {
        ops.fold_array(&elements, &array)?;
        let args: [&dyn Arg; 3] = [&counts, array.live_count(), &1u32];
        // SAFETY: these are the kernel's types, both hold a word, and it only reads the count.
        unsafe { ops.launch(&ops.kernel("fold"), (1, 1), &args) }
    })?;
    thread::scope(|scope| {
        let set = |round: u32| array.set(&[1][..round as usize % 2]);
        let setter = scope.spawn(move || (0..scaled(300_000)).try_for_each(set));
        while !setter.is_finished() {
            engine.replay(0)?;
        }
        setter.join().unwrap()
    })?;
    assert_eq!(ops.get(&elements)?, ops.get(&counts)?);
    Ok(())
}

/// Taking turns is what keeps them from being data races, and it shows: none is ever seen half done.
fn transfers_that_race_on_the_cpu_take_turns(device: &Device) -> Outcome {
    let (pinned, is_done) = (device.pinned::<u8>(4 << 20)?, AtomicBool::new(false));
    let fill = |value| {
        let stream = device.stream()?;
        while !is_done.load(SeqCst) {
            stream.fill(&pinned, value)?;
            stream.synchronize()?;
        }
        Result::<()>::Ok(())
    };
    let torn_reads = thread::scope(|scope| {
        let writers = [1, 2].map(|value| scope.spawn(move || fill(value)));
        let is_torn = |bytes: Vec<u8>| bytes[1..] != bytes[..bytes.len() - 1];
        let reads: Result<Vec<_>> = (0..200).map(|_| pinned.to_vec().map(is_torn)).collect();
        is_done.store(true, SeqCst);
        writers
            .into_iter()
            .try_for_each(|it| it.join().unwrap())
            .and(reads)
    })?;
    assert!(!torn_reads.contains(&true));
    Ok(())
}

/// Replays come faster than they run, so the next has begun whenever the host's wait ends.
fn the_host_takes_turns_with_a_twin_on_pinned_memory(device: &Device) -> Outcome {
    let count_slowly = |call: &cpu::Call| {
        // SAFETY: the launch passes two words, which no other stream uses.
        let words = unsafe { call.slice_mut::<u32>(0, 2) };
        words[0] += 1;
        thread::sleep(Duration::from_millis(5));
        words[1] += 1;
    };
    let program = Program::new("").cpu("count", count_slowly);
    let kernel = device.compile(program)?.kernel("count")?;
    let (engine, ops) = rig(device)?;
    let pinned = device.pinned::<u32>(2)?;
    // SAFETY: the twin takes one pointer, and touches two words.
    engine.capture(0, || unsafe { ops.launch(&kernel, (1, 1), &[&pinned]) })?;
    let replay = |_| {
        thread::sleep(Duration::from_millis(2));
        engine.replay(0)
    };
    thread::scope(|scope| {
        let replayer = scope.spawn(|| (0..100).try_for_each(replay));
        while !replayer.is_finished() {
            pinned.write(&[0, 0])?;
            let words = pinned.to_vec()?;
            assert_eq!(words[0], words[1]);
        }
        Ok(replayer.join().unwrap()?)
    })
}
