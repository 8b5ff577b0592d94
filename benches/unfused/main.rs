//! What the engine alone gives to a step of several hundred small, unfused kernels.
//!
//! The same step runs eagerly, by `replay` and by `run`, and must first give the same bits all
//! three ways. Its buffers are allocated beforehand, which is the best case for eager.

mod model;
#[path = "../shared/timing.rs"]
mod timing;

use std::process::ExitCode;
use std::time::Duration;

use hipgraph::{Device, Engine, Error, Result};

use model::{LAUNCHES, LEN, Model};
use timing::{medians, time};

/// Steps are queued this many at a time, and timed until the device has finished them.
const STEPS: u32 = 20;
const BUDGET: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mode {
    Eager,
    Replay,
    Run,
}

const MODES: [Mode; 3] = [Mode::Eager, Mode::Replay, Mode::Run];

fn decode(engine: &Engine<Mode>, model: &Model, mode: Mode, steps: u32) -> Result<()> {
    for position in 0..steps {
        model.set_position(position)?;
        match mode {
            Mode::Eager => model.step(),
            Mode::Replay => engine.replay(mode),
            Mode::Run => engine.run(mode, || model.step()),
        }?;
    }
    engine.stream().synchronize()
}

fn check_results(engine: &Engine<Mode>, model: &Model) -> Result<()> {
    let result = |mode, steps| {
        model.reset()?;
        decode(engine, model, mode, steps)?;
        model.read_bits()
    };
    let expected = result(Mode::Eager, STEPS)?;
    if expected == result(Mode::Eager, STEPS - 1)? {
        return Err(Error::other("a lost step would not change the result"));
    }
    for mode in [Mode::Replay, Mode::Run] {
        if result(mode, STEPS)? != expected {
            return Err(Error::other(format!("{mode:?} differs from eager")));
        }
    }
    Ok(())
}

fn run() -> Result<()> {
    let device = Device::best()?;
    let engine = Engine::new(&device)?;
    let model = Model::new(&engine)?;
    engine.capture(Mode::Replay, || model.step())?;
    check_results(&engine, &model)?;

    let (engine, model) = (&engine, &model);
    let [eager, replay, run] =
        MODES.map(|mode| move || Ok(time(|| decode(engine, model, mode, STEPS))? / STEPS));
    let times = medians(BUDGET, [&eager, &replay, &run])?;
    let counters = engine.stats()?.counters;
    if (counters.captures, counters.patches, counters.eager_runs()) != (2, 0, 0) {
        return Err(Error::other(format!("not every step hit: {counters:?}")));
    }

    let info = device.info();
    println!("{} ({}, {})", info.name, info.backend, info.arch);
    println!("{LAUNCHES} kernels a step, on {LEN} floats. All three ways give the same bits.\n");
    println!("mode       µs a step  µs a kernel  against eager");
    for (mode, ns) in MODES.into_iter().zip(times) {
        let (mode, step) = (format!("{mode:?}").to_lowercase(), ns / 1e3);
        let (kernel, gain) = (step / LAUNCHES as f64, times[0] / ns);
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
