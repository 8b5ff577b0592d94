//! The global variables of a module on the CPU.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

/// The addresses that each variable occupies, by name.
pub(crate) type Addresses = Arc<BTreeMap<String, Range<usize>>>;

/// A piece of memory that is aligned for any element of a buffer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(256))]
struct Chunk([u8; 256]);

pub(crate) struct Globals {
    pub addresses: Addresses,
    /// Reached only through `addresses`.
    _memory: Vec<Vec<Chunk>>,
}

impl Globals {
    pub fn new(first_contents: &BTreeMap<String, Vec<u8>>) -> Self {
        let (mut addresses, mut memory) = (BTreeMap::new(), Vec::new());
        for (name, bytes) in first_contents {
            let mut chunks: Vec<Chunk> = bytemuck::pod_collect_to_vec(bytes);
            let start = chunks.as_mut_ptr() as usize;
            addresses.insert(name.clone(), start..start + bytes.len());
            memory.push(chunks);
        }
        Self {
            addresses: Arc::new(addresses),
            _memory: memory,
        }
    }
}
