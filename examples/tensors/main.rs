//! A small tensor library whose allocator is the engine's pool, and a model on it under graphs.
//!
//! Every operation allocates its output, inside the step. The engine puts the temporaries in scratch
//! that its buckets share, and keeps the tensor that the step returns. It runs on an AMD or NVIDIA
//! GPU, or else on the CPU.

#[path = "../shared/level.rs"]
mod level;
mod model;
mod storage;
mod tensor;
mod twins;

use std::error::Error;
use std::process::ExitCode;
use std::sync::Arc;

use hipgraph::benchmark::{Benchmark, Mode};
use hipgraph::{Backend, Device, Engine, Ladder};

use model::{MAX_CONTEXT, Model};

type Result<T = (), E = Box<dyn Error>> = std::result::Result<T, E>;

/// These cross the edge between the buckets of 8 and 16 tokens.
const STEPS: usize = 12;

/// Greedy decoding, from token 0.
struct Decoder<'a> {
    engine: &'a Engine<u32>,
    ladder: Ladder,
    model: Model,
    token: u32,
    /// Every step's logits.
    history: Vec<f32>,
}

impl<'a> Decoder<'a> {
    fn new(engine: &'a Engine<u32>) -> Result<Self> {
        Ok(Self {
            engine,
            ladder: Ladder::powers_of_two(8, MAX_CONTEXT),
            model: Model::new(engine)?,
            token: 0,
            history: Vec::new(),
        })
    }

    fn reset(&mut self) -> Result {
        (self.token, self.history) = (0, Vec::new());
        Ok(self.model.reset()?)
    }

    fn next_token(&mut self, mode: Mode, position: usize) -> Result {
        self.model.set_inputs(self.token, position as u32)?;
        let bucket = self.ladder.round_up(position as u32 + 1)?;
        let mut forward = || self.model.forward(bucket);
        let logits = match mode {
            Mode::Eager => Arc::new(forward()?),
            // SAFETY: the step queues all its work on the engine's stream, and depends on nothing
            // on the host but its bucket. Its tensors are all in the engine's pool.
            Mode::Replay => unsafe { self.engine.step_framework(bucket, forward) }?,
        };
        let logits = logits.to_vec()?;
        let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
        self.token = best.ok_or("there are no logits")? as u32;
        self.history.extend(logits);
        Ok(())
    }
}

fn compare_with_the_cpu(logits: &[f32]) -> Result {
    let engine = Engine::new(&Device::cpu())?;
    let mut reference = Decoder::new(&engine)?;
    (0..STEPS).try_for_each(|position| reference.next_token(Mode::Eager, position))?;
    let mut pairs = logits.iter().zip(&reference.history);
    if !pairs.all(|(found, expected)| (found - expected).abs() < 1e-3) {
        return Err("the GPU's logits are not those of the CPU".into());
    }
    println!("The logits are within 0.001 of the CPU's.");
    Ok(())
}

fn run() -> Result {
    let device = Device::best()?;
    let info = device.info();
    println!("{} ({}, {})", info.name, info.backend, info.arch);

    let engine = Engine::new(&device)?;
    let mut decoder = Decoder::new(&engine)?;
    let report = Benchmark::new(STEPS).run(
        engine.stream(),
        &mut decoder,
        Decoder::reset,
        Decoder::next_token,
        |decoder| Ok(Vec::from_iter(decoder.history.iter().map(|x| x.to_bits()))),
    )?;
    let graphs = engine.stats()?.entries;
    if graphs != 2 {
        return Err(format!("two buckets made {graphs} graphs").into());
    }
    println!("Replay equals eager bit for bit, over {STEPS} tokens in {graphs} buckets.\n{report}");
    if info.backend != Backend::Cpu {
        compare_with_the_cpu(&decoder.history)?;
    }

    level::check_that_memory_is_level(&engine, |index| {
        decoder.next_token(Mode::Replay, index % STEPS)
    })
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
