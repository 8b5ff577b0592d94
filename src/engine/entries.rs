//! The buckets that have graphs, least recently used first out, and the histories of the others.

use std::sync::Arc;

use lru::LruCache;

use super::arena::Arena;
use super::entry::{BucketId, Entry};
use super::history::History;
use super::{BucketStats, Counters, EngineOptions, Stats};
use crate::graph::Graph;
use crate::memory::{Block, Ledger};

/// How many uncached buckets keep a history, unless the cache itself is larger.
const REMEMBERED: usize = 1024;

pub(super) struct Entries {
    /// `None` while the entry is lent to a call.
    cached: LruCache<BucketId, Option<Box<Entry>>>,
    uncached: LruCache<BucketId, Box<Entry>>,
    /// The totals of the buckets that are in neither.
    forgotten: Counters,
    pub arena: Arena,
    max_entries: usize,
    /// `max_bytes`, and the running total that is held to it.
    pub byte_limit: Option<(usize, Arc<Ledger>)>,
}

impl Entries {
    pub fn new(options: &EngineOptions, arena: Arena) -> Self {
        Self {
            cached: LruCache::unbounded(),
            uncached: LruCache::unbounded(),
            forgotten: Counters::default(),
            arena,
            max_entries: options.max_entries,
            byte_limit: options.max_bytes.map(|bytes| (bytes, Arc::default())),
        }
    }

    pub fn known(&self) -> usize {
        self.cached.len() + self.uncached.len()
    }

    pub fn peek(&self, id: BucketId) -> Option<&Entry> {
        let cached = self.cached.peek(&id).and_then(Option::as_deref);
        cached.or_else(|| self.uncached.peek(&id).map(Box::as_ref))
    }

    /// The cached entries, the least recently used first.
    pub fn oldest_first(&self) -> impl Iterator<Item = &Entry> {
        self.cached
            .iter()
            .rev()
            .filter_map(|(_, entry)| entry.as_deref())
    }

    fn all(&self) -> impl Iterator<Item = &Entry> {
        let cached = self.cached.iter().filter_map(|(_, entry)| entry.as_deref());
        cached.chain(self.uncached.iter().map(|(_, entry)| &**entry))
    }

    /// Takes a cached entry out, and leaves its place as it is.
    pub fn take_quietly(&mut self, id: BucketId) -> Option<Box<Entry>> {
        self.cached.peek_mut(&id)?.take()
    }

    /// Finds a cached entry, and makes it the most recent. Usually it already is.
    #[inline]
    pub fn hit(&mut self, id: BucketId) -> Option<(&mut Entry, &Arena)> {
        if *self.cached.peek_mru()?.0 != id && !self.promote(id) {
            return None;
        }
        Some((self.cached.iter_mut().next()?.1.as_mut()?, &self.arena))
    }

    #[inline(never)]
    fn promote(&mut self, id: BucketId) -> bool {
        self.cached.get_mut(&id).is_some()
    }

    /// Takes any bucket's entry out. If it is cached, its place becomes the most recent.
    pub fn take(&mut self, id: BucketId) -> Box<Entry> {
        let cached = self.cached.get_mut(&id).and_then(Option::take);
        let known = cached.or_else(|| self.uncached.pop(&id));
        known.unwrap_or_else(|| Entry::new(id))
    }

    /// Puts an entry back. It is cached if it has a graph.
    #[inline]
    pub fn put(&mut self, mut entry: Box<Entry>) {
        let (id, scratch_bytes) = (entry.id(), entry.scratch_bytes());
        let declared = std::mem::replace(&mut entry.declared_scratch_bytes, scratch_bytes);
        if declared != scratch_bytes {
            self.arena.change_need(declared, scratch_bytes);
        }
        if entry.graphs().next().is_none() {
            self.cached.pop(&id);
            self.remember(entry);
        } else if let Some(place) = self.cached.peek_mut(&id) {
            *place = Some(entry);
        } else {
            self.cached.put(id, Some(entry));
        }
    }

