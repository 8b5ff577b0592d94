//! The framework's memory that a step names. The engine cannot keep it, so it looks before each
//! replay whether the framework still does.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use super::Op;
use crate::backend::Driver;
use crate::memory::{Block, Loan};
use crate::{Difference, Error, Result};

/// An argument of an operation.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub op: usize,
    pub argument: usize,
}

enum Identity {
    Pool(Weak<Loan>),
    /// The driver's number for an allocation.
    Driver(u64),
}

struct Watch {
    address: usize,
    identity: Identity,
    first_use: Site,
}

/// One for each allocation.
#[derive(Default)]
pub(crate) struct Watches {
    list: Vec<Watch>,
    loans: HashSet<usize>,
    ids: HashSet<u64>,
    /// Buffers that the step borrowed of the framework's memory. Their owners stay as long as the
    /// graph, but their bytes are not the graph's to count.
    pub(super) borrowed: Vec<Arc<Block>>,
}

impl Watches {
    pub(super) fn add_loan(&mut self, loan: &Arc<Loan>, first_use: Site) {
        let address = loan.block.address;
        if self.loans.insert(address) {
            self.list.push(Watch {
                address,
                identity: Identity::Pool(Arc::downgrade(loan)),
                first_use,
            });
        }
    }

    pub(super) fn add_allocation(&mut self, address: usize, id: u64, first_use: Site) {
        if self.ids.insert(id) {
            self.list.push(Watch {
                address,
                identity: Identity::Driver(id),
                first_use,
            });
        }
    }

    /// Fails with the first allocation that is no longer the one that was captured.
    pub fn check(&self, driver: &dyn Driver, ops: &[Op]) -> Result<()> {
        for watch in &self.list {
            let fate = match &watch.identity {
                Identity::Pool(loan) if loan.strong_count() > 0 => continue,
                Identity::Pool(_) => "freed",
                Identity::Driver(id) => match driver.identify(watch.address)? {
                    Some(now) if now == *id => continue,
                    Some(_) => "freed, and now belongs to another allocation",
                    None => "freed",
                },
            };
            let Site { op, argument } = watch.first_use;
            return Err(Error::MemoryFreed(Box::new(Difference {
                launch: op,
                kernel: ops[op].name().into(),
                argument: Some(argument),
                detail: format!("the memory at {:#x} was {fate}", watch.address),
            })));
        }
        Ok(())
    }
}
