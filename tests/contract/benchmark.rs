//! Timing a loop both ways: what is timed, in what order, and what is refused.

use std::time::Duration;

use hipgraph::benchmark::{Benchmark, Mode, Samples};

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_benchmark_runs_a_loop_that_changes_bucket_and_parameters,
        a_benchmark_catches_a_value_that_the_graph_froze,
        a_benchmark_catches_state_that_is_not_reset,
        a_benchmark_times_the_devices_steps_and_not_its_reset;
    Cpu:
        a_benchmark_alternates_modes_and_leaves_out_its_warm_up,
        a_benchmark_checks_every_pass,
        a_benchmark_returns_the_error_of_whichever_closure_failed,
        a_benchmark_refuses_a_setting_or_a_time_of_zero,
        samples_give_order_statistics_and_nan_where_there_is_none;
];

const SECOND: Duration = Duration::from_secs(1);

fn small(steps: usize) -> Benchmark {
    let mut benchmark = Benchmark::new(steps);
    (benchmark.warm_up_rounds, benchmark.rounds) = (1, 1);
    benchmark
}

fn a_benchmark_runs_a_loop_that_changes_bucket_and_parameters(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (word, position) = (ops.word(9)?, engine.param(0u32)?);
    let step = |bucket: u32| {
        ops.fold_param(&word, &position)?;
        ops.add(&word, bucket)
    };
    (0..2).try_for_each(|bucket| engine.capture(bucket, || step(bucket)))?;

    let mut results = Vec::new();
    let report = Benchmark::new(4).run(
        &ops,
        &mut results,
        |_| ops.fill(&word, 0),
        |_, mode, index| {
            position.set(index as u32)?;
            match mode {
                Mode::Eager => step(index as u32 / 2),
                Mode::Replay => engine.replay(index as u32 / 2),
            }
        },
        |results| ops.get(&word).inspect(|words| results.push(words[0])),
    )?;
    assert_eq!(results, [Ops::folded([0, 1, 3, 4]); 2 * (2 + 7)]);
    assert_eq!(counters(&engine).replays, 4 * (2 + 7));
    for rates in [report.eager, report.replay] {
        assert!(0.0 < rates.min() && rates.max().is_finite(), "{rates:?}");
    }
    Ok(())
}

fn a_benchmark_catches_a_value_that_the_graph_froze(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let mut word = ops.word(0)?;
    engine.capture(0, || ops.add(&word, 0))?;
    let outcome = small(3).run(
        &ops,
        &mut word,
        |word| ops.fill(word, 0),
        |word, mode, index| match mode {
            Mode::Eager => ops.add(word, index as u32),
            Mode::Replay => engine.replay(0),
        },
        |word| ops.get(word),
    );
    let message = outcome.expect_err("replay adds nothing").to_string();
    assert!(message.starts_with("the replay pass of round 0 gave another result"));
    Ok(())
}

fn a_benchmark_catches_state_that_is_not_reset(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let outcome = small(3).run(
        &ops,
        &mut ops.word(0)?,
        |_| Ok(()),
        |word, _, _| ops.add(word, 1),
        |word| ops.get(word),
    );
    assert_fails!(outcome, StepError::Engine(Error::ResultsDiffer { .. }));
    Ok(())
}

fn a_benchmark_times_the_devices_steps_and_not_its_reset(device: &Device) -> Outcome {
    const STEP: Duration = Duration::from_millis(20);
    let ops = Ops::new(device)?;
    // Each delay runs in the stream's order, and counts itself when it has ended.
    let ended = std::sync::Arc::new(parking_lot::Mutex::new(0));
    let delay = || {
        let (library, ended) = (Library::new(&ops), ended.clone());
        let sleep = std::sync::Arc::new(move || {
            std::thread::sleep(STEP);
            *ended.lock() += 1;
        });
        let call = Foreign::new("delay", move |call| library.on_host(call, sleep.clone()));
        // SAFETY: the work goes on the stream that is handed over, and touches no device memory.
        unsafe { ops.foreign(call, &[]) }
    };
    let report = small(1).run(
        &ops,
        &mut (),
        |_| delay(),
        |_, _, _| {
            assert_eq!(*ended.lock() % 2, 1, "the clock started during the reset");
            delay()
        },
        |_| Ok(()),
    )?;
    let fastest = report.eager.max().max(report.replay.max());
    assert!(fastest <= 1.0 / STEP.as_secs_f64(), "{report}");
    Ok(())
}

