//! Runs a sequence twice. The subject uses graphs and really drops its buffers, often while its
//! stream is held still. The reference, on a CPU device of its own, keeps every buffer, launches
//! eagerly and waits after each action.

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::common::*;
use crate::script::*;
use crate::world::{Extras, Guards, World};

/// How often the sequences have led to each kind of event.
pub type Seen = BTreeMap<String, u64>;

/// What a closure panics with when it is dropped.
struct DropPanic;

/// What the guards in the subject's closures share.
#[derive(Default)]
struct Drops {
    should_panic: AtomicBool,
    /// Whether one was dropped where it could not call the engines.
    was_shut_out: AtomicBool,
}

/// What a replay stands for in the reference: a call, its world, and the output that it writes again.
type LastStep = (World, Call, Option<Buffer<u32>>);

struct Comparison<'a> {
    script: &'a Script,
    engines: Arc<[Engine<u32>; ENGINES]>,
    subject: World,
    reference: World,
    /// By engine and bucket.
    last_steps: HashMap<(usize, u32), LastStep>,
    is_frozen: [bool; ENGINES],
    drops: Arc<Drops>,
    are_drops_armed: bool,
    gate: Option<Gate>,
    seen: &'a mut Seen,
}

pub fn compare(kernels: &Ops, script: &Script, seen: &mut Seen) -> Outcome {
    let kernels = match script.setting {
        Setting::TightDevice => {
            let device = Device::cpu();
            faults(&device).poison_freed_memory(true);
            faults(&device).set_memory_limit(TIGHT_DEVICE_BYTES);
            Ops::new(&device)?
        }
        _ => kernels.clone(),
    };
    let mut comparison = Comparison::new(&kernels, script, seen)?;
    for &action in script.actions.iter().chain([&Action::Read]) {
        comparison.apply(action)?;
        comparison.reference.ops().synchronize()?;
    }
    comparison.count_events();
    let drops = comparison.drops.clone();
    drop(comparison);
    assert_eq!(settled_bytes(kernels.device())?, 0);
    assert!(!drops.was_shut_out.load(SeqCst));
    Ok(())
}

fn engines(device: &Device, setting: Setting) -> Result<[Engine<u32>; ENGINES]> {
    let mut options = EngineOptions::default();
    options.keep_faster = setting == Setting::KeepFaster;
    if setting == Setting::SmallCache {
        (options.max_entries, options.max_bytes, options.patch_budget) = (4, Some(8 << 10), 4);
    }
    let engine = || Engine::with_options(&device.stream()?, &options);
    Ok([engine()?, engine()?])
}

impl<'a> Comparison<'a> {
    fn new(kernels: &Ops, script: &'a Script, seen: &'a mut Seen) -> Result<Self> {
        let (plain, drops) = (Ops::new(&Device::cpu())?, Arc::<Drops>::default());
        let inert: Guards = Arc::new(|_| OnDrop::new(|| ()));
        let reference = World::new(&plain, &engines(plain.device(), script.setting)?, inert)?;

        let engines = Arc::new(engines(kernels.device(), script.setting)?);
        let (weak, shared) = (Arc::downgrade(&engines), drops.clone());
        let guards: Guards = Arc::new(move |stream| {
            let (engines, drops, stream) = (weak.clone(), shared.clone(), stream.clone());
            OnDrop::new(move || {
                let is_open = |engine: &Engine<u32>| engine.plan(0).is_ok();
                if engines
                    .upgrade()
                    .is_some_and(|engines| !engines.iter().all(is_open))
                {
                    drops.was_shut_out.store(true, SeqCst);
                }
                drop(stream);
                if drops.should_panic.load(SeqCst) {
                    resume_unwind(Box::new(DropPanic));
                }
            })
        });
        Ok(Self {
            script,
            subject: World::new(kernels, &engines, guards)?,
            reference,
            engines,
            last_steps: HashMap::new(),
            is_frozen: [false; ENGINES],
            drops,
            are_drops_armed: false,
            gate: None,
            seen,
        })
    }

    fn apply(&mut self, action: Action) -> Outcome {
        let device = self.subject.ops().device().clone();
        let engine = self.subject.engine;
        match action {
            Action::Replace { slot, len, value } => self
                .worlds()
                .try_for_each(|it| it.replace(slot, len, value))?,
            Action::Launch(call) => {
                let step = &self.script.steps[call.step];
                for world in self.worlds() {
                    let output = world.step(step, call, Extras::default())?;
                    world.store(call, output);
                }
            }
            Action::Capture(bucket, call) => self.capture(bucket, call)?,
            Action::Replay(bucket) => self.replay(bucket)?,
            Action::Run(call, times) => (0..times).try_for_each(|_| self.run(call))?,
            Action::Set(value) => self
                .worlds()
                .try_for_each(|world| world.param().set(value))?,
            Action::Patch(value) => self
                .worlds()
                .try_for_each(|world| world.patched.set(value))?,
            Action::Evict(bucket) => self.call(|engine, _| engine.invalidate(bucket).map(drop))?,
            Action::SwitchEngine => self.worlds().try_for_each(World::switch_engine)?,
            Action::Enable(enabled) => self.engines[engine].set_enabled(enabled)?,
            Action::Freeze(frozen) => {
                self.is_frozen[engine] = frozen;
                self.engines[engine].set_frozen(frozen)?;
            }
            Action::ArmDrops => self.are_drops_armed = true,
            // A patch on HIP waits for the stream, so only the CPU's is held.
            Action::Hold if is_cpu(&device) && self.gate.is_none() && self.can_hold() => {
                self.gate = Some(Gate::close(self.subject.ops())?);
            }
            Action::Hold => {}
            Action::Collect => self.call(|_, _| device.memory().map(drop))?,
            Action::Trim => {
                self.gate = None;
                self.call(|_, _| device.trim())?;
            }
            Action::Read => {
                self.gate = None;
                assert_eq!(self.subject.read()?, self.reference.read()?);
            }
        }
        Ok(())
    }

