//! Keeps hanzo-ml's caching pool from handing a graph's temporaries to later tensors.
//!
//! Each capture lies in the pool's capture scope. What is allocated there is never reused or freed by
//! hanzo-ml, which does not say what that was. So the pool is emptied first: the step's allocations
//! are then all new, and HIP's numbering tells them from older ones. With that list the engine can
//! compare two captures, and the memory is freed here once its graph is gone.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hanzo_ml::rocm_backend::SendSyncDeviceMemory;
use hanzo_ml::{Result, RocmDevice};
use hipgraph::{CaptureHooks, Operation};

use crate::hip::{self, CaptureMode};

/// The step made an allocation that has gone again, or that the graph does not use.
#[derive(Debug, thiserror::Error)]
#[error(
    "the step uses memory from outside hanzo-ml's pool, as `Tensor::rand` and `randn` do, \
     so a graph would miss some of its work; draw random numbers outside the step"
)]
pub struct StrayMemory;

/// The memory of all captures.
#[derive(Default)]
pub struct Reserved(Mutex<Books>);

#[derive(Default)]
struct Books {
    captures_begun: u64,
    /// The captures up to this one may have made tensors that are still in use.
    abandoned_through: u64,
    /// The allocations that no graph needs any more, each with its capture.
    unused: Vec<(u64, usize)>,
}

impl Reserved {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn captures_begun(&self) -> u64 {
        self.books().captures_begun
    }

    /// Sees to it that the memory of the captures so far is never freed.
    pub fn abandon(&self) {
        let mut books = self.books();
        books.abandoned_through = books.captures_begun;
    }

    /// Frees the memory of the graphs that are gone.
    pub fn free_unused(&self) -> Result<()> {
        let mut books = self.books();
        while let Some((capture, start)) = books.unused.pop() {
            if capture > books.abandoned_through {
                // SAFETY: it was allocated in a capture scope, so hanzo-ml will not touch it again.
                // Its graph is gone, and the caller of `Graphs::new` keeps no tensor of a step.
                unsafe { hip::free(start) }?;
            }
        }
        Ok(())
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        // It fails only on a device that is lost, and then the memory has gone with it.
        let _ = self.free_unused();
    }
}

/// One capture's scope, and then its memory.
pub struct Scope {
    device: RocmDevice,
    reserved: Arc<Reserved>,
    capture: u64,
    usual_mode: CaptureMode,
    /// The numbers of the allocations that were made in the scope.
    numbers: Range<u32>,
    allocations: Vec<Range<usize>>,
}

impl Scope {
    pub fn begin(device: &RocmDevice, reserved: &Arc<Reserved>) -> Result<Self> {
        empty_the_pool(device);
        let first = next_allocation_number()?.wrapping_add(1);
        let usual_mode = CaptureMode::RELAXED.set()?;
        device.begin_graph_capture_scope();
        let mut books = reserved.books();
        books.captures_begun += 1;
        Ok(Self {
            device: device.clone(),
            reserved: reserved.clone(),
            capture: books.captures_begun,
            usual_mode,
            numbers: first..first,
            allocations: Vec::new(),
        })
    }
}

impl CaptureHooks for Scope {
    fn end(&mut self) -> Option<Vec<Operation>> {
        self.device.end_graph_capture_scope();
        // After a failure nothing counts as the step's, so its check fails and nothing is freed.
        if let Ok(next) = self.usual_mode.set().and(next_allocation_number()) {
            self.numbers.end = next;
        }
        None
    }

    fn made_in_step(&mut self, words: &[usize]) -> hipgraph::Result<Vec<Range<usize>>> {
        let mut seen = HashSet::new();
        for &word in words {
            // Most words are not addresses, and have no number.
            let number = hip::allocation_number(word);
            if number.is_ok_and(|it| self.numbers.contains(&it) && seen.insert(it)) {
                let allocation = hip::allocation(word).map_err(hipgraph::Error::other)?;
                self.allocations.push(allocation);
            }
        }
        match self.allocations.len() == self.numbers.len() {
            true => Ok(self.allocations.clone()),
            false => Err(hipgraph::Error::other(StrayMemory)),
        }
    }

    fn bytes(&self) -> usize {
        self.allocations.iter().map(Range::len).sum()
    }
}

impl Drop for Scope {
    /// This may run on any thread, where `hipFree` could break a capture, so it only takes note.
    fn drop(&mut self) {
        let starts = self.allocations.iter().map(|it| (self.capture, it.start));
        self.reserved.books().unused.extend(starts);
    }
}

/// `RocmDevice::trim` leaves 1 GiB in the pool. Only an allocation that fails makes it give up all.
fn empty_the_pool(device: &RocmDevice) {
    drop(device.alloc::<u8>(1 << 60));
    hip::forget_last_error();
}

/// A number between those of all earlier allocations and all later ones.
fn next_allocation_number() -> Result<u32> {
    let marker = SendSyncDeviceMemory::<u8>::new(1)?;
    hip::allocation_number(marker.as_ptr() as usize)
}
