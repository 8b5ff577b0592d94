//! Making buffers and parameters, and reaching buffers by address.

use bytemuck::Pod;

use super::Stream;
use super::step::{Target, with_memory};
use crate::memory::{Block, Span, same_length};
use crate::sync::thread::in_step;
use crate::{Buffer, Error, Param, ParamArray, Result};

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
    /// rounded to a size class, nor kept for reuse. It suits weights and KV caches. On the CPU, a
    /// large one takes memory only as it is written.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`].
    pub fn zeros_unpooled<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let bytes = Buffer::<T>::bytes_for(len);
        let block = with_memory(|| Block::unpooled(self.0.context(), bytes))?;
        let buffer = Buffer::new(match self.local(bytes)? {
            Some(span) => {
                span.handle.place(block.clone());
                span
            }
            None => Span::of(block.clone(), bytes),
        });
        self.keep(&buffer)?;
        // A fill would make all of the CPU's untouched pages resident. A step needs it all the same,
        // since a replay finds what the last one left.
        if in_step() || !self.0.driver().came_zeroed(block.address) {
            self.fill(&buffer, T::zeroed())?;
        }
        block.users.ready_after(&self.0.timeline);
        Ok(buffer)
    }

    /// Declares that the work queued next on this stream reaches `buffer` in a way that the engine
    /// cannot see, such as through a table of pointers. A step's graph then pins it.
    ///
    /// # Errors
    /// [`Error::Unplaced`] if another step made the buffer and has not placed it.
    pub fn keep<T: Pod>(&self, buffer: &Buffer<T>) -> Result<()> {
        let handle = &buffer.span.handle;
        // Nothing can point to a buffer of this step whose address has not been asked for.
        match handle.block().is_none() && self.local_bytes(&buffer.span)?.is_some() {
            true => Ok(()),
            false => self.address(buffer).map(drop),
        }
    }

    /// Does [`keep`](Self::keep), and returns the buffer's device address. A buffer made inside the
    /// present step gets memory of its own at once.
    ///
    /// # Errors
    /// As for `keep`, and [`Error::OutOfMemory`].
    pub fn address<T: Pod>(&self, buffer: &Buffer<T>) -> Result<*mut T> {
        let span = &buffer.span;
        if let (None, Some(bytes)) = (span.handle.block(), self.local_bytes(span)?) {
            // If memory is short the step goes eager, which places the buffer.
            with_memory(|| match span.handle.block() {
                Some(_) => Ok(()),
                None => self
                    .0
                    .allocate(bytes)
                    .map(|block| _ = span.handle.place(block)),
            })?;
        }
        let start = self.route(|target| match target {
            Target::Recorder(recorder) => recorder.keep(span),
            Target::Driver(_) => {
                let block = span.handle.block().ok_or(Error::Unplaced)?;
                self.0.use_block(block).map(|()| block.address)
            }
        })?;
        Ok((start + span.offset) as *mut T)
    }

    pub(crate) fn param<T: Pod>(&self, value: T) -> Result<Param<T>> {
        with_memory(|| self.0.add_param(1, value)).map(Param::new)
    }

    pub(crate) fn param_array<T: Pod>(&self, capacity: usize, pad: T) -> Result<ParamArray<T>> {
        same_length(
            "a parameter array",
            capacity.min(u32::MAX as usize),
            capacity,
        )?;
        let slot = with_memory(|| self.0.add_param(capacity, pad))?;
        Ok(ParamArray::new(slot, pad))
    }

    /// A buffer with no memory yet, if a step is recording.
    fn local(&self, bytes: usize) -> Result<Option<Span>> {
        self.route(|mut target| Ok(target.recorder().map(|it| it.add_local(bytes))))
    }

    /// The size of the allocation behind `span`, if the step that is recording made it.
    fn local_bytes(&self, span: &Span) -> Result<Option<usize>> {
        self.route(|mut target| {
            Ok(target
                .recorder()
                .and_then(|it| it.local_bytes(&span.handle)))
        })
    }

    fn initialised<T: Pod>(
        &self,
        len: usize,
        initialise: impl FnOnce(&Buffer<T>) -> Result<()>,
    ) -> Result<Buffer<T>> {
        let bytes = Buffer::<T>::bytes_for(len);
        let buffer = Buffer::new(match self.local(bytes)? {
            Some(span) => span,
            None => Span::of(self.0.allocate(bytes)?, bytes),
        });
        initialise(&buffer)?;
        if let Some(block) = buffer.span.handle.block() {
            block.users.ready_after(&self.0.timeline);
        }
        Ok(buffer)
    }
}
