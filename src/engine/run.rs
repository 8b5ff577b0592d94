//! `run`: record the step, make one of the bucket's graphs stand for it, and queue that graph.
//!
//! The step is recorded whatever the plan, so the plan decides only how it reaches the device. If no
//! graph can stand for it, it is issued once, and the bucket has nothing to replay.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::cache::{Cache, Lent};
use super::entry::{BucketId, Entry};
use super::history::History;
use super::runner::Runner;
use super::{EagerReason, Plan};
use crate::graph::{Graph, OnUpdate};
use crate::memory::Block;
use crate::record::{Changes, Purpose, Recording};
use crate::stream::{OpenStep, Recorded};
use crate::{Difference, Error, Result};

/// On HIP, k patches of an n-node graph cost about k times n, and make the host wait.
const MANY_PATCHES: usize = 16;

/// What is known of a step before it is recorded.
#[derive(Clone, Copy)]
struct Outlook {
    /// Why it will be eager, unless that is only to warm up for a capture.
    eager: Option<EagerReason>,
    /// Whether the bucket may get a graph if it has none.
    may_add: bool,
}

impl Outlook {
    fn new(plan: Plan, is_admitted: bool) -> Self {
        let eager = match plan {
            Plan::Eager(reason) if reason != EagerReason::WarmUp => Some(reason),
            _ => None,
        };
        let lacks_memory = matches!(
            eager,
            Some(EagerReason::OverBudget | EagerReason::LowMemory)
        );
        Self {
            eager,
            may_add: is_admitted && !lacks_memory,
        }
    }
}

/// What became of a recording.
enum Outcome {
    /// The bucket's latest graph stands for it, and is to be bound to this arena.
    Cached(Option<Arc<Block>>),
    Uncached(Box<Recording>, EagerReason),
}

fn uncached(recording: Recording, reason: EagerReason) -> Result<Outcome> {
    Ok(Outcome::Uncached(Box::new(recording), reason))
}

/// The closures of the last step's breaks may own its outputs, which the next step would reuse. They
/// cannot be dropped inside a step, so this is called before `run`, in a turn of its own.
pub(super) fn release_breaks(cache: &Cache, id: BucketId) {
    let mut entry = cache.entry(id);
    if (entry.latest.as_ref()).is_some_and(|graph| graph.step().holds_breaks()) {
        entry.supersede();
    }
}

