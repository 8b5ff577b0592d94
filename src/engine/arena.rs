//! The scratch memory that all the graphs of an engine share. They run on one stream, so no two use
//! it at once.
//!
//! No graph owns it, and it holds nothing between steps. So it can be released at any time, and is
//! released before it grows. A graph that finds it at another address is patched.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::memory::{Block, size_class};

#[derive(Default)]
pub(super) struct Arena {
    /// Stays for the engine's life, and serves every graph that fits in it.
    reserved: Option<Arc<Block>>,
    /// Serves the others.
    grown: Option<Arc<Block>>,
    /// For each size that the reserved block cannot serve, how many buckets need it.
    needs: BTreeMap<usize, usize>,
}

impl Arena {
    pub fn new(reserved: Option<Arc<Block>>) -> Self {
        Self {
            reserved,
            ..Self::default()
        }
    }

    pub fn bytes(&self) -> usize {
        let blocks = self.reserved.iter().chain(&self.grown);
        blocks.map(|block| block.bytes).max().unwrap_or(0)
    }

    /// A block that holds `bytes`, if there is one now.
    #[inline]
    pub fn fitting(&self, bytes: usize) -> Option<&Arc<Block>> {
        (self.reserved.iter().chain(&self.grown)).find(|block| bytes <= block.bytes)
    }

    /// What a graph with `bytes` of temporaries needs beyond the reserved block.
    pub fn cost_of(&self, bytes: usize) -> usize {
        match bytes <= self.reserved.as_ref().map_or(0, |block| block.bytes) {
            true => 0,
            false => size_class(bytes),
        }
    }

    /// What counts towards the byte limit: the grown block, or the one that will be made.
    pub fn evictable_bytes(&self) -> usize {
        let grown_bytes = self.grown.as_ref().map_or(0, |block| block.bytes);
        grown_bytes.max(self.largest_need())
    }

    pub fn largest_need(&self) -> usize {
        self.needs.last_key_value().map_or(0, |(bytes, _)| *bytes)
    }

    /// Notes that a bucket's temporaries have gone from one size to another.
    pub fn change_need(&mut self, from_bytes: usize, to_bytes: usize) {
        let (from, to) = (self.cost_of(from_bytes), self.cost_of(to_bytes));
        if to > 0 {
            *self.needs.entry(to).or_default() += 1;
        }
        if let Some(count) = self.needs.get_mut(&from) {
            *count -= 1;
            if *count == 0 {
                self.needs.remove(&from);
            }
        }
    }

    pub fn set_grown(&mut self, block: Arc<Block>) {
        self.grown = Some(block);
    }

    /// Releases the grown block unless a step is using it, and says whether it did.
    pub fn release(&mut self) -> bool {
        (self.grown.take_if(|block| Arc::strong_count(block) == 1)).is_some()
    }

    /// As `release`, if the block is larger than any graph needs.
    pub fn release_if_oversized(&mut self) -> bool {
        self.evictable_bytes() > self.largest_need() && self.release()
    }

    /// The block goes with the last graph that needs one.
    pub fn release_if_unused(&mut self) {
        if self.needs.is_empty() {
            self.grown = None;
        }
    }
}
