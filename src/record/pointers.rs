//! Finds the addresses among the arguments of a framework's step, and says whose memory each is.
//!
//! Arguments have no types here. So any aligned 8 bytes whose value lies in a known allocation are
//! taken for an address.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::watch::{Site, Watches};
use super::{Placed, Recording, Value};
use crate::memory::Block;
use crate::queue::Queue;
use crate::{Error, Result};

/// No allocation starts below this, so the driver is not asked about small numbers.
const LOWEST_ADDRESS: usize = 1 << 20;
/// How far from a variable of the engine's a library's variable on the same stack can be.
const STACK_BYTES: usize = 8 << 20;

pub(super) const WORD: usize = size_of::<usize>();
pub(super) const KEEP_STATE_IN_PLACE: &str = "state that lasts, such as a KV cache, must have a \
    fixed size and be written in place; make any that this step replaced anew";

/// Whose memory an address is.
pub(super) enum Pointee {
    /// The engine's, which it pins or places itself.
    Engine(Value),
    /// Another allocation that the driver knows.
    Framework,
    /// It is a plain number, or pageable host memory.
    Unknown,
}

/// Allocations by address, each with its size.
pub(super) struct Ranges<T>(pub BTreeMap<usize, (usize, T)>);

impl<T> Ranges<T> {
    /// The allocation that `address` is in, or at most `slack` bytes past, and the offset.
    fn find(&self, address: usize, slack: usize) -> Option<(&T, usize)> {
        let (start, (bytes, found)) = self.0.range(..=address).next_back()?;
        (address - start < bytes + slack).then_some((found, address - start))
    }
}

pub(super) struct Pointers<'a> {
    queue: &'a Queue,
    /// The step's own allocations that are live at this point of it, with their locals.
    pub locals: Ranges<usize>,
    /// The pool's blocks that are older than the step, and that it freed.
    freed: Ranges<()>,
    /// What the driver has said of each address.
    identities: HashMap<usize, Option<u64>>,
    pub watches: Watches,
}

impl<'a> Pointers<'a> {
    pub fn new(queue: &'a Queue, freed: &[Arc<Block>]) -> Self {
        let freed = freed.iter().map(|it| (it.address, (it.bytes, ())));
        Self {
            queue,
            locals: Ranges(BTreeMap::new()),
            freed: Ranges(freed.collect()),
            identities: HashMap::new(),
            watches: Watches::default(),
        }
    }

    /// `site` is an argument of the operation `name`. The framework's memory is watched from now on.
    pub fn resolve(&mut self, address: usize, name: &str, site: Site) -> Result<Pointee> {
        if address < LOWEST_ADDRESS {
            return Ok(Pointee::Unknown);
        }
        let loan = self.queue.device.loans().find(address);
        if let Some(loan) = &loan {
            self.watches.add_loan(loan, site);
        }
        let local = |(index, offset): (&usize, _)| Pointee::Engine(Value::Local(*index, offset));
        if let Some(found) = self.locals.find(address, 0) {
            return Ok(local(found));
        }
        if let Some(loan) = loan {
            let offset = address - loan.block.address;
            return Ok(Pointee::Engine(Value::Memory(loan.block.clone(), offset)));
        }
        if self.freed.find(address, 0).is_some() {
            let Site { op, argument } = site;
            return Err(Error::Uncapturable {
                cause: format!(
                    "it frees memory that is older than the step, and that launch {op} (`{name}`) \
                     takes as argument {argument}"
                ),
                cure: KEEP_STATE_IN_PLACE,
            });
        }
        let identity = match self.identities.get(&address) {
            Some(known) => *known,
            None => self.queue.driver().identify(address)?,
        };
        self.identities.insert(address, identity);
        if let Some(id) = identity {
            self.watches.add_allocation(address, id, site);
            return Ok(Pointee::Framework);
        }
        // An iterator's end points just past its allocation.
        Ok(self.locals.find(address, 1).map_or(Pointee::Unknown, local))
    }
}

impl Recording {
    /// Makes each argument that points into this thread's stack equal to that of `graph`.
    ///
    /// cuBLAS passes the addresses of its scale factors even when a kernel does not read them. They
    /// change with the depth of the call, which is no difference between two steps.
    pub fn overlook_stack_addresses(&mut self, graph: &Placed) -> Result<()> {
        let driver = graph.queue.driver();
        let stack = &raw const driver as usize;
        for ((_, new), old) in self.ops.written.iter_mut().zip(graph.ops()) {
            for values in new.args.iter_mut().zip(&old.args) {
                let (Value::Plain(new), Value::Plain(old)) = values else {
                    continue;
                };
                for (new, old) in (new.as_chunks_mut().0.iter_mut()).zip(old.as_chunks::<WORD>().0)
                {
                    let address = usize::from_ne_bytes(*new);
                    if address.abs_diff(stack) < STACK_BYTES && driver.identify(address)?.is_none()
                    {
                        *new = *old;
                    }
                }
            }
        }
        Ok(())
    }
}
