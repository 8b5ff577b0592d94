//! A made-up model whose layers are chains of elementwise kernels.

use std::hash::Hash;

use hipgraph::cpu::Call;
use hipgraph::{Buffer, Engine, Kernel, Param, Program, Result, Stream};

pub const LEN: usize = 2048;
pub const LAUNCHES: usize = LAYERS * LAUNCHES_PER_LAYER;
const LAYERS: usize = 50;
const LAUNCHES_PER_LAYER: usize = 8;
const THREADS: u32 = 256;

pub struct Model {
    stream: Stream,
    kernels: [Kernel; 4],
    weights: Vec<Buffer<f32>>,
    residual: Buffer<f32>,
    temporaries: [Buffer<f32>; 3],
    position: Param<u32>,
}

impl Model {
    pub fn new(engine: &Engine<impl Hash + Eq>) -> Result<Self> {
        let stream = engine.stream();
        let program = Program::new(include_str!("kernels.hip"))
            .named("unfused")
            .cpu("add", twin(|a, b, _| a + b))
            .cpu("multiply", twin(|a, b, _| a * b))
            .cpu("gate", twin(|a, b, _| a / (1.0 + a.abs()) * b))
            .cpu("shift", twin(|a, b, at| a + b * (at % 8) as f32));
        let module = stream.device().compile(program)?;
        let [add, multiply, gate, shift] =
            ["add", "multiply", "gate", "shift"].map(|name| module.kernel(name));
        let weights = (0..LAYERS).map(|layer| {
            let weight = |i: usize| ((layer * LEN + i) as f32).sin();
            stream.buffer_from(&(0..LEN).map(weight).collect::<Vec<_>>())
        });
        Ok(Self {
            stream: stream.clone(),
            kernels: [add?, multiply?, gate?, shift?],
            weights: weights.collect::<Result<_>>()?,
            residual: stream.zeros(LEN)?,
            temporaries: [stream.zeros(LEN)?, stream.zeros(LEN)?, stream.zeros(LEN)?],
            position: engine.param(0)?,
        })
    }

    pub fn set_position(&self, position: u32) -> Result<()> {
        self.position.set(position)
    }

    /// Each layer adds at most 2 to an element, so the values stay finite.
    pub fn step(&self) -> Result<()> {
        let [add, multiply, gate, shift] = &self.kernels;
        let (x, [t, u, y]) = (&self.residual, &self.temporaries);
        for w in &self.weights {
            let layer: [_; LAUNCHES_PER_LAYER] = [
                (multiply, t, x, w),
                (shift, u, t, w),
                (gate, t, u, w),
                (add, y, x, t),
                (multiply, t, y, w),
                (add, u, t, w),
                (gate, t, u, w),
                (add, x, y, t),
            ];
            for (kernel, out, left, right) in layer {
                let launch = (LEN as u32 / THREADS, THREADS);
                // SAFETY: the types are the kernel's, every buffer has an element for each thread,
                // and no row above writes one of its inputs.
                unsafe {
                    (self.stream).launch(kernel, launch, &[out, left, right, &self.position])
                }?;
            }
        }
        Ok(())
    }

    pub fn reset(&self) -> Result<()> {
        self.stream.fill(&self.residual, 0.0)
    }

    pub fn read_bits(&self) -> Result<Vec<u32>> {
        self.stream.read(&self.residual.cast()?)?.wait()
    }
}

fn twin(operation: impl Fn(f32, f32, u32) -> f32) -> impl Fn(&Call) {
    move |call| {
        // SAFETY: the launch gives three buffers of `LEN`, of which the first is neither of the
        // others, and a parameter.
        let (out, left, right, at) = unsafe {
            (
                call.slice_mut(0, LEN),
                call.slice(1, LEN),
                call.slice(2, LEN),
                call.slice(3, 1)[0],
            )
        };
        for ((out, a), b) in out.iter_mut().zip(left).zip(right) {
            *out = operation(*a, *b, at);
        }
    }
}
