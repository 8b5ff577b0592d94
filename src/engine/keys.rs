//! The user's bucket keys, and the numbers that stand for them.

use std::collections::HashMap;
use std::hash::Hash;

use smallvec::SmallVec;

use super::cache::Cache;
use super::entry::BucketId;

/// Keys that are no longer needed. Their `Drop` is a user's, so it waits until the call ends.
pub(super) type UnusedKeys<K> = SmallVec<[K; 1]>;

pub(super) struct Keys<K> {
    ids: HashMap<K, BucketId, lru::DefaultHasher>,
    last_id: BucketId,
}

impl<K: Hash + Eq> Keys<K> {
    pub fn new() -> Self {
        Self {
            ids: HashMap::default(),
            last_id: 0,
        }
    }

    #[inline]
    pub fn find(&self, key: &K) -> Option<BucketId> {
        self.ids.get(key).copied()
    }

    /// The number of `key`, given now if it has none.
    pub fn add(&mut self, key: K, cache: &Cache, unused: &mut UnusedKeys<K>) -> BucketId {
        if let Some(id) = self.find(&key) {
            unused.push(key);
            return id;
        }
        // The keys of buckets that the cache has forgotten go in batches, at a constant cost each.
        let entries = cache.lock();
        if self.ids.len() > 2 * entries.known() {
            let forgotten = self.ids.extract_if(|_, id| entries.peek(*id).is_none());
            unused.extend(forgotten.map(|(key, _)| key));
        }
        drop(entries);
        self.last_id += 1;
        self.ids.insert(key, self.last_id);
        self.last_id
    }

    pub fn by_id(&self) -> HashMap<BucketId, &K> {
        self.ids.iter().map(|(key, id)| (*id, key)).collect()
    }
}
