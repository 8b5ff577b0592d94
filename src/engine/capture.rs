//! `capture` and `check`, and the making of a new graph, which `run` shares.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::cache::Cache;
use super::entry::{BucketId, Entry};
use super::history::{GraphSize, History};
use super::runner::{Runner, fall_back};
use crate::backend::status;
use crate::graph::{Adopted, Bound, BuildError, Graph};
use crate::memory::{Block, Ledger};
use crate::record::{Guide, Packing, Placed, Placement, Purpose, Recording};
use crate::stream::{OpenStep, Recorded};
use crate::{Error, Result};

/// All the memory of a new graph.
pub(super) struct GraphMemory {
    placement: Placement,
    scratch: Option<Arc<Block>>,
    ledger: Option<Arc<Ledger>>,
}

/// Records a step that is not to run.
pub(super) fn record(
    open: &OpenStep,
    purpose: Purpose,
    guide: Option<Guide>,
    step: &mut dyn FnMut() -> Result<()>,
) -> Result<Recording> {
    match open.record(purpose, guide, step)? {
        Recorded::Whole(recording) => Ok(recording),
        _ => unreachable!("only a step under `run` goes eager"),
    }
}

/// Fails if a graph of `recording` alone would pass the byte limit. Returns that limit's ledger.
pub(super) fn check_budget(
    cache: &Cache,
    recording: &Recording,
    packing: &Packing,
    history: &mut History,
) -> Result<Option<Arc<Ledger>>> {
    let entries = cache.lock();
    let Some((limit_bytes, ledger)) = entries.byte_limit.clone() else {
        return Ok(None);
    };
    let arena_bytes = entries.arena.cost_of(packing.bytes);
    drop(entries);
    let own_bytes = recording.own_bytes();
    let bytes = own_bytes.saturating_add(arena_bytes);
    if bytes > limit_bytes {
        return Err(Error::OverBudget { bytes, limit_bytes });
    }
    history.graph_size = GraphSize {
        own_bytes,
        scratch_bytes: packing.bytes,
    };
    Ok(Some(ledger))
}

impl Runner {
    /// Makes `recording` the graph of a bucket. After an error the older graph stays.
    pub fn capture(
        &mut self,
        cache: &Cache,
        id: BucketId,
        recording: Recording,
        framework: Option<Box<dyn Adopted>>,
    ) -> Result<()> {
        let added = self.add_captured(cache, id, recording, framework);
        // Whatever happened, the graphs are left ready to replay with no allocation.
        if cache.arena_moved.load(SeqCst) {
            let bytes = cache.lock().arena.largest_need();
            // If this fails, it is tried again by the replay that needs it.
            let _ = cache.scratch(&self.queue, bytes);
        }
        let followed = self.after_new_graph(cache);
        added.and(followed)
    }

    fn add_captured(
        &mut self,
        cache: &Cache,
        id: BucketId,
        recording: Recording,
        framework: Option<Box<dyn Adopted>>,
    ) -> Result<()> {
        let mut entry = cache.entry(id);
        self.touch(&mut entry.history);
        entry.history.is_warm |= framework.is_some();
        let memory = self.find_memory(cache, &recording, &mut entry.history)?;
        let (step, scratch) = self.place(recording, memory);
        let mut graph = Graph::captured(step, framework);
        if graph.is_whole() {
            self.build_whole(&mut graph.bind(scratch), &mut entry.history)?;
        } else if self.enabled
            && let Err(error) = self.build(&mut graph.bind(scratch), &mut entry.history)
        {
            fall_back(error, &mut entry.history)?;
        }
        entry.drop_graphs();
        (entry.latest, entry.has_new_graph) = (Some(graph), true);
        Ok(())
    }

