//! What a recorder also keeps while a framework's step runs inside the driver's capture.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::Result;
use crate::backend::{Raw, RawLaunch};
use crate::kernel::{Builtins, WRITE_BYTES};
use crate::memory::{Block, size_class};
use crate::queue::Queue;

pub(crate) struct Scope {
    queue: Arc<Queue>,
    /// The nodes that hold the places of the engine's own operations.
    pub markers: HashSet<Raw>,
    /// The pool's blocks that the step took, in order.
    pub(super) taken: Vec<Arc<Block>>,
    taken_addresses: HashSet<usize>,
    /// Those of them that are free for the step to take again, by size.
    idle: HashMap<usize, Vec<Arc<Block>>>,
    /// The pool's blocks that are older than the step, and that it freed.
    pub(super) freed: Vec<Arc<Block>>,
}

impl Scope {
    pub fn new(queue: &Arc<Queue>) -> Self {
        Self {
            queue: queue.clone(),
            markers: HashSet::new(),
            taken: Vec::new(),
            taken_addresses: HashSet::new(),
            idle: HashMap::new(),
            freed: Vec::new(),
        }
    }

    pub fn is_on(&self, queue: &Arc<Queue>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    /// Real memory, since any allocation may turn out to be an output.
    pub fn allocate(&mut self, bytes: usize) -> Result<Arc<Block>> {
        let idle = self.idle.get_mut(&size_class(bytes)).and_then(Vec::pop);
        if let Some(block) = idle {
            return Ok(block);
        }
        let block = self.queue.allocate(bytes)?;
        self.taken_addresses.insert(block.address);
        self.taken.push(block.clone());
        Ok(block)
    }

    pub fn free(&mut self, block: Arc<Block>) {
        match self.taken_addresses.contains(&block.address) {
            true => self.idle.entry(block.bytes).or_default().push(block),
            false => self.freed.push(block),
        }
    }

    /// Adds a node that does nothing to the driver's graph, to show where an operation belongs.
    pub(super) fn mark(&mut self) -> Result<()> {
        let (driver, stream) = (self.queue.driver(), self.queue.timeline.raw);
        let zero = 0_usize.to_ne_bytes();
        let launch = RawLaunch {
            function: self.queue.builtins.write.function(),
            dims: Builtins::dims(0),
            args: &[&zero, &zero, &[0; WRITE_BYTES]],
            overlap: false,
        };
        // SAFETY: the stream is capturing, and its graph is only ever read.
        unsafe { driver.launch(stream, &launch) }?;
        self.markers.insert(driver.capture_last_node(stream)?);
        Ok(())
    }
}
