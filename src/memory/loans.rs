//! The blocks that frameworks have taken from the pool by address, and the frees that they report
//! from pools of their own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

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
    captures: Vec<Capture>,
    listeners: Vec<Weak<Listener>>,
}

/// What any thread has freed while a framework's step is being captured on a stream.
struct Capture {
    stream: Arc<Timeline>,
    /// The blocks that this stream has used. They are not reused until its graph has been read.
    freed: ByAddress<Block>,
    reported: Vec<Range<usize>>,
}

/// Hears when a framework reports that it has freed any of some addresses.
pub(crate) struct Listener {
    /// In order.
    addresses: Vec<usize>,
    /// The first of them that was freed.
    pub freed: OnceLock<usize>,
}

impl Listener {
    fn hear(&self, freed: &Range<usize>) {
        let first = self.addresses.partition_point(|it| *it < freed.start);
        if let Some(address) = self.addresses.get(first).filter(|it| freed.contains(it)) {
            self.freed.get_or_init(|| *address);
        }
    }
}

impl Loans {
    pub fn new() -> Self {
        Self(Mutex::new(Rank::Loans, Books::default()))
    }

    pub fn begin(&self, block: Arc<Block>, is_made_in_step: bool) -> Arc<Loan> {
        let _handle = (!is_made_in_step).then(|| Span::of(block.clone(), block.bytes));
        let loan = Arc::new(Loan { block, _handle });
        self.0.lock().live.insert(loan.block.address, loan.clone());
        loan
    }

    /// Ends a loan in the order of `stream`. `None` if none starts at `address`.
    pub fn end(&self, address: usize, stream: &Arc<Timeline>) -> Option<Arc<Block>> {
        let mut books = self.0.lock();
        let block = books.live.remove(&address)?.block.clone();
        block.users.note(stream);
        for capture in &mut books.captures {
            if block.users.includes(&capture.stream) {
                capture.freed.insert(address, block.clone());
            }
        }
        Some(block)
    }

    /// Notes that a framework has given these addresses back to a pool of its own.
    pub fn report(&self, freed: Range<usize>) {
        let mut books = self.0.lock();
        let listeners = books.listeners.iter().filter_map(Weak::upgrade);
        listeners.for_each(|listener| listener.hear(&freed));
        (books.captures.iter_mut()).for_each(|capture| capture.reported.push(freed.clone()));
    }

    /// Listens for reports on `addresses`, which are in order, from the start of `stream`'s capture.
    pub fn listen(&self, stream: &Timeline, addresses: Vec<usize>) -> Arc<Listener> {
        let freed = OnceLock::new();
        let listener = Arc::new(Listener { addresses, freed });
        let mut books = self.0.lock();
        let capture = books.captures.iter().filter(|it| it.stream.id == stream.id);
        (capture.flat_map(|it| &it.reported)).for_each(|freed| listener.hear(freed));
        books.listeners.retain(|it| it.strong_count() > 0);
        books.listeners.push(Arc::downgrade(&listener));
        listener
    }

    pub fn begin_capture(&self, stream: &Arc<Timeline>) {
        self.0.lock().captures.push(Capture {
            stream: stream.clone(),
            freed: BTreeMap::new(),
            reported: Vec::new(),
        });
    }

    pub fn end_capture(&self, stream: &Timeline) {
        let mut books = self.0.lock();
        let ended = Vec::from_iter((books.captures).extract_if(.., |it| it.stream.id == stream.id));
        drop((books, ended));
    }

    /// The block that `address` points into, if its loan has ended during `stream`'s capture.
    pub fn just_freed(&self, stream: &Timeline, address: usize) -> Option<Arc<Block>> {
        let books = self.0.lock();
        let capture = books.captures.iter().find(|it| it.stream.id == stream.id)?;
        let (start, block) = capture.freed.range(..=address).next_back()?;
        (address - start < block.bytes).then(|| block.clone())
    }

    /// The loan that `address` points into.
    pub fn find(&self, address: usize) -> Option<Arc<Loan>> {
        let books = self.0.lock();
        let (start, loan) = books.live.range(..=address).next_back()?;
        (address - start < loan.block.bytes).then(|| loan.clone())
    }
}
