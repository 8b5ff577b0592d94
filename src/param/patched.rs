//! Patched parameters: ordinary arguments and grids that a replay brings up to date in the graph.

use std::fmt::{self, Debug};
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::range::ValidRange;
use super::settable;
use crate::memory::{Span, same_length};
use crate::sync::{Mutex, Rank};
use crate::{Buffer, Dim3, Error, Result};

#[derive(Clone)]
pub(crate) enum PatchedValue {
    Plain(SmallVec<[u8; 16]>),
    Buffer(Span),
    Grid(Dim3),
}

/// What the clones of a [`Patched`] and the recordings that use it share.
pub(crate) struct PatchedCell {
    /// The value, and how many times it has been set.
    versioned: Mutex<(PatchedValue, u64)>,
    /// The length of the first buffer, which is what launches were vouched for.
    least_len: usize,
}

impl PatchedCell {
    /// The value and its version.
    pub fn read(&self) -> (PatchedValue, u64) {
        self.versioned.lock().clone()
    }

    /// As `read`, if the parameter has been set since `version`.
    #[inline]
    pub fn read_if_newer(&self, version: u64) -> Option<(PatchedValue, u64)> {
        let versioned = self.versioned.lock();
        (versioned.1 != version).then(|| versioned.clone())
    }

    fn write(&self, value: PatchedValue) {
        let mut versioned = self.versioned.lock();
        versioned.1 += 1;
        let old = std::mem::replace(&mut versioned.0, value);
        drop((versioned, old));
    }
}

/// A scalar, buffer or grid that an unmodified kernel takes as usual, and that may change between
/// replays. A replay patches just the nodes whose value changed. Clones share the value.
///
/// On HIP a patch waits for the stream and takes device memory for a while, so use a
/// [`Param`](crate::Param) for what changes at every token.
pub struct Patched<T> {
    pub(crate) cell: Arc<PatchedCell>,
    valid: ValidRange<T>,
}

impl<T> Patched<T> {
    fn new(value: PatchedValue, least_len: usize) -> Self {
        let versioned = Mutex::new(Rank::PatchedValue, (value, 0));
        Self {
            cell: Arc::new(PatchedCell {
                versioned,
                least_len,
            }),
            valid: ValidRange::any(),
        }
    }
}

impl<T: Pod> Patched<T> {
    /// A value that kernels take by value.
    pub fn scalar(value: T) -> Self {
        Self::new(PatchedValue::Plain(bytemuck::bytes_of(&value).into()), 0)
    }

    /// Makes the parameter refuse values outside `range`, through every clone.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if the present value is outside it.
    pub fn within(self, range: impl RangeBounds<T> + Debug + Send + Sync + 'static) -> Result<Self>
    where
        T: PartialOrd + Debug,
    {
        self.valid.narrow(range, || match self.cell.read().0 {
            PatchedValue::Plain(bytes) => bytemuck::pod_collect_to_vec(&bytes),
            _ => Vec::new(),
        })?;
        Ok(self)
    }

    /// Sets what later launches and replays see.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] and [`Error::InsideStep`].
    pub fn set(&self, value: T) -> Result<()> {
        settable()?;
        self.valid.admit(&[value], || {
            self.cell
                .write(PatchedValue::Plain(bytemuck::bytes_of(&value).into()));
            Ok(())
        })
    }
}

impl<T: Pod> Patched<Buffer<T>> {
    /// A buffer that can be exchanged for another at least as long.
    pub fn buffer(buffer: &Buffer<T>) -> Self {
        Self::new(PatchedValue::Buffer(buffer.span.clone()), buffer.len())
    }

    /// Binds another buffer. A graph lets go of the old one at its next replay.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`] if it is shorter than the first, [`Error::Unplaced`] and
    /// [`Error::InsideStep`].
    pub fn set(&self, buffer: &Buffer<T>) -> Result<()> {
        settable()?;
        let least = self.cell.least_len;
        same_length("a rebound buffer", least, buffer.len().min(least))?;
        buffer.span.handle.block().ok_or(Error::Unplaced)?;
        self.cell.write(PatchedValue::Buffer(buffer.span.clone()));
        Ok(())
    }
}

impl Patched<Dim3> {
    /// A grid for [`Launch::patched`](crate::Launch::patched).
    pub fn grid(grid: impl Into<Dim3>) -> Self {
        Self::new(PatchedValue::Grid(grid.into()), 0)
    }

    /// Sets the grid of later launches and replays, which check it against the device's limits.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn set(&self, grid: impl Into<Dim3>) -> Result<()> {
        settable()?;
        self.cell.write(PatchedValue::Grid(grid.into()));
        Ok(())
    }
}

impl<T> Clone for Patched<T> {
    fn clone(&self) -> Self {
        Self {
            cell: self.cell.clone(),
            valid: self.valid.clone(),
        }
    }
}

impl<T> Debug for Patched<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Patched<{}>", std::any::type_name::<T>())
    }
}
