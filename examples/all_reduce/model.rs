//! One rank's step: compute a share, sum the shares of all ranks, and use the sum.

use hipgraph::cpu::Call;
use hipgraph::{Buffer, Engine, Kernel, Param, Program, Result, Stream};

use crate::collective::Communicator;

pub const MAX_LEN: usize = 4096;
const THREADS: u32 = 256;

pub struct Model {
    stream: Stream,
    rank: u32,
    communicator: Communicator,
    produce: Kernel,
    consume: Kernel,
    step: Param<u32>,
    share: Buffer<u32>,
    sums: Buffer<u32>,
    totals: Buffer<u32>,
}

impl Model {
    pub fn new(engine: &Engine<usize>, rank: usize, communicator: &Communicator) -> Result<Self> {
        let stream = engine.stream();
        let program = Program::new(include_str!("kernels.hip"))
            .named("all_reduce")
            .cpu("produce", produce)
            .cpu("consume", consume);
        let module = stream.device().compile(program)?;
        Ok(Self {
            stream: stream.clone(),
            rank: rank as u32,
            communicator: communicator.clone(),
            produce: module.kernel("produce")?,
            consume: module.kernel("consume")?,
            step: engine.param(0)?,
            share: stream.zeros(MAX_LEN)?,
            sums: stream.zeros(MAX_LEN)?,
            totals: stream.zeros(MAX_LEN)?,
        })
    }

    pub fn set_step(&self, step: u32) -> Result<()> {
        self.step.set(step)
    }

    /// Queues a step over `len` elements, which is a multiple of the block size.
    pub fn step(&self, len: usize) -> Result<()> {
        let (share, sums) = (self.share.view(..len)?, self.sums.view(..len)?);
        let (stream, launch) = (&self.stream, (len as u32 / THREADS, THREADS));
        // SAFETY: the types are the kernel's, and there are at most `len` threads.
        unsafe { stream.launch(&self.produce, launch, &[&share, &self.step, &self.rank]) }?;
        // Out of place, so that the library has work to queue even for a single rank.
        self.communicator.all_reduce(stream, &share, &sums)?;
        // SAFETY: as above; `totals` is as long as the buffers that the views were taken from.
        unsafe { stream.launch(&self.consume, launch, &[&self.totals, &sums]) }
    }

    /// Forgets the steps so far.
    pub fn reset(&self) -> Result<()> {
        self.stream.fill(&self.totals, 0)
    }

    pub fn read_totals(&self) -> Result<Vec<u32>> {
        self.stream.read(&self.totals)?.wait()
    }
}

/// What every rank holds after these steps, each given with its length.
pub fn expected_totals(ranks: usize, steps: impl Iterator<Item = (u32, usize)>) -> Vec<u32> {
    let weight: u32 = (1..=ranks as u32).sum();
    let mut totals = vec![0u32; MAX_LEN];
    for (step, len) in steps {
        for (i, total) in (0..).zip(&mut totals[..len]) {
            *total = total.wrapping_mul(31).wrapping_add(weight * (step + i));
        }
    }
    totals
}

fn threads(call: &Call) -> usize {
    (call.grid().x * call.block().x) as usize
}

fn produce(call: &Call) {
    // SAFETY: the launch gives a buffer with an element for each thread, and a parameter.
    let (share, step) = unsafe { (call.slice_mut(0, threads(call)), call.slice::<u32>(1, 1)) };
    for (i, element) in (0..).zip(share) {
        *element = (call.value::<u32>(2) + 1) * (step[0] + i);
    }
}

fn consume(call: &Call) {
    let len = threads(call);
    // SAFETY: the launch gives two separate buffers, with an element for each thread.
    let (totals, sums) = unsafe { (call.slice_mut::<u32>(0, len), call.slice::<u32>(1, len)) };
    for (total, sum) in totals.iter_mut().zip(sums) {
        *total = total.wrapping_mul(31).wrapping_add(*sum);
    }
}
