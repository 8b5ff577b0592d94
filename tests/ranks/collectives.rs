//! `Communicator`, in steps on the engine's own stream.

use std::thread::sleep;
use std::time::{Duration, Instant};

use half::{bf16, f16};
use hipgraph::{Backend, Communicator, Device, Engine, EngineOptions, Error, Float, Foreign};

use crate::harness::{Case, Outcome, cases};
use crate::ranks::{OnRanks, SHORT_TIMEOUT, shared_file};

pub const CASES: &[Case] = cases![
    Everywhere:
        collectives_give_the_same_eagerly_and_in_graphs,
        ranks_capture_and_evict_together,
        no_capture_waits_for_another_rank_or_holds_up_the_watchdog,
        a_first_collective_that_a_rank_never_answers_does_not_hang,
        a_lone_rank_needs_no_library_and_refuses_misuse;
    Cpu:
        a_collective_on_the_cpu_takes_turns_with_transfers,
        a_collective_that_waits_on_the_cpu_holds_up_no_transfer;
    Gpus:
        half_precision_sums_are_right;
];

fn collectives_give_the_same_eagerly_and_in_graphs(device: &Device) -> Outcome {
    OnRanks::new("collectives_give_the_same_eagerly_and_in_graphs", 3).run(device, |communicator| {
        let engine = Engine::new(communicator.device())?;
        let (stream, rank) = (engine.stream(), communicator.rank() as u32);
        let sums = stream.zeros::<f32>(2)?;
        let (parts, news) = (stream.zeros::<u32>(6)?, stream.zeros::<u32>(1)?);
        let step = || {
            communicator.all_reduce(stream, &sums, Float::F32)?;
            communicator.all_gather(stream, &parts)?;
            communicator.broadcast(stream, &news)
        };
        for round in 0..7 {
            stream.write(&sums, &[rank as f32, round as f32])?;
            stream.fill(&parts, 10 * round + rank)?;
            stream.fill(&news, 10 * round + rank)?;
            if round == 4 {
                assert!(communicator.capture(&engine, "captured", step)?);
            }
            let results = communicator.watch(|| {
                match round {
                    0 => step(),
                    1..4 => engine.run("run", step),
                    _ => engine.replay("captured"),
                }?;
                let parts = [stream.read(&parts)?.wait()?, stream.read(&news)?.wait()?];
                Ok((stream.read(&sums)?.wait()?, parts.concat()))
            })?;
            let expected = [0, 0, 1, 1, 2, 2, 0].map(|rank| 10 * round + rank);
            assert_eq!(results, (vec![3.0, 3.0 * round as f32], expected.into()));
        }
        assert_eq!(engine.counters()?.replays, 2 + 3);
        assert_eq!(communicator.exchange(stream, rank * rank)?, [0, 1, 4]);
        Ok(())
    })
}

/// Every fill and every sum leaves all elements equal, so a mix shows one that was seen half done.
fn a_collective_on_the_cpu_takes_turns_with_transfers(device: &Device) -> Outcome {
    let case = "a_collective_on_the_cpu_takes_turns_with_transfers";
    OnRanks::new(case, 2).run(device, |communicator| {
        let (stream, other) = (device.stream()?, device.stream()?);
        let (sums, mut torn_reads) = (stream.zeros::<f32>(1 << 18)?, 0);
        for round in 1..=20 {
            communicator.all_reduce(&stream, &sums, Float::F32)?;
            for _ in 0..4 {
                other.fill(&sums, round as f32)?;
                let seen = other.read(&sums)?.wait()?;
                torn_reads += usize::from(seen.iter().any(|sum| *sum != seen[0]));
            }
            communicator.watch(|| stream.synchronize())?;
        }
        assert_eq!(communicator.exchange(&stream, torn_reads)?, [0, 0]);
        Ok(())
    })
}

