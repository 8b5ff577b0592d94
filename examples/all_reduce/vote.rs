//! Agreement between ranks, on the host. Across processes, use your control channel for this.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

pub struct Vote {
    ranks: usize,
    barrier: Barrier,
    /// Over all votes so far.
    objections: AtomicUsize,
}

impl Vote {
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            barrier: Barrier::new(ranks),
            objections: AtomicUsize::new(0),
        }
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Waits for every rank.
    pub fn meet(&self) {
        self.barrier.wait();
    }

    /// Waits for every rank, and tells each whether all said yes.
    pub fn unanimous(&self, yes: bool) -> bool {
        let before = self.objections.load(SeqCst);
        self.meet();
        self.objections.fetch_add(usize::from(!yes), SeqCst);
        self.meet();
        self.objections.load(SeqCst) == before
    }
}
