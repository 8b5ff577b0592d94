//! Device parameters: values in a block of device memory that only the host writes.
//!
//! Setting one changes a host-side shadow. What changed goes to the device, in stream order, just
//! before the next launch or replay, so replays in flight keep the values that they started with.

use std::fmt::{self, Debug};
use std::ops::{Range, RangeBounds};
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use parking_lot::Mutex;

use super::argument::{Kind, Source};
use super::range::Valid;
use super::transfer::same_length;
use super::{Arg, Queue, Stream, outside_step};
use crate::kernel::WRITE_BYTES;
use crate::memory::Span;
use crate::{Buffer, Error, Result};

/// Parameters share pages of this size, so that one write serves all that changed.
const PAGE_BYTES: usize = 16 << 10;
const SLOT_ALIGNMENT: usize = 16;

/// The parameters of one stream.
#[derive(Default)]
pub(super) struct Block {
    any_dirty: AtomicBool,
    pub open_forks: AtomicUsize,
    dirty_pages: Mutex<DirtyPages>,
    /// The page that new parameters go to, and how much of it is taken.
    filling: Mutex<(Weak<Page>, usize)>,
}

/// A stack that keeps its top, which is usually all of it, off the heap.
#[derive(Default)]
struct DirtyPages {
    top: Option<Arc<Page>>,
    rest: Vec<Arc<Page>>,
}

impl DirtyPages {
    #[inline]
    fn push(&mut self, page: Arc<Page>) {
        if let Some(below) = self.top.replace(page) {
            self.bury(below);
        }
    }

    #[cold]
    #[inline(never)]
    fn bury(&mut self, page: Arc<Page>) {
        self.rest.push(page);
    }
}

struct Page {
    span: Span,
    address: usize,
    shadow: Mutex<Shadow>,
}

struct Shadow {
    bytes: Vec<u8>,
    dirty: Option<Range<usize>>,
}

/// One parameter's place in a page.
#[derive(Clone)]
pub(super) struct Slot {
    block: Arc<Block>,
    page: Arc<Page>,
    span: Span,
}

impl Slot {
    pub fn span_for(&self, stream: &Stream) -> Result<&Span> {
        if !Arc::ptr_eq(&self.block, &stream.0.params) {
            return Err(Error::invalid(
                "this parameter belongs to another engine; launch on the stream of the engine that made it",
            ));
        }
        Ok(&self.span)
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        self.span.offset..self.span.offset + self.span.bytes
    }

    fn read<T: Pod>(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.page.shadow.lock().bytes[self.range()])
    }

    /// Lets `edit` change the shadow, and sends the result with the next launch.
    #[inline]
    fn write(&self, edit: impl FnOnce(&mut [u8])) -> Result<()> {
        if self.block.open_forks.load(SeqCst) > 0 {
            return Err(Error::invalid(
                "cannot change a parameter while a fork may be reading it; join the fork first",
            ));
        }
        let mut dirty_pages = self.block.dirty_pages.lock();
        let (mut shadow, range) = (self.page.shadow.lock(), self.range());
        edit(&mut shadow.bytes[range.clone()]);
        shadow.dirty = Some(match shadow.dirty.take() {
            Some(old) => old.start.min(range.start)..old.end.max(range.end),
            None => {
                dirty_pages.push(self.page.clone());
                range
            }
        });
        self.block.any_dirty.store(true, Release);
        Ok(())
    }
}

#[inline]
pub(super) fn settable() -> Result<()> {
    outside_step(
        "set a parameter",
        "a replay would not repeat it, so set it before the step",
    )
}

impl Stream {
    /// Writes the parameters that were set.
    #[inline]
    pub(super) fn flush_params(&self, queue: &mut Queue) -> Result<()> {
        let block = &self.0.params;
        if !block.any_dirty.load(Acquire) || self.0.is_fork {
            return Ok(());
        }
        let mut pages = block.dirty_pages.lock();
        while let Some(page) = &pages.top {
            {
                let mut shadow = page.shadow.lock();
                let range = shadow.dirty.clone().unwrap_or_default();
                self.upload_at(queue, page.address + range.start, &shadow.bytes[range])?;
                shadow.dirty = None;
            }
            pages.top = pages.rest.pop();
        }
        block.any_dirty.store(false, Release);
        Ok(())
    }

    fn slot<T: Pod>(&self, len: usize) -> Result<Slot> {
        drop(self.lock_queue()?);
        let (block, bytes) = (&self.0.params, Buffer::<T>::bytes_for(len));
        let mut filling = block.filling.lock();
        let start = filling
            .1
            .next_multiple_of(SLOT_ALIGNMENT.max(align_of::<T>()));
        let has_room = |page: &Arc<Page>| start.saturating_add(bytes) <= page.span.bytes;
        let (page, offset) = match filling.0.upgrade().filter(has_room) {
            Some(page) => (page, start),
            None => (self.page(bytes.max(PAGE_BYTES))?, 0),
        };
        if offset + bytes > WRITE_BYTES || self.driver().rules().copies_beat_launches {
            // Made now, so that no replay has to.
            self.ring(&mut *self.lock_queue()?)?;
        }
        *filling = (Arc::downgrade(&page), offset + bytes);
        let span = Span {
            offset,
            bytes,
            ..page.span.clone()
        };
        let block = block.clone();
        Ok(Slot { block, page, span })
    }

