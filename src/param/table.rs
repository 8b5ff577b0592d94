//! The device parameters of one stream: pages of device memory that only the host writes.
//!
//! Setting a parameter changes the host's copy of its page. The stream sends what changed just
//! before its next launch or replay, so replays in flight keep the values that they started with.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use bytemuck::Pod;

use crate::memory::{Block, Span, Timeline};
use crate::sync::{Mutex, Rank};
use crate::{Error, Result};

/// Parameters share pages of this size, so that one write serves all that changed.
const PAGE_BYTES: usize = 16 << 10;
const SLOT_ALIGNMENT: usize = 16;
const COUNT_BYTES: usize = size_of::<u32>();

pub(crate) struct ParamTable {
    /// Whether `pages` lists a change, so that a launch with none takes no lock.
    has_changes: AtomicBool,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    changed: Vec<Arc<Page>>,
    /// The page that new parameters go to, and how much of it is taken.
    newest: Weak<Page>,
    taken_bytes: usize,
    /// The forks that may be reading the parameters.
    open_forks: Vec<Arc<Timeline>>,
}

struct Page {
    span: Span,
    address: usize,
    on_host: Mutex<HostCopy>,
}

struct HostCopy {
    bytes: Vec<u8>,
    /// What the device has not been sent.
    changed: Option<Range<usize>>,
}

impl ParamTable {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            has_changes: false.into(),
            pages: Mutex::new(Rank::ParamTable, Pages::default()),
        })
    }

    /// Makes a parameter of `len` elements, all `value`. A new page comes from `allocate`.
    pub fn add<T: Pod>(
        self: &Arc<Self>,
        len: usize,
        value: T,
        allocate: impl FnOnce(usize) -> Result<Arc<Block>>,
    ) -> Result<ParamSlot> {
        let bytes = crate::Buffer::<T>::bytes_for(len);
        let slot_bytes = (bytes.div_ceil(COUNT_BYTES) + 1).saturating_mul(COUNT_BYTES);
        let mut pages = self.pages.lock();
        let start = (pages.taken_bytes).next_multiple_of(SLOT_ALIGNMENT.max(align_of::<T>()));
        let has_room = |page: &Arc<Page>| start.saturating_add(slot_bytes) <= page.span.bytes;
        let (page, offset) = match pages.newest.upgrade().filter(has_room) {
            Some(page) => (page, start),
            None => {
                drop(pages);
                let page_bytes = slot_bytes.max(PAGE_BYTES);
                let page = Page::new(allocate(page_bytes)?, page_bytes);
                pages = self.pages.lock();
                (page, 0)
            }
        };
        (pages.newest, pages.taken_bytes) = (Arc::downgrade(&page), offset + slot_bytes);
        let slot = ParamSlot {
            table: self.clone(),
            span: Span {
                offset,
                bytes,
                ..page.span.clone()
            },
            page,
        };
        slot.store(&mut pages, &[], value);
        Ok(slot)
    }

    /// Hands `send` the address and the bytes of each change. They pass through `buffer`, so that
    /// no lock is held while `send` waits.
    #[inline]
    pub fn flush(
        &self,
        buffer: &mut Vec<u8>,
        mut send: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        while self.has_changes.load(Acquire) {
            let mut pages = self.pages.lock();
            let page = pages.changed.pop();
            self.has_changes.store(!pages.changed.is_empty(), Release);
            drop(pages);
            let Some(page) = page else { break };
            let mut copy = page.on_host.lock();
            let range = copy.changed.take().unwrap_or_default();
            buffer.clear();
            buffer.extend_from_slice(&copy.bytes[range.clone()]);
            drop(copy);
            send(page.address + range.start, buffer).inspect_err(|_| {
                let mut pages = self.pages.lock();
                self.note_change(&mut pages, &page, &mut page.on_host.lock(), range);
            })?;
        }
        Ok(())
    }

    #[inline]
    fn note_change(
        &self,
        pages: &mut Pages,
        page: &Arc<Page>,
        copy: &mut HostCopy,
        range: Range<usize>,
    ) {
        copy.changed = Some(match copy.changed.take() {
            Some(old) => old.start.min(range.start)..old.end.max(range.end),
            None => {
                pages.changed.push(page.clone());
                self.has_changes.store(true, Release);
                range
            }
        });
    }

    /// No parameter can be set until the fork is closed.
    pub fn open_fork(&self, fork: &Arc<Timeline>) {
        self.pages.lock().open_forks.push(fork.clone());
    }

    pub fn close_fork(&self, fork: &Arc<Timeline>) {
        (self.pages.lock().open_forks).retain(|open| !Arc::ptr_eq(open, fork));
    }

    pub fn open_forks(&self) -> Vec<Arc<Timeline>> {
        self.pages.lock().open_forks.clone()
    }
}

impl Page {
    fn new(block: Arc<Block>, bytes: usize) -> Arc<Self> {
        block.label.get_or_init(|| "parameters".into());
        let copy = HostCopy {
            bytes: vec![0; bytes],
            changed: None,
        };
        Arc::new(Self {
            address: block.address,
            span: Span::of(block, bytes),
            on_host: Mutex::new(Rank::ParamPage, copy),
        })
    }
}

/// One parameter's place in a page: its elements, and then a `u32` that counts those before the
/// padding. A page changes and is sent under one lock, so kernels never see the two disagree.
#[derive(Clone)]
pub(crate) struct ParamSlot {
    pub table: Arc<ParamTable>,
    /// The elements.
    pub span: Span,
    page: Arc<Page>,
}

impl ParamSlot {
    /// Where the elements and their count are in the page.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.span.offset..self.count_offset() + COUNT_BYTES
    }

    #[inline]
    fn count_offset(&self) -> usize {
        self.span.offset + self.span.bytes.next_multiple_of(COUNT_BYTES)
    }

    /// A view of the count, which must only be read.
    pub(super) fn count(&self) -> Self {
        let mut count = self.clone();
        (count.span.offset, count.span.bytes) = (self.count_offset(), COUNT_BYTES);
        count
    }

    pub(super) fn read<T: Pod>(&self) -> Vec<T> {
        let copy = self.page.on_host.lock();
        bytemuck::pod_collect_to_vec(&copy.bytes[self.span.offset..][..self.span.bytes])
    }

    /// Sets the first elements to `values`, and the rest to `pad`.
    #[inline]
    pub(super) fn write<T: Pod>(&self, values: &[T], pad: T) -> Result<()> {
        let mut pages = self.table.pages.lock();
        if !pages.open_forks.is_empty() {
            return Err(Error::invalid(
                "cannot change a parameter while a fork may be reading it; join the fork first",
            ));
        }
        self.store(&mut pages, values, pad);
        Ok(())
    }

    #[inline]
    fn store<T: Pod>(&self, pages: &mut Pages, values: &[T], pad: T) {
        let mut copy = self.page.on_host.lock();
        let count = (values.len() as u32).to_ne_bytes();
        copy.bytes[self.count_offset()..][..COUNT_BYTES].copy_from_slice(&count);
        let elements = &mut copy.bytes[self.span.offset..][..self.span.bytes];
        let (live, padding) = elements.split_at_mut(size_of_val(values));
        live.copy_from_slice(bytemuck::cast_slice(values));
        for element in padding.chunks_exact_mut(size_of::<T>()) {
            element.copy_from_slice(bytemuck::bytes_of(&pad));
        }
        self.table
            .note_change(pages, &self.page, &mut copy, self.range());
    }
}