    fn remember(&mut self, entry: Box<Entry>) {
        self.uncached.put(entry.id(), entry);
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
    pub fn admits(&self, history: Option<&History>) -> bool {
        let Some(victim) = self.oldest_first().next() else {
            return true;
        };
        let history = history.filter(|history| history.last_used > 0);
        let wins = match history {
            Some(history) => victim.history.last_used < history.last_used,
            // Once histories are being lost, a stranger may be part of such a cycle too.
            None => self.uncached.len() < self.remembered(),
        };
        let size = history.unwrap_or(&victim.history).graph_size;
        let growth = size.own_bytes + size.scratch_bytes.saturating_sub(self.arena.bytes());
        wins || (self.cached.len() < self.max_entries && !self.is_over_bytes(growth))
    }

    fn is_over_bytes(&self, more_bytes: usize) -> bool {
        self.byte_limit
            .as_ref()
            .is_some_and(|(limit_bytes, ledger)| {
                let bytes = ledger.orphan_bytes() + self.arena.evictable_bytes();
                bytes.saturating_add(more_bytes) > *limit_bytes
            })
    }

    /// Evicts until the limits hold, but never the most recent entry.
    pub fn enforce_limits(&mut self) {
        while self.cached.len() > self.max_entries || self.is_over_bytes(0) {
            if self.cached.len() <= self.max_entries && self.arena.release_if_oversized() {
                continue;
            }
            let oldest = self.oldest_first().next().map(Entry::id);
            match oldest {
                Some(id) if self.cached.len() > 1 => self.evict(id),
                _ => return,
            }
        }
    }

    pub fn evict(&mut self, id: BucketId) {
        if let Some(mut entry) = self.take_quietly(id) {
            tracing::debug!(bucket = id, "evicted");
            entry.history.stats.counters.evictions += 1;
            entry.drop_graphs();
            self.put(entry);
        }
    }

    /// Drops a bucket's graphs and verdicts. Says whether it could be replayed.
    pub fn invalidate(&mut self, id: BucketId) -> bool {
        if let Some(entry) = self.uncached.peek_mut(&id) {
            entry.history.forget_verdicts();
        }
        let Some(mut entry) = self.take_quietly(id) else {
            return false;
        };
        tracing::debug!(bucket = id, "invalidated");
        let was_replayable = entry.latest.is_some();
        entry.history.forget_verdicts();
        entry.drop_graphs();
        self.put(entry);
        self.arena.release_if_unused();
        was_replayable
    }

    pub fn invalidate_all(&mut self) {
        (self.uncached.iter_mut()).for_each(|(_, entry)| entry.history.forget_verdicts());
        for id in self.oldest_first().map(Entry::id).collect::<Vec<_>>() {
            self.invalidate(id);
        }
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.forgotten.clone();
        self.all()
            .for_each(|entry| counters.add(&entry.history.stats.counters));
        counters
    }

    pub fn stats(&self) -> Stats {
        let blocks = Vec::from_iter(blocks_of(self.oldest_first().flat_map(Entry::graphs)));
        let bytes = |is_counted: fn(&Block) -> bool| -> usize {
            let counted = blocks.iter().filter(|block| is_counted(block));
            counted.map(|block| block.bytes).sum()
        };
        Stats {
            counters: self.counters(),
            entries: self.cached.len(),
            evictable_bytes: bytes(Block::is_orphan) + self.arena.evictable_bytes(),
            scratch_bytes: bytes(Block::is_shared_page) + self.arena.bytes(),
        }
    }

    /// The cached buckets, most recent first, and then the others.
    pub fn stats_by_bucket(&self) -> Vec<BucketStats> {
        let describe = |entry: &Entry| {
            let arena = Some(entry.scratch_bytes()).filter(|bytes| *bytes > 0);
            let blocks =
                blocks_of(entry.graphs()).chain(arena.and_then(|it| self.arena.fitting(it)));
            BucketStats {
                launches: entry.graphs().next().map_or(0, |it| it.step().ops().len()),
                pinned_bytes: blocks.map(|block| block.bytes).sum(),
                ..entry.history.stats.clone()
            }
        };
        self.all().map(describe).collect()
    }
}

fn blocks_of<'a>(graphs: impl Iterator<Item = &'a Graph>) -> impl Iterator<Item = &'a Arc<Block>> {
    Block::distinct(graphs.flat_map(|graph| graph.step().blocks()))
}