    /// Builds a graph that has no eager launches to fall back on.
    pub fn build_whole(&mut self, bound: &mut Bound<'_>, history: &mut History) -> Result<()> {
        self.build(bound, history).map_err(|error| {
            let (BuildError::Refused(error) | BuildError::Foreign(_, error)) = error;
            let pages = bound
                .graph()
                .step()
                .blocks()
                .filter(|it| it.is_shared_page());
            match error.is_status(status::OUT_OF_MEMORY) {
                true => (self.queue.context()).out_of_memory(pages.map(|it| it.bytes).sum()),
                false => error,
            }
        })
    }

    /// Allocates what a graph of `recording` needs, if the byte limit allows it.
    pub fn find_memory(
        &self,
        cache: &Cache,
        recording: &Recording,
        history: &mut History,
    ) -> Result<GraphMemory> {
        self.queue.context().collect();
        let packing = recording.pack();
        let ledger = check_budget(cache, recording, &packing, history)?;
        // The arena comes last, so that it can be given up to make room for the rest.
        let placement = recording.find_memory(packing, &self.queue)?;
        let scratch = cache.scratch(&self.queue, placement.scratch_bytes)?;
        Ok(GraphMemory {
            placement,
            scratch,
            ledger,
        })
    }

    /// Returns the step, and the arena to bind it to.
    pub fn place(&self, recording: Recording, memory: GraphMemory) -> (Placed, Option<Arc<Block>>) {
        let step = recording.place(memory.placement, &self.queue, memory.ledger.as_ref());
        (step, memory.scratch)
    }

    /// If the arena has moved, brings every graph that fits in it up to date now, so that its next
    /// replay has nothing to catch up on.
    pub fn after_new_graph(&mut self, cache: &Cache) -> Result<()> {
        if cache.arena_moved.swap(false, SeqCst) {
            let ids: Vec<BucketId> = cache.lock().oldest_first().map(Entry::id).collect();
            for mut entry in ids
                .into_iter()
                .filter_map(|id| cache.lend(|it| it.take_quietly(id)))
            {
                let bytes = entry.scratch_bytes();
                let Some(scratch) = cache.lock().arena.fitting(bytes).cloned() else {
                    continue;
                };
                let Entry {
                    latest,
                    spares,
                    history,
                    ..
                } = &mut *entry;
                if let Some(graph) = latest.as_mut().filter(|graph| graph.is_built()) {
                    self.follow_arena(cache, graph.bind(Some(scratch.clone())), history)?;
                }
                for spare in spares.iter_mut().filter(|spare| spare.graph().is_built()) {
                    self.follow_arena(cache, spare.bind(Some(scratch.clone())), history)?;
                }
            }
        }
        self.queue.context().collect();
        Ok(())
    }

    /// Patches a graph that was built, or captures it again if it cannot be patched.
    fn follow_arena(
        &mut self,
        cache: &Cache,
        mut bound: Bound<'_>,
        history: &mut History,
    ) -> Result<()> {
        // A framework that has freed a graph's memory may have unloaded its kernels too.
        if bound.graph().check_watches().is_err() {
            return Ok(());
        }
        let was_patched = bound.graph().is_built() && self.patch(&mut bound, history)?.is_none();
        if !was_patched
            && !cache.is_frozen()
            && let Err(error) = self.build(&mut bound, history)
        {
            fall_back(error, history)?;
        }
        Ok(())
    }

    /// Records `step`, and compares it with what a replay would do.
    pub fn check(
        &self,
        cache: &Cache,
        id: Option<BucketId>,
        step: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let open = OpenStep::open(&self.queue)?;
        let mut entry = id.and_then(|id| cache.lend(|entries| entries.take_quietly(id)));
        let graph = entry.as_mut().and_then(|entry| entry.latest.as_mut());
        let guide = graph
            .as_ref()
            .map(|graph| graph.step().guide(Purpose::Check));
        let recording = record(&open, Purpose::Check, guide, step)?;
        graph.ok_or(Error::NotCaptured)?.check(&recording)
    }
}