    fn worlds(&mut self) -> impl Iterator<Item = &mut World> {
        [&mut self.subject, &mut self.reference].into_iter()
    }

    /// Timing waits for the stream, and so do a full device and the warm-up of a keyed foreign call.
    fn can_hold(&self) -> bool {
        let mut ops = self.script.steps.iter().flatten();
        self.script.setting == Setting::SmallCache
            && !ops.any(|op| matches!(op, Op::Foreign { keyed: true, .. }))
    }

    /// Only the first engine has large buffers, since no engine evicts what another has captured.
    fn has_large_buffers(&self) -> bool {
        self.script.setting == Setting::TightDevice && self.subject.engine == 0
    }

    /// Calls the subject's engine. A panic from a closure's `Drop` counts as success.
    fn call(&mut self, call: impl FnOnce(&Engine<u32>, &World) -> Result<()>) -> Result<()> {
        (self.drops.should_panic).store(std::mem::take(&mut self.are_drops_armed), SeqCst);
        let (engine, world) = (&self.engines[self.subject.engine], &self.subject);
        let outcome = catch_unwind(AssertUnwindSafe(|| call(engine, world)));
        self.drops.should_panic.store(false, SeqCst);
        outcome.unwrap_or_else(|panic| {
            if !panic.is::<DropPanic>() {
                resume_unwind(panic);
            }
            self.note("panic", 1);
            Ok(())
        })
    }

    fn capture(&mut self, bucket: u32, call: Call) -> Result<()> {
        let (step, mut output) = (&self.script.steps[call.step], None);
        let extras = Extras {
            host_actions: false,
            large_temporaries: self.has_large_buffers(),
        };
        let is_frozen = self.is_frozen[self.subject.engine];
        let outcome = self.call(|engine, world| {
            engine.capture(bucket, || {
                world.step(step, call, extras).map(|it| output = it)
            })
        });
        if is_frozen {
            assert_fails!(outcome, Error::Frozen);
            return Ok(());
        }
        outcome?;
        self.subject.store(call, output);
        let zeros = self.reference.ops().zeros(WORDS)?;
        self.remember(bucket, call, Some(zeros));
        Ok(())
    }

    /// A `Drop` that panics does so before the step is called, or after it has been queued.
    fn run(&mut self, call: Call) -> Result<()> {
        let (step, bucket) = (&self.script.steps[call.step], BUCKETS + call.step as u32);
        let extras = Extras {
            host_actions: true,
            large_temporaries: self.has_large_buffers(),
        };
        let mut called = None;
        self.call(|engine, world| {
            let returned = engine.run(bucket, || {
                called = Some(world.step(step, call, extras)?);
                let is_large = call.has_large_output && extras.large_temporaries;
                is_large
                    .then(|| world.ops().zeros::<u32>(LARGE_WORDS[0]))
                    .transpose()
            });
            returned.map(drop)
        })?;
        if let Some(output) = called {
            self.subject.store(call, output);
            let output = self.reference.step(step, call, Extras::default())?;
            self.remember(bucket, call, output);
        }
        Ok(())
    }

    fn remember(&mut self, bucket: u32, call: Call, output: Option<Buffer<u32>>) {
        let last_step = (self.reference.clone(), call, output.clone());
        self.last_steps
            .insert((self.reference.engine, bucket), last_step);
        self.reference.store(call, output);
    }

    fn replay(&mut self, bucket: u32) -> Result<()> {
        let engine = &self.engines[self.subject.engine];
        if !engine.contains(bucket)? {
            assert_fails!(engine.replay(bucket), Error::NotCaptured);
            return Ok(());
        }
        match engine.replay(bucket) {
            Err(Error::Stale) if bucket >= BUCKETS => self.note("stale", 1),
            // The arena that a `run` took may not be there to have back.
            Err(Error::OutOfMemory { .. }) if self.has_large_buffers() => {}
            outcome => {
                outcome?;
                let (world, call, output) = &self.last_steps[&(self.subject.engine, bucket)];
                let fresh = world.step(&self.script.steps[call.step], *call, Extras::default())?;
                if let Some((output, fresh)) = output.as_ref().zip(fresh) {
                    world.ops().copy(output, &fresh)?;
                }
            }
        }
        Ok(())
    }

    fn note(&mut self, event: &str, count: u64) {
        if count > 0 {
            *self.seen.entry(event.into()).or_default() += count;
        }
    }

    fn count_events(&mut self) {
        for counters in self.engines.each_ref().map(counters) {
            self.note("hit", counters.hits);
            self.note("patch", counters.patches);
            self.note("eviction", counters.evictions);
            for (reason, count) in counters.eager {
                self.note(&format!("{reason:?}"), count);
            }
        }
    }
}
