//! Finds the addresses among the arguments of a framework's step, and says whose memory each is.
//!
//! Arguments have no types here. So any aligned 8 bytes whose value lies in a known allocation are
//! taken for an address.

use std::collections::{BTreeMap, HashMap};

use super::watch::{Site, Watches};
use super::{Placed, Recording, Value};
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

pub(super) struct Pointers<'a> {
    queue: &'a Queue,
    /// The step's own allocations that are live at this point of it: by address, the size and local.
    pub locals: BTreeMap<usize, (usize, usize)>,
    /// What the driver has said of each address.
    identities: HashMap<usize, Option<u64>>,
    pub watches: Watches,
}

impl<'a> Pointers<'a> {
    pub fn new(queue: &'a Queue) -> Self {
        Self {
            queue,
            locals: BTreeMap::new(),
            identities: HashMap::new(),
            watches: Watches::default(),
        }
    }

    /// The local that `address` is in, or at most `slack` bytes past.
    fn local(&self, address: usize, slack: usize) -> Option<Pointee> {
        let (start, (bytes, index)) = self.locals.range(..=address).next_back()?;
        let offset = address - start;
        (offset < bytes + slack).then_some(Pointee::Engine(Value::Local(*index, offset)))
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
        if let Some(local) = self.local(address, 0) {
            return Ok(local);
        }
        if let Some(loan) = loan {
            let offset = address - loan.block.address;
            return Ok(Pointee::Engine(Value::Memory(loan.block.clone(), offset)));
        }
        if self.queue.device.loans().was_just_freed(address) {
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
        Ok(self.local(address, 1).unwrap_or(Pointee::Unknown))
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