impl Runner {
    /// Queues `step` exactly once, unless it returns the recording. That happens when the device is
    /// full, and closures that wait to be dropped may own the memory. The caller then ends its turn,
    /// and calls [`issue_once`](Self::issue_once).
    pub fn run(
        &mut self,
        cache: &Cache,
        id: BucketId,
        step: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Option<Box<Recording>>> {
        let _in_run = cache.enter_run();
        let open = OpenStep::open(&self.queue)?;
        let mut entry = cache.entry(id);
        let entries = cache.lock();
        let plan = self.plan(cache, &entries, Some(&entry));
        let is_admitted = entry.graphs().next().is_some() || entries.admits(Some(&entry.history));
        let outlook = Outlook::new(plan, is_admitted && !cache.is_frozen());
        drop(entries);
        self.touch(&mut entry.history);
        let start = self.start_timing(plan, &entry.history)?;
        let guide = entry
            .graphs()
            .next()
            .map(|it| it.step().guide(Purpose::Run));
        // The step may allocate, and may then need the memory of this bucket's graphs too.
        drop(entry);

        let recorded = open.record(Purpose::Run, guide, step);
        let mut entry = cache.entry(id);
        let recorded =
            recorded.inspect_err(|_| entry.history.count_eager(EagerReason::StepFailed))?;
        entry.supersede();
        match recorded {
            Recorded::HostAction => entry.history.count_eager(EagerReason::HostAction),
            Recorded::Failure => entry.history.count_eager(EagerReason::StepFailed),
            Recorded::Whole(recording) => {
                match self.cache_step(cache, &mut entry, recording, outlook)? {
                    Outcome::Cached(scratch) => {
                        let Entry {
                            latest, history, ..
                        } = &mut *entry;
                        let graph = latest.as_mut().expect("the step was cached");
                        self.execute(cache, &mut graph.ready(scratch)?, history)?;
                    }
                    Outcome::Uncached(mut recording, reason) => {
                        entry.history.count_eager(reason);
                        drop(entry);
                        recording.detach();
                        let peak_bytes = recording.peak_bytes();
                        if !self.queue.context().make_available(peak_bytes)? {
                            return Ok(Some(recording));
                        }
                        recording.issue_once(&self.queue)?;
                        entry = cache.entry(id);
                    }
                }
            }
        }
        self.stop_timing(start, &mut entry.history);
        let has_new_graph = entry.has_new_graph;
        drop(entry);
        if has_new_graph {
            self.after_new_graph(cache)?;
        }
        Ok(None)
    }

    /// Queues a recording that [`run`](Self::run) returned.
    pub fn issue_once(&self, cache: &Cache, recording: Recording) -> Result<()> {
        let _in_run = cache.enter_run();
        let _open = OpenStep::open(&self.queue)?;
        recording.issue_once(&self.queue)
    }

    /// Updates the entry's closest graph, or else makes a new one.
    fn cache_step(
        &mut self,
        cache: &Cache,
        entry: &mut Lent<'_>,
        mut recording: Recording,
        outlook: Outlook,
    ) -> Result<Outcome> {
        let is_frozen = cache.is_frozen();
        let frozen = outlook.eager.unwrap_or(EagerReason::Frozen);
        match closest(entry, &recording) {
            None if outlook.may_add => self.add_graph(cache, entry, recording),
            None => uncached(recording, outlook.eager.unwrap_or(EagerReason::Overflow)),

            // The structure has changed.
            Some(Err(_)) if is_frozen => uncached(recording, frozen),
            Some(Err(difference)) => {
                entry.history.stats.last_change = Some(difference);
                if outlook.eager.is_none() {
                    entry.history.setback(EagerReason::Unstable);
                }
                recording.detach();
                entry.drop_graphs();
                self.add_graph(cache, entry, recording)
            }

            // Only values have. An update must not cost a frozen engine execs that it cannot rebuild.
            Some(Ok((index, changes)))
                if is_frozen && changes.needs_capture && entry.spares[index].graph().is_built() =>
            {
                uncached(recording, frozen)
            }
            // A second graph lets the bucket alternate between two sets of buffers with no patch.
            Some(Ok((_, changes)))
                if changes.swaps_buffers && entry.spares.len() == 1 && !is_frozen =>
            {
                self.add_graph(cache, entry, recording)
            }
            Some(Ok((index, changes))) => {
                let graph = entry.spares[index].graph();
                let is_built = graph.is_built();
                if let Some(edit) = graph.step().first_edit(&recording, &changes) {
                    entry.history.stats.last_change = Some(edit);
                }
                let closures = match outlook.eager {
                    Some(_) => OnUpdate::ReplaceClosures,
                    None => {
                        self.judge(&changes, is_built, &mut entry.history);
                        OnUpdate::KeepClosures
                    }
                };
                self.update_graph(cache, entry, recording, (index, changes), closures)
            }
        }
    }

    /// Notes how well a graph serves a step with these changes.
    fn judge(&self, changes: &Changes, is_built: bool, history: &mut History) {
        if changes.needs_capture {
            history.setback(EagerReason::Unstable);
        } else if changes.nodes() > MANY_PATCHES && self.queue.driver().rules().patches_leak {
            history.setback(EagerReason::ManyPatches);
        } else if is_built {
            history.success();
        }
    }

    fn update_graph(
        &mut self,
        cache: &Cache,
        entry: &mut Lent<'_>,
        recording: Recording,
        (index, changes): (usize, Changes),
        closures: OnUpdate,
    ) -> Result<Outcome> {
        let step = entry.spares[index].graph().step();
        let memory = (step.prepare_update(changes))
            .and_then(|update| Ok((update, cache.scratch(&self.queue, step.scratch_bytes())?)));
        let (update, scratch) = match memory {
            Err(Error::OutOfMemory { .. }) => return self.start_afresh(cache, entry, recording),
            memory => memory?,
        };
        let spare = entry.spares.remove(index);
        entry.latest = Some(spare.update(recording, update, closures)?);
        Ok(Outcome::Cached(scratch))
    }

    /// Makes a graph of `recording`, beside the spare that the entry may have.
    fn add_graph(
        &mut self,
        cache: &Cache,
        entry: &mut Lent<'_>,
        recording: Recording,
    ) -> Result<Outcome> {
        let shortages = cache.shortages.load(SeqCst);
        let memory = match self.find_memory(cache, &recording, &mut entry.history) {
            Err(Error::OverBudget { .. }) => {
                entry.drop_graphs();
                entry.history.back_off(EagerReason::OverBudget);
                return uncached(recording, EagerReason::OverBudget);
            }
            Err(Error::OutOfMemory { .. }) => return self.start_afresh(cache, entry, recording),
            memory => memory?,
        };
        // Buckets that keep evicting one another are better off eager.
        if cache.shortages.load(SeqCst) != shortages {
            entry.history.setback(EagerReason::LowMemory);
        }
        let (step, scratch) = self.place(recording, memory);
        entry.latest = Some(Graph::new(step, entry.spares.first()));
        entry.has_new_graph = true;
        Ok(Outcome::Cached(scratch))
    }

    /// The other buckets have given up all that they can, so this one's graphs go too. Eager is last.
    fn start_afresh(
        &mut self,
        cache: &Cache,
        entry: &mut Lent<'_>,
        mut recording: Recording,
    ) -> Result<Outcome> {
        let had_graphs = !entry.spares.is_empty();
        recording.detach();
        entry.drop_graphs();
        entry.history.setback(EagerReason::LowMemory);
        match had_graphs && !cache.is_frozen() {
            true => self.add_graph(cache, entry, recording),
            false => uncached(recording, EagerReason::LowMemory),
        }
    }
}

/// The spare that needs the fewest changes, or else the first difference in structure.
fn closest(entry: &Entry, recording: &Recording) -> Option<Result<(usize, Changes), Difference>> {
    let compare = |index: usize| Some(entry.spares.get(index)?.graph().step().compare(recording));
    let cost = |changes: &Changes| (changes.swaps_buffers, changes.nodes());
    let choose = |first: Changes| match first.swaps_buffers.then(|| compare(1)).flatten() {
        Some(Ok(second)) if cost(&second) <= cost(&first) => (1, second),
        _ => (0, first),
    };
    Some(compare(0)?.map(choose))
}