/// Rank 0 comes to the broadcast only once rank 1, which waits there, has also done a fill.
fn a_collective_that_waits_on_the_cpu_holds_up_no_transfer(device: &Device) -> Outcome {
    let case = "a_collective_that_waits_on_the_cpu_holds_up_no_transfer";
    let ranks = OnRanks::new(case, 2).impatient();
    ranks.run(device, |communicator| {
        let (stream, other, filled) = (device.stream()?, device.stream()?, shared_file("filled"));
        let news = stream.buffer_from(&[7 + communicator.rank()])?;
        let heard = communicator.watch(|| {
            while communicator.rank() == 0 && !filled.exists() {
                communicator.check()?;
                sleep(Duration::from_millis(10));
            }
            communicator.broadcast(&stream, &news)?;
            // Time for the stream to reach the broadcast.
            sleep(Duration::from_millis(200));
            other.fill(&other.zeros(1)?, 1u32)?;
            other.synchronize()?;
            std::fs::write(&filled, "").map_err(Error::other)?;
            stream.read(&news)?.wait()
        })?;
        assert_eq!(heard, [7]);
        Ok(())
    })
}

fn half_precision_sums_are_right(device: &Device) -> Outcome {
    OnRanks::new("half_precision_sums_are_right", 2).run(device, |communicator| {
        let (stream, own) = (
            communicator.device().stream()?,
            [1.5, 2.25][communicator.rank()],
        );
        let halves = stream.buffer_from(&[f16::from_f32(own); 3])?;
        let bfloats = stream.buffer_from(&[bf16::from_f32(own); 3])?;
        communicator.all_reduce(&stream, &halves, Float::F16)?;
        communicator.all_reduce(&stream, &bfloats, Float::Bf16)?;
        assert_eq!(stream.read(&halves)?.wait()?, [f16::from_f32(3.75); 3]);
        assert_eq!(stream.read(&bfloats)?.wait()?, [bf16::from_f32(3.75); 3]);
        Ok(())
    })
}

fn ranks_capture_and_evict_together(device: &Device) -> Outcome {
    let mut ranks = OnRanks::new("ranks_capture_and_evict_together", 2);
    ranks.failing_capture = Some(1);
    ranks.run(device, |communicator| {
        // Rank 1 has room for fewer graphs, so its third pushes one out.
        let mut options = EngineOptions::default();
        options.max_entries = [64, 2][communicator.rank()];
        let stream = &communicator.device().stream()?;
        let (engine, sums) = (
            Engine::with_options(stream, &options)?,
            stream.zeros::<f32>(1)?,
        );
        let step = || (0..2).try_for_each(|_| communicator.all_reduce(stream, &sums, Float::F32));
        communicator.watch(step)?;

        let kept: [&[usize]; 4] = [&[], &[1], &[1, 2], &[3]];
        for (bucket, kept) in kept.into_iter().enumerate() {
            let has_graph = communicator.capture(&engine, bucket, step)?;
            assert_eq!(has_graph, bucket > 0);
            assert_eq!(
                Vec::from_iter((0..4).filter(|it| engine.contains(*it).unwrap())),
                kept
            );
            stream.fill(&sums, 1.0)?;
            communicator.watch(|| {
                if has_graph {
                    engine.replay(bucket)
                } else {
                    step()
                }
            })?;
            assert_eq!(communicator.watch(|| stream.read(&sums)?.wait())?, [4.0]);
        }
        assert!(matches!(engine.capture(9, step), Err(Error::Frozen)));
        Ok(())
    })
}

