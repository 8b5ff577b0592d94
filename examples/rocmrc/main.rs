//! A model written on rocmrc gains graphs. It launches on rocmrc's stream, and allocates inside its
//! step with rocmrc's allocator. It needs an AMD GPU.

#[path = "../shared/level.rs"]
mod level;
mod model;

use std::error::Error;
use std::process::ExitCode;

use hipgraph::benchmark::{Benchmark, Mode};
use hipgraph::{Backend, Device, Engine, EngineOptions};
use rocmrc::HipContext;

use model::Model;

type Result<T = (), E = Box<dyn Error>> = std::result::Result<T, E>;

const STEPS: usize = 8;

/// Greedy decoding, from token 0.
struct Decoder {
    /// It comes first, so that its graph is dropped before the kernels and memory that it names.
    engine: Engine<()>,
    model: Model,
    token: usize,
    /// The bits of every step's logits.
    history: Vec<u32>,
}

impl Decoder {
    fn new(device: &Device) -> Result<Self> {
        let context = HipContext::new(device.info().ordinal)?;
        // By default, dropping a slice waits for its events, and a capture cannot wait. So tracking
        // goes off before the first slice is made.
        // SAFETY: every slice is made, used and freed on one stream, which orders them.
        unsafe { context.disable_event_tracking() };
        // rocmrc's default stream is the null stream, which cannot be captured.
        let theirs = context.new_stream()?;
        let model = Model::new(&theirs)?;
        // SAFETY: the stream is this device's, its `Arc` keeps it alive, and one thread uses it.
        let stream = unsafe { device.borrow_stream(theirs.hip_stream().cast(), theirs) }?;
        Ok(Self {
            engine: Engine::with_options(&stream, &EngineOptions::default())?,
            model,
            token: 0,
            history: Vec::new(),
        })
    }

    fn reset(&mut self) -> Result {
        (self.token, self.history) = (0, Vec::new());
        Ok(self.model.reset()?)
    }

    fn next_token(&mut self, mode: Mode) -> Result {
        self.model.set_token(self.token)?;
        match mode {
            Mode::Eager => self.model.step()?,
            // SAFETY: the step queues all its work on the engine's stream, and is the same at every
            // call. The model keeps its kernels and slices for as long as the engine lives.
            Mode::Replay => *unsafe { self.engine.step_framework((), || self.model.step()) }?,
        }
        let logits = self.model.read_logits()?;
        let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
        self.token = best.ok_or("there are no logits")?;
        self.history.extend(logits.into_iter().map(f32::to_bits));
        Ok(())
    }
}

fn run() -> Result {
    // This comes first because rocmrc panics where there is no runtime.
    let device = Device::open(Backend::Hip, 0)
        .map_err(|error| format!("this example needs an AMD GPU, and {error}"))?;
    println!("rocmrc on {} ({})", device.info().name, device.info().arch);

    let mut decoder = Decoder::new(&device)?;
    let stream = decoder.engine.stream().clone();
    let report = Benchmark::new(STEPS).run(
        &stream,
        &mut decoder,
        Decoder::reset,
        |decoder, mode, _| decoder.next_token(mode),
        |decoder| Ok(decoder.history.clone()),
    )?;
    // Agreement with eager means little unless every step changes the logits.
    let steps = Vec::from_iter(decoder.history.chunks(decoder.history.len() / STEPS));
    if steps.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err("two steps in a row gave the same logits".into());
    }
    println!("Replay equals eager bit for bit, over {STEPS} tokens.\n{report}");

    let Decoder { engine, model, .. } = &mut decoder;
    level::check_that_memory_is_level(engine, |_| {
        // SAFETY: as in `next_token`.
        unsafe { engine.step_framework((), || model.step()) }?;
        Ok(())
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
