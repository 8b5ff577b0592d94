//! The scratch memory that all the graphs of an engine share. They run on one stream, so no two
//! use it at once. It cannot move: it grows by a new block, to which the graphs are then patched.

use std::sync::{Arc, Weak};

use super::Graph;
use crate::memory::{Block, Span};
use crate::stream::LocalKind;
use crate::{Result, Stream};

#[derive(Default)]
pub(crate) struct Arena {
    /// Only graphs keep it, so it goes with the last of them.
    current: Weak<Block>,
    reserved: Option<Span>,
}

impl Arena {
    /// An arena of at least `bytes` that stays for the engine's life.
    pub fn reserved(stream: &Stream, bytes: usize) -> Result<Self> {
        let mut arena = Self::default();
        if bytes > 0 {
            let block = arena.replace(stream, bytes)?;
            arena.reserved = Some(Span::of(block, bytes));
        }
        Ok(arena)
    }

    pub fn bytes(&self) -> usize {
        self.current.upgrade().map_or(0, |block| block.bytes)
    }

    /// The present block, if it holds `bytes` and takes no more than `budget_bytes` of the limit.
    pub fn fitting(&self, bytes: usize, budget_bytes: usize) -> Option<Arc<Block>> {
        let affordable = |block: &Block| block.bytes <= budget_bytes || !block.is_orphan();
        let reserved = self.reserved.as_ref().and_then(|span| span.handle.block());
        (self.current.upgrade().into_iter().chain(reserved.cloned()))
            .find(|block| bytes <= block.bytes && affordable(block))
    }

    /// Starts a new block.
    pub fn replace(&mut self, stream: &Stream, bytes: usize) -> Result<Arc<Block>> {
        let block = stream.block(bytes)?;
        block.label.get_or_init(|| "scratch".into());
        self.current = Arc::downgrade(&block);
        Ok(block)
    }
}

impl Graph {
    /// Moves the temporaries to `block`, if they fit.
    pub fn move_scratch(&mut self, block: &Arc<Block>) {
        if self.scratch_bytes > block.bytes {
            return;
        }
        let recording = &mut self.recording;
        let mut moved = Vec::new();
        for (index, home) in recording.homes.iter_mut().enumerate() {
            if matches!(recording.locals[index].kind, LocalKind::Scratch) {
                home.block = block.clone();
                moved.push(index);
            }
        }
        let users = self.users_of(&moved);
        self.mark_dirty(&users);
    }
}
