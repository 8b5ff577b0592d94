//! Making buffers, and reaching them by address.

use std::sync::Arc;

use bytemuck::Pod;

use super::Stream;
use super::step::noting_failure;
use crate::memory::{Block, Span};
use crate::{Buffer, Error, Result};

impl Stream {
    /// A buffer of `len` zeros, from the pool.
    ///
    /// A buffer made inside a step is made again by every replay, so allocate lasting state outside.
    /// If it is dropped before the step ends, it lives in the engine's scratch arena.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`]. Inside a step, that comes when the step ends.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.initialised(len, |buffer| self.fill(buffer, T::zeroed()))
    }

    /// A buffer that holds a copy of `data`. See [`zeros`](Self::zeros) and [`write`](Self::write).
    ///
    /// # Errors
    /// [`Error::OutOfMemory`].
    pub fn buffer_from<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        self.initialised(data.len(), |buffer| self.write(buffer, data))
    }

    /// As [`zeros`](Self::zeros), but with unspecified contents.
    ///
    /// # Safety
    /// Every element is written before it is read.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`].
    pub unsafe fn empty<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.initialised(len, |_| Ok(()))
    }

    /// A buffer of zeros that comes straight from the driver and goes straight back: it is not
    /// rounded to a size class, nor kept for reuse. It suits weights.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`].
    pub fn zeros_unpooled<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let bytes = Buffer::<T>::bytes_for(len);
        let local = self.local(bytes)?;
        let block = noting_failure(|| Block::unpooled(self.context(), bytes))?;
        let buffer = Buffer::new(match local {
            Some(span) => {
                span.handle.place(block.clone());
                span
            }
            None => Span::of(block.clone(), bytes),
        });
        self.fill(&buffer, T::zeroed())?;
        block.users.ready_after(&self.0.timeline);
        Ok(buffer)
    }

    /// Declares that the work queued next on this stream reaches `buffer` in a way that the engine
    /// cannot see, such as through a table of pointers. A step's graph then pins it.
    ///
    /// # Errors
    /// [`Error::Unplaced`] if another step made the buffer and has not placed it.
    pub fn keep<T: Pod>(&self, buffer: &Buffer<T>) -> Result<()> {
        self.address(buffer).map(drop)
    }

    /// Does [`keep`](Self::keep), and returns the buffer's device address. A buffer made inside the
    /// present step gets memory of its own at once.
    ///
    /// # Errors
    /// As for `keep`, and [`Error::OutOfMemory`].
    pub fn address<T: Pod>(&self, buffer: &Buffer<T>) -> Result<*mut T> {
        let handle = &buffer.span.handle;
        let missing_bytes = self.route(|mut target| match (handle.local, target.recording()) {
            _ if handle.block().is_some() => Ok(None),
            (Some(local), Some(recording)) if local.recording == recording.id => {
                Ok(Some(recording.locals[local.index].bytes))
            }
            _ => Err(Error::Unplaced),
        })?;
        if let Some(bytes) = missing_bytes {
            handle.place(noting_failure(|| self.block(bytes))?);
        }
        self.route(|mut target| {
            let block = handle.block().ok_or(Error::Unplaced)?;
            self.adopt(block, target.recording())?;
            if let Some(recording) = target.recording() {
                recording.hold_if_output(handle);
                recording.kept.push(block.clone());
            }
            Ok((block.address + buffer.span.offset) as *mut T)
        })
    }

    /// Pooled memory that is ready in this stream's order, whether or not a step is recording.
    pub(crate) fn block(&self, bytes: usize) -> Result<Arc<Block>> {
        Block::pooled(self.context(), bytes, &self.0.timeline)
    }

    /// A buffer with no memory yet, if a step is recording.
    fn local(&self, bytes: usize) -> Result<Option<Span>> {
        self.route(|mut target| Ok(target.recording().map(|it| it.add_local(bytes))))
    }

    fn initialised<T: Pod>(
        &self,
        len: usize,
        initialise: impl FnOnce(&Buffer<T>) -> Result<()>,
    ) -> Result<Buffer<T>> {
        let bytes = Buffer::<T>::bytes_for(len);
        let buffer = Buffer::new(match self.local(bytes)? {
            Some(span) => span,
            None => Span::of(self.block(bytes)?, bytes),
        });
        initialise(&buffer)?;
        if let Some(block) = buffer.span.handle.block() {
            block.users.ready_after(&self.0.timeline);
        }
        Ok(buffer)
    }
}
