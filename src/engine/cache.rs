//! The graphs by bucket, least recently used first out, and the histories of those that are gone.

use std::hash::Hash;

use lru::LruCache;
use smallvec::SmallVec;

use super::history::History;
use super::{Counters, EngineOptions};
use crate::graph::Graph;

/// How many uncached buckets keep a history, unless the cache itself is larger.
const REMEMBERED: usize = 1024;

pub(super) struct Slot {
    /// The latest first. There is a second when a loop alternates between two sets of buffers.
    pub graphs: SmallVec<[Graph; 1]>,
    pub history: History,
}

pub(super) struct Cache<K> {
    pub cached: LruCache<K, Slot>,
    uncached: LruCache<K, Slot>,
    forgotten: Counters,
    buckets_seen: u64,
    max_entries: usize,
    pub max_bytes: Option<usize>,
}

impl<K: Hash + Eq> Cache<K> {
    pub fn new(options: &EngineOptions) -> Self {
        Self {
            cached: LruCache::unbounded(),
            uncached: LruCache::unbounded(),
            forgotten: Counters::default(),
            buckets_seen: 0,
            max_entries: options.max_entries,
            max_bytes: options.max_bytes,
        }
    }

    pub fn peek(&self, bucket: &K) -> Option<&Slot> {
        (self.cached.peek(bucket)).or_else(|| self.uncached.peek(bucket))
    }

    /// Finds a cached bucket, and makes it the most recent. Usually it already is.
    #[inline]
    pub fn hit(&mut self, bucket: &K) -> Option<&mut Slot> {
        if (self.cached.peek_mru()).is_some_and(|(latest, _)| latest == bucket) {
            return self.cached.iter_mut().next().map(|(_, slot)| slot);
        }
        self.promote(bucket)
    }

    #[cold]
    #[inline(never)]
    fn promote(&mut self, bucket: &K) -> Option<&mut Slot> {
        self.cached.get_mut(bucket)
    }

    pub fn slots(&self) -> impl Iterator<Item = (&K, &Slot)> {
        self.cached.iter().chain(&self.uncached)
    }

    /// Removes a bucket's slot, to be put back after its step.
    pub fn take(&mut self, bucket: &K) -> Slot {
        let known = (self.cached.pop(bucket)).or_else(|| self.uncached.pop(bucket));
        known.unwrap_or_else(|| {
            self.buckets_seen += 1;
            Slot {
                graphs: SmallVec::new(),
                history: History::new(self.buckets_seen),
            }
        })
    }

    pub fn put(&mut self, bucket: K, slot: Slot) {
        if !slot.graphs.is_empty() {
            self.cached.put(bucket, slot);
            return;
        }
        self.uncached.put(bucket, slot);
        if self.uncached.len() > self.remembered()
            && let Some((_, oldest)) = self.uncached.pop_lru()
        {
            self.forgotten.add(&oldest.history.stats.counters);
        }
    }

    fn remembered(&self) -> usize {
        REMEMBERED.max(self.max_entries)
    }

    /// Whether `run` should make a graph for an uncached bucket.
    ///
    /// Plain LRU misses on every step of a cycle that is longer than the cache. So a bucket that
    /// returns displaces only a graph that has been idle since that bucket's last step.
    pub fn admits(&self, history: Option<&History>, scratch_bytes: usize) -> bool {
        let Some((_, victim)) = self.cached.peek_lru() else {
            return true;
        };
        let wins = match history.filter(|history| history.last_used > 0) {
            Some(history) => victim.history.last_used < history.last_used,
            // Once histories are being lost, a stranger may be part of such a cycle too.
            None => self.uncached.len() < self.remembered(),
        };
        let has_room = || {
            let (own, scratch) = history.map_or(victim.history.bytes, |history| history.bytes);
            let growth = own + scratch.saturating_sub(scratch_bytes);
            let fits = |limit| self.evictable_bytes(&[]) + growth <= limit;
            self.cached.len() < self.max_entries && self.max_bytes.is_none_or(fits)
        };
        wins || has_room()
    }

    /// Evicts until the limits allow for one more entry, which holds `graphs`.
    pub fn make_room(&mut self, graphs: &[Graph]) {
        while self.cached.len() >= self.max_entries
            || self
                .max_bytes
                .is_some_and(|limit| self.evictable_bytes(graphs) > limit)
        {
            let Some((bucket, mut slot)) = self.cached.pop_lru() else {
                return;
            };
            tracing::debug!(bucket = slot.history.stats.id, "evicted");
            slot.graphs.clear();
            slot.history.stats.counters.evictions += 1;
            self.put(bucket, slot);
        }
    }

    /// What evicting everything, and dropping `more`, would free.
    pub fn evictable_bytes(&self, more: &[Graph]) -> usize {
        let cached = self.cached.iter().flat_map(|(_, slot)| &slot.graphs);
        Graph::evictable_bytes(cached.chain(more))
    }

    /// Drops a bucket's graphs and verdicts. Says whether it was cached.
    pub fn invalidate(&mut self, bucket: &K) -> bool {
        if let Some(slot) = self.uncached.peek_mut(bucket) {
            slot.history.pardon();
        }
        let entry = self.cached.pop_entry(bucket);
        entry.map(|entry| self.discard(entry)).is_some()
    }

    pub fn invalidate_all(&mut self) {
        (self.uncached.iter_mut()).for_each(|(_, slot)| slot.history.pardon());
        while let Some(entry) = self.cached.pop_lru() {
            self.discard(entry);
        }
    }

    fn discard(&mut self, (bucket, mut slot): (K, Slot)) {
        tracing::debug!(bucket = slot.history.stats.id, "invalidated");
        slot.graphs.clear();
        slot.history.pardon();
        self.put(bucket, slot);
    }

    pub fn totals(&self) -> Counters {
        let mut totals = self.forgotten.clone();
        (self.slots()).for_each(|(_, slot)| totals.add(&slot.history.stats.counters));
        totals
    }
}
