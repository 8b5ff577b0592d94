//! Memory whose addresses never move, and which graphs can share even so: each graph has addresses
//! of its own, and the same physical pages are mapped behind them.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::{Block, Context, Origin};
use crate::Result;
use crate::backend::{Behind, Raw, Space};
use crate::sync::{Mutex, Rank};

/// A physical page. It is the origin of a [`Block`] with no address, and so is counted like any
/// other memory.
#[derive(Clone, Copy)]
pub(crate) struct Page {
    behind: Behind,
    raw: Raw,
    pub is_shared: bool,
}

fn new_page(
    context: &Arc<Context>,
    behind: Behind,
    bytes: usize,
    is_shared: bool,
) -> Result<Arc<Block>> {
    let raw = context.take_with(Space::Device, bytes, || {
        context.driver.create(behind, bytes)
    })?;
    context.pool(Space::Device).count_page(bytes);
    let page = Page {
        behind,
        raw,
        is_shared,
    };
    Ok(Block::new(context, 0, bytes, Origin::Page(page)))
}

/// Releases a page of this size when dropped.
pub(super) struct UnusedPage(pub Arc<Context>, pub Page, pub usize);

impl Drop for UnusedPage {
    fn drop(&mut self) {
        let Self(context, page, bytes) = self;
        context.pool(Space::Device).forget_page(*bytes);
        let _ = context.driver.release(page.behind, page.raw);
    }
}

/// What a page is for, its size, and its number among such pages.
type PageKey = (Behind, usize, usize);

/// The pages that one engine's graphs have in common. They run on one stream, so no two use a page
/// at once. A page goes with the last graph that has it.
pub(crate) struct SharedPages {
    context: Arc<Context>,
    pages: Mutex<HashMap<PageKey, Weak<Block>>>,
}

impl SharedPages {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            pages: Mutex::new(Rank::SharedPages, HashMap::new()),
        })
    }

    /// The page of that size and `number`, which is made if no graph has it.
    pub fn get(&self, behind: Behind, bytes: usize, number: usize) -> Result<Arc<Block>> {
        let key = (behind, bytes, number);
        let known = self.pages.lock().get(&key).and_then(Weak::upgrade);
        if let Some(page) = known {
            return Ok(page);
        }
        let page = new_page(&self.context, behind, bytes, true)?;
        self.pages.lock().insert(key, Arc::downgrade(&page));
        Ok(page)
    }
}

/// A range of addresses, with no memory of its own.
pub(crate) struct Reservation {
    context: Arc<Context>,
    pub address: usize,
    bytes: usize,
}

impl Reservation {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Ok(Self {
            address: context.driver.reserve_addresses(bytes)?,
            context: context.clone(),
            bytes,
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _ = self.context.driver.free_addresses(self.address, self.bytes);
    }
}

/// A page behind some addresses. Dropping it unmaps the page at once, so each owner retires it
/// behind the work that uses it.
pub(crate) struct Mapping {
    address: usize,
    bytes: usize,
    /// `None` after a failure to change it.
    page: Mutex<Option<Arc<Block>>>,
    /// Whatever has reserved the addresses.
    _addresses: Arc<dyn Send + Sync>,
}

impl Mapping {
    pub fn new(
        page: Arc<Block>,
        address: usize,
        bytes: usize,
        addresses: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        map(&page, address, bytes)?;
        Ok(Self {
            address,
            bytes,
            page: Mutex::new(Rank::Mapping, Some(page)),
            _addresses: addresses,
        })
    }

    pub fn page(&self) -> Option<Arc<Block>> {
        self.page.lock().clone()
    }

    /// Puts a page that no other graph has in place of a shared one.
    ///
    /// # Safety
    /// No work that uses these addresses has been queued.
    pub unsafe fn unshare(&self) -> Result<()> {
        let Some(shared) = self.page().filter(|page| page.is_shared_page()) else {
            return Ok(());
        };
        let own = new_page(&shared.context, handle(&shared).behind, shared.bytes, false)?;
        *self.page.lock() = None;
        // SAFETY: the caller vouches for it.
        unsafe { self.unmap(&shared) }?;
        map(&own, self.address, self.bytes)?;
        *self.page.lock() = Some(own);
        Ok(())
    }

    /// # Safety
    /// `page` is what is mapped, and nothing uses it through these addresses.
    unsafe fn unmap(&self, page: &Block) -> Result<()> {
        // SAFETY: the range is that of `map`, and the caller vouches for the rest.
        unsafe { (page.context.driver).unmap(handle(page).behind, self.address, self.bytes) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some(page) = self.page.get_mut().take() {
            // SAFETY: its last owner has waited for the work that used it.
            let _ = unsafe { self.unmap(&page) };
        }
    }
}

fn handle(page: &Block) -> Page {
    page.page().expect("only pages are mapped")
}

fn map(page: &Block, address: usize, bytes: usize) -> Result<()> {
    let Page { behind, raw, .. } = handle(page);
    page.context.driver.map(behind, address, bytes, raw)
}
