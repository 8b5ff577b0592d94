//! What a framework's step takes from the pool while it is being captured.
//!
//! Each capture reserves addresses of its own, and maps the engine's shared pages behind those that
//! it hands out. Afterwards it is known which allocations outlive the step, and those get pages that
//! no other graph has. Where pages cannot be had, the graph keeps ordinary blocks of the pool.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::Wrapping;
use crate::backend::{Behind, PAGE_BYTES};
use crate::memory::{
    ALIGNMENT, Block, Gaps, Loan, Mapping, Origin, Owner, Reservation, Retiring, SharedPages,
    size_class,
};
use crate::queue::Queue;
use crate::{Error, Result};

/// Addresses cost nothing, and freed ranges can only be joined within one reservation.
const RESERVATION_BYTES: usize = 4 << 30;

thread_local! {
    /// Set while this thread is in the closure of a capture.
    static OPEN: RefCell<Option<StepMemory>> = const { RefCell::new(None) };
}

/// Reaches the memory of the framework's step that this thread is capturing, if it is.
pub(super) fn with_open<T>(body: impl FnOnce(&mut StepMemory) -> T) -> Option<T> {
    let outcome = OPEN.try_with(|open| open.borrow_mut().as_mut().map(body));
    outcome.ok().flatten()
}

/// The pages behind a capture's addresses, by the first address of each.
pub(super) type Mappings = BTreeMap<usize, Arc<Mapping>>;

pub(super) struct StepMemory {
    queue: Arc<Queue>,
    pages: Arc<SharedPages>,
    /// The numbers of the allocations that will probably outlive the step.
    likely_to_last: HashSet<usize>,
    /// In order.
    allocations: Vec<(Range<usize>, Weak<Loan>)>,
    reservations: Retiring<BTreeMap<usize, Arc<Reservation>>>,
    mappings: Retiring<Mappings>,
    gaps: Gaps,
    has_failed_to_map: bool,
    device_bytes: usize,
    /// The ordinary blocks that the step took, by address, and those that it has freed, by size.
    blocks: HashMap<usize, Arc<Block>>,
    idle: HashMap<usize, Vec<Arc<Block>>>,
    /// The size of the first allocation that found no memory.
    pub shortage: Option<usize>,
}

impl StepMemory {
    pub fn new(wrapping: &Wrapping) -> Self {
        let queue = &wrapping.queue;
        queue.device.loans().begin_capture(&queue.timeline);
        Self {
            queue: queue.clone(),
            pages: wrapping.pages.clone(),
            likely_to_last: wrapping.lasted.clone(),
            allocations: Vec::new(),
            reservations: queue.retiring(BTreeMap::new()),
            mappings: queue.retiring(Mappings::new()),
            gaps: Gaps::default(),
            has_failed_to_map: false,
            device_bytes: queue.driver().memory().map_or(0, |(_, total)| total),
            blocks: HashMap::new(),
            idle: HashMap::new(),
            shortage: None,
        }
    }

    /// Serves this thread's allocations during `body`, which does not panic.
    pub fn serve<T>(self, body: impl FnOnce() -> T) -> (T, Self) {
        OPEN.set(Some(self));
        (body(), OPEN.take().expect("captures do not nest"))
    }

