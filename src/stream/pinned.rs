//! Host memory that the device can reach. The host touches it only after its last use.

use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::{Mutex, MutexGuard};

use super::Arg;
use super::argument::Source;
use super::step::host_action;
use super::transfer::same_length;
use crate::device::outside_capture;
use crate::memory::{Block, Mark, Span};
use crate::{Buffer, Device, Result};

/// Page-locked host memory, mapped into the device. It dereferences to a [`Buffer`], so copies and
/// kernels take it as they take any other. Clones share the memory.
#[derive(Clone)]
pub struct PinnedBuffer<T: Pod> {
    buffer: Buffer<T>,
    block: Arc<Mutex<Arc<Block>>>,
}

impl Device {
    /// `len` zeros in pinned host memory.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    pub fn pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        outside_capture("allocate")?;
        let bytes = Buffer::<T>::bytes_for(len);
        let block = Block::pinned(self.context(), bytes)?;
        // SAFETY: the block is host memory of at least `bytes`, and nothing is using it.
        unsafe { std::ptr::write_bytes(block.address as *mut u8, 0, bytes) };
        Ok(PinnedBuffer {
            buffer: Buffer::new(Span::of(block.clone(), bytes)),
            block: Arc::new(Mutex::new(block)),
        })
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// Waits for every stream that has used this memory, and returns its contents.
    ///
    /// # Errors
    /// [`Error::InsideStep`](crate::Error::InsideStep) under `capture`.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let block = self.settled()?;
        // SAFETY: the block is pinned, holds `len` elements, and has no use pending.
        Ok(unsafe { copy_out(&block, self.len()) })
    }

    /// Waits for every stream that has used this memory, and replaces its contents.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`](crate::Error::LengthMismatch), and those of `to_vec`.
    pub fn write(&self, data: &[T]) -> Result<()> {
        same_length("a write", self.len(), data.len())?;
        let block = self.settled()?;
        // SAFETY: the block is aligned host memory of this length, and has no use pending.
        unsafe {
            std::ptr::copy_nonoverlapping(data.as_ptr(), block.address as *mut T, data.len())
        };
        Ok(())
    }

    fn settled(&self) -> Result<MutexGuard<'_, Arc<Block>>> {
        host_action("touch pinned memory on the host")?;
        let block = self.block.lock();
        block.users.marks().iter().try_for_each(Mark::wait)?;
        Ok(block)
    }
}

/// # Safety
/// `block` is pinned memory that holds `len` elements, and nothing is writing it.
pub(super) unsafe fn copy_out<T: Pod>(block: &Block, len: usize) -> Vec<T> {
    // SAFETY: the caller vouches for the contents, and a block is aligned for any element.
    unsafe { std::slice::from_raw_parts(block.address as *const T, len) }.to_vec()
}

impl<T: Pod> Deref for PinnedBuffer<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<T: Pod> Arg for PinnedBuffer<T> {
    fn source(&self) -> Source<'_> {
        self.buffer.source()
    }
}

impl<T: Pod> std::fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PinnedBuffer").field(&self.buffer).finish()
    }
}
