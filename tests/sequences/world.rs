//! What the steps of a sequence work on, and the steps themselves.

use std::sync::Arc;

use crate::common::*;
use crate::script::{Call, ENGINES, Op, SLOTS, WORDS};

/// Makes the value that each closure of a step owns.
pub type Guards = Arc<dyn Fn(&Stream) -> OnDrop + Send + Sync>;

/// A clone names the same memory, as a graph does.
#[derive(Clone)]
pub struct World {
    /// The stream and the device parameter of each engine.
    lanes: Vec<(Ops, Param<u32>)>,
    pub engine: usize,
    other_stream: Ops,
    library: Library,
    guards: Guards,
    slots: Vec<Buffer<u32>>,
    /// Every result is folded in here, so that a buffer which is dropped still counts.
    digest: Buffer<u32>,
    pub patched: Patched<u32>,
}

/// The parts of a step that only some calls have.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub host_actions: bool,
    pub large_temporaries: bool,
}

impl World {
    pub fn new(kernels: &Ops, engines: &[Engine<u32>; ENGINES], guards: Guards) -> Result<Self> {
        let lane = |engine: &Engine<u32>| Ok((kernels.on(engine.stream()), engine.param(1)?));
        let ops = engines[0].stream();
        let slots = (0..SLOTS as u32).map(|slot| ops.buffer_from(&[slot; WORDS]));
        Ok(Self {
            lanes: engines.iter().map(lane).collect::<Result<_>>()?,
            engine: 0,
            other_stream: kernels.on(&ops.device().stream()?),
            library: Library::new(kernels),
            guards,
            slots: slots.collect::<Result<_>>()?,
            digest: ops.zeros(WORDS)?,
            patched: Patched::scalar(1),
        })
    }

    pub fn ops(&self) -> &Ops {
        &self.lanes[self.engine].0
    }

    pub fn param(&self) -> &Param<u32> {
        &self.lanes[self.engine].1
    }

    /// Goes on with the next engine, in order with the last.
    pub fn switch_engine(&mut self) -> Result<()> {
        let so_far = self.ops().record_event()?;
        self.engine = (self.engine + 1) % ENGINES;
        self.ops().wait_event(&so_far)
    }

    pub fn step(&self, step: &[Op], call: Call, extras: Extras) -> Result<Option<Buffer<u32>>> {
        for &op in step {
            let to = self.apply(op, call.value, extras)?;
            self.ops().fold(&self.digest, &self.slots[to])?;
        }
        call.output
            .map(|_| self.ops().plus(&self.digest, 1))
            .transpose()
    }

    /// Returns the slot that it changed.
    fn apply(&self, op: Op, value: u32, extras: Extras) -> Result<usize> {
        let (ops, slots) = (self.ops(), &self.slots);
        match op {
            Op::Fold { to, from } => ops.fold(&slots[to], &slots[from]).map(|()| to),
            Op::ViaTemporary { to, len } => ops.add_via(&slots[to], value, len).map(|()| to),
            Op::ViaLargeTemporary { to, len } => {
                let len = if extras.large_temporaries { len } else { WORDS };
                ops.add_via(&slots[to], value, len).map(|()| to)
            }
            Op::Upload(to) => ops
                .fold(&slots[to], &ops.buffer_from(&[value; WORDS])?)
                .map(|()| to),
            Op::DeviceParameter(to) => ops.fold_param(&slots[to], self.param()).map(|()| to),
            Op::PatchedParameter(to) => ops.add(&slots[to], &self.patched).map(|()| to),
            Op::InFork(to) => {
                let fork = ops.fork()?;
                ops.on(&fork).fold_param(&slots[to], self.param())?;
                fork.join().map(|()| to)
            }
            Op::Break(to) => {
                let (inner, buffer, guard) = (ops.clone(), slots[to].clone(), (self.guards)(ops));
                ops.eager(move |_| guard.stay_owned().and_then(|()| inner.add(&buffer, value)))
                    .map(|()| to)
            }
            Op::BreakOnOtherStream(to) => {
                let (inner, other, buffer) =
                    (ops.clone(), self.other_stream.clone(), slots[to].clone());
                let own = ops.buffer_from(&[value; WORDS])?;
                let body = move |_: &Stream| {
                    let copy = other.plus(&own, 1)?;
                    inner.wait_event(&other.record_event()?)?;
                    inner.fold(&buffer, &copy)?;
                    // The next replay must not find its own result here.
                    inner.fill(&own, 0)
                };
                ops.eager(body).map(|()| to)
            }
            Op::Foreign { to, keyed } => {
                let guard = (self.guards)(ops);
                let key = |call: Foreign| if keyed { call.key(value) } else { call };
                (self.library)
                    .add_with(ops, (&slots[to], value), move |_| guard.stay_owned(), key)
                    .map(|()| to)
            }
            Op::HostAction if extras.host_actions => ops.record_event().map(|_| 0),
            Op::HostAction => Ok(0),
        }
    }

    pub fn store(&mut self, call: Call, output: Option<Buffer<u32>>) {
        if let Some((slot, output)) = call.output.zip(output) {
            self.slots[slot] = output;
        }
    }

    pub fn replace(&mut self, slot: usize, len: usize, value: u32) -> Result<()> {
        self.slots.remove(slot);
        let buffer = self.ops().buffer_from(&vec![value; len])?;
        self.slots.insert(slot, buffer.view(..WORDS)?);
        Ok(())
    }

    pub fn read(&self) -> Result<Vec<Vec<u32>>> {
        let buffers = self.slots.iter().chain([&self.digest]);
        buffers.map(|buffer| self.ops().get(buffer)).collect()
    }
}
