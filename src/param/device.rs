//! Device parameters, as users see them. [`ParamTable`](super::ParamTable) gets them to the device.

use std::fmt::{self, Debug};
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::range::ValidRange;
use super::{ParamSlot, settable};
use crate::Result;
use crate::memory::same_length;

/// A value that may change before every replay, at no cost to the graph. A kernel takes it as a
/// `const T*`. Made by [`Engine::param`](crate::Engine::param); clones share the value.
#[derive(Clone)]
pub struct Param<T: Pod> {
    pub(crate) slot: ParamSlot,
    valid: ValidRange<T>,
}

impl<T: Pod> Param<T> {
    pub(crate) fn new(slot: ParamSlot) -> Self {
        let valid = ValidRange::any();
        Self { slot, valid }
    }

    /// Makes the parameter refuse values outside `range`, through every clone.
    ///
    /// # Errors
    /// [`Error::OutOfRange`](crate::Error::OutOfRange) if the present value is outside it.
    pub fn within(self, range: impl RangeBounds<T> + Debug + Send + Sync + 'static) -> Result<Self>
    where
        T: PartialOrd + Debug,
    {
        self.valid.narrow(range, || self.slot.read())?;
        Ok(self)
    }

    /// The value last set.
    pub fn get(&self) -> T {
        self.slot.read()[0]
    }

    /// Sets what later launches and replays see. Those already queued are not affected.
    ///
    /// # Errors
    /// [`Error::OutOfRange`](crate::Error::OutOfRange);
    /// [`Error::InsideStep`](crate::Error::InsideStep);
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) with a fork open.
    #[inline]
    pub fn set(&self, value: T) -> Result<()> {
        settable()?;
        self.valid.admit(&[value], || self.slot.write(&[], value))
    }
}

/// An array that may change before every replay, such as token ids or a block table. Elements past
/// those that were set hold a pad value. A kernel takes it as a `const T*`. Made by
/// [`Engine::param_array`](crate::Engine::param_array); clones share the values.
#[derive(Clone)]
pub struct ParamArray<T: Pod> {
    pub(crate) slot: ParamSlot,
    pad: T,
    pub(crate) live: Param<u32>,
    valid: ValidRange<T>,
}

impl<T: Pod> ParamArray<T> {
    /// `slot` is full of `pad`.
    pub(crate) fn new(slot: ParamSlot, pad: T) -> Self {
        let live = Param::new(slot.count());
        let valid = ValidRange::any();
        Self {
            slot,
            pad,
            live,
            valid,
        }
    }

    /// Makes the array refuse elements outside `range`, through every clone. The pad value may
    /// lie outside it.
    ///
    /// # Errors
    /// [`Error::OutOfRange`](crate::Error::OutOfRange) if a live element is outside it.
    pub fn within(self, range: impl RangeBounds<T> + Debug + Send + Sync + 'static) -> Result<Self>
    where
        T: PartialOrd + Debug,
    {
        let live = || self.slot.read()[..self.live.get() as usize].to_vec();
        self.valid.narrow(range, live)?;
        Ok(self)
    }

    /// The number of elements that kernels see, live and padded.
    pub fn capacity(&self) -> usize {
        self.slot.span.bytes / size_of::<T>()
    }

    /// Sets the first elements, and pads the rest. Work already queued is not affected.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`](crate::Error::LengthMismatch) past the capacity, and those of
    /// [`Param::set`].
    pub fn set(&self, values: &[T]) -> Result<()> {
        settable()?;
        same_length(
            "a parameter array",
            values.len().min(self.capacity()),
            values.len(),
        )?;
        self.valid
            .admit(values, || self.slot.write(values, self.pad))
    }
}

impl<T: Pod + Debug> Debug for Param<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Param").field(&self.get()).finish()
    }
}

impl<T: Pod> Debug for ParamArray<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ParamArray({} of {})", self.live.get(), self.capacity())
    }
}
