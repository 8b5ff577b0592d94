//! Streams, as users see them. Outside a step, an operation goes straight to the driver. Inside one,
//! it goes to the thread's recorder, and the driver hears nothing until the step ends.
#![allow(unsafe_code)]

mod allocate;
mod event;
mod foreign;
mod fork;
mod launch;
mod pinned;
mod step;
mod transfer;
mod waiter;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

pub use event::{Event, Ticket};
pub use fork::Fork;
pub use launch::Launch;
pub use pinned::PinnedBuffer;
pub(crate) use step::{OpenStep, Recorded, host_action};
pub use transfer::Rect;

use crate::backend::Raw;
use crate::memory::Owner;
use crate::queue::Queue;
use crate::{Device, Result};

/// A queue of device work, done in order. Clones share the queue, and any thread may use it.
///
/// Calls return once the work is queued. Inside a step of an [`Engine`](crate::Engine) they are
/// recorded; meanwhile other threads get [`Error::StreamBusy`](crate::Error::StreamBusy). Any call
/// can also fail with the driver's error. Dropping the last clone waits for the queued work.
#[derive(Clone)]
pub struct Stream(pub(crate) Arc<Queue>);

impl Device {
    /// A new stream, which is not ordered with any other.
    ///
    /// # Errors
    /// If the driver fails, or the engine's own kernels do not compile.
    pub fn stream(&self) -> Result<Stream> {
        Queue::new(self, None).map(Stream)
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
        let borrowed = (Raw(stream as usize), Owner::new(Box::new(owner)));
        Queue::new(self, Some(borrowed)).map(Stream)
    }
}

impl Stream {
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
        self.0.context().collect();
        Ok(())
    }
}

impl Drop for Stream {
    /// The clones that are left may all belong to closures that wait to be dropped.
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) > 1 {
            self.0.context().retired.ensure_dropped();
        }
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
