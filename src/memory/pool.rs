//! The caching pool of one memory space.
//!
//! A returned allocation is *draining* until its streams pass their marks, and *idle* after that.
//! Draining memory goes only to the one stream that used it, whose own order keeps the uses apart.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use super::in_flight::InFlight;
use super::{Mark, Marks, Timeline};
use crate::Result;
use crate::backend::{Driver, Space};
use crate::sync::{Mutex, Rank, thread};

pub(crate) const ALIGNMENT: usize = 256;
/// Larger requests cannot succeed, and would overflow when rounded.
pub(super) const MAX_BYTES: usize = isize::MAX as usize / 2;
const COARSEST_STEP: usize = 2 << 20;

/// Rounds up to one of eight sizes between powers of two, wasting at most an eighth or 2 MiB.
pub(crate) fn size_class(bytes: usize) -> usize {
    let bytes = bytes.clamp(1, MAX_BYTES);
    let step = (1 << bytes.ilog2()) / 8;
    let step = usize::clamp(step, ALIGNMENT, COARSEST_STEP);
    bytes.next_multiple_of(step)
}

#[derive(Default)]
struct Class {
    idle: Vec<usize>,
    draining: InFlight<usize>,
}

#[derive(Default)]
struct Inventory {
    classes: BTreeMap<usize, Class>,
    used_bytes: usize,
    cached_bytes: usize,
}

pub(super) struct Pool {
    driver: Arc<dyn Driver>,
    space: Space,
    max_idle_bytes: usize,
    inventory: Mutex<Inventory>,
}

impl Pool {
    pub fn new(driver: Arc<dyn Driver>, space: Space, max_idle_bytes: usize) -> Self {
        Self {
            driver,
            space,
            max_idle_bytes,
            inventory: Mutex::new(Rank::Pool, Inventory::default()),
        }
    }

    /// Bytes in use, and bytes cached.
    pub fn usage(&self) -> (usize, usize) {
        let inventory = self.inventory.lock();
        (inventory.used_bytes, inventory.cached_bytes)
    }

    /// Takes cached memory of exactly `bytes` that `stream`, or the host if there is none, may use.
    pub fn reuse(&self, bytes: usize, stream: Option<&Timeline>) -> Option<usize> {
        let mut inventory = self.inventory.lock();
        let class = inventory.classes.get_mut(&bytes)?;
        let address = match stream.and_then(|stream| class.draining.take_own(stream)) {
            Some(address) => address,
            None => {
                self.drain(class, bytes);
                class.idle.pop()?
            }
        };
        inventory.cached_bytes -= bytes;
        inventory.used_bytes += bytes;
        Some(address)
    }

    /// Takes new memory from the driver.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let address = match thread::in_capture() {
            true => self.driver.allocate_beside_capture(self.space, bytes),
            false => self.driver.allocate(self.space, bytes),
        }?;
        self.inventory.lock().used_bytes += bytes;
        Ok(address)
    }

    /// Counts a page, which is no allocation of this pool, among the bytes in use.
    pub fn count_page(&self, bytes: usize) {
        self.inventory.lock().used_bytes += bytes;
    }

    pub fn forget_page(&self, bytes: usize) {
        self.inventory.lock().used_bytes -= bytes;
    }

    /// Caches an allocation of this pool, which work up to `marks` may still be using.
    pub fn give_back(&self, address: usize, bytes: usize, marks: Marks) {
        let mut inventory = self.inventory.lock();
        let class = inventory.classes.entry(bytes).or_default();
        class.draining.push(marks, address);
        inventory.used_bytes -= bytes;
        inventory.cached_bytes += bytes;
        if inventory.cached_bytes > self.max_idle_bytes {
            drop(inventory);
            self.tidy();
        }
    }

    /// Frees an allocation of this pool at once.
    ///
    /// # Safety
    /// Nothing uses it or will.
    pub unsafe fn free(&self, address: usize, bytes: usize) {
        self.inventory.lock().used_bytes -= bytes;
        // SAFETY: the caller vouches for it.
        let _ = unsafe { self.driver.free(self.space, address) };
    }

    /// Frees idle memory down to the cap. It waits only where the driver's free does.
    pub fn tidy(&self) {
        self.shrink_to(self.max_idle_bytes);
    }

    /// Frees everything cached, after waiting for what is draining.
    pub fn trim(&self) -> Result<()> {
        self.draining_marks().iter().try_for_each(Mark::wait)?;
        self.shrink_to(0);
        Ok(())
    }

    fn draining_marks(&self) -> Vec<Mark> {
        let inventory = self.inventory.lock();
        let classes = inventory.classes.values();
        classes
            .flat_map(|class| class.draining.marks())
            .cloned()
            .collect()
    }

    fn drain(&self, class: &mut Class, bytes: usize) {
        for address in class.draining.take_finished() {
            // SAFETY: it has no owner, and every stream that used it has finished with it.
            unsafe { self.driver.went_idle(address, bytes) };
            class.idle.push(address);
        }
    }

    /// Frees the largest idle allocations first.
    fn shrink_to(&self, limit_bytes: usize) {
        if thread::in_capture() {
            return;
        }
        let mut surplus = Vec::new();
        {
            let Inventory {
                classes,
                cached_bytes,
                ..
            } = &mut *self.inventory.lock();
            for (&bytes, class) in classes.iter_mut().rev() {
                self.drain(class, bytes);
                while *cached_bytes > limit_bytes
                    && let Some(address) = class.idle.pop()
                {
                    *cached_bytes -= bytes;
                    surplus.push(address);
                }
            }
            classes.retain(|_, class| !(class.idle.is_empty() && class.draining.is_empty()));
        }
        for address in surplus {
            // SAFETY: idle memory has no owner and no pending use.
            let _ = unsafe { self.driver.free(self.space, address) };
        }
    }
}

impl Drop for Pool {
    /// Every stream holds the pool, so all have closed and nothing is still draining.
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_class_is_aligned_and_wastes_at_most_an_eighth() {
        for bytes in (0..40).flat_map(|shift| [1, 3, 1001].map(|n: usize| n << shift)) {
            let class = size_class(bytes);
            assert!(class >= bytes && class.is_multiple_of(ALIGNMENT));
            assert!(class - bytes < (bytes / 8).clamp(ALIGNMENT, COARSEST_STEP));
            assert_eq!(size_class(class), class);
        }
    }
}
