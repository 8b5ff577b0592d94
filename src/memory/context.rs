//! What all the resources of one device share: the driver, the pools, and the list of things that
//! have no owner left but that the device may still be using.

use std::sync::Arc;

use parking_lot::Mutex;

use super::pool::{Pool, has_passed};
use super::{Mark, Marks, Timeline, WaitMode};
use crate::backend::{CAPTURING, Driver, Space, status};
use crate::{Error, Result};

const MAX_IDLE_PINNED_BYTES: usize = 64 << 20;
/// Each time this many more things have been retired, the finished ones are dropped.
const RETIRED_BATCH: usize = 32;

/// A device's memory at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The size of the device's memory.
    pub total_bytes: usize,
    /// What the driver could still hand out, to any process.
    pub free_bytes: usize,
    /// What buffers and graphs of this [`Device`](crate::Device) hold.
    pub used_bytes: usize,
    /// What its pool keeps for reuse.
    pub idle_bytes: usize,
}

pub(crate) struct Context {
    pub driver: Arc<dyn Driver>,
    pub wait_mode: WaitMode,
    device_pool: Pool,
    pinned_pool: Pool,
    retired: Mutex<Vec<(Marks, Box<dyn Send>)>>,
}

impl Context {
    pub fn new(driver: Arc<dyn Driver>, wait_mode: WaitMode, max_idle_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            device_pool: Pool::new(driver.clone(), Space::Device, max_idle_bytes),
            pinned_pool: Pool::new(driver.clone(), Space::Pinned, MAX_IDLE_PINNED_BYTES),
            driver,
            wait_mode,
            retired: Mutex::default(),
        })
    }

    pub(super) fn pool(&self, space: Space) -> &Pool {
        match space {
            Space::Device => &self.device_pool,
            Space::Pinned => &self.pinned_pool,
        }
    }

    /// Takes pooled memory for `stream`, or for the host if there is none.
    pub(super) fn take(
        &self,
        space: Space,
        bytes: usize,
        stream: Option<&Timeline>,
    ) -> Result<usize> {
        let pool = self.pool(space);
        let cached = pool.reuse(bytes, stream).or_else(|| {
            self.drop_finished();
            pool.reuse(bytes, stream)
        });
        cached.map_or_else(|| self.take_new(space, bytes), Ok)
    }

    /// Takes memory from the driver, with one more try after a trim.
    pub(super) fn take_new(&self, space: Space, bytes: usize) -> Result<usize> {
        let attempt = || match self.pool(space).allocate(bytes) {
            Err(error) if error.is_status(status::OUT_OF_MEMORY) => Ok(None),
            outcome => outcome.map(Some),
        };
        if let Some(address) = attempt()? {
            return Ok(address);
        }
        self.trim()?;
        attempt()?.ok_or_else(|| self.out_of_memory(bytes))
    }

    pub fn out_of_memory(&self, requested_bytes: usize) -> Error {
        Error::OutOfMemory {
            requested_bytes,
            free_bytes: self.driver.memory().map_or(0, |(free, _)| free),
        }
    }

    /// Drops `payload` once every mark has passed. Waits for nothing.
    pub fn retire(&self, marks: Marks, payload: impl Send + 'static) {
        if !CAPTURING.get() && marks.iter().all(Mark::is_known_done) {
            // What was retired earlier goes first: an exec before the modules that it names.
            return self.drop_finished();
        }
        let mut retired = self.retired.lock();
        retired.push((marks, Box::new(payload)));
        if retired.len().is_multiple_of(RETIRED_BATCH) {
            drop(retired);
            self.drop_finished();
        }
    }

    /// Drops what the device has finished with, and keeps the pools within their caps.
    pub fn collect(&self) {
        self.drop_finished();
        self.device_pool.tidy();
        self.pinned_pool.tidy();
    }

    fn drop_finished(&self) {
        if CAPTURING.get() {
            return;
        }
        // A payload may retire others, or run a user's `Drop`, so it goes with the lock released.
        let finished: Vec<_> = (self.retired.lock())
            .extract_if(.., |(marks, _)| marks.iter().all(has_passed))
            .collect();
        drop(finished);
    }

    /// Waits for all that is retired or draining, and gives it back to the driver.
    pub fn trim(&self) -> Result<()> {
        // Twice, because a graph that goes may retire its modules and borrowed buffers in turn.
        for _ in 0..2 {
            let marks: Vec<Mark> = (self.retired.lock().iter())
                .flat_map(|(marks, _)| marks.clone())
                .collect();
            marks.iter().try_for_each(Mark::wait)?;
            self.drop_finished();
        }
        self.device_pool.trim()?;
        self.pinned_pool.trim()
    }

    pub fn memory(&self) -> Result<MemoryInfo> {
        self.collect();
        let (free_bytes, total_bytes) = self.driver.memory()?;
        let (used_bytes, idle_bytes) = self.device_pool.usage();
        Ok(MemoryInfo {
            total_bytes,
            free_bytes,
            used_bytes,
            idle_bytes,
        })
    }
}
