//! The blocks that a framework has taken by address, with the pool as its allocator.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Block, Span, Timeline};
use crate::sync::{Mutex, Rank};

/// Lasts from an allocation to its free. A graph that names the block watches it with a `Weak`.
pub(crate) struct Loan {
    pub block: Arc<Block>,
    /// Keeps the block from being an orphan. An output has none, since the engine keeps outputs.
    _handle: Option<Span>,
}

pub(crate) struct Loans(Mutex<Books>);

type ByAddress<T> = BTreeMap<usize, Arc<T>>;

#[derive(Default)]
struct Books {
    live: ByAddress<Loan>,
    /// The streams on which a framework's step is being captured, each with the blocks that it has
    /// used and that any thread has freed since. They are not reused until its graph has been read.
    freed: Vec<(Arc<Timeline>, ByAddress<Block>)>,
}

impl Loans {
    pub fn new() -> Self {
        Self(Mutex::new(Rank::Loans, Books::default()))
    }

    /// Returns the block's address.
    pub fn begin(&self, block: Arc<Block>, is_made_in_step: bool) -> usize {
        let _handle = (!is_made_in_step).then(|| Span::of(block.clone(), block.bytes));
        let address = block.address;
        let loan = Arc::new(Loan { block, _handle });
        self.0.lock().live.insert(address, loan);
        address
    }

    /// Ends a loan in the order of `stream`. `None` if none starts at `address`.
    pub fn end(&self, address: usize, stream: &Arc<Timeline>) -> Option<Arc<Block>> {
        let mut books = self.0.lock();
        let block = books.live.remove(&address)?.block.clone();
        block.users.note(stream);
        for (captured, freed) in &mut books.freed {
            if block.users.includes(captured) {
                freed.insert(address, block.clone());
            }
        }
        Some(block)
    }

    pub fn begin_capture(&self, stream: &Arc<Timeline>) {
        self.0.lock().freed.push((stream.clone(), BTreeMap::new()));
    }

    pub fn end_capture(&self, stream: &Timeline) {
        let mut books = self.0.lock();
        let ended = Vec::from_iter(books.freed.extract_if(.., |(it, _)| it.id == stream.id));
        drop((books, ended));
    }

    /// Whether `address` points into a loan that ended during a capture which is still going on.
    pub fn was_just_freed(&self, address: usize) -> bool {
        self.0.lock().freed.iter().any(|(_, freed)| {
            let before = freed.range(..=address).next_back();
            before.is_some_and(|(start, block)| address - start < block.bytes)
        })
    }

    /// The loan that `address` points into.
    pub fn find(&self, address: usize) -> Option<Arc<Loan>> {
        let books = self.0.lock();
        let (start, loan) = books.live.range(..=address).next_back()?;
        (address - start < loan.block.bytes).then(|| loan.clone())
    }
}
