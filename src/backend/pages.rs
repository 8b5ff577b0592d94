//! Virtual memory: addresses and physical pages apart, so that one page can serve many graphs.

use super::Raw;
use crate::Result;

/// The size of a page, which every GPU can map.
pub(crate) const PAGE_BYTES: usize = 2 << 20;

/// Whose addresses a page is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Behind {
    /// Those from [`Pages::reserve_addresses`].
    Reserved,
    /// Those that the driver's allocator handed out in a capture. Where the driver
    /// [launches memory nodes](super::Rules::launches_memory_nodes), such a page only stands for
    /// one of the driver's own, and is never mapped.
    MemoryNode,
}

/// Handles and ranges follow the rule of [`Driver`](super::Driver). Reserving addresses, and making
/// and mapping pages for those, leave the thread's open capture intact.
pub(crate) trait Pages {
    /// `bytes` is a multiple of [`PAGE_BYTES`]. The result need not be.
    fn reserve_addresses(&self, bytes: usize) -> Result<usize>;
    /// No page is mapped there.
    fn free_addresses(&self, address: usize, bytes: usize) -> Result<()>;
    fn create(&self, behind: Behind, bytes: usize) -> Result<Raw>;
    /// The page is mapped nowhere.
    fn release(&self, behind: Behind, page: Raw) -> Result<()>;
    /// Puts a page behind addresses that have none. Only a memory node's may take just its start.
    fn map(&self, behind: Behind, address: usize, bytes: usize, page: Raw) -> Result<()>;
    /// # Safety
    /// This is the range of one call of `map`, and nothing uses it or will.
    unsafe fn unmap(&self, behind: Behind, address: usize, bytes: usize) -> Result<()>;
}
