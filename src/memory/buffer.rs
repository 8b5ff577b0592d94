//! Typed, shared handles to device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;

use super::{ALIGNMENT, Block, Moment};
use crate::sync::thread::noted;
use crate::{Error, Result};

/// Names a buffer made inside a step: the recorder, and the order of allocation within it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LocalId {
    pub recorder: Moment,
    pub index: usize,
}

/// What a buffer, its clones and its views share. One made inside a step gets its block later.
pub(crate) struct Handle {
    block: OnceLock<Arc<Block>>,
    pub local: Option<LocalId>,
    pub label: OnceLock<Arc<str>>,
}

impl Handle {
    pub fn new(local: Option<LocalId>) -> Arc<Self> {
        Arc::new(Self {
            block: OnceLock::new(),
            local,
            label: OnceLock::new(),
        })
    }

    #[inline]
    pub fn block(&self) -> Option<&Arc<Block>> {
        self.block.get()
    }

    /// Gives the buffer its memory, unless it has some.
    pub fn place(&self, block: Arc<Block>) -> &Arc<Block> {
        self.block.get_or_init(|| {
            block.add_handle();
            if let Some(label) = self.label.get() {
                block.label.get_or_init(|| label.clone());
            }
            block
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(block) = self.block.get() {
            block.remove_handle();
        }
    }
}

/// A range of bytes in an allocation.
#[derive(Clone)]
pub(crate) struct Span {
    pub handle: Arc<Handle>,
    pub offset: usize,
    pub bytes: usize,
}

impl Span {
    pub fn of(block: Arc<Block>, bytes: usize) -> Self {
        let handle = Handle::new(None);
        handle.place(block);
        Self {
            handle,
            offset: 0,
            bytes,
        }
    }

    /// Whether the first `bytes` of this span and the first `other_bytes` of `other` share any.
    pub fn overlaps(&self, bytes: usize, other: &Self, other_bytes: usize) -> bool {
        let starts = match (self.handle.block(), other.handle.block()) {
            (Some(a), Some(b)) => (a.address + self.offset, b.address + other.offset),
            _ if Arc::ptr_eq(&self.handle, &other.handle) => (self.offset, other.offset),
            _ => return false,
        };
        starts.0 < starts.1 + other_bytes && starts.1 < starts.0 + bytes
    }
}

/// Refuses a length other than `expected`.
pub(crate) fn same_length(operation: &'static str, expected: usize, actual: usize) -> Result<()> {
    if expected != actual {
        return Err(noted(Error::LengthMismatch {
            operation,
            expected,
            actual,
        }));
    }
    Ok(())
}

/// Elements of `T` in device memory. Made by a [`Stream`](crate::Stream), aligned to 256 bytes.
///
/// A clone or a view shares the memory. It is released when the last of them is gone, no graph
/// pins it, and the device has finished with it. Dropping does not wait for that. It can wait in the
/// driver, whose free may drain the device, when memory that is unpooled or past the pool's cap goes
/// back.
///
/// A stream that uses a buffer for the first time waits for its first contents. Order any later
/// use on two streams with an [`Event`](crate::Event); unordered writes leave unspecified values.
#[derive(Clone)]
pub struct Buffer<T: Pod> {
    pub(crate) span: Span,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn new(span: Span) -> Self {
        Self {
            span,
            element: PhantomData,
        }
    }

    /// The size of `len` elements. An overflow saturates, to be refused as too large.
    pub(crate) fn bytes_for(len: usize) -> usize {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= ALIGNMENT) };
        len.saturating_mul(size_of::<T>())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.bytes / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.span.bytes == 0
    }

    /// A part of this buffer, which keeps the whole allocation alive.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if `range` is reversed or reaches past the end.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            return Err(Error::OutOfRange {
                what: "the view",
                value: format!("{start}..{end}"),
                range: format!("0..{}", self.len()),
            });
        }
        Ok(Self::new(Span {
            handle: self.span.handle.clone(),
            offset: self.span.offset + Self::bytes_for(start),
            bytes: Self::bytes_for(end - start),
        }))
    }

    /// The same bytes as elements of `U`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if they are not aligned for `U`, or not a whole number of `U`.
    pub fn cast<U: Pod>(&self) -> Result<Buffer<U>> {
        let Span { offset, bytes, .. } = self.span;
        let start = self.span.handle.block().map_or(0, |block| block.address) + offset;
        let (size, align) = (Buffer::<U>::bytes_for(1), align_of::<U>());
        if !start.is_multiple_of(align) || !bytes.is_multiple_of(size) {
            return Err(Error::invalid(format!(
                "cannot cast {bytes} bytes at offset {offset} to `{}`; take a view that starts at \
                 a multiple of {align} bytes and holds a multiple of {size}",
                std::any::type_name::<U>()
            )));
        }
        Ok(Buffer::new(self.span.clone()))
    }

    /// Names the allocation in pictures of graphs and in reports. The first name stays.
    #[must_use]
    pub fn labelled(self, label: &str) -> Self {
        let label = self.span.handle.label.get_or_init(|| label.into());
        if let Some(block) = self.span.handle.block() {
            block.label.get_or_init(|| label.clone());
        }
        self
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("label", &self.span.handle.label.get())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
