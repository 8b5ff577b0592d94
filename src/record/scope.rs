//! What a recorder also keeps while a framework's step runs inside the driver's capture.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use crate::backend::{Raw, RawLaunch};
use crate::kernel::{Builtins, WRITE_BYTES};
use crate::memory::{Block, size_class};
use crate::queue::Queue;
use crate::{Error, Result};

pub(crate) struct Scope {
    queue: Arc<Queue>,
    /// The nodes that hold the places of the engine's own operations.
    pub markers: HashSet<Raw>,
    /// The pool's blocks that the step took, in order.
    pub(super) taken: Vec<Arc<Block>>,
    taken_addresses: HashSet<usize>,
    /// Those of them that are free for the step to take again, by size.
    idle: HashMap<usize, Vec<Arc<Block>>>,
    /// The size of the first allocation that found no memory. It outlives a step that fails.
    pub shortage: Arc<OnceLock<usize>>,
}

impl Scope {
    pub fn new(queue: &Arc<Queue>) -> Self {
        queue.device.loans().begin_capture(&queue.timeline);
        Self {
            queue: queue.clone(),
            markers: HashSet::new(),
            taken: Vec::new(),
            taken_addresses: HashSet::new(),
            idle: HashMap::new(),
            shortage: Arc::default(),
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
        let block = self.queue.allocate(bytes).inspect_err(|error| {
            if let Error::OutOfMemory { .. } = error {
                self.shortage.get_or_init(|| bytes);
            }
        })?;
        self.taken_addresses.insert(block.address);
        self.taken.push(block.clone());
        Ok(block)
    }

    pub fn free(&mut self, block: Arc<Block>) {
        if self.taken_addresses.contains(&block.address) {
            self.idle.entry(block.bytes).or_default().push(block);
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

impl Drop for Scope {
    fn drop(&mut self) {
        self.queue.device.loans().end_capture(&self.queue.timeline);
    }
}
