//! The step that is timed, and the host's account of what it must have added up to.

use std::cell::Cell;

use hipgraph::cpu::Call;
use hipgraph::{Buffer, Device, Engine, EngineOptions, Error, Kernel, Module, Param, Program};
use hipgraph::{Result, Stream};

pub const THREADS: u32 = 64;

pub struct Work {
    pub stream: Stream,
    pub module: Module,
    pub add: Kernel,
    pub sums: Buffer<u32>,
    value: Param<u32>,
    steps: Cell<u32>,
    expected_sum: Cell<u32>,
}

impl Work {
    pub fn new(device: &Device) -> Result<Self> {
        let program = Program::new(include_str!("kernels.hip"))
            .named("overhead")
            .cpu("add", add);
        let (module, engine) = (device.compile(program)?, Engine::<u32>::new(device)?);
        Ok(Self {
            stream: engine.stream().clone(),
            add: module.kernel("add")?,
            module,
            sums: engine.stream().zeros(THREADS as usize)?,
            value: engine.param(0)?,
            steps: Cell::new(0),
            expected_sum: Cell::new(0),
        })
    }

    /// An engine on the one stream, with a graph of `launches` for each bucket below `buckets`.
    pub fn engine(&self, buckets: u32, launches: u32) -> Result<Engine<u32>> {
        let mut options = EngineOptions::default();
        options.max_entries = options.max_entries.max(buckets as usize);
        let engine = Engine::with_options(&self.stream, &options)?;
        for bucket in 0..buckets {
            engine.capture(bucket, || self.step(launches))?;
        }
        Ok(engine)
    }

    pub fn step(&self, launches: u32) -> Result<()> {
        let (sums, value) = (&self.sums, &self.value);
        (0..launches).try_for_each(|launch| {
            // SAFETY: the types are the kernel's, and `sums` has `THREADS` elements.
            unsafe {
                (self.stream).launch(&self.add, (1, THREADS), &[sums, value, &launch, &THREADS])
            }
        })
    }

    /// Accounts for one more step, and returns the new value that it must be given.
    pub fn next_value(&self, launches: u32) -> u32 {
        let value = self.steps.get() + 1;
        let added = (value.wrapping_mul(launches)).wrapping_add(launches * (launches - 1) / 2);
        self.steps.set(value);
        (self.expected_sum).set(self.expected_sum.get().wrapping_add(added));
        value
    }

    pub fn replay(&self, engine: &Engine<u32>, bucket: u32, launches: u32) -> Result<()> {
        self.value.set(self.next_value(launches))?;
        engine.replay(bucket)
    }

    pub fn run(&self, engine: &Engine<u32>, bucket: u32, launches: u32) -> Result<()> {
        self.value.set(self.next_value(launches))?;
        engine.run(bucket, || self.step(launches))
    }

    /// Fails unless the sums are right, and `engine` built `captures` graphs and used nothing else.
    pub fn verify(&self, engine: &Engine<u32>, captures: u32) -> Result<()> {
        let (sums, expected) = (
            self.stream.read(&self.sums)?.wait()?,
            self.expected_sum.get(),
        );
        if let Some(sum) = sums.iter().find(|sum| **sum != expected) {
            let message = format!("the device summed to {sum}, and the host to {expected}");
            return Err(Error::other(message));
        }
        let counters = engine.stats()?.counters;
        if (counters.captures, counters.patches, counters.eager_runs()) != (captures.into(), 0, 0) {
            let message = format!("only hits and {captures} captures were due: {counters:?}");
            return Err(Error::other(message));
        }
        Ok(())
    }
}

fn add(call: &Call) {
    let len = call.value::<u32>(3) as usize;
    // SAFETY: the launch gives a buffer of `len` elements, and a parameter.
    let (sums, value) = unsafe { (call.slice_mut::<u32>(0, len), call.slice::<u32>(1, 1)) };
    let amount = value[0].wrapping_add(call.value(2));
    for sum in sums {
        *sum = sum.wrapping_add(amount);
    }
}
