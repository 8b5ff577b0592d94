//! What a framework's step takes from the driver's stream-ordered allocator.
//!
//! In a capture that allocator only reserves addresses, and leaves nodes that find the memory at
//! each launch. CUDA's nodes are launched as they are. HIP's block the host and leak, so there the
//! engine's shared pages are mapped behind the addresses once, and the nodes are left out.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::ranges::Ranges;
use super::step_memory::Mappings;
use crate::Result;
use crate::backend::{Behind, PAGE_BYTES};
use crate::graph::DriverGraph;
use crate::memory::{Block, Mapping, SharedPages};

/// HIP gives every allocation addresses of its own, so each needs a page while it lives.
const SMALL_PAGE_BYTES: usize = 64 << 10;
/// The unit in which HIP reserves addresses.
const RESERVED_UNIT: usize = 4 << 10;

pub(super) enum MemoryNode {
    Allocate(Range<usize>),
    /// The address of an earlier allocation.
    Free(usize),
}

fn allocations(nodes: &[MemoryNode]) -> impl Iterator<Item = &Range<usize>> {
    nodes.iter().filter_map(|node| match node {
        MemoryNode::Allocate(addresses) => Some(addresses),
        MemoryNode::Free(_) => None,
    })
}

/// Pages that stand for those which CUDA will map, so that limits count them and eviction returns
/// them.
pub(super) fn count(nodes: &[MemoryNode], pages: &SharedPages) -> Result<Vec<Arc<Block>>> {
    let numbers = |it: &Range<usize>| it.start / PAGE_BYTES..it.end.div_ceil(PAGE_BYTES);
    let touched = Ranges::from_iter(allocations(nodes).map(numbers));
    (0..touched.iter().map(Range::len).sum())
        .map(|number| pages.get(Behind::MemoryNode, PAGE_BYTES, number))
        .collect()
}

/// The numbers of one step's pages of one size.
#[derive(Default)]
struct Numbers {
    used: usize,
    free: Vec<usize>,
}

/// Maps pages behind the allocations of `source`. Two share a page only if their lives are apart.
pub(super) fn map(
    nodes: &[MemoryNode],
    pages: &SharedPages,
    source: &Arc<DriverGraph>,
) -> Result<Mappings> {
    let mut mappings = Mappings::new();
    let mut by_size = HashMap::<usize, Numbers>::new();
    // The size and number of each page of each live allocation.
    let mut live = HashMap::<usize, Vec<(usize, usize)>>::new();
    for node in nodes {
        let addresses = match node {
            MemoryNode::Allocate(addresses) => addresses,
            MemoryNode::Free(address) => {
                for (size, number) in live.remove(address).unwrap_or_default() {
                    by_size.entry(size).or_default().free.push(number);
                }
                continue;
            }
        };
        for start in addresses.clone().step_by(PAGE_BYTES) {
            let bytes = ((addresses.end - start).min(PAGE_BYTES)).next_multiple_of(RESERVED_UNIT);
            let size = match bytes <= SMALL_PAGE_BYTES {
                true => SMALL_PAGE_BYTES,
                false => PAGE_BYTES,
            };
            let numbers = by_size.entry(size).or_default();
            let number = numbers.free.pop().unwrap_or(numbers.used);
            numbers.used = numbers.used.max(number + 1);
            let page = pages.get(Behind::MemoryNode, size, number)?;
            let mapping = Mapping::new(page, start, bytes, source.clone())?;
            mappings.insert(start, Arc::new(mapping));
            live.entry(addresses.start)
                .or_default()
                .push((size, number));
        }
    }
    Ok(mappings)
}