    pub fn is_on(&self, queue: &Arc<Queue>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<usize> {
        // A small output would cost its graph a whole page.
        let is_small_output =
            bytes < PAGE_BYTES && self.likely_to_last.contains(&self.allocations.len());
        let could_fit = bytes <= self.device_bytes;
        let mapped = (could_fit && !is_small_output && !self.has_failed_to_map).then(|| {
            self.map(bytes).inspect_err(|error| {
                tracing::debug!(%error, "no shared page; the graph gets memory of its own");
                self.has_failed_to_map = true;
            })
        });
        let block = match mapped {
            Some(Ok(block)) => block,
            _ => self.take_block(bytes)?,
        };
        let addresses = block.address..block.address + bytes;
        let loan = self.queue.device.loans().begin(block, true);
        self.allocations.push((addresses, Arc::downgrade(&loan)));
        Ok(loan.block.address)
    }

    /// Lets the step take a block again, if it is one of its own.
    pub fn free(&mut self, block: Arc<Block>) {
        if self.blocks.contains_key(&block.address) {
            self.idle.entry(block.bytes).or_default().push(block);
        } else if self.mappings.contains_key(&page_of(block.address)) {
            self.gaps.give_back(block.address, block.bytes);
        }
    }

    fn take_block(&mut self, bytes: usize) -> Result<Arc<Block>> {
        if let Some(block) = self.idle.get_mut(&size_class(bytes)).and_then(Vec::pop) {
            return Ok(block);
        }
        let block = self.queue.allocate(bytes).inspect_err(|error| {
            if let Error::OutOfMemory { .. } = error {
                self.shortage.get_or_insert(bytes);
            }
        })?;
        self.blocks.insert(block.address, block.clone());
        Ok(block)
    }

    /// A block at the capture's own addresses. They get pages at once, since the driver checks the
    /// addresses of a copy even in a capture.
    fn map(&mut self, bytes: usize) -> Result<Arc<Block>> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let address = match self.gaps.take(bytes) {
            Some(address) => address,
            None => self.reserve(bytes)?,
        };
        let reserved = self.reservations.range(..=address).next_back();
        let (_, reservation) = reserved.expect("every gap is in a reservation");
        let mut behind = Vec::new();
        for start in (page_of(address)..address + bytes).step_by(PAGE_BYTES) {
            if !self.mappings.contains_key(&start) {
                let page = (self.pages).get(Behind::Reserved, PAGE_BYTES, self.mappings.len())?;
                let mapping = Mapping::new(page, start, PAGE_BYTES, reservation.clone())?;
                self.mappings.insert(start, Arc::new(mapping));
            }
            behind.push(self.mappings[&start].clone());
        }
        let origin = Origin::Borrowed(Some(Owner::new(Box::new(behind))));
        let block = Block::new(self.queue.context(), address, bytes, origin);
        block.users.ready_after(&self.queue.timeline);
        Ok(block)
    }

    /// Reserves more addresses, and takes the first `bytes` of them.
    fn reserve(&mut self, bytes: usize) -> Result<usize> {
        // The page to spare lets the start be aligned, and keeps gaps from spanning two reservations.
        let usable = RESERVATION_BYTES.max((bytes + 1).next_power_of_two());
        let reservation = Reservation::new(self.queue.context(), usable + PAGE_BYTES)?;
        let address = reservation.address.next_multiple_of(PAGE_BYTES);
        self.gaps.give_back(address + bytes, usable - bytes);
        self.reservations.insert(address, Arc::new(reservation));
        Ok(address)
    }

    /// The addresses of each allocation, in order.
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> {
        self.allocations.iter().map(|(range, _)| range.clone())
    }

    /// All the addresses that the step has had, with those that rounding added.
    pub fn extent(&self) -> impl Iterator<Item = Range<usize>> {
        let pages = self.mappings.keys().map(|start| *start..start + PAGE_BYTES);
        pages.chain((self.blocks.values()).map(|it| it.address..it.address + it.bytes))
    }

    /// The allocations that have not been freed, each with its number.
    pub fn lasting(&self) -> impl Iterator<Item = (usize, Arc<Loan>)> {
        let numbered = self.allocations.iter().enumerate();
        numbered.filter_map(|(number, (_, loan))| Some((number, loan.upgrade()?)))
    }

    /// Gives `outputs` pages of their own, and adds all the memory that the step needs to `kept`.
    /// None of the step's work has been queued.
    pub fn settle(self, outputs: &[Arc<Block>], kept: &mut Vec<Arc<Block>>) -> Result<Mappings> {
        for block in outputs {
            let pages = page_of(block.address)..block.address + block.bytes;
            for (_, mapping) in self.mappings.range(pages) {
                // SAFETY: only the step has these addresses, and it was captured and not run.
                unsafe { mapping.unshare() }?;
            }
        }
        kept.extend(self.blocks.values().cloned());
        kept.extend(self.mappings.values().filter_map(|it| it.page()));
        Ok(self.mappings.clone())
    }
}

impl Drop for StepMemory {
    fn drop(&mut self) {
        self.queue.device.loans().end_capture(&self.queue.timeline);
    }
}

fn page_of(address: usize) -> usize {
    address - address % PAGE_BYTES
}
