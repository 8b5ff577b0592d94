//! The pool as a framework's allocator, and the frees of a framework that has its own.

use std::ffi::c_void;

use super::step_memory::with_open;
use crate::stream::host_action;
use crate::sync::thread::noted;
use crate::{Error, Result, Stream};

impl Stream {
    /// Takes `bytes` from the pool, as `hipMallocAsync` would: aligned to 256 bytes, with
    /// unspecified contents, and ready in this stream's order. They last until
    /// [`free`](Self::free), or until the device and all its streams are dropped.
    ///
    /// In a [framework's step](crate::Engine::capture_framework) on this stream, what is freed
    /// again becomes scratch that all buckets share, and what is not may be an output.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], and [`Error::InsideStep`] under [`capture`](crate::Engine::capture),
    /// which follows buffers and not addresses.
    pub fn allocate(&self, bytes: usize) -> Result<*mut c_void> {
        let queue = &self.0;
        // The framework may queue work on the memory that the engine does not see.
        queue.timeline.expose();
        let in_step = with_open(|step| step.is_on(queue).then(|| step.allocate(bytes)));
        let address = match in_step.flatten() {
            Some(address) => address,
            None => {
                host_action("allocate by address", CURE)?;
                let lend = |block| queue.device.loans().begin(block, false).block.address;
                queue.allocate(bytes).map(lend)
            }
        };
        Ok(address.map_err(noted)? as *mut c_void)
    }

    /// Gives back memory from [`allocate`](Self::allocate), in this stream's order and without
    /// waiting. A graph that names it is not replayed again. Null is ignored.
    ///
    /// # Safety
    /// All work that uses the memory has been queued on this stream or on the one that allocated
    /// it, or has ended.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the address is not that of a live allocation of this device.
    /// [`Error::InsideStep`] as for `allocate`; the memory is freed even so.
    pub unsafe fn free(&self, address: *mut c_void) -> Result<()> {
        if address.is_null() {
            return Ok(());
        }
        let is_capturing = with_open(|_| ()).is_some();
        let allowed = match is_capturing {
            true => Ok(()),
            false => host_action("free by address", CURE),
        };
        let (loans, timeline) = (self.0.device.loans(), &self.0.timeline);
        timeline.expose();
        let block = loans.end(address as usize, timeline).ok_or_else(|| {
            noted(Error::invalid(format!(
                "{address:p} is not a live allocation of this device; \
                 free each address that `allocate` returned once"
            )))
        })?;
        // Outside a step, dropping the block can run a user's `Drop`, which may free in its turn.
        if is_capturing {
            with_open(|step| step.free(block));
        }
        allowed
    }

    /// Tells the device's engines that a framework has given `bytes` at `address` back to a
    /// [pool of its own](crate::CaptureHooks). Their graphs that name any of it are not replayed
    /// again. Any thread may call this at any time, in a step too.
    ///
    /// Leave out what a step both allocates and frees while it is being captured.
    pub fn report_free(&self, address: *const c_void, bytes: usize) {
        let start = address as usize;
        (self.0.device.loans()).report(start..start.saturating_add(bytes));
    }
}

const CURE: &str = "wrap the step in `capture_framework` or `step_framework`, on this stream";