/// A capture holds HIP's gate for the whole process.
fn no_capture_waits_for_another_rank_or_holds_up_the_watchdog(device: &Device) -> Outcome {
    let case = "no_capture_waits_for_another_rank_or_holds_up_the_watchdog";
    OnRanks::new(case, 2)
        .impatient()
        .run(device, |communicator| {
            let (device, rank) = (communicator.device(), communicator.rank());
            let twin = Communicator::join(device, 1 - rank, 2, SHORT_TIMEOUT).unwrap_err();
            assert!(twin.to_string().contains("is a rank already"), "{twin}");

            let engine = Engine::new(device)?;
            let (stream, sums) = (engine.stream(), engine.stream().zeros::<f32>(1)?);
            let step = || communicator.all_reduce(stream, &sums, Float::F32);
            let cold = communicator.capture(&engine, 0, step).unwrap_err();
            assert!(cold.to_string().contains("run the step eagerly"), "{cold}");

            // Rank 0 keeps its capture open until the watchdog has spoken. Rank 1 waits for its vote.
            let (stuck, start) = (communicator.clone(), Instant::now());
            let wait = Foreign::new("wait", move |_| {
                while rank == 0 && stuck.check().is_ok() && start.elapsed() < 3 * SHORT_TIMEOUT {
                    sleep(Duration::from_millis(10));
                }
                Ok(())
            });
            // SAFETY: it queues nothing.
            let late = communicator.capture(&engine, 1, || unsafe { stream.foreign(wait, &[]) });
            assert!(matches!(late, Err(Error::RanksFailed { .. })), "{late:?}");
            assert!(start.elapsed() < SHORT_TIMEOUT + Duration::from_secs(5));
            assert!(matches!(step(), Err(Error::RanksFailed { .. })));
            Ok(())
        })
}

/// A library that connects in the call is stuck there, and one that has connected is not.
fn a_first_collective_that_a_rank_never_answers_does_not_hang(device: &Device) -> Outcome {
    let case = "a_first_collective_that_a_rank_never_answers_does_not_hang";
    let (mut ranks, start) = (OnRanks::new(case, 2).impatient(), Instant::now());
    ranks.may_abort = device.info().backend != Backend::Cpu;
    ranks.run(device, |communicator| {
        let stream = communicator.device().stream()?;
        if communicator.rank() == 1 {
            sleep(SHORT_TIMEOUT + Duration::from_secs(10));
            return Ok(());
        }
        let (sums, start) = (stream.zeros::<f32>(1)?, Instant::now());
        let outcome = communicator.watch(|| {
            communicator.all_reduce(&stream, &sums, Float::F32)?;
            stream.synchronize()
        });
        assert!(
            matches!(outcome, Err(Error::RanksFailed { .. })),
            "{outcome:?}"
        );
        assert!(start.elapsed() < SHORT_TIMEOUT + Duration::from_secs(9));
        Ok(())
    })?;
    assert!(start.elapsed() < 4 * SHORT_TIMEOUT);
    Ok(())
}

fn a_lone_rank_needs_no_library_and_refuses_misuse(device: &Device) -> Outcome {
    let is_invalid = |outcome| matches!(outcome, Err(Error::InvalidArgument(_)));
    assert!(is_invalid(
        Communicator::join(device, 1, 1, SHORT_TIMEOUT).map(drop)
    ));
    let communicator = Communicator::join(device, 0, 1, SHORT_TIMEOUT)?;
    let (engine, elsewhere) = (Engine::new(device)?, Device::cpu().stream()?);
    let (stream, halves) = (engine.stream(), engine.stream().zeros::<u16>(2)?);
    assert_eq!(communicator.exchange(stream, 7)?, [7]);
    assert!(is_invalid(communicator.all_reduce(
        stream,
        &halves,
        Float::F32
    )));
    let odd = stream.zeros::<u8>(5)?.view(1..)?.cast::<[u8; 4]>()?;
    assert!(is_invalid(communicator.all_reduce(
        stream,
        &odd,
        Float::F32
    )));
    assert!(is_invalid(communicator.broadcast(&elsewhere, &halves)));
    let inside = engine.capture(0, || communicator.exchange(stream, 7));
    assert!(matches!(inside, Err(Error::InsideStep { .. })));

    let own = communicator.watch(|| Err::<(), _>(Error::other("on purpose")));
    assert_eq!(own.unwrap_err().to_string(), "on purpose");
    let later = communicator.check().unwrap_err().to_string();
    assert_eq!(later, "the ranks cannot go on: rank 0 failed: on purpose");
    Ok(())
}
