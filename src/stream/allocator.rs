//! The pool as a framework's allocator.

use std::ffi::c_void;

use super::Stream;
use super::step::{host_action, with_scope};
use crate::sync::thread::noted;
use crate::{Error, Result};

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
        let in_step = with_scope(|scope| scope.is_on(queue).then(|| scope.allocate(bytes)));
        let (is_made_in_step, block) = match in_step.flatten() {
            Some(block) => (true, block),
            None => {
                host_action("allocate by address", CURE)?;
                (false, queue.allocate(bytes))
            }
        };
        let loans = queue.device.loans();
        Ok(loans.begin(block.map_err(noted)?, is_made_in_step) as *mut c_void)
    }

    /// Gives back memory from [`allocate`](Self::allocate), in this stream's order and without
    /// waiting. A graph that names it then fails with [`Error::MemoryFreed`]. Null is ignored.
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
        let allowed = match with_scope(|_| ()) {
            Some(()) => Ok(()),
            None => host_action("free by address", CURE),
        };
        let (loans, timeline) = (self.0.device.loans(), &self.0.timeline);
        timeline.expose();
        let block = loans.end(address as usize, timeline).ok_or_else(|| {
            noted(Error::invalid(format!(
                "{address:p} is not a live allocation of this device; \
                 free each address that `allocate` returned once"
            )))
        })?;
        with_scope(|scope| scope.free(block));
        allowed
    }
}

const CURE: &str = "wrap the step in `capture_framework` or `step_framework`, on this stream";
