//! A step, and the engine that replays it on its device's stream.

use std::hash::Hash;
use std::sync::Arc;

use hanzo_ml::{Device, RocmDevice, Tensor};
use hipgraph::{Backend, EagerReason, Engine, EngineOptions, Plan, StepError};

use crate::pool::{Reserved, Scope, StrayMemory};
use crate::{Error, hip};

type Step<'a, K> = Box<dyn Fn(&K) -> hanzo_ml::Result<Tensor> + Send + Sync + 'a>;

/// Runs one step that is written in hanzo-ml, with a graph for each bucket of any type `K`.
///
/// hanzo-ml tells nobody when a tensor is dropped, and gives its memory to the next one. So this
/// holds the step, and through it every tensor that the graphs use. Dropping or replacing one of
/// those does not compile:
///
/// ```compile_fail,E0506
/// # fn example(device: &hanzo_ml::Device, mut weight: hanzo_ml::Tensor) -> hanzo_ml::Result<()> {
/// let mut graphs = unsafe { hipgraph_hanzo::Graphs::new(device, |_| weight.sqr()) }?;
/// weight = weight.neg()?;
/// graphs.step(0)?;
/// # Ok(()) }
/// ```
///
/// Nor does a step that counts on the host, or grows a cache:
///
/// ```compile_fail,E0594
/// # fn example(device: &hanzo_ml::Device, table: hanzo_ml::Tensor) -> hanzo_ml::Result<()> {
/// let mut position = 0;
/// let graphs = unsafe {
///     hipgraph_hanzo::Graphs::<u32>::new(device, |_| {
///         position += 1;
///         table.get(position)
///     })
/// };
/// # Ok(()) }
/// ```
pub struct Graphs<'a, K: Hash + Eq = u32> {
    // The engine waits for its replays as it is dropped, so it goes before the step's tensors.
    engine: Engine<K>,
    reserved: Arc<Reserved>,
    step: Step<'a, K>,
    device: RocmDevice,
}

impl<'a, K: Hash + Eq + Clone> Graphs<'a, K> {
    /// Takes a step whose tensors are on `device`. Its argument is the bucket, and whatever else
    /// changes must be in a tensor that is written in place, as by `slice_set`.
    ///
    /// # Safety
    /// - The step keeps no tensor that it makes, for a graph's memory is freed with the graph.
    /// - No tensor that the step reaches through a lock or a static is dropped while a graph uses
    ///   it: [clear](Engine::clear) the engine first.
    /// - No other thread uses hanzo-ml's ROCm back end during a call to [`step`](Self::step).
    /// - All its tensors are on `device`. [`Error::SecondDevice`] catches most that are not.
    /// - A custom operation in the step meets the contract of [`Engine::step_framework`].
    ///
    /// # Errors
    /// If `device` is not a ROCm device.
    pub unsafe fn new(
        device: &Device,
        step: impl Fn(&K) -> hanzo_ml::Result<Tensor> + Send + Sync + 'a,
    ) -> Result<Self, Error> {
        // SAFETY: the contract is the same.
        unsafe { Self::with_options(device, &EngineOptions::default(), step) }
    }

    /// As [`new`](Self::new), with limits of your choice.
    ///
    /// # Safety
    /// As for `new`.
    ///
    /// # Errors
    /// Those of `new` and of [`Engine::with_options`].
    pub unsafe fn with_options(
        device: &Device,
        options: &EngineOptions,
        step: impl Fn(&K) -> hanzo_ml::Result<Tensor> + Send + Sync + 'a,
    ) -> Result<Self, Error> {
        let device = device.as_rocm_device()?.clone();
        let gpu = hipgraph::Device::open(Backend::Hip, device.ordinal() as usize)?;
        // SAFETY: the stream is this GPU's, and lives as long as any clone of its device. The caller
        // keeps other threads off it during a step.
        let stream = unsafe { gpu.borrow_stream(device.stream().as_raw().cast(), device.clone()) }?;
        let engine = Engine::with_options(&stream, options)?;

        let reserved = Arc::new(Reserved::default());
        let shared = (device.clone(), reserved.clone());
        engine.set_capture_hooks(move || {
            let scope = Scope::begin(&shared.0, &shared.1).map_err(hipgraph::Error::other)?;
            Ok(Box::new(scope))
        })?;
        Ok(Self {
            engine,
            reserved,
            step: Box::new(step),
            device,
        })
    }

    /// The engine, for its statistics, pictures, eviction and off switch.
    pub fn engine(&self) -> &Engine<K> {
        &self.engine
    }

    /// Queues the step once, as [`Engine::step_framework`] does: a bucket's first is eager, its
    /// second is captured, and later ones replay, with a check now and then. Returns a copy of the
    /// output, which later steps leave alone.
    ///
    /// # Errors
    /// The step's own; [`Error::SecondDevice`]; [`Error::DeviceRuined`]; the engine's.
    pub fn step(&mut self, bucket: K) -> Result<Tensor, Error> {
        let captures_before = self.reserved.captures_begun();
        // SAFETY: hanzo-ml launches on the engine's stream, and its pool has hooks. `self` holds the
        // step's tensors, and the device its kernels. The caller of `new` has promised the rest.
        let output = unsafe { (self.engine).step_framework(bucket.clone(), || self.call(&bucket)) };
        let has_captured = self.reserved.captures_begun() > captures_before;
        // A step that differs from its graph may be growing a cache behind a lock. It goes on
        // eagerly, and needs the tensors that its captures made.
        if has_captured && self.engine.plan(bucket.clone())? == Plan::Eager(EagerReason::HostValue)
        {
            self.reserved.abandon();
        }
        let output = match output {
            Ok(output) => output.force_contiguous()?,
            Err(StepError::Step(error)) => return Err(error),
            Err(StepError::Engine(hipgraph::Error::Other(cause))) if cause.is::<StrayMemory>() => {
                tracing::warn!(%cause, "turning graphs off");
                self.engine.set_enabled(false)?;
                return self.step(bucket);
            }
            Err(StepError::Engine(error)) => return Err(error.into()),
        };
        if has_captured {
            // This makes the engine let go of a check's capture, and of what it has evicted.
            self.engine.stream().device().trim()?;
        }
        self.reserved.free_unused()?;
        Ok(output)
    }

    /// Calls the step, and makes sure that its work went to this device's stream. hanzo-ml lets the
    /// tensors of two devices on one GPU mix, and runs an operation on its first operand's stream.
    fn call(&self, bucket: &K) -> Result<Tensor, Error> {
        let (launches_before, _) = self.device.counts();
        let output = (self.step)(bucket)?;
        let launches = self.device.counts().0 - launches_before;
        let is_here = matches!(output.device(), Device::Rocm(it) if it.id() == self.device.id());
        let some_escaped = hip::captured_kernels(&self.device)?.is_some_and(|it| it < launches);
        match is_here && !some_escaped {
            // The copy has every tensor of the step's own dropped within the capture.
            true => Ok(output.detach().force_contiguous()?),
            false => Err(Error::SecondDevice),
        }
    }
}
