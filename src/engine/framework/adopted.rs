//! Makes a captured step fit to run, and keeps what its graph needs for as long as that lives.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::capture::{Captured, Hooks, describe};
use super::compare::Trace;
use super::older_memory::Watches;
use super::step_memory::Mappings;
use super::{Outputs, memory_nodes};
use crate::backend::Raw;
use crate::graph::{Adopted, DriverGraph, Graph, Whole};
use crate::memory::{Block, Origin, Retiring, SharedPages};
use crate::queue::Queue;
use crate::record::{Action, Placed, Recording, Region, Value};
use crate::sync::UserValue;
use crate::{Error, Result};

/// What a graph of a framework's step has besides its operations.
pub(super) struct Framework {
    pub trace: Trace,
    watches: Watches,
    /// For pictures, by their first addresses.
    regions: BTreeMap<usize, Region>,
    whole: Option<Whole>,
    _mappings: Retiring<Mappings>,
    /// Libraries tie what their nodes need to its life.
    _source: Retiring<Arc<DriverGraph>>,
    pub outputs: Retiring<UserValue<Outputs>>,
    _hooks: Hooks,
}

impl Captured {
    /// Finds the memory that the step needs to run.
    pub fn settle(self, queue: &Queue, pages: &SharedPages) -> Result<(Recording, Box<Framework>)> {
        let (mut recording, layout) = (self.recording, &self.trace.layout);
        // No stream could be made to wait for another while the capture was open.
        let named = recording.ops.iter().flat_map(|op| &op.args);
        for block in named.filter_map(Value::block).chain(&recording.kept) {
            queue.use_block(block)?;
        }
        let regions = regions(&recording, &self.trace, &self.lasting);
        recording.counts_borrowed = false;

        let mut mappings = self.memory.settle(&self.lasting, &mut recording.kept)?;
        let set_aside = self.hooks.as_ref().map_or(0, |hooks| hooks.bytes());
        let block = || Block::new(queue.context(), 0, set_aside, Origin::SetAside);
        recording.kept.extend((set_aside > 0).then(block));
        let mut whole = None;
        if !queue.driver().rules().launches_memory_nodes {
            let behind_nodes = memory_nodes::map(&layout.memory_nodes, pages, &self.source)?;
            (recording.kept).extend(behind_nodes.values().filter_map(|it| it.page()));
            mappings.extend(behind_nodes);
        } else if !layout.memory_nodes.is_empty() {
            whole = Some(as_whole(
                &recording,
                &self.source,
                &layout.own_ops,
                &self.markers,
            )?);
            (recording.kept).extend(memory_nodes::count(&layout.memory_nodes, pages)?);
        }
        let framework = Framework {
            trace: self.trace,
            watches: self.watches,
            regions,
            whole,
            _mappings: queue.retiring(mappings),
            _source: self.source,
            outputs: queue.retiring(self.outputs),
            _hooks: self.hooks,
        };
        Ok((recording, Box::new(framework)))
    }
}

fn as_whole(
    recording: &Recording,
    source: &Arc<DriverGraph>,
    own_ops: &[usize],
    own_markers: &[Raw],
) -> Result<Whole> {
    let mut ops = recording.ops.iter();
    if let Some(op) = ops.find(|op| !matches!(op.action, Action::Launch(..))) {
        return Err(Error::Uncapturable {
            cause: format!("it has both the driver's memory nodes and `{}`", op.name()),
            cure: "call a library directly on the stream, or allocate with `Stream::allocate`",
        });
    }
    let mut markers = vec![None; recording.ops.len];
    (own_ops.iter().zip(own_markers)).for_each(|(op, marker)| markers[*op] = Some(*marker));
    let graph = source.clone();
    Ok(Whole { graph, markers })
}

fn regions(
    recording: &Recording,
    trace: &Trace,
    lasting: &[Arc<Block>],
) -> BTreeMap<usize, Region> {
    let range = |block: &Arc<Block>| block.address..block.address + block.bytes;
    let older = recording.kept.iter().map(|block| (range(block), "buffer"));
    let made = (trace.allocations.iter()).map(|it| (it.clone(), "temporary"));
    let outputs = lasting.iter().map(|block| (range(block), "output"));
    let all = older.chain(made).chain(outputs);
    all.map(|region| (region.0.start, region)).collect()
}

impl Framework {
    pub fn of(graph: &Graph) -> Option<&Self> {
        (graph.framework()? as &dyn Any).downcast_ref()
    }
}

impl Adopted for Framework {
    fn check_watches(&self, step: &Placed) -> Result<()> {
        let Some(freed) = self.watches.first_freed(&**step.queue.driver())? else {
            return Ok(());
        };
        let at = describe(&freed, &self.trace, |op| step.ops().get(op));
        Err(Error::MemoryFreed(Box::new(at)))
    }

    fn region_at(&self, address: usize) -> Option<Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        region.0.contains(&address).then(|| region.clone())
    }

    fn whole(&self) -> Option<&Whole> {
        self.whole.as_ref()
    }
}
