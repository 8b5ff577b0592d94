//! What `capture`, `replay` and `run` do, under the engine's lock.

use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::cache::{Cache, Slot};
use super::runner::Runner;
use super::{EagerReason, EngineOptions, Plan};
use crate::graph::{Arena, Changes, Graph};
use crate::memory::{Block, size_class};
use crate::stream::{LocalKind, Purpose, Recorded, Recording, Scope};
use crate::{Error, Result, Stream};

/// On HIP, k patches of an n-node graph cost about k times n, and make the host wait.
const MANY_PATCHES: usize = 16;

pub(super) struct State<K> {
    pub cache: Cache<K>,
    pub runner: Runner,
    pub arena: Arena,
    /// The last recording that `run` compared, emptied, so that its lists are not grown again.
    spare: Option<Box<Recording>>,
}

impl<K: Hash + Eq> State<K> {
    pub fn new(stream: &Stream, options: &EngineOptions) -> Result<Self> {
        Ok(Self {
            cache: Cache::new(options),
            runner: Runner::new(stream.clone(), options),
            arena: Arena::reserved(stream, options.scratch_bytes)?,
            spare: None,
        })
    }

    pub fn plan(&self, slot: Option<&Slot>) -> Plan {
        let graph = slot.and_then(|slot| slot.graphs.first());
        let history = slot.map(|slot| &slot.history);
        (self.runner).decide(graph, history, || {
            self.cache.admits(history, self.arena.bytes())
        })
    }

    pub fn capture<T>(&mut self, bucket: K, step: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.runner.frozen {
            return Err(Error::Frozen);
        }
        let scope = Scope::enter(&self.runner.stream)?;
        let (value, mut recording) = self.record_whole(&scope, step)?;
        self.with_slot(bucket, |state, slot| {
            slot.history.pardon();
            let mut graph = state.place(slot, &mut recording)?;
            if state.runner.enabled {
                state.runner.build(&mut graph, &mut slot.history)?;
            }
            slot.graphs = smallvec::smallvec![graph];
            state.settle(slot);
            Ok(value)
        })
    }

    #[inline]
    pub fn replay(&mut self, bucket: &K) -> Result<()> {
        let Some(Slot { graphs, history }) = self.cache.hit(bucket) else {
            return Err(Error::NotCaptured);
        };
        self.runner.replay(&mut graphs[0], history)
    }

    pub fn run<T>(&mut self, bucket: K, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let plan = self.plan(self.cache.peek(&bucket));
        let scope = Scope::enter(&self.runner.stream)?;
        self.with_slot(bucket, |state, slot| {
            let start = state.runner.start_timing(plan, &slot.history)?;
            let value = match plan {
                Plan::Eager(reason) if reason != EagerReason::WarmUp => {
                    slot.history.count_eager(reason);
                    step()
                }
                _ => state.record_and_run(&scope, slot, step),
            }?;
            state.runner.stop_timing(start, &mut slot.history);
            Ok(value)
        })
    }

    pub fn check<T>(&mut self, bucket: &K, step: impl FnOnce() -> Result<T>) -> Result<()> {
        let scope = Scope::enter(&self.runner.stream)?;
        let (_outputs, recording) = self.record_whole(&scope, step)?;
        let graph = &mut self
            .cache
            .cached
            .peek_mut(bucket)
            .ok_or(Error::NotCaptured)?
            .graphs[0];
        graph.refresh()?;
        (graph.first_difference(&recording))
            .map_or(Ok(()), |found| Err(Error::Mismatch(found.into())))
    }

