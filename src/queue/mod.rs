//! The driver's side of a stream. Whatever is issued here goes to the device now, after the
//! parameters that were set. It knows nothing of steps, but that a thread can claim it for one.
#![allow(unsafe_code)]

mod fork;
mod issuer;
mod staging;

use std::sync::Arc;
use std::thread::ThreadId;

use bytemuck::Pod;

pub(crate) use fork::OpenFork;
pub(crate) use issuer::Issuer;
use staging::Staging;

use crate::backend::{Driver, Raw};
use crate::kernel::Builtins;
use crate::memory::{Block, Context, Owner, Retiring, Timeline};
use crate::param::{ParamSlot, ParamTable};
use crate::sync::thread::{in_capture, outside_capture};
use crate::sync::{Mutex, Rank, drop_later};
use crate::{Device, Error, Result};

pub(crate) struct Queue {
    pub device: Device,
    pub timeline: Arc<Timeline>,
    pub builtins: Builtins,
    pub params: Arc<ParamTable>,
    state: Mutex<QueueState>,
    /// Of a borrowed stream.
    owner: Option<Owner>,
}

#[derive(Default)]
struct QueueState {
    /// The thread that is in a step on this stream.
    claimed_by: Option<ThreadId>,
    /// Whether the last operation was a kernel that another may overlap.
    after_overlap: bool,
    staging: Staging,
    /// Changed parameters pass through here.
    param_bytes: Vec<u8>,
    /// While this is an open fork, the parameters of the streams that it branched from.
    inherited_params: Vec<Arc<ParamTable>>,
    idle_forks: Vec<Arc<Queue>>,
}

impl Queue {
    /// Makes a stream, or takes the one that is lent.
    pub fn new(device: &Device, borrowed: Option<(Raw, Owner)>) -> Result<Arc<Self>> {
        outside_capture("make a stream")?;
        let (context, builtins) = (device.context(), device.builtins()?);
        let (raw, owner) = borrowed.unzip();
        let timeline = Timeline::new(context.driver.clone(), context.wait_mode, raw)?;
        builtins.write.use_on(context, &timeline)?;
        Ok(Arc::new(Self {
            device: device.clone(),
            timeline,
            builtins,
            params: ParamTable::new(),
            state: Mutex::new(Rank::Queue, QueueState::default()),
            owner,
        }))
    }

    pub fn context(&self) -> &Arc<Context> {
        self.device.context()
    }

    #[inline]
    pub fn driver(&self) -> &Arc<dyn Driver> {
        &self.timeline.driver
    }

    /// The way to the driver, unless another thread's step has claimed the stream.
    #[inline]
    pub fn lock(&self) -> Result<Issuer<'_>> {
        outside_capture("use a stream")?;
        let state = self.state.lock();
        if (state.claimed_by).is_some_and(|thread| thread != std::thread::current().id()) {
            return Err(Error::StreamBusy);
        }
        Ok(Issuer { queue: self, state })
    }

    /// Keeps other threads off the stream for as long as the result lives.
    pub fn claim(self: &Arc<Self>) -> Result<Claim> {
        self.lock()?.state.claimed_by = Some(std::thread::current().id());
        Ok(Claim(self.clone()))
    }

    /// Pooled memory that is ready in this stream's order.
    pub fn allocate(&self, bytes: usize) -> Result<Arc<Block>> {
        Block::pooled(self.context(), bytes, &self.timeline)
    }

    /// Makes this stream a user of `block`.
    #[inline]
    pub fn use_block(&self, block: &Block) -> Result<()> {
        if !Arc::ptr_eq(&block.context, self.context()) {
            return Err(Error::invalid(
                "this buffer belongs to another `Device`; clone one device and make everything from it",
            ));
        }
        block.users.add(&self.timeline)
    }

    /// Ties `resource` to this stream: it outlives the work that is queued when it is dropped.
    pub fn retiring<T: Send>(&self, resource: T) -> Retiring<T> {
        self.context().retired.guard(&self.timeline, resource)
    }

    /// Makes a device parameter of `len` elements, all `value`.
    pub fn add_param<T: Pod>(&self, len: usize, value: T) -> Result<ParamSlot> {
        drop(self.lock()?);
        let slot = self.params.add(len, value, |bytes| self.allocate(bytes))?;
        let mut issuer = self.lock()?;
        // At most the page up to here is sent at once. Making room now keeps replays off the heap.
        let bytes = slot.range().end;
        issuer.state.staging.prepare(self, bytes)?;
        issuer.state.param_bytes.clear();
        issuer.state.param_bytes.reserve(bytes);
        // A fork sends no parameters, so those that are open wait for this one's first value.
        for fork in self.params.open_forks() {
            issuer.flush_params()?;
            fork.wait_for(&self.timeline.mark())?;
        }
        drop(issuer);
        Ok(slot)
    }

    /// Lets a library queue work, in order with this stream. With a `detour`, the work goes on that
    /// stream, and the host waits before and after.
    pub fn call_library<T>(
        &self,
        detour: Option<Raw>,
        call: impl FnOnce(Raw) -> Result<Result<T>>,
    ) -> Result<Result<T>> {
        /// A call that fails or panics may still have queued work.
        struct AfterCall<'a>(&'a Queue, Option<Raw>);
        impl Drop for AfterCall<'_> {
            fn drop(&mut self) {
                let Self(queue, detour) = *self;
                let state = queue.state.lock();
                Issuer { queue, state }.note_work();
                detour.map(|detour| queue.driver().stream_synchronize(detour));
            }
        }

        self.lock()?.flush_params()?;
        if detour.is_some() {
            self.timeline.mark().wait()?;
        }
        let _after = AfterCall(self, detour);
        let outcome = call(detour.unwrap_or(self.timeline.raw))?;
        detour.map_or(Ok(()), |detour| self.driver().stream_synchronize(detour))?;
        Ok(outcome)
    }
}

/// A thread's claim on a stream.
pub(crate) struct Claim(Arc<Queue>);

impl Claim {
    pub fn queue(&self) -> &Arc<Queue> {
        &self.0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.state.lock().claimed_by = None;
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let closing = Closing {
            timeline: self.timeline.clone(),
            context: self.context().clone(),
            _owner: self.owner.take(),
        };
        // Closing waits, which a thread cannot do while it has a capture open.
        if in_capture() {
            drop_later(closing);
        }
    }
}

/// Dropping this waits for a stream's work, and releases what that was using.
struct Closing {
    timeline: Arc<Timeline>,
    context: Arc<Context>,
    _owner: Option<Owner>,
}

impl Drop for Closing {
    fn drop(&mut self) {
        self.timeline.close();
        self.context.collect();
    }
}
