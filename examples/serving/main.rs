//! A serving loop with a paged KV cache, under graphs.
//!
//! Sequences join and leave, so token ids, positions and block tables change at every step. They
//! are device parameters, and one graph for each bucket serves them all. A BLAS product sits in the
//! step. Two batches take turns, so the host reads one's logits while the device runs the other.
//!
//! The same requests are served eagerly, by `replay` and by `run`, and must give the same bits.

mod blas;
mod kernels;
#[path = "../shared/library.rs"]
mod library;
mod model;
mod scheduler;

use std::collections::{HashMap, VecDeque};
use std::process::ExitCode;

use hipgraph::{Backend, Bucket, Device, Engine, Ladder, Ladders, Result};

use model::{MAX_BATCH, MAX_CONTEXT, Model};
use scheduler::Scheduler;

const REQUESTS: u32 = 40;
const STEPS_IN_FLIGHT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Eager,
    Replay,
    Run,
}

struct Server {
    mode: Mode,
    ladders: Ladders,
    model: Model,
    engine: Engine,
}

/// What serving every request gave.
#[derive(Default)]
struct Served {
    logits: Vec<f32>,
    steps_by_bucket: HashMap<Bucket, u64>,
}

impl Server {
    /// Builds every bucket's graph before the first request comes.
    fn start(device: &Device, mode: Mode) -> Result<Self> {
        let engine = Engine::new(device)?;
        let server = Self {
            mode,
            ladders: Ladders {
                batch: Ladder::powers_of_two(1, MAX_BATCH),
                context: Ladder::powers_of_two(16, MAX_CONTEXT),
            },
            model: Model::new(&engine)?,
            engine,
        };
        for bucket in server.ladders.buckets() {
            match mode {
                Mode::Eager => {}
                Mode::Replay => (server.engine).capture(bucket, || server.model.step(bucket))?,
                // One step warms the library up, and the next captures. No row is live yet, so
                // they leave the KV cache alone.
                Mode::Run => (0..2).try_for_each(|_| server.step(bucket))?,
            }
        }
        Ok(server)
    }

    fn step(&self, bucket: Bucket) -> Result<()> {
        match self.mode {
            Mode::Eager => self.model.step(bucket),
            Mode::Replay => self.engine.replay(bucket),
            Mode::Run => self.engine.run(bucket, || self.model.step(bucket)),
        }
    }

    fn serve(&self) -> Result<Served> {
        let (mut scheduler, mut served) = (Scheduler::new(REQUESTS), Served::default());
        let mut in_flight = VecDeque::new();
        loop {
            while in_flight.len() < STEPS_IN_FLIGHT
                && let Some(batch) = scheduler.next_batch()
            {
                let bucket = self.ladders.round_up(batch.shape())?;
                self.model.set_inputs(&batch.inputs())?;
                self.step(bucket)?;
                // The ticket keeps these logits, although the next step overwrites the buffer.
                let ticket = self.model.read_logits(batch.shape().batch)?;
                in_flight.push_back((batch, ticket));
                *served.steps_by_bucket.entry(bucket).or_default() += 1;
            }
            let Some((batch, ticket)) = in_flight.pop_front() else {
                return Ok(served);
            };
            let logits = ticket.wait()?;
            scheduler.advance(batch, &logits);
            served.logits.extend(logits);
        }
    }
}

fn bits(values: &[f32]) -> impl Iterator<Item = u32> {
    values.iter().map(|value| value.to_bits())
}

fn run() -> Result<()> {
    let device = Device::best()?;
    let (name, backend) = (&device.info().name, device.info().backend);
    let gpus = if backend == Backend::Cpu { "no" } else { "1" };
    println!("{name} ({gpus} GPU), with {}", blas::name(backend));

    let eager = Server::start(&device, Mode::Eager)?.serve()?;
    let steps: u64 = eager.steps_by_bucket.values().sum();
    let buckets = eager.steps_by_bucket.len();
    println!("Eager: {REQUESTS} requests in {steps} steps, over {buckets} buckets");
    if backend != Backend::Cpu {
        let reference = Server::start(&Device::cpu(), Mode::Eager)?.serve()?;
        let mut pairs = eager.logits.iter().zip(&reference.logits);
        let close = pairs.all(|(found, expected)| (found - expected).abs() < 1e-3);
        assert!(close, "the GPU's logits are not those of the CPU");
        println!("Eager: logits within 0.001 of the CPU's");
    }

    for mode in [Mode::Replay, Mode::Run] {
        let server = Server::start(&device, mode)?;
        let before = server.engine.stats()?.counters;
        let served = server.serve()?;
        let after = server.engine.stats()?.counters;

        let same = bits(&served.logits).eq(bits(&eager.logits));
        assert!(same, "{mode:?} differs from eager");
        assert_eq!(
            (after.hits, after.captures, after.patches),
            (before.hits + steps, before.captures, before.patches),
            "hits, captures and patches under {mode:?}: {:#?}",
            server.engine.stats_by_bucket()?
        );
        println!("{mode:?}: equal to eager bit for bit; {steps} hits, no capture and no patch");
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
