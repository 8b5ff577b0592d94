//! A long chain of tiny kernels that all read device parameters: checked, and timed.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::kernels::{Kernels, THREADS, fold_params};
use super::{expect_contents, expect_replays};
use crate::{Buffer, Device, Engine, Kernel, Param, ParamArray, Result};

const NODES: u32 = 500;
const PAD: u32 = 0x5eed;
/// Steps are repeated for about this long, within the limits below.
const BUDGET: Duration = Duration::from_millis(400);
const FEWEST_STEPS: u32 = 3;
const MOST_STEPS: u32 = 200;

pub(super) struct Chain {
    engine: Engine<()>,
    kernel: Kernel,
    state: Buffer<u32>,
    scalar: Param<u32>,
    array: ParamArray<u32>,
}

impl Chain {
    pub fn capture(device: &Device, kernels: &Kernels) -> Result<Self> {
        let engine = Engine::new(device)?;
        let chain = Self {
            kernel: kernels.fold_params.clone(),
            state: engine.stream().zeros(THREADS as usize)?,
            scalar: engine.param(0)?,
            array: engine.param_array(THREADS as usize, PAD)?,
            engine,
        };
        chain.engine.capture((), || chain.step())?;
        Ok(chain)
    }

    /// Compares eager steps, and then as many replays, with the host's own result.
    pub fn check(&self) -> Result<()> {
        let stream = self.engine.stream();
        let mut expected = vec![0; THREADS as usize];
        let (start, mut steps) = (Instant::now(), 0);
        while wants_more(steps, start) {
            self.set_parameters(steps)?;
            self.step()?;
            let (scalar, mut array) = inputs(steps);
            array.resize(THREADS as usize, PAD);
            (0..NODES).for_each(|node| fold_params(&mut expected, scalar, &array, node));
            stream.synchronize()?;
            steps += 1;
        }
        expect_contents(&self.engine, "eager launches", &self.state, &expected)?;

        stream.fill(&self.state, 0)?;
        // Nothing waits here, so each write of the parameters meets replays in flight.
        for step in 0..steps {
            self.set_parameters(step)?;
            self.engine.replay(())?;
        }
        expect_contents(&self.engine, "replays", &self.state, &expected)?;
        expect_replays(&self.engine, steps.into())
    }

    /// The median time for each kernel: launched eagerly, and replayed.
    pub fn time(&self) -> Result<(Duration, Duration)> {
        let (mut eager, mut replayed) = (Vec::new(), Vec::new());
        let start = Instant::now();
        while wants_more(eager.len() as u32, start) {
            eager.push(self.time_to_finish(|| self.step())?);
            replayed.push(self.time_to_finish(|| self.engine.replay(()))?);
        }
        expect_replays(&self.engine, replayed.len() as u64)?;
        Ok((median(eager) / NODES, median(replayed) / NODES))
    }

    fn step(&self) -> Result<()> {
        let (stream, state) = (self.engine.stream(), &self.state);
        (0..NODES).try_for_each(|node| {
            // SAFETY: the types are the kernel's, and `state` and `array` have an element for each
            // thread. No value of a parameter moves an access.
            unsafe {
                stream.launch(
                    &self.kernel,
                    (1, THREADS),
                    &[state, &self.scalar, &self.array, &node],
                )
            }
        })
    }

    fn set_parameters(&self, step: u32) -> Result<()> {
        let (scalar, array) = inputs(step);
        if step.is_multiple_of(2) {
            self.array.set(&array)?;
        }
        self.scalar.set(scalar)
    }

    fn time_to_finish(&self, queue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        queue()?;
        self.engine.stream().synchronize()?;
        Ok(start.elapsed())
    }
}

/// The scalar changes at every step. The array and its length change at every second one.
fn inputs(step: u32) -> (u32, Vec<u32>) {
    let version = step / 2;
    let array = (0..THREADS - version * 7 % THREADS).map(|index| version << 16 | index);
    (step + 1, array.collect())
}

fn wants_more(steps: u32, start: Instant) -> bool {
    steps < FEWEST_STEPS || (steps < MOST_STEPS && start.elapsed() < BUDGET)
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
