//! Host memory that the device can reach. The host touches it only after its last use.

use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;

use super::step::{AFTER_REPLAY, host_action};
use crate::backend::cpu::{exclusive_transfer, pause};
use crate::memory::{Block, Mark, Span, same_length};
use crate::record::ArgView;
use crate::sync::thread::outside_capture;
use crate::sync::{Mutex, Rank};
use crate::{Arg, Backend, Buffer, Device, Result};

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
            block: Arc::new(Mutex::new(Rank::PinnedBuffer, block)),
        })
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// Waits for every stream that has used this memory, and returns its contents.
    ///
    /// # Errors
    /// [`Error::InsideStep`](crate::Error::InsideStep) under `capture`.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        // SAFETY: the block is pinned and holds `len` elements, and `on_host` orders the access.
        self.on_host(|block| unsafe { copy_out(block, self.len()) })
    }

    /// Waits for every stream that has used this memory, and replaces its contents.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`](crate::Error::LengthMismatch), and those of `to_vec`.
    pub fn write(&self, data: &[T]) -> Result<()> {
        same_length("a write", self.len(), data.len())?;
        // SAFETY: the block is aligned host memory of this length, and `on_host` orders the access.
        self.on_host(|block| unsafe {
            std::ptr::copy_nonoverlapping(data.as_ptr(), block.address as *mut T, data.len());
        })
    }

    /// Calls `access` once the work queued so far has ended. Another thread may queue more
    /// meanwhile. A GPU then leaves unspecified values, and on the CPU that work takes turns with this.
    fn on_host<R>(&self, access: impl Fn(&Block) -> R) -> Result<R> {
        host_action("touch pinned memory on the host", AFTER_REPLAY)?;
        let block = self.block.lock();
        block.users.marks().iter().try_for_each(Mark::wait)?;
        if block.context.driver.info().backend != Backend::Cpu {
            return Ok(access(&block));
        }
        // A stream may become a user while the others are being paused. Then this starts again.
        loop {
            let paused = block.users.with_streams(|streams| streams);
            let attempt = |streams| {
                let _exclusive = exclusive_transfer();
                (streams == paused).then(|| access(&block))
            };
            if let Some(result) = pause(&paused, || block.users.with_streams(attempt)) {
                return Ok(result);
            }
        }
    }
}

/// # Safety
/// `block` is pinned memory that holds `len` elements, and no thread is writing it.
pub(super) unsafe fn copy_out<T: Pod>(block: &Block, len: usize) -> Vec<T> {
    let mut elements = Vec::with_capacity(len);
    // SAFETY: the caller vouches for the source, and a block is aligned for any element. No
    // reference is made to memory that a GPU could be writing.
    unsafe { std::ptr::copy_nonoverlapping(block.address as *const T, elements.as_mut_ptr(), len) };
    // SAFETY: that wrote `len` elements, and any bytes are a `Pod`.
    unsafe { elements.set_len(len) };
    elements
}

impl<T: Pod> Deref for PinnedBuffer<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<T: Pod> Arg for PinnedBuffer<T> {
    fn source(&self) -> ArgView<'_> {
        self.buffer.source()
    }
}

impl<T: Pod> std::fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PinnedBuffer").field(&self.buffer).finish()
    }
}
