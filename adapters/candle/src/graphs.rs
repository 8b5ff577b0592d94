//! A candle device and a hipgraph engine on one stream.

use std::hash::Hash;

use candle_core::{CudaDevice, Device, Tensor};
use hipgraph::{Backend, Engine, EngineOptions};

use crate::runner::Runner;
use crate::{Error, Result};

/// Captures steps that are written in candle, and replays them by a bucket of any type `K`.
///
/// Every tensor that a step uses must be on [`device`](Self::device). A step returns one tensor;
/// it can write others, made beforehand, with `slice_set`.
pub struct Graphs<K: Hash + Eq = u32> {
    engine: Engine<K>,
    runner: Runner,
    device: Device,
}

impl<K: Hash + Eq> Graphs<K> {
    /// Opens the CUDA device of that number, with the engine's default limits.
    ///
    /// # Errors
    /// If there is no such device.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::with_options(ordinal, &EngineOptions::default())
    }

    /// As [`new`](Self::new), with limits of your choice.
    ///
    /// # Errors
    /// If there is no such device, or as for [`Engine::with_options`].
    pub fn with_options(ordinal: usize, options: &EngineOptions) -> Result<Self> {
        let gpu = hipgraph::Device::open(Backend::Cuda, ordinal)?;
        // candle's usual stream is a different one on each thread.
        let cuda = CudaDevice::new_with_stream(ordinal)?;
        // SAFETY: the events order a tensor's uses on different streams, and candle queues all the
        // work of this new device on one. A capture could not wait for an event from before it.
        unsafe { cuda.disable_event_tracking() };
        let owner = cuda.cuda_stream();
        // SAFETY: the stream is of this GPU's primary context and lives as long as `owner`. Every
        // call that captures makes its caller keep other work off the stream.
        let stream = unsafe { gpu.borrow_stream(owner.cu_stream().cast(), owner) }?;
        Ok(Self {
            engine: Engine::with_options(&stream, options)?,
            runner: Runner::new(&cuda),
            device: Device::Cuda(cuda),
        })
    }

    /// The device to load the model on. Do not use its tensors on another stream.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The engine, for its statistics, pictures, eviction and off switch.
    pub fn engine(&self) -> &Engine<K> {
        &self.engine
    }

    /// Queues `step` exactly once, and returns its output in a new tensor.
    ///
    /// A bucket's first step is eager, and its second is captured. Later ones replay the graph, and
    /// call the closure only now and then, to check it as [`Engine::step_framework`] does. A host
    /// value that changes at every step makes the bucket eager, with a warning. If a tensor that the
    /// graph uses was dropped, the bucket starts afresh. Where the engine has no graph to offer, the
    /// step is eager.
    ///
    /// # Safety
    /// - A tensor that the closure makes and keeps, as a growing KV cache does, has no memory after
    ///   an error. Do not use it: pass its owner to [`discard`](Self::discard).
    /// - No other thread uses the device during the call.
    /// - No other thread drops a tensor of the device during the call, nor one that the step uses
    ///   during any later call that replays it, [`replay`](Self::replay) included.
    /// - A custom operation in the step meets the contract of [`Engine::step_framework`].
    ///
    /// # Errors
    /// The step's own; [`Error::Uncapturable`]; [`hipgraph::Error::Mismatch`] if a check finds a
    /// host value that has changed since replays began, after which the bucket is eager.
    pub unsafe fn step(
        &mut self,
        bucket: K,
        mut step: impl FnMut() -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        let mut failure = None;
        let step = || self.runner.call(&mut step).map_err(|it| failure = Some(it));
        // SAFETY: candle launches on the engine's stream and frees through the driver, where the
        // engine sees it. The output is older than the capture, and the caller promises the rest.
        let output = unsafe { self.engine.step_framework(bucket, step) };
        let output = output.map_err(|error| Error::from_step(error, failure))?;
        self.hand_out(&output)
    }

    /// Captures `step` ahead of time, in place of any older graph of `bucket`.
    ///
    /// It first **runs the step once** to warm it up, so set its inputs to something harmless.
    ///
    /// # Safety
    /// As for [`step`](Self::step).
    ///
    /// # Errors
    /// The step's own; [`Error::Uncapturable`]; those of [`Engine::capture_framework`].
    pub unsafe fn capture(
        &mut self,
        bucket: K,
        mut step: impl FnMut() -> candle_core::Result<Tensor>,
    ) -> Result<()> {
        self.runner.call(&mut step)?;
        let mut failure = None;
        let step = || self.runner.call(step).map_err(|it| failure = Some(it));
        // SAFETY: as in `step`.
        unsafe { self.engine.capture_framework(bucket, step) }
            .map_err(|error| Error::from_step(error, failure))?;
        Ok(())
    }

    /// Queues the graph of `bucket`, and returns its output in a new tensor.
    ///
    /// # Errors
    /// [`hipgraph::Error::NotCaptured`]; [`hipgraph::Error::MemoryFreed`] if a tensor that the
    /// graph uses was dropped. Nothing has run after these.
    pub fn replay(&mut self, bucket: K) -> Result<Tensor> {
        let output = self.engine.replay_framework::<Tensor>(bucket)?;
        self.hand_out(&output)
    }

    /// Captures `step` again, runs none of it, and compares it with the graph of `bucket`. Call it
    /// at another position in the bucket, to find what the graph has frozen.
    ///
    /// # Safety
    /// As for [`step`](Self::step).
    ///
    /// # Errors
    /// [`hipgraph::Error::Mismatch`], which names the kernel and the argument;
    /// [`hipgraph::Error::NotCaptured`]; [`Error::Uncapturable`]; the step's own.
    pub unsafe fn check(
        &mut self,
        bucket: K,
        step: impl FnOnce() -> candle_core::Result<Tensor>,
    ) -> Result<()> {
        let mut failure = None;
        let step = || self.runner.call(step).map_err(|it| failure = Some(it));
        // SAFETY: as in `step`.
        unsafe { self.engine.check_framework(bucket, step) }
            .map_err(|error| Error::from_step(error, failure))
    }

    /// Drops a value that may hold tensors from a failed capture, such as a growing KV cache.
    ///
    /// Those have no memory to free, so after a plain `drop` candle's next operation may fail.
    pub fn discard<T>(&self, value: T) {
        drop(value);
        self.runner.forget_failed_frees();
    }

    /// candle's users expect a tensor to keep its value, and the next step overwrites `output`.
    fn hand_out(&self, output: &Tensor) -> Result<Tensor> {
        self.runner.forget_failed_frees();
        Ok(output.copy()?)
    }
}
