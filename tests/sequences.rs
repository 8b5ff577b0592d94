//! Random sequences of engine calls leave the same bits as plain eager execution.
//!
//! One interpreter runs each sequence twice. The subject uses graphs and really drops its buffers,
//! often while its stream is held still. The reference, on a CPU device of its own, keeps every
//! buffer, launches eagerly and waits after each action.

mod common;

use std::collections::HashMap;

use common::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

const SEED: u64 = 0x6869_7067_7261_7068;
const SLOTS: usize = 4;
const STEPS: usize = 3;
const WORDS: usize = 4;
/// `capture` and `replay` use the buckets below this, and `run` as many above.
const BUCKETS: u32 = 3;

fn main() -> std::process::ExitCode {
    harness::run(&[cases![Everywhere: any_sequence_of_calls_equals_eager_execution]])
}

fn any_sequence_of_calls_equals_eager_execution(device: &Device) -> Outcome {
    let mut runner = TestRunner::new(Config {
        cases: scaled(if is_cpu(device) { 256 } else { 100 }),
        rng_seed: RngSeed::Fixed(SEED),
        max_shrink_iters: 500,
        failure_persistence: None,
        ..Config::default()
    });
    let kernels = Ops::new(device)?;
    let sequences = (vec(vec(op(), 1..5), STEPS), vec(action(), 1..80));
    let outcome = runner.run(&sequences, |(steps, actions)| {
        compare(&kernels, &steps, &actions).map_err(|error| TestCaseError::fail(error.to_string()))
    });
    Ok(outcome.map_err(|error| error.to_string())?)
}

/// A part of a step. The numbers are slots.
#[derive(Clone, Copy, Debug)]
enum Op {
    Fold { to: usize, from: usize },
    ViaTemporary { to: usize, len: usize },
    Upload(usize),
    DeviceParameter(usize),
    PatchedParameter(usize),
    Break(usize),
}

/// A step, a plain value for it to use, and the slot that its output replaces.
#[derive(Clone, Copy, Debug)]
struct Call {
    step: usize,
    value: u32,
    output: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    /// Drops a slot's buffer, and allocates another.
    Replace {
        slot: usize,
        len: usize,
        value: u32,
    },
    Launch(Call),
    Capture(u32, Call),
    Replay(u32),
    Run(Call),
    Set(u32),
    Patch(u32),
    Evict(u32),
    /// Holds the subject's stream until the next action that waits.
    Hold,
    Collect,
    Trim,
    Read,
}

fn len() -> impl Strategy<Value = usize> {
    prop::sample::select(vec![WORDS, 100, 300])
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        4 => (0..SLOTS, 0..SLOTS).prop_map(|(to, from)| Op::Fold { to, from }),
        3 => (0..SLOTS, len()).prop_map(|(to, len)| Op::ViaTemporary { to, len }),
        2 => (0..SLOTS).prop_map(Op::Upload),
        2 => (0..SLOTS).prop_map(Op::DeviceParameter),
        2 => (0..SLOTS).prop_map(Op::PatchedParameter),
        1 => (0..SLOTS).prop_map(Op::Break),
    ]
}

fn action() -> impl Strategy<Value = Action> {
    let call = || {
        let parts = (0..STEPS, 1..3u32, prop::option::of(0..SLOTS));
        parts.prop_map(|(step, value, output)| Call {
            step,
            value,
            output,
        })
    };
    prop_oneof![
        4 => (0..SLOTS, len(), any::<u32>()).prop_map(|(slot, len, value)| Action::Replace { slot, len, value }),
        2 => call().prop_map(Action::Launch),
        3 => (0..BUCKETS, call()).prop_map(|(bucket, call)| Action::Capture(bucket, call)),
        6 => (0..BUCKETS).prop_map(Action::Replay),
        8 => call().prop_map(Action::Run),
        2 => any::<u32>().prop_map(Action::Set),
        2 => any::<u32>().prop_map(Action::Patch),
        1 => (0..2 * BUCKETS).prop_map(Action::Evict),
        2 => Just(Action::Hold),
        2 => Just(Action::Collect),
        1 => Just(Action::Trim),
        1 => Just(Action::Read),
    ]
}

/// What steps work on. A clone names the same memory, as a graph does.
#[derive(Clone)]
struct World {
    ops: Ops,
    slots: Vec<Buffer<u32>>,
    /// Every result is folded in here, so that a buffer which is dropped still counts.
    digest: Buffer<u32>,
    param: Param<u32>,
    patched: Patched<u32>,
}

impl World {
    fn new(engine: &Engine<u32>, ops: Ops) -> Result<Self> {
        let slots = (0..SLOTS as u32).map(|slot| ops.buffer_from(&[slot; WORDS]));
        Ok(Self {
            slots: slots.collect::<Result<_>>()?,
            digest: ops.zeros(WORDS)?,
            param: engine.param(1)?,
            patched: Patched::scalar(1),
            ops,
        })
    }

