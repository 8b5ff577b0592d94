//! What all the resources of one device share: the driver, the pools, the retired resources, and
//! the way to find more memory when the driver has none.

use std::sync::{Arc, Weak};

use super::pool::Pool;
use super::retired::Retired;
use super::{Timeline, WaitMode};
use crate::backend::{Driver, Space, status};
use crate::sync::{Mutex, Rank, thread};
use crate::{Error, Result};

const MAX_IDLE_PINNED_BYTES: usize = 64 << 20;

/// Something that keeps device memory which it could do without: an engine's cache.
pub(crate) trait Reclaim: Send + Sync {
    /// Lets go of up to `count` things, and says whether it had any.
    fn give_up(&self, urgency: Urgency, count: usize) -> bool;
}

/// Every engine is asked in the first way before any is asked in the second.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// For what the engine can make again by itself.
    Replaceable,
    /// For what only the user can make again.
    LastResort,
}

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
    pub retired: Arc<Retired>,
    reclaimers: Mutex<Vec<Weak<dyn Reclaim>>>,
}

impl Context {
    pub fn new(driver: Arc<dyn Driver>, wait_mode: WaitMode, max_idle_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            device_pool: Pool::new(driver.clone(), Space::Device, max_idle_bytes),
            pinned_pool: Pool::new(driver.clone(), Space::Pinned, MAX_IDLE_PINNED_BYTES),
            driver,
            wait_mode,
            retired: Retired::new(),
            reclaimers: Mutex::new(Rank::Reclaimers, Vec::new()),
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
            self.retired.drop_finished();
            pool.reuse(bytes, stream)
        });
        cached.map_or_else(|| self.take_new(space, bytes), Ok)
    }

    /// Takes memory from the driver.
    pub(super) fn take_new(&self, space: Space, bytes: usize) -> Result<usize> {
        self.take_with(space, bytes, || self.pool(space).allocate(bytes))
    }

    /// Calls `allocate`, and again after each remedy for as long as it finds no memory.
    pub(super) fn take_with<T>(
        &self,
        space: Space,
        bytes: usize,
        allocate: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let attempt = || match allocate() {
            Err(error) if error.is_status(status::OUT_OF_MEMORY) => Ok(None),
            outcome => outcome.map(Some),
        };
        (self.retry(space, bytes, attempt)?).ok_or_else(|| self.out_of_memory(bytes))
    }

    /// Does all that an allocation would to make `bytes` available, and says whether they are.
    pub fn make_available(&self, bytes: usize) -> Result<bool> {
        let attempt = || {
            let lacking_bytes = bytes.saturating_sub(self.device_pool.usage().1);
            let fits = lacking_bytes == 0 || lacking_bytes <= self.driver.memory()?.0;
            Ok(fits.then_some(()))
        };
        Ok(self.retry(Space::Device, bytes, attempt)?.is_some())
    }

    /// Repeats an attempt to get `bytes`: after a trim, and then as the engines give memory up.
    fn retry<T>(
        &self,
        space: Space,
        bytes: usize,
        attempt: impl Fn() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut outcome = attempt()?;
        // Both remedies wait for the device.
        if thread::in_capture() {
            return Ok(outcome);
        }
        // The count doubles, so that a large cache takes few rounds.
        let mut count = 0;
        while outcome.is_none() && (count == 0 || self.reclaim(space, bytes, count)?) {
            self.trim()?;
            outcome = attempt()?;
            count = usize::max(1, count.saturating_mul(2));
        }
        Ok(outcome)
    }

    /// Says whether an engine let go of anything. None is asked if that cannot help.
    fn reclaim(&self, space: Space, bytes: usize, count: usize) -> Result<bool> {
        if space == Space::Pinned || bytes > self.driver.memory()?.1 {
            return Ok(false);
        }
        let reclaimers = self.reclaimers.lock().clone();
        let ask = |urgency| {
            (reclaimers.iter().filter_map(Weak::upgrade)).any(|it| it.give_up(urgency, count))
        };
        Ok(ask(Urgency::Replaceable) || ask(Urgency::LastResort))
    }

    pub fn add_reclaimer(&self, reclaimer: Weak<dyn Reclaim>) {
        let mut reclaimers = self.reclaimers.lock();
        if reclaimers.len() == reclaimers.capacity() {
            reclaimers.retain(|reclaimer| reclaimer.strong_count() > 0);
        }
        reclaimers.push(reclaimer);
    }

    pub fn out_of_memory(&self, requested_bytes: usize) -> Error {
        Error::OutOfMemory {
            requested_bytes,
            free_bytes: self.driver.memory().map_or(0, |(free, _)| free),
        }
    }

    /// Drops what the device has finished with, and keeps the pools within their caps.
    pub fn collect(&self) {
        self.retired.drop_finished();
        self.device_pool.tidy();
        self.pinned_pool.tidy();
    }

    /// Waits for all that is retired or draining, and gives it back to the driver.
    pub fn trim(&self) -> Result<()> {
        self.retired.trim()?;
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
