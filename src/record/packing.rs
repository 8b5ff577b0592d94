//! Packs a step's temporaries into one range of scratch, by when they are in use.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use super::Recording;
use super::recording::LocalKind;
use crate::memory::ALIGNMENT;

pub(crate) struct Packing {
    /// For each local. Zero for those that are not temporaries.
    pub(super) offsets: Vec<usize>,
    /// Zero if there are no temporaries. `usize::MAX` if no device could hold them.
    pub bytes: usize,
}

impl Recording {
    /// Two temporaries share bytes only if no operation lies between the uses of both.
    pub fn pack(&self) -> Packing {
        let temporaries = (self.locals.iter().enumerate())
            .filter(|(_, local)| matches!(local.kind, LocalKind::Temporary));
        let mut by_first_use: Vec<_> = temporaries
            .filter_map(|(index, local)| Some((local.uses?, index)))
            .collect();
        by_first_use.sort_unstable();

        let (mut offsets, mut bytes) = (vec![0; self.locals.len()], 0);
        let (mut gaps, mut live) = (Gaps::new(), BinaryHeap::new());
        for ((first, last), index) in by_first_use {
            while let Some(&Reverse((last_use, start, len))) = live.peek()
                && last_use < first
            {
                gaps.give_back(start, len);
                live.pop();
            }
            let len = self.locals[index]
                .bytes
                .max(1)
                .checked_next_multiple_of(ALIGNMENT);
            let Some((len, start)) = len.and_then(|len| Some((len, gaps.take(len)?))) else {
                return Packing {
                    offsets,
                    bytes: usize::MAX,
                };
            };
            (offsets[index], bytes) = (start, bytes.max(start + len));
            live.push(Reverse((last, start, len)));
        }
        Packing { offsets, bytes }
    }
}

/// The free ranges of an address space. Both operations take logarithmic time.
#[derive(Default)]
struct Gaps {
    len_by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl Gaps {
    fn new() -> Self {
        let mut gaps = Self::default();
        gaps.insert(0, isize::MAX as usize);
        gaps
    }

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
    fn take(&mut self, len: usize) -> Option<usize> {
        let (gap_len, start) = *self.by_len.range((len, 0)..).next()?;
        self.remove(start);
        if gap_len > len {
            self.insert(start + len, gap_len - len);
        }
        Some(start)
    }

    fn give_back(&mut self, mut start: usize, mut len: usize) {
        len += self.remove(start + len);
        if let Some((&before, &before_len)) = self.len_by_start.range(..start).next_back()
            && before + before_len == start
        {
            (start, len) = (before, len + self.remove(before));
        }
        self.insert(start, len);
    }
}