    fn step(&self, steps: &[Vec<Op>], call: Call) -> Result<Option<Buffer<u32>>> {
        let Self { ops, slots, .. } = self;
        for &op in &steps[call.step] {
            let to = match op {
                Op::Fold { to, from } => ops.fold(&slots[to], &slots[from]).map(|()| to),
                Op::ViaTemporary { to, len } => {
                    ops.add_via(&slots[to], call.value, len).map(|()| to)
                }
                Op::Upload(to) => {
                    let uploaded = ops.buffer_from(&[call.value; WORDS])?;
                    ops.fold(&slots[to], &uploaded).map(|()| to)
                }
                Op::DeviceParameter(to) => ops.fold_param(&slots[to], &self.param).map(|()| to),
                Op::PatchedParameter(to) => ops.add(&slots[to], &self.patched).map(|()| to),
                Op::Break(to) => {
                    let (inner, buffer) = (ops.clone(), slots[to].clone());
                    ops.eager(move |_| inner.add(&buffer, call.value))
                        .map(|()| to)
                }
            }?;
            ops.fold(&self.digest, &slots[to])?;
        }
        call.output.map(|_| ops.plus(&self.digest, 1)).transpose()
    }

    fn store(&mut self, call: Call, output: Option<Buffer<u32>>) {
        if let Some((slot, output)) = call.output.zip(output) {
            self.slots[slot] = output;
        }
    }

    fn launch(&mut self, steps: &[Vec<Op>], call: Call) -> Result<()> {
        self.step(steps, call)
            .map(|output| self.store(call, output))
    }

    fn replace(&mut self, slot: usize, len: usize, value: u32) -> Result<()> {
        self.slots.remove(slot);
        self.slots.insert(
            slot,
            self.ops.buffer_from(&vec![value; len])?.view(..WORDS)?,
        );
        Ok(())
    }

    fn read(&self) -> Result<Vec<Vec<u32>>> {
        let buffers = self.slots.iter().chain([&self.digest]);
        buffers.map(|buffer| self.ops.get(buffer)).collect()
    }
}

fn compare(kernels: &Ops, steps: &[Vec<Op>], actions: &[Action]) -> Outcome {
    let device = kernels.device();
    let mut options = EngineOptions::default();
    (options.max_entries, options.max_bytes, options.patch_budget) = (4, Some(8 << 10), 4);
    let engine = Engine::with_options(&device.stream()?, &options)?;
    let mut subject = World::new(&engine, kernels.on(engine.stream()))?;
    let mut reference = rig(&Device::cpu()).and_then(|(engine, ops)| World::new(&engine, ops))?;
    let mut captured = HashMap::new();
    let mut gate = None;

    for &action in actions.iter().chain([&Action::Read]) {
        match action {
            Action::Replace { slot, len, value } => {
                subject.replace(slot, len, value)?;
                reference.replace(slot, len, value)?;
            }
            Action::Launch(call) => {
                subject.launch(steps, call)?;
                reference.launch(steps, call)?;
            }
            Action::Capture(bucket, call) => {
                let output = engine.capture(bucket, || subject.step(steps, call))?;
                subject.store(call, output);
                let output = reference.ops.zeros(WORDS)?;
                captured.insert(bucket, (reference.clone(), call, output.clone()));
                reference.store(call, Some(output));
            }
            Action::Replay(bucket) if engine.contains(bucket)? => {
                engine.replay(bucket)?;
                let (world, call, output) = &captured[&bucket];
                if let Some(fresh) = world.step(steps, *call)? {
                    world.ops.copy(output, &fresh)?;
                }
            }
            Action::Replay(bucket) => assert_fails!(engine.replay(bucket), Error::NotCaptured),
            Action::Run(call) => {
                let output =
                    engine.run(BUCKETS + call.step as u32, || subject.step(steps, call))?;
                subject.store(call, output);
                reference.launch(steps, call)?;
            }
            Action::Set(value) => subject.param.set(value).and(reference.param.set(value))?,
            Action::Patch(value) => subject
                .patched
                .set(value)
                .and(reference.patched.set(value))?,
            Action::Evict(bucket) => drop(engine.invalidate(bucket)?),
            // A patch on HIP waits for the stream, so only the CPU's is held.
            Action::Hold if gate.is_none() && is_cpu(device) => {
                gate = Some(Gate::close(&subject.ops)?)
            }
            Action::Hold => {}
            Action::Collect => drop(device.memory()?),
            Action::Trim => {
                gate = None;
                device.trim()?;
            }
            Action::Read => {
                gate = None;
                assert_eq!(subject.read()?, reference.read()?);
            }
        }
        reference.ops.synchronize()?;
    }
    drop((engine, subject));
    assert_eq!(settled_bytes(device)?, 0);
    Ok(())
}
