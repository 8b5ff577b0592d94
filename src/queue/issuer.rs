//! Hands work to the driver, under a stream's lock.

use std::sync::Arc;

use super::{Queue, QueueState};
use crate::Result;
use crate::backend::{Raw, RawLaunch};
use crate::kernel::{Builtins, FILL_PATTERN_BYTES};
use crate::memory::Block;
use crate::param::ParamTable;
use crate::sync::Guard;

pub(crate) struct Issuer<'a> {
    pub queue: &'a Queue,
    pub(super) state: Guard<'a, QueueState>,
}

impl Issuer<'_> {
    /// Notes that something which cannot be overlapped went to the driver.
    #[inline]
    pub fn note_work(&mut self) {
        self.queue.timeline.note_work();
        self.state.after_overlap = false;
    }

    /// Whether work queued now sees the values of the parameters in `table`.
    pub fn can_read(&self, table: &Arc<ParamTable>) -> bool {
        let mut tables = std::iter::once(&self.queue.params).chain(&self.state.inherited_params);
        tables.any(|readable| Arc::ptr_eq(readable, table))
    }

    /// Sends the parameters that were set.
    #[inline]
    pub(super) fn flush_params(&mut self) -> Result<()> {
        let (queue, state) = (self.queue, &mut *self.state);
        (queue.params).flush(&mut state.param_bytes, |address, bytes| {
            state.after_overlap = false;
            // SAFETY: the range lies in a page, which this stream allocated and `flush` holds.
            unsafe { state.staging.upload(queue, address, bytes) }
        })
    }

    /// Queues a kernel. `launch.overlap` says whether it has opted in.
    ///
    /// # Safety
    /// The arguments suit the kernel. Its code and its memory list this stream as a user.
    #[inline]
    pub unsafe fn launch(&mut self, launch: &RawLaunch<'_>) -> Result<()> {
        self.flush_params()?;
        // After a fill, a copy or a foreign call, a kernel's early reads could be too early.
        let overlap = launch.overlap && self.state.after_overlap;
        let (driver, stream) = (self.queue.driver(), self.queue.timeline.raw);
        // SAFETY: the caller vouches for the arguments, and nothing that lists a stream as a user
        // is released before the stream has finished with it.
        unsafe { driver.launch(stream, &RawLaunch { overlap, ..*launch }) }?;
        self.note_work();
        self.state.after_overlap = launch.overlap;
        Ok(())
    }

    /// Queues an exec.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), for every node.
    #[inline]
    pub unsafe fn launch_exec(&mut self, exec: Raw) -> Result<()> {
        self.flush_params()?;
        // SAFETY: the caller vouches for the nodes.
        unsafe { (self.queue.driver()).exec_launch(exec, self.queue.timeline.raw) }?;
        self.note_work();
        Ok(())
    }

    /// Copies with the copy engine.
    ///
    /// # Safety
    /// These are disjoint ranges of `bytes`, in blocks that list this stream as a user.
    pub unsafe fn copy(&mut self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { (self.queue.driver()).copy(self.queue.timeline.raw, to, from, bytes) }?;
        self.note_work();
        Ok(())
    }

    /// Writes host bytes, which are taken at once.
    ///
    /// # Safety
    /// `address` starts `bytes.len()` bytes of a block that lists this stream as a user.
    pub unsafe fn upload(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.state.after_overlap = false;
        // SAFETY: the caller vouches for the range.
        unsafe { self.state.staging.upload(self.queue, address, bytes) }
    }

    /// Writes the start of a block.
    pub fn write_block(&mut self, block: &Block, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= block.bytes);
        self.queue.use_block(block)?;
        // SAFETY: the two lines above have seen to it.
        unsafe { self.upload(block.address, bytes) }
    }

    /// Zeroes a whole block.
    pub fn clear_block(&mut self, block: &Block) -> Result<()> {
        self.queue.use_block(block)?;
        let [address, bytes, period] = [block.address, block.bytes, 1].map(usize::to_ne_bytes);
        let launch = RawLaunch {
            function: self.queue.builtins.fill.function(),
            dims: Builtins::dims(block.bytes),
            args: &[&address, &bytes, &period, &[0; FILL_PATTERN_BYTES]],
            overlap: false,
        };
        // SAFETY: these are the kernel's arguments for the whole block. Every stream is a user of
        // the engine's own kernels.
        unsafe { self.launch(&launch) }
    }
}
