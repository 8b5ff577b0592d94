//! Packs a step's temporaries into one range of scratch, by when they are in use.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Recording;
use super::recording::LocalKind;
use crate::memory::{ALIGNMENT, Gaps};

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
        let (mut gaps, mut live) = (Gaps::default(), BinaryHeap::new());
        gaps.give_back(0, isize::MAX as usize);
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
