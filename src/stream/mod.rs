//! Streams. Outside a step, an operation goes straight to the driver. Inside one, it is appended to
//! the thread's [`Recording`], and the driver hears nothing until the step ends.
#![allow(unsafe_code)]

mod allocate;
mod argument;
mod echo;
mod event;
mod foreign;
mod fork;
mod issue;
mod launch;
mod param;
mod patched;
mod pinned;
mod placement;
mod range;
mod recording;
mod staging;
mod step;
mod transfer;
mod waiter;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

pub use argument::{Arg, ByValue};
pub(crate) use echo::Echo;
pub use event::{Event, Ticket};
pub use foreign::{Foreign, ForeignCall};
pub use fork::Fork;
pub(crate) use issue::with_raw;
pub use launch::Launch;
pub use param::{Param, ParamArray};
pub use patched::Patched;
pub use pinned::PinnedBuffer;
pub(crate) use placement::Packing;
pub(crate) use recording::{Action, Home, Local, LocalKind, Op, Recording, Value};
pub(crate) use step::{Purpose, Recorded, Scope, outside_step};
pub use transfer::Rect;

use crate::backend::{Driver, Raw};
use crate::device::outside_capture;
use crate::kernel::Builtins;
use crate::memory::{Context, Owner, Timeline};
use crate::{Device, Result};

/// A queue of device work, done in order. Clones share the queue, and any thread may use it.
///
/// Calls return once the work is queued. Inside a step of an [`Engine`](crate::Engine) they are
/// recorded; meanwhile other threads get [`Error::StreamBusy`](crate::Error::StreamBusy). Any call
/// can also fail with the driver's error. Dropping the last clone waits for the queued work.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    device: Device,
    timeline: Arc<Timeline>,
    builtins: Builtins,
    queue: Mutex<Queue>,
    /// Shared with forks, which read parameters but never write them.
    params: Arc<param::Block>,
    is_fork: bool,
    idle_forks: Mutex<Vec<Stream>>,
    _owner: Option<Owner>,
}

/// What changes as work goes to the driver.
#[derive(Default)]
struct Queue {
    /// Whether some thread is in a step on this stream.
    claimed: bool,
    /// Whether the last operation was a kernel that another may overlap.
    after_overlap: bool,
    staging: Option<staging::Ring>,
}

impl Device {
    /// A new stream, which is not ordered with any other.
    ///
    /// # Errors
    /// If the driver fails, or the engine's own kernels do not compile.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self, None, None)
    }

    /// Wraps a `hipStream_t` or `CUstream` that another library made. It is never destroyed;
    /// `owner` is dropped with the last clone. An engine captures on this very stream, so a
    /// foreign call may launch on it without being handed it.
    ///
    /// # Safety
    /// `stream` belongs to this device and stays valid while `owner` lives. While an engine
    /// captures on it, only that step's foreign calls queue work on it.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) for the null stream, which cannot
    /// be captured.
    pub unsafe fn borrow_stream(
        &self,
        stream: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        if stream.is_null() {
            let message = "the null stream cannot be captured; create a non-blocking stream";
            return Err(crate::Error::invalid(message));
        }
        Stream::new(self, Some((Raw(stream as usize), Box::new(owner))), None)
    }
}

impl Stream {
    fn new(device: &Device, borrowed: Option<(Raw, Owner)>, parent: Option<&Self>) -> Result<Self> {
        outside_capture("make a stream")?;
        let (context, builtins) = (device.context(), device.builtins()?);
        let (raw, owner) = borrowed.unzip();
        let timeline = Timeline::new(context.driver.clone(), context.wait_mode, raw)?;
        builtins.write.0.home.users.add(&timeline)?;
        Ok(Self(Arc::new(Inner {
            device: device.clone(),
            timeline,
            builtins,
            queue: Mutex::default(),
            params: parent.map_or_else(Arc::default, |parent| parent.0.params.clone()),
            is_fork: parent.is_some(),
            idle_forks: Mutex::default(),
            _owner: owner,
        })))
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its `hipStream_t` or `CUstream`, valid while this value lives. Work queued through the
    /// handle is not recorded: inside a step, use [`foreign`](Self::foreign).
    pub fn as_raw(&self) -> *mut c_void {
        self.0.timeline.expose().0 as *mut c_void
    }

    /// Waits until all queued work has ended.
    ///
    /// # Errors
    /// [`Error::InsideStep`](crate::Error::InsideStep) under `capture`.
    pub fn synchronize(&self) -> Result<()> {
        self.on_host("wait for the stream", |_| Ok(self.0.timeline.mark()))?
            .wait()?;
        self.context().collect();
        Ok(())
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.0.device.context()
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Arc<dyn Driver> {
        &self.0.timeline.driver
    }

    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }

    /// Drops `payload` once the work queued so far has ended.
    pub(crate) fn retire(&self, payload: impl Send + 'static) {
        let marks = [self.0.timeline.mark()].into();
        self.context().retire(marks, payload);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.timeline.close();
        self.device.context().collect();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Stream({} on {})",
            self.0.timeline.id,
            self.0.device.info().name
        )
    }
}
