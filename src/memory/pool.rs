//! The caching pool of one memory space.
//!
//! A returned allocation is *draining* until its streams pass their marks, and *idle* after that.
//! Draining memory goes only to the one stream that used it, whose own order keeps the uses apart.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Mark, Marks, Timeline};
use crate::backend::{CAPTURING, Driver, Space};
use crate::{Error, Result};

pub(crate) const ALIGNMENT: usize = 256;
const COARSEST_STEP: usize = 2 << 20;

/// Rounds up to one of eight sizes between powers of two, wasting at most an eighth or 2 MiB.
pub(crate) fn size_class(bytes: usize) -> usize {
    let step = (1 << bytes.max(1).ilog2()) / 8;
    let step = usize::clamp(step, ALIGNMENT, COARSEST_STEP);
    bytes.max(1).next_multiple_of(step)
}

#[derive(Default)]
struct Class {
    idle: Vec<usize>,
    draining: VecDeque<(usize, Marks)>,
}

#[derive(Default)]
struct State {
    classes: BTreeMap<usize, Class>,
    used_bytes: usize,
    cached_bytes: usize,
}

pub(super) struct Pool {
    driver: Arc<dyn Driver>,
    space: Space,
    max_idle_bytes: usize,
    state: Mutex<State>,
}

impl Pool {
    pub fn new(driver: Arc<dyn Driver>, space: Space, max_idle_bytes: usize) -> Self {
        Self {
            driver,
            space,
            max_idle_bytes,
            state: Mutex::default(),
        }
    }

    /// Bytes in use, and bytes cached.
    pub fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.used_bytes, state.cached_bytes)
    }

    /// Takes cached memory of exactly `bytes` that `stream`, or the host if there is none, may use.
    pub fn reuse(&self, bytes: usize, stream: Option<&Timeline>) -> Option<usize> {
        let mut state = self.state.lock();
        let class = state.classes.get_mut(&bytes)?;
        let own = |mark: &Mark| stream.is_some_and(|stream| stream.id == mark.timeline.id);
        let usable = |marks: &Marks| marks.iter().all(|mark| own(mark) || mark.is_known_done());
        let address = match class.draining.iter().rposition(|(_, marks)| usable(marks)) {
            Some(index) => class.draining.remove(index)?.0,
            None => {
                self.drain(class, bytes);
                class.idle.pop()?
            }
        };
        state.cached_bytes -= bytes;
        state.used_bytes += bytes;
        Some(address)
    }

    /// Takes new memory from the driver.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let address = self.driver.allocate(self.space, bytes)?;
        self.state.lock().used_bytes += bytes;
        Ok(address)
    }

    /// Caches an allocation of this pool, which work up to `marks` may still be using.
    pub fn give_back(&self, address: usize, bytes: usize, marks: Marks) {
        let mut state = self.state.lock();
        let class = state.classes.entry(bytes).or_default();
        class.draining.push_back((address, marks));
        state.used_bytes -= bytes;
        state.cached_bytes += bytes;
        if state.cached_bytes > self.max_idle_bytes {
            drop(state);
            self.tidy();
        }
    }

    /// Frees an allocation of this pool at once.
    ///
    /// # Safety
    /// Nothing uses it or will.
    pub unsafe fn free(&self, address: usize, bytes: usize) {
        self.state.lock().used_bytes -= bytes;
        // SAFETY: the caller vouches for it.
        let _ = unsafe { self.driver.free(self.space, address) };
    }

    /// Frees idle memory down to the cap. Waits for nothing.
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
        let state = self.state.lock();
        let draining = state.classes.values().flat_map(|class| &class.draining);
        draining.flat_map(|(_, marks)| marks).cloned().collect()
    }

    fn drain(&self, class: &mut Class, bytes: usize) {
        // Asking about a stream once is enough: its later marks cannot have passed either.
        let mut behind = Vec::new();
        class.draining.retain(|(address, marks)| {
            let passed = marks.iter().all(|mark| {
                let id = mark.timeline.id;
                let passed = !behind.contains(&id) && has_passed(mark);
                if !passed && !behind.contains(&id) {
                    behind.push(id);
                }
                passed
            });
            if passed {
                // SAFETY: it has no owner, and every stream that used it has finished with it.
                unsafe { self.driver.went_idle(*address, bytes) };
                class.idle.push(*address);
            }
            !passed
        });
    }

    /// Frees the largest idle allocations first.
    fn shrink_to(&self, limit_bytes: usize) {
        if CAPTURING.get() {
            return;
        }
        let mut surplus = Vec::new();
        {
            let State {
                classes,
                cached_bytes,
                ..
            } = &mut *self.state.lock();
            for (&bytes, class) in classes.iter_mut().rev() {
                self.drain(class, bytes);
                while *cached_bytes > limit_bytes
                    && let Some(address) = class.idle.pop()
                {
                    *cached_bytes -= bytes;
                    surplus.push(address);
                }
            }
            classes.retain(|_, class| class.idle.len() + class.draining.len() > 0);
        }
        for address in surplus {
            // SAFETY: idle memory has no owner and no pending use.
            let _ = unsafe { self.driver.free(self.space, address) };
        }
    }
}

/// A lost device runs nothing more. After any other failure the question stays open.
pub(super) fn has_passed(mark: &Mark) -> bool {
    matches!(mark.poll(), Ok(true) | Err(Error::DeviceLost { .. }))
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
