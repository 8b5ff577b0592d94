//! What the engine alone gives to a step of several hundred small, unfused kernels.
//!
//! The same step runs eagerly, by `replay` and by `run`, and must give the same bits all three
//! ways. Its buffers are allocated beforehand, which is the best case for eager.

mod model;

use std::process::ExitCode;

use hipgraph::benchmark::{Benchmark, Mode, Report};
use hipgraph::{Device, Engine};

use model::{LAUNCHES, LEN, Model};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Steps are queued this many at a time, and timed until the device has finished them.
const STEPS: usize = 20;
const ROUNDS: usize = 15;

fn against_eager(
    engine: &Engine<&str>,
    mut model: &Model,
    by_graph: impl Fn() -> hipgraph::Result<()>,
) -> Result<Report> {
    let mut benchmark = Benchmark::new(STEPS);
    benchmark.rounds = ROUNDS;
    Ok(benchmark.run(
        engine.stream(),
        &mut model,
        |model| model.reset(),
        |model, mode, position| {
            model.set_position(position as u32)?;
            match mode {
                Mode::Eager => model.step(),
                Mode::Replay => by_graph(),
            }
        },
        |model| model.read_bits(),
    )?)
}

/// Agreement with eager means little unless every step changes the result.
fn check_that_steps_count(model: &Model) -> Result<()> {
    model.reset()?;
    let mut before = model.read_bits()?;
    for position in 0..STEPS {
        model.set_position(position as u32)?;
        model.step()?;
        let after = model.read_bits()?;
        if after == before {
            return Err("a lost step would not change the result".into());
        }
        before = after;
    }
    Ok(())
}

fn run() -> Result<()> {
    let device = Device::best()?;
    let engine = Engine::new(&device)?;
    let model = Model::new(&engine)?;
    check_that_steps_count(&model)?;

    engine.capture("replay", || model.step())?;
    let replay = against_eager(&engine, &model, || engine.replay("replay"))?;
    let run = against_eager(&engine, &model, || engine.run("run", || model.step()))?;
    let counters = engine.stats()?.counters;
    if (counters.captures, counters.patches, counters.eager_runs()) != (2, 0, 0) {
        return Err(format!("not every step hit: {counters:?}").into());
    }

    let info = device.info();
    println!("{} ({}, {})", info.name, info.backend, info.arch);
    println!("{LAUNCHES} kernels a step, on {LEN} floats. All three ways give the same bits.\n");
    println!("mode       µs a step  µs a kernel  against eager");
    let rows = [
        ("eager", &replay.eager, 1.0),
        ("replay", &replay.replay, replay.ratio()),
        ("run", &run.replay, run.ratio()),
    ];
    for (mode, steps_per_second, gain) in rows {
        let step = 1e6 / steps_per_second.median();
        let kernel = step / LAUNCHES as f64;
        println!("{mode:<8}{step:>12.1}{kernel:>13.2}{gain:>14.2}x");
    }
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
