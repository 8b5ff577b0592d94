//! The engine's locks, and the order in which a thread may wait for them.

use std::ops::{Deref, DerefMut};

use super::Section;

/// Every kind of lock. A thread waits only for a lock that comes later in this list than all that
/// it holds, so threads cannot deadlock. Debug builds check it.
///
/// Users' steps and breaks run under `Engine`. A foreign call or a framework's step that is being
/// captured also runs under `Events` and `CaptureGate`, so it is refused whatever needs a lock up to
/// those. The locks inside a back end or a communicator come last of all: none is held when its
/// call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    /// An engine, for the length of a call.
    Engine,
    /// An engine's graphs. An allocation that fails takes it, so nothing is allocated under it.
    Cache,
    /// The host's access to one pinned buffer.
    PinnedBuffer,
    /// A device's own kernels, while they compile.
    Builtins,
    /// A stream, while something goes to the driver.
    Queue,
    /// A stream's events.
    Events,
    /// HIP's exclusion of captures from polls on any other thread.
    CaptureGate,
    /// The values that a parameter accepts.
    ParamRange,
    /// A stream's list of changed parameter pages, and of open forks.
    ParamTable,
    /// The host's copy of one page of parameters.
    ParamPage,
    /// The value of a patched parameter.
    PatchedValue,
    /// The kernels or the global variables that a module has handed out.
    Module,
    /// The blocks that frameworks hold by address.
    Loans,
    /// The pages that an engine's graphs share.
    SharedPages,
    /// The page behind some addresses.
    Mapping,
    /// A caching pool.
    Pool,
    /// The resources that wait for the device to finish with them.
    Retired,
    /// The streams that have used one resource.
    Users,
    /// The buffers and graphs that share one block.
    Sharing,
    /// The engines that a device can ask for memory.
    Reclaimers,
    /// The tasks that await a device.
    Waiters,
}

/// Stands for a lock that this thread holds. It is a [`Section`].
pub(crate) struct Held {
    #[cfg(debug_assertions)]
    rank: Rank,
    _section: Section,
}

#[cfg(debug_assertions)]
thread_local! {
    /// How many locks of each rank this thread holds.
    static HELD: [std::cell::Cell<u8>; Rank::Waiters as usize + 1] =
        const { [const { std::cell::Cell::new(0) }; Rank::Waiters as usize + 1] };
}

impl Held {
    /// Call this before waiting for a lock of `rank`, and drop the result after its guard.
    #[inline]
    #[track_caller]
    pub fn in_order(rank: Rank) -> Self {
        #[cfg(debug_assertions)]
        {
            let last = HELD.with(|held| held.iter().rposition(|count| count.get() > 0));
            assert!(
                last < Some(rank as usize),
                "lock order: waiting for {rank:?} while holding the lock of rank {last:?}"
            );
        }
        Self::in_any_order(rank)
    }

    #[inline]
    #[cfg_attr(not(debug_assertions), expect(unused_variables))]
    fn in_any_order(rank: Rank) -> Self {
        #[cfg(debug_assertions)]
        HELD.with(|held| held[rank as usize].update(|count| count + 1));
        Self {
            #[cfg(debug_assertions)]
            rank,
            _section: Section::enter(),
        }
    }
}

#[cfg(debug_assertions)]
impl Drop for Held {
    fn drop(&mut self) {
        HELD.with(|held| held[self.rank as usize].update(|count| count - 1));
    }
}

/// A mutex with a place in the order.
pub(crate) struct Mutex<T> {
    rank: Rank,
    inner: parking_lot::Mutex<T>,
}

pub(crate) struct Guard<'a, T> {
    inner: parking_lot::MutexGuard<'a, T>,
    _held: Held,
}

impl<T> Mutex<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        let inner = parking_lot::Mutex::new(value);
        Self { rank, inner }
    }

    #[inline]
    #[track_caller]
    pub fn lock(&self) -> Guard<'_, T> {
        let _held = Held::in_order(self.rank);
        let inner = self.inner.lock();
        Guard { inner, _held }
    }

    /// Never waits, so it is exempt from the order.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let inner = self.inner.try_lock()?;
        let _held = Held::in_any_order(self.rank);
        Some(Guard { inner, _held })
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut()
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "lock order")]
    fn waiting_for_an_earlier_lock_is_caught() {
        let (queue, pool) = (Mutex::new(Rank::Queue, ()), Mutex::new(Rank::Pool, ()));
        let _pool = pool.lock();
        drop(queue.lock());
    }

    #[test]
    fn a_later_lock_may_be_awaited_and_an_earlier_one_tried() {
        let (queue, pool) = (Mutex::new(Rank::Queue, ()), Mutex::new(Rank::Pool, ()));
        drop((queue.lock(), pool.lock()));
        let _pool = pool.lock();
        assert!(queue.try_lock().is_some());
    }
}