    fn page(&self, bytes: usize) -> Result<Arc<Page>> {
        let memory = self.block(bytes)?;
        memory.label.get_or_init(|| "parameters".into());
        Ok(Arc::new(Page {
            address: memory.address,
            span: Span::of(memory, bytes),
            shadow: Mutex::new(Shadow {
                bytes: vec![0; bytes],
                dirty: None,
            }),
        }))
    }
}

/// A value that may change before every replay, at no cost to the graph. A kernel takes it as a
/// `const T*`. Made by [`Engine::param`](crate::Engine::param); clones share the value.
#[derive(Clone)]
pub struct Param<T: Pod> {
    slot: Slot,
    valid: Valid<T>,
}

impl<T: Pod> Param<T> {
    pub(crate) fn new(stream: &Stream, value: T) -> Result<Self> {
        let param = Self {
            slot: stream.slot::<T>(1)?,
            valid: Valid::ANY,
        };
        param.store(value).map(|()| param)
    }

    /// Makes this handle, and clones made from it later, refuse values outside `range`.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if the present value is outside it.
    pub fn within(
        mut self,
        range: impl RangeBounds<T> + Debug + Send + Sync + 'static,
    ) -> Result<Self>
    where
        T: PartialOrd + Debug,
    {
        self.valid = self.valid.within(range);
        self.valid.check(&self.get()).map(|()| self)
    }

    /// The value last set.
    pub fn get(&self) -> T {
        self.slot.read()[0]
    }

    /// Sets what later launches and replays see. Those already queued are not affected.
    ///
    /// # Errors
    /// [`Error::OutOfRange`]; [`Error::InsideStep`]; [`Error::InvalidArgument`] with a fork open.
    #[inline]
    pub fn set(&self, value: T) -> Result<()> {
        settable()?;
        self.valid.check(&value)?;
        self.store(value)
    }

    #[inline]
    fn store(&self, value: T) -> Result<()> {
        (self.slot).write(|bytes| bytes.copy_from_slice(bytemuck::bytes_of(&value)))
    }
}

/// An array that may change before every replay, such as token ids or a block table. Elements past
/// those that were set hold a pad value. A kernel takes it as a `const T*`. Made by
/// [`Engine::param_array`](crate::Engine::param_array); clones share the values.
#[derive(Clone)]
pub struct ParamArray<T: Pod> {
    slot: Slot,
    pad: T,
    live: Param<u32>,
    valid: Valid<T>,
}

impl<T: Pod> ParamArray<T> {
    pub(crate) fn new(stream: &Stream, capacity: usize, pad: T) -> Result<Self> {
        same_length(
            "a parameter array",
            capacity.min(u32::MAX as usize),
            capacity,
        )?;
        let array = Self {
            live: Param::new(stream, 0)?,
            slot: stream.slot::<T>(capacity)?,
            pad,
            valid: Valid::ANY,
        };
        array.store(&[]).map(|()| array)
    }

    /// Makes this handle, and clones made from it later, refuse elements outside `range`. The pad
    /// value may lie outside it.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if a live element is outside it.
    pub fn within(
        mut self,
        range: impl RangeBounds<T> + Debug + Send + Sync + 'static,
    ) -> Result<Self>
    where
        T: PartialOrd + Debug,
    {
        self.valid = self.valid.within(range);
        let values = self.slot.read();
        self.check(&values[..self.live.get() as usize])
            .map(|()| self)
    }

    /// The number of elements that kernels see, live and padded.
    pub fn capacity(&self) -> usize {
        self.slot.span.bytes / size_of::<T>()
    }

    /// How many elements were last set, for a kernel to take as a `const unsigned*`.
    pub fn live_count(&self) -> &impl Arg {
        &self.live
    }

    /// Sets the first elements, and pads the rest. Work already queued is not affected.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`] past the capacity, and those of [`Param::set`].
    pub fn set(&self, values: &[T]) -> Result<()> {
        settable()?;
        same_length(
            "a parameter array",
            values.len().min(self.capacity()),
            values.len(),
        )?;
        self.check(values)?;
        self.store(values)
    }

    fn check(&self, values: &[T]) -> Result<()> {
        values.iter().try_for_each(|value| self.valid.check(value))
    }

    fn store(&self, values: &[T]) -> Result<()> {
        self.slot.write(|bytes| {
            let (live, padding) = bytes.split_at_mut(size_of_val(values));
            live.copy_from_slice(bytemuck::cast_slice(values));
            for element in padding.chunks_exact_mut(size_of::<T>()) {
                element.copy_from_slice(bytemuck::bytes_of(&self.pad));
            }
        })?;
        self.live.store(values.len() as u32)
    }
}

impl<T: Pod> Arg for Param<T> {
    fn source(&self) -> Source<'_> {
        Source(Kind::Param(&self.slot))
    }
}

impl<T: Pod> Arg for ParamArray<T> {
    fn source(&self) -> Source<'_> {
        Source(Kind::Param(&self.slot))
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