fn a_benchmark_alternates_modes_and_leaves_out_its_warm_up(_: &Device) -> Outcome {
    let mut benchmark = Benchmark::new(30);
    benchmark.tokens_per_step = 4;
    (benchmark.warm_up_rounds, benchmark.rounds) = (1, 3);
    let (mut modes, seconds) = (Vec::new(), [900, 900, 2, 10, 12, 4, 3, 8]);
    let report = benchmark.run_passes(|mode| {
        modes.push(mode);
        Ok::<_, Error>(((), SECOND * seconds[modes.len() - 1]))
    })?;
    let two_rounds = [Mode::Eager, Mode::Replay, Mode::Replay, Mode::Eager];
    assert_eq!(modes, two_rounds.repeat(2));
    assert_eq!(report.ratio(), 40.0 / 12.0);
    let table = "\
mode      tokens/s     slowest     fastest   ratio
eager         12.0        10.0        15.0    1.00
replay        40.0        30.0        60.0    3.33";
    assert_eq!(report.to_string(), table);
    Ok(())
}

fn a_benchmark_checks_every_pass(_: &Device) -> Outcome {
    let later_passes = [(Mode::Replay, 0), (Mode::Replay, 1), (Mode::Eager, 1)];
    for (wrong, expected) in (2..).zip(later_passes) {
        let mut passes = 0;
        let outcome = small(1).run_passes(|_| {
            passes += 1;
            Ok::<_, Error>((passes == wrong, SECOND))
        });
        assert_fails!(
            outcome,
            StepError::Engine(Error::ResultsDiffer { mode, round, .. }) if (*mode, *round) == expected
        );
        assert_eq!(passes, wrong);
    }
    Ok(())
}

fn a_benchmark_returns_the_error_of_whichever_closure_failed(device: &Device) -> Outcome {
    let stream = device.stream()?;
    for failing in ["reset", "step", "read"] {
        let call = |name| if name == failing { Err(name) } else { Ok(()) };
        let outcome = small(1).run(
            &stream,
            &mut (),
            |_| call("reset"),
            |_, _, _| call("step"),
            |_| call("read"),
        );
        assert_fails!(outcome, StepError::Step(name) if *name == failing);
    }
    Ok(())
}

fn a_benchmark_refuses_a_setting_or_a_time_of_zero(_: &Device) -> Outcome {
    let refuses = |named: &str, time: Duration, change: fn(&mut Benchmark)| {
        let mut benchmark = Benchmark::new(1);
        change(&mut benchmark);
        assert_fails!(
            benchmark.run_passes(|_| Ok::<_, Error>(((), time))),
            StepError::Engine(Error::InvalidArgument(message)) if message.contains(named)
        );
    };
    refuses("`steps`", SECOND, |it| it.steps = 0);
    refuses("`tokens_per_step`", SECOND, |it| it.tokens_per_step = 0);
    refuses("`rounds`", SECOND, |it| it.rounds = 0);
    refuses("`warm_up_rounds`", SECOND, |it| it.warm_up_rounds = 0);
    refuses("no time", Duration::ZERO, |_| {});
    Ok(())
}

fn samples_give_order_statistics_and_nan_where_there_is_none(_: &Device) -> Outcome {
    let samples: Samples = (1..=200).rev().map(f64::from).collect();
    assert_eq!([samples.min(), samples.max()], [1.0, 200.0]);
    assert_eq!([samples.median(), samples.quantile(0.99)], [101.0, 198.0]);
    for share in [-0.1, 1.1, f64::NAN] {
        assert!(samples.quantile(share).is_nan());
    }
    assert!(Samples::from_iter([]).median().is_nan());
    Ok(())
}
