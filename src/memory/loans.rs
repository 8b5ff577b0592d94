//! The blocks that a framework has taken by address, with the pool as its allocator.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Block, Span};
use crate::sync::{Mutex, Rank};

/// Lasts from an allocation to its free. A graph that names the block watches it with a `Weak`.
pub(crate) struct Loan {
    pub block: Arc<Block>,
    /// Keeps the block from being an orphan. An output has none, since the engine keeps outputs.
    _handle: Option<Span>,
}

pub(crate) struct Loans(Mutex<BTreeMap<usize, Arc<Loan>>>);

impl Loans {
    pub fn new() -> Self {
        Self(Mutex::new(Rank::Loans, BTreeMap::new()))
    }

    /// Returns the block's address.
    pub fn begin(&self, block: Arc<Block>, is_made_in_step: bool) -> usize {
        let _handle = (!is_made_in_step).then(|| Span::of(block.clone(), block.bytes));
        let address = block.address;
        let loan = Arc::new(Loan { block, _handle });
        self.0.lock().insert(address, loan);
        address
    }

    /// `None` if no loan starts at `address`.
    pub fn end(&self, address: usize) -> Option<Arc<Block>> {
        let loan = self.0.lock().remove(&address)?;
        Some(loan.block.clone())
    }

    /// The loan that `address` points into.
    pub fn find(&self, address: usize) -> Option<Arc<Loan>> {
        let loans = self.0.lock();
        let (start, loan) = loans.range(..=address).next_back()?;
        (address - start < loan.block.bytes).then(|| loan.clone())
    }
}