    /// Lends out a bucket's slot, and puts it back as the most recent even after a panic.
    fn with_slot<T>(&mut self, bucket: K, body: impl FnOnce(&mut Self, &mut Slot) -> T) -> T {
        let mut slot = self.cache.take(&bucket);
        self.runner.touch(&mut slot.history);
        let outcome = catch_unwind(AssertUnwindSafe(|| body(self, &mut slot)));
        self.cache.put(bucket, slot);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn fresh_recording(&mut self, purpose: Purpose) -> Box<Recording> {
        let mut recording = self.spare.take().unwrap_or_default();
        recording.begin(purpose);
        recording
    }

    fn record_whole<T>(
        &mut self,
        scope: &Scope,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Box<Recording>)> {
        match scope.record(self.fresh_recording(Purpose::Capture), step)? {
            (value, Recorded::Whole(recording)) => Ok((value, recording)),
            _ => unreachable!("a capture never goes eager"),
        }
    }

    fn record_and_run<T>(
        &mut self,
        scope: &Scope,
        slot: &mut Slot,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut recording = self.fresh_recording(Purpose::Run);
        if let Some(graph) = slot.graphs.first_mut() {
            graph.guide(&mut recording);
        }
        let outcome = scope.record(recording, step);
        let failed = |_: &Error| slot.history.count_eager(EagerReason::StepFailed);
        let (value, recorded) = outcome.inspect_err(failed)?;
        match recorded {
            Recorded::HostAction => slot.history.count_eager(EagerReason::HostAction),
            Recorded::Failure => slot.history.count_eager(EagerReason::StepFailed),
            Recorded::Whole(mut recording) => {
                match self.absorb(slot, &mut recording)? {
                    None => {
                        let graph = &mut slot.graphs[0];
                        self.runner.execute(graph, &mut slot.history)?;
                        graph.publish_outputs();
                    }
                    Some(reason) => {
                        slot.history.count_eager(reason);
                        recording.issue_once(&self.runner.stream)?;
                    }
                }
                recording.clear();
                self.spare = Some(recording);
            }
        }
        Ok(value)
    }

    /// Makes the slot's first graph stand for `recording`, or returns why it must run by itself.
    fn absorb(
        &mut self,
        slot: &mut Slot,
        recording: &mut Recording,
    ) -> Result<Option<EagerReason>> {
        let frozen = self.runner.frozen;
        let changes = match slot.graphs.first().map(|graph| graph.compare(recording)) {
            None => return self.adopt(slot, recording, false),
            Some(Ok(changes)) if !(frozen && changes.needs_capture) => changes,
            Some(_) if frozen => return Ok(Some(EagerReason::Frozen)),
            Some(difference) => {
                slot.history.stats.last_change = difference.err();
                slot.history.setback(EagerReason::Unstable);
                slot.graphs.clear();
                return match slot.history.holds_back() {
                    Some(reason @ EagerReason::Unstable) => Ok(Some(reason)),
                    _ => self.adopt(slot, recording, false),
                };
            }
        };
        let outcome = self.reuse(slot, recording, changes);
        if !matches!(outcome, Ok(None)) {
            slot.graphs.clear();
        }
        outcome
    }

    /// Updates whichever of the slot's graphs is closest. Unless that succeeds, none is usable.
    fn reuse(
        &mut self,
        slot: &mut Slot,
        recording: &mut Recording,
        mut changes: Changes,
    ) -> Result<Option<EagerReason>> {
        if changes.alternates {
            slot.graphs.iter_mut().for_each(Graph::release_breaks);
            let options = slot.graphs.iter().enumerate().rev();
            let compared =
                options.filter_map(|(at, graph)| Some((at, graph.compare(recording).ok()?)));
            if let Some((at, best)) =
                compared.min_by_key(|(_, changes)| (changes.alternates, changes.nodes()))
            {
                slot.graphs.swap(0, at);
                changes = best;
            }
            if changes.alternates && slot.graphs.len() == 1 && !self.runner.frozen {
                return self.adopt(slot, recording, true);
            }
        }
        let (graph, history) = (&mut slot.graphs[0], &mut slot.history);
        if let Some(difference) = graph.first_edit(recording, &changes) {
            history.stats.last_change = Some(difference);
        }
        if changes.needs_capture {
            history.setback(EagerReason::Unstable);
        } else if changes.nodes() > MANY_PATCHES && self.runner.stream.driver().rules().patches_leak
        {
            history.setback(EagerReason::ManyPatches);
        } else if graph.is_built() {
            history.success();
        }
        graph.update(recording, &changes).map(|()| None)
    }

    /// Makes a new first graph of `recording`; as a `twin`, beside the one that the slot has.
    fn adopt(
        &mut self,
        slot: &mut Slot,
        recording: &mut Recording,
        twin: bool,
    ) -> Result<Option<EagerReason>> {
        let mut graph = match self.place(slot, recording) {
            Err(Error::OverBudget { .. }) => {
                slot.history.begin_rest(EagerReason::OverBudget);
                return Ok(Some(EagerReason::OverBudget));
            }
            placed => placed?,
        };
        if twin {
            graph.share_warm_up(&slot.graphs[0]);
        }
        slot.graphs.insert(0, graph);
        self.settle(slot);
        Ok(None)
    }

    /// Gives a recording its memory. If the arena has to change, the other graphs move with it.
    fn place(&mut self, slot: &mut Slot, recording: &mut Recording) -> Result<Graph> {
        let stream = self.runner.stream.clone();
        stream.context().collect();
        let packing = recording.pack();
        let class = |bytes: usize| size_class(bytes.min(isize::MAX as usize / 2));
        let uploads = recording
            .locals
            .iter()
            .filter(|local| matches!(local.kind, LocalKind::Upload(_)));
        let own_bytes = uploads.map(|local| class(local.bytes)).sum::<usize>()
            + Recording::bytes_of(recording.blocks(), Block::is_orphan);
        let limit_bytes = self.cache.max_bytes.unwrap_or(usize::MAX);

        let budget_bytes = limit_bytes.saturating_sub(own_bytes);
        let mut scratch = (packing.bytes).and_then(|bytes| self.arena.fitting(bytes, budget_bytes));
        let new_arena = packing.bytes.filter(|_| scratch.is_none()).map(class);
        let bytes = own_bytes.saturating_add(new_arena.unwrap_or(0));
        if bytes > limit_bytes {
            return Err(Error::OverBudget { bytes, limit_bytes });
        }
        if let Some(bytes) = new_arena {
            let block = scratch.insert(self.arena.replace(&stream, bytes)?);
            let others = self.cache.cached.iter_mut().map(|(_, slot)| slot);
            for Slot { graphs, history } in others.chain([&mut *slot]) {
                for graph in graphs {
                    let was_built = graph.is_built();
                    graph.move_scratch(block);
                    // Done now, so that its next replay has nothing to catch up on.
                    match graph.is_built() {
                        true => self.runner.patch(graph, history)?,
                        false if was_built => self.runner.build(graph, history)?,
                        false => None,
                    };
                }
            }
        }
        slot.history.bytes = (own_bytes, packing.bytes.unwrap_or(0));
        Graph::new(&stream, recording, &packing, scratch.as_ref())
    }

    /// Brings the cache within its limits, now that `slot` has a new graph.
    fn settle(&mut self, slot: &Slot) {
        self.cache.make_room(&slot.graphs);
        self.runner.stream.context().collect();
    }
}
