//! The free ranges of an address space.

use std::collections::{BTreeMap, BTreeSet};

/// There are none at first. Both operations take logarithmic time.
#[derive(Default)]
pub(crate) struct Gaps {
    len_by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl Gaps {
    fn insert(&mut self, start: usize, len: usize) {
        self.len_by_start.insert(start, len);
        self.by_len.insert((len, start));
    }

    /// Returns the length of the gap at `start`, or 0 if there is none.
    fn remove(&mut self, start: usize) -> usize {
        let len = self.len_by_start.remove(&start).unwrap_or(0);
        self.by_len.remove(&(len, start));
        len
    }

    /// Takes the start of the smallest gap that holds `len`.
    pub fn take(&mut self, len: usize) -> Option<usize> {
        let (gap_len, start) = *self.by_len.range((len, 0)..).next()?;
        self.remove(start);
        if gap_len > len {
            self.insert(start + len, gap_len - len);
        }
        Some(start)
    }

    pub fn give_back(&mut self, mut start: usize, mut len: usize) {
        len += self.remove(start + len);
        if let Some((&before, &before_len)) = self.len_by_start.range(..start).next_back()
            && before + before_len == start
        {
            (start, len) = (before, len + self.remove(before));
        }
        self.insert(start, len);
    }
}
