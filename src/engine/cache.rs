//! An engine's entries and arena, shared with its device so that an allocation which fails can take
//! memory back from them.
//!
//! The lock is never held over an allocation or a user's code. A call borrows the entry that it
//! works on, and nothing can evict that one meanwhile.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::EngineOptions;
use super::arena::Arena;
use super::entries::Entries;
use super::entry::{BucketId, Entry};
use crate::Result;
use crate::graph::Graph;
use crate::memory::{Block, Reclaim, Urgency};
use crate::queue::Queue;
use crate::record::Purpose;
use crate::sync::{Guard, Mutex, Rank};

thread_local! {
    /// The cache of the engine whose `run` this thread is in. It is only ever compared.
    static RUNNING: std::cell::Cell<*const Cache> = const { std::cell::Cell::new(std::ptr::null()) };
}

pub(super) struct Cache {
    entries: Mutex<Entries>,
    pub frozen: AtomicBool,
    /// How many times it has evicted because the device was full.
    pub shortages: AtomicU64,
    /// Whether the arena has been replaced since the graphs last followed it.
    pub arena_moved: AtomicBool,
}

impl Cache {
    pub fn new(queue: &Queue, options: &EngineOptions) -> Result<Arc<Self>> {
        let reserved =
            (options.scratch_bytes > 0).then(|| new_scratch(queue, options.scratch_bytes));
        let entries = Entries::new(options, Arena::new(reserved.transpose()?));
        let cache = Arc::new(Self {
            entries: Mutex::new(Rank::Cache, entries),
            frozen: false.into(),
            shortages: 0.into(),
            arena_moved: false.into(),
        });
        queue.context().add_reclaimer(Arc::downgrade(&cache) as _);
        Ok(cache)
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, Entries> {
        self.entries.lock()
    }

    #[inline]
    pub fn is_frozen(&self) -> bool {
        self.frozen.load(SeqCst)
    }

    /// Lends out the entry that `take` removes.
    #[inline]
    pub fn lend(&self, take: impl FnOnce(&mut Entries) -> Option<Box<Entry>>) -> Option<Lent<'_>> {
        let entry = take(&mut self.lock())?;
        Some(Lent {
            cache: self,
            entry: Some(entry),
            has_new_graph: false,
        })
    }

    /// Lends out a bucket's entry, which is made if there is none.
    pub fn entry(&self, id: BucketId) -> Lent<'_> {
        let lent = self.lend(|entries| Some(entries.take(id)));
        lent.expect("`take` always has an entry")
    }

    /// The arena for a graph with `bytes` of temporaries. If it has to grow, the old block goes first.
    #[inline]
    pub fn scratch(&self, queue: &Queue, bytes: usize) -> Result<Option<Arc<Block>>> {
        if bytes == 0 {
            return Ok(None);
        }
        let mut entries = self.lock();
        if let Some(block) = entries.arena.fitting(bytes) {
            return Ok(Some(block.clone()));
        }
        // A size that the device could never hold must not cost the other graphs their arena.
        if bytes <= queue.driver().memory()?.1 {
            entries.arena.release();
            self.arena_moved.store(true, SeqCst);
        }
        drop(entries);
        let block = new_scratch(queue, bytes)?;
        self.lock().arena.set_grown(block.clone());
        Ok(Some(block))
    }

    /// While the result lives, an allocation on this thread may take all that the cache has.
    pub fn enter_run(&self) -> InRun {
        RUNNING.set(self);
        InRun
    }
}

fn new_scratch(queue: &Queue, bytes: usize) -> Result<Arc<Block>> {
    let block = queue.allocate(bytes)?;
    block.label.get_or_init(|| "scratch".into());
    Ok(block)
}

pub(super) struct InRun;

impl Drop for InRun {
    fn drop(&mut self) {
        RUNNING.set(std::ptr::null());
    }
}

impl Reclaim for Cache {
    /// Any allocation may evict the graphs that `run` made, unless the engine is frozen. One in this
    /// engine's own `run` may do so even then, and may also take the arena. It evicts captured
    /// graphs last, and not if the engine is frozen.
    fn give_up(&self, urgency: Urgency, count: usize) -> bool {
        let (is_own_run, is_frozen) = (std::ptr::eq(RUNNING.get(), self), self.is_frozen());
        let may_evict = match urgency {
            Urgency::Replaceable => is_own_run || !is_frozen,
            Urgency::LastResort => is_own_run && !is_frozen,
        };
        if !may_evict {
            return false;
        }
        let mut entries = self.lock();
        if entries.arena.release_if_oversized() || (is_own_run && entries.arena.release()) {
            return true;
        }
        let is_victim = |entry: &&Entry| match urgency {
            Urgency::Replaceable => entry.graphs().all(|it| it.step().origin == Purpose::Run),
            Urgency::LastResort => entry.graphs().any(Graph::may_own_memory),
        };
        let victims = entries.oldest_first().filter(is_victim).take(count);
        let victims: Vec<BucketId> = victims.map(Entry::id).collect();
        victims.iter().for_each(|id| entries.evict(*id));
        entries.arena.release_if_oversized();
        self.shortages.fetch_add(victims.len() as u64, SeqCst);
        !victims.is_empty()
    }
}

/// An entry that is out of the cache. Dropping this puts it back, even after a panic.
pub(super) struct Lent<'a> {
    cache: &'a Cache,
    entry: Option<Box<Entry>>,
    /// If set, the limits are enforced when it goes back.
    pub has_new_graph: bool,
}

impl Deref for Lent<'_> {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        self.entry.as_ref().expect("only `drop` takes the entry")
    }
}

impl DerefMut for Lent<'_> {
    fn deref_mut(&mut self) -> &mut Entry {
        self.entry.as_mut().expect("only `drop` takes the entry")
    }
}

impl Drop for Lent<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut entries = self.cache.lock();
        entries.put(self.entry.take().expect("only `drop` takes the entry"));
        if self.has_new_graph {
            let arena_bytes = entries.arena.bytes();
            entries.enforce_limits();
            (self.cache.arena_moved).fetch_or(entries.arena.bytes() != arena_bytes, SeqCst);
        }
        entries.arena.release_if_unused();
    }
}
