//! The framework's memory that a step seems to name. The engine cannot keep it, so it looks before
//! each replay whether the framework still does.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use super::ranges::Ranges;
use super::{Operand, Operation, Site};
use crate::backend::Driver;
use crate::memory::{Block, Listener, Loan};
use crate::queue::Queue;
use crate::record::{Recording, argument_at};
use crate::{Difference, Result};

/// No allocation starts below this, so the driver is not asked about small numbers.
const LOWEST_ADDRESS: usize = 1 << 20;

pub(super) const KEEP_STATE_IN_PLACE: &str = "state that lasts, such as a KV cache, must have a \
    fixed size and be written in place; make any that this step replaced anew";

/// Addresses, each with its first use.
type Named = BTreeMap<usize, Site>;

enum Identity {
    Pool(Weak<Loan>),
    /// The driver's number for an allocation.
    Driver(u64),
}

pub(super) struct Watches {
    named: Named,
    /// One address in each allocation.
    allocations: Vec<(usize, Identity)>,
    reports: Arc<Listener>,
}

/// An address that is no longer in the allocation that it was in.
pub(super) struct Freed {
    pub site: Site,
    address: usize,
    fate: &'static str,
}

impl Freed {
    /// `name` is that of the operation at its site.
    pub fn describe(&self, name: &str) -> Difference {
        Difference {
            launch: self.site.op,
            kernel: name.into(),
            argument: Some(self.site.argument),
            detail: format!("the memory at {:#x} was {}", self.address, self.fate),
        }
    }
}

fn first_uses(uses: impl Iterator<Item = (usize, Site)>, made_in_step: &Ranges) -> Named {
    let mut named = Named::new();
    for (address, site) in uses.filter(|(address, _)| *address >= LOWEST_ADDRESS) {
        if !made_in_step.contains(address) {
            named.entry(address).or_insert(site);
        }
    }
    named
}

fn words(recording: &Recording) -> impl Iterator<Item = (usize, Site)> {
    recording.ops.iter().enumerate().flat_map(|(op, it)| {
        it.args.iter().enumerate().flat_map(move |(at, value)| {
            let argument = argument_at(&it.args, at);
            value.words().map(move |word| (word, Site { op, argument }))
        })
    })
}

/// Each word that may be an address, in the order of first use, which equal steps share.
pub(super) fn possible_addresses(recording: &Recording) -> Vec<usize> {
    let mut seen = HashSet::new();
    let words = words(recording).map(|(word, _)| word);
    (words.filter(|word| *word >= LOWEST_ADDRESS && seen.insert(*word))).collect()
}

fn operands(operations: &[Operation]) -> impl Iterator<Item = (usize, Site)> {
    operations.iter().enumerate().flat_map(|(op, it)| {
        let operands = it.operands.iter().enumerate();
        operands.filter_map(move |(argument, operand)| match operand {
            Operand::Memory(address) => Some((*address, Site { op, argument })),
            Operand::Value(_) => None,
        })
    })
}

impl Watches {
    /// Watches the memory among `operations`, or else all that looks like an address in `recording`.
    /// Whatever in it looks like an address in the pool is pinned.
    ///
    /// Also returns any such memory that was freed during the capture, whose books are still open.
    pub fn new(
        recording: &mut Recording,
        operations: Option<&[Operation]>,
        queue: &Queue,
        made_in_step: &Ranges,
    ) -> Result<(Self, Option<Freed>)> {
        let (loans, stream) = (queue.device.loans(), &*queue.timeline);
        let words = first_uses(words(recording), made_in_step);
        let in_pool = |address: &usize| match loans.find(*address) {
            Some(loan) => Some(loan.block.clone()),
            None => loans.just_freed(stream, *address),
        };
        let pinned = Vec::from_iter(words.keys().filter_map(in_pool));
        (recording.kept).extend(Block::distinct(pinned.iter()).cloned());

        let named = operations.map_or(words, |it| first_uses(operands(it), made_in_step));
        let (mut allocations, mut just_freed) = (Vec::new(), None);
        let (mut seen_loans, mut seen_ids) = (HashSet::new(), HashSet::new());
        for &address in named.keys() {
            let identity = if let Some(loan) = loans.find(address) {
                let is_new = seen_loans.insert(loan.block.address);
                is_new.then(|| Identity::Pool(Arc::downgrade(&loan)))
            } else if loans.just_freed(stream, address).is_some() {
                just_freed.get_or_insert(address);
                None
            } else {
                let id = queue.driver().identify(address)?;
                id.filter(|id| seen_ids.insert(*id)).map(Identity::Driver)
            };
            allocations.extend(identity.map(|identity| (address, identity)));
        }
        let watches = Self {
            reports: loans.listen(stream, named.keys().copied().collect()),
            named,
            allocations,
        };
        let just_freed = just_freed.or(watches.reports.freed.get().copied());
        let just_freed = just_freed.map(|address| watches.freed(address, "freed"));
        Ok((watches, just_freed))
    }

    fn freed(&self, address: usize, fate: &'static str) -> Freed {
        Freed {
            site: self.named[&address],
            address,
            fate,
        }
    }

    pub fn first_freed(&self, driver: &dyn Driver) -> Result<Option<Freed>> {
        for (address, identity) in &self.allocations {
            let fate = match identity {
                Identity::Pool(loan) if loan.strong_count() > 0 => continue,
                Identity::Pool(_) => "freed",
                Identity::Driver(id) => match driver.identify(*address)? {
                    Some(now) if now == *id => continue,
                    Some(_) => "freed, and now belongs to another allocation",
                    None => "freed",
                },
            };
            return Ok(Some(self.freed(*address, fate)));
        }
        Ok((self.reports.freed.get()).map(|address| self.freed(*address, "freed")))
    }
}
