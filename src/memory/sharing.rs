//! Who shares a block: the user's buffers, and the graphs that name it.
//!
//! A block with no buffer left is an *orphan*: only graphs keep it. If it was an output of `run`,
//! a later `run` may hand it out again with new contents. Each such period is a [`Lease`], and a
//! [`Hold`] keeps a lease from ending while a step that names the block is being queued.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use smallvec::SmallVec;

use super::Block;
use crate::sync::{Mutex, Rank};

/// Orders the making of a step's buffers against the dropping of others.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct Moment(u64);

impl Moment {
    pub fn now() -> Self {
        static CLOCK: AtomicU64 = AtomicU64::new(1);
        Self(CLOCK.fetch_add(1, SeqCst))
    }
}

pub(super) struct Sharing {
    /// The number of the present lease; 0 if the block is no step's output. Changed under the lock.
    lease: AtomicU64,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    /// Families of buffers: one allocation with its clones and views.
    handles: usize,
    holds: usize,
    orphaned_at: Moment,
    /// The ledgers that count the block, each with its number of charges.
    ledgers: SmallVec<[(Arc<Ledger>, usize); 1]>,
}

impl Default for Sharing {
    fn default() -> Self {
        Self {
            lease: 0.into(),
            counts: Mutex::new(Rank::Sharing, Counts::default()),
        }
    }
}

impl Block {
    pub(super) fn add_handle(&self) {
        let mut counts = self.sharing.counts.lock();
        counts.handles += 1;
        if counts.handles == 1 {
            (counts.ledgers.iter()).for_each(|(ledger, _)| ledger.subtract(self.bytes));
        }
    }

    pub(super) fn remove_handle(&self) {
        let mut counts = self.sharing.counts.lock();
        counts.handles -= 1;
        if counts.handles == 0 {
            counts.orphaned_at = Moment::now();
            (counts.ledgers.iter()).for_each(|(ledger, _)| ledger.add(self.bytes));
        }
    }

    pub fn is_orphan(&self) -> bool {
        self.sharing.counts.lock().handles == 0
    }

    pub fn was_orphan_at(&self, moment: Moment) -> bool {
        let counts = self.sharing.counts.lock();
        counts.handles == 0 && counts.orphaned_at < moment
    }

    /// Whether some step has handed the block out as its output.
    #[inline]
    pub fn is_leased(&self) -> bool {
        self.sharing.lease.load(SeqCst) > 0
    }

    /// Whether [`start_lease`](Self::start_lease) would succeed now.
    pub fn can_be_leased(&self) -> bool {
        let counts = self.sharing.counts.lock();
        counts.handles + counts.holds == 0
    }

    /// Claims the block for new contents, unless a buffer or a hold needs the present ones.
    pub fn start_lease(&self) -> bool {
        let counts = self.sharing.counts.lock();
        let is_free = counts.handles + counts.holds == 0;
        self.sharing.lease.fetch_add(is_free.into(), SeqCst);
        is_free
    }

    /// Holds the present lease. The caller has a buffer, so that lease cannot be ending.
    pub fn hold(self: &Arc<Self>) -> Hold {
        self.sharing.counts.lock().holds += 1;
        Hold(Lease {
            block: self.clone(),
            number: self.sharing.lease.load(SeqCst),
        })
    }
}

/// A block, as the output of one particular step.
#[derive(Clone)]
pub(crate) struct Lease {
    pub block: Arc<Block>,
    number: u64,
}

impl Lease {
    /// `None` if the block has been handed out again.
    pub fn hold(&self) -> Option<Hold> {
        let hold = self.block.hold();
        (hold.0.number == self.number).then_some(hold)
    }
}

/// Keeps a lease from ending.
pub(crate) struct Hold(Lease);

impl Hold {
    pub fn lease(&self) -> &Lease {
        &self.0
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.block.sharing.counts.lock().holds -= 1;
    }
}

/// A running total of the orphans among the blocks that are charged to it, each counted once.
#[derive(Default)]
pub(crate) struct Ledger(AtomicUsize);

impl Ledger {
    pub fn orphan_bytes(&self) -> usize {
        self.0.load(SeqCst)
    }

    fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes, SeqCst);
    }

    fn subtract(&self, bytes: usize) {
        self.0.fetch_sub(bytes, SeqCst);
    }

    /// Counts `block` for as long as the result lives.
    pub fn charge(self: &Arc<Self>, block: &Arc<Block>) -> Charge {
        let counts = &mut *block.sharing.counts.lock();
        match (counts.ledgers.iter_mut()).find(|(ledger, _)| Arc::ptr_eq(ledger, self)) {
            Some((_, charges)) => *charges += 1,
            None => {
                counts.ledgers.push((self.clone(), 1));
                self.add(if counts.handles == 0 { block.bytes } else { 0 });
            }
        }
        Charge(self.clone(), block.clone())
    }
}

pub(crate) struct Charge(Arc<Ledger>, Arc<Block>);

impl Drop for Charge {
    fn drop(&mut self) {
        let Self(own_ledger, block) = self;
        let counts = &mut *block.sharing.counts.lock();
        let is_orphan = counts.handles == 0;
        counts.ledgers.retain(|(ledger, charges)| {
            *charges -= usize::from(Arc::ptr_eq(ledger, own_ledger));
            if *charges == 0 && is_orphan {
                ledger.subtract(block.bytes);
            }
            *charges > 0
        });
    }
}
