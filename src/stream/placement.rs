//! Gives memory to the buffers that a step made. Temporaries are packed by lifetime into one block
//! of scratch; the others each get their own.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use range_alloc::RangeAllocator;

use super::{Home, LocalKind, Recording, Stream};
use crate::Result;
use crate::memory::{ALIGNMENT, Block};

/// The offsets of a recording's temporaries.
pub(crate) struct Packing {
    offsets: Vec<usize>,
    /// `None` if there are no temporaries.
    pub bytes: Option<usize>,
}

impl Recording {
    /// Two temporaries share bytes only if no operation lies within both lifetimes.
    pub fn pack(&self) -> Packing {
        let mut packing = Packing {
            offsets: vec![0; self.locals.len()],
            bytes: None,
        };
        let mut births = Vec::new();
        for (index, local) in self.locals.iter().enumerate() {
            if matches!(local.kind, LocalKind::Scratch) {
                packing.bytes = Some(0);
                births.extend(local.lifetime.map(|lifetime| (lifetime, index)));
            }
        }
        births.sort_unstable();

        let mut space = RangeAllocator::new(0..isize::MAX as usize);
        let mut live = BinaryHeap::new();
        for ((first, last), index) in births {
            while let Some(&Reverse((death, start, end))) = live.peek()
                && death < first
            {
                space.free_range(start..end);
                live.pop();
            }
            let bytes = self.locals[index].bytes.max(1);
            let rounded = bytes.checked_next_multiple_of(ALIGNMENT);
            let Some(range) = rounded.and_then(|bytes| space.allocate_range(bytes).ok()) else {
                // No device has this much, so the allocation that follows reports it.
                packing.bytes = Some(usize::MAX);
                break;
            };
            packing.offsets[index] = range.start;
            packing.bytes = packing.bytes.max(Some(range.end));
            live.push(Reverse((last, range.start, range.end)));
        }
        packing
    }

    /// Finds a home for every local. `scratch` is present and large enough if `packing` needs it.
    pub fn place(
        &mut self,
        stream: &Stream,
        packing: &Packing,
        scratch: Option<&Arc<Block>>,
    ) -> Result<()> {
        let homes = self
            .locals
            .iter()
            .zip(&packing.offsets)
            .map(|(local, &offset)| {
                let block = match (&local.kind, scratch) {
                    (LocalKind::Scratch, Some(scratch)) => scratch.clone(),
                    (LocalKind::Fixed(block), _) => block.clone(),
                    (kind, _) => {
                        let block = stream.block(local.bytes)?;
                        if let LocalKind::Upload(bytes) = kind {
                            stream.upload(&block, bytes)?;
                        }
                        block
                    }
                };
                Ok(Home { block, offset })
            });
        self.homes = homes.collect::<Result<_>>()?;
        Ok(())
    }

    /// Points the buffers that outlive the step at `homes`.
    pub fn hand_out(locals: &mut [super::Local], homes: &[Home]) {
        for (local, home) in locals.iter_mut().zip(homes) {
            if let LocalKind::Output(handle) = &mut local.kind
                && let Some(handle) = handle.take()
            {
                home.block.renew_lease();
                handle.place(home.block.clone());
            }
        }
    }

    /// Says that the buffers which outlive the step have their first contents once `stream` has
    /// done what it holds now.
    pub fn publish_outputs(&self, stream: &Stream) {
        for (local, home) in self.locals.iter().zip(&self.homes) {
            if matches!(local.kind, LocalKind::Output(_) | LocalKind::Fixed(_)) {
                home.block.users.ready_after(stream.timeline());
            }
        }
    }

    /// Runs a sealed recording eagerly, with scratch of its own, and leaves it empty.
    pub fn issue_once(&mut self, stream: &Stream) -> Result<()> {
        let packing = self.pack();
        let scratch = packing.bytes.map(|bytes| stream.block(bytes)).transpose()?;
        self.place(stream, &packing, scratch.as_ref())?;
        Self::hand_out(&mut self.locals, &self.homes);
        let outcome = self.issue(stream, None);
        self.publish_outputs(stream);
        stream.retire(self.take_foreign());
        self.clear();
        outcome
    }
}
