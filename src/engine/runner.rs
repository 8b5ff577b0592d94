//! Gets a bucket's graph onto the device: builds it if need be, patches it, and launches it, or else
//! issues its step eagerly and counts why. This is all of `replay`, and the end of `run`.

use std::sync::Arc;
use std::time::Instant;

use super::cache::Cache;
use super::entries::Entries;
use super::entry::{BucketId, Entry};
use super::framework::Wrapping;
use super::history::History;
use super::{EagerReason, EngineOptions, Plan, StepTime};
use crate::graph::{Bound, BuildError, Capturer, Graph, Patching, Ready};
use crate::queue::Queue;
use crate::stream::OpenStep;
use crate::sync::drop_later;
use crate::{Error, Result};

pub(super) struct Runner {
    pub queue: Arc<Queue>,
    pub enabled: bool,
    pub framework: Wrapping,
    keep_faster: bool,
    patch_budget: usize,
    capturer: Capturer,
    clock: u64,
}

impl Runner {
    pub fn new(queue: &Arc<Queue>, options: &EngineOptions) -> Self {
        Self {
            queue: queue.clone(),
            enabled: true,
            framework: Wrapping::new(queue, options),
            keep_faster: options.keep_faster,
            patch_budget: options.patch_budget,
            capturer: Capturer::default(),
            clock: 0,
        }
    }

    /// What the next step of a bucket would do.
    pub fn plan(&self, cache: &Cache, entries: &Entries, entry: Option<&Entry>) -> Plan {
        let (graph, history) = (
            entry.and_then(|it| it.graphs().next()),
            entry.map(|it| &it.history),
        );
        match self.decide(cache, graph, history) {
            Plan::Capture if graph.is_none() && !entries.admits(history) => {
                Plan::Eager(EagerReason::Overflow)
            }
            plan => plan,
        }
    }

    /// The one decision behind `plan`, `run` and `replay`.
    #[inline]
    fn decide(&self, cache: &Cache, graph: Option<&Graph>, history: Option<&History>) -> Plan {
        match graph.filter(|graph| graph.is_whole()) {
            Some(graph) if graph.is_built() => return Plan::Replay,
            Some(_) => return Plan::Capture,
            None => {}
        }
        if !self.enabled {
            return Plan::Eager(EagerReason::Disabled);
        }
        if let Some(reason) = history.and_then(History::holds_back) {
            return Plan::Eager(reason);
        }
        match graph {
            Some(graph) if graph.is_built() => Plan::Replay,
            _ if cache.is_frozen() => Plan::Eager(EagerReason::Frozen),
            Some(graph) if graph.needs_warm_up(&self.capturer) => Plan::Eager(EagerReason::WarmUp),
            _ => Plan::Capture,
        }
    }

    #[inline]
    pub fn touch(&mut self, history: &mut History) {
        self.clock += 1;
        history.last_used = self.clock;
    }

    /// Queues a bucket's latest step, with its parameters as they are now.
    ///
    /// Between two tokens the host's caches go cold, so the usual case costs what it touches. It is
    /// one call to the driver, which needs no open step and can be made under the cache's lock.
    #[inline]
    pub fn replay(&mut self, cache: &Cache, id: BucketId) -> Result<()> {
        let mut entries = cache.lock();
        let (entry, arena) = entries.hit(id).ok_or(Error::NotCaptured)?;
        let (graph, history) = (
            entry.latest.as_mut().ok_or(Error::NotCaptured)?,
            &mut entry.history,
        );
        self.touch(history);
        graph.check_watches()?;
        let bytes = graph.step().scratch_bytes();
        let scratch = (bytes > 0).then(|| arena.fitting(bytes).cloned());
        if self.decide(cache, Some(graph), Some(history)) == Plan::Replay
            && (!self.is_timing(history) || graph.is_whole())
            && !matches!(scratch, Some(None))
        {
            let mut ready = graph.ready(scratch.flatten())?;
            if ready.is_one_call() {
                return launch(Plan::Replay, &mut ready, history);
            }
        }
        drop(entries);
        self.replay_as_step(cache, id)
    }

    /// A replay that allocates, builds, patches, breaks, is timed or is eager.
    #[cold]
    #[inline(never)]
    pub fn replay_as_step(&mut self, cache: &Cache, id: BucketId) -> Result<()> {
        let _step = OpenStep::open(&self.queue)?;
        let mut entry = cache
            .lend(|it| it.take_quietly(id))
            .ok_or(Error::NotCaptured)?;
        let Entry {
            latest, history, ..
        } = &mut *entry;
        let graph = latest.as_mut().ok_or(Error::NotCaptured)?;
        let scratch = cache.scratch(&self.queue, graph.step().scratch_bytes())?;
        let mut ready = graph.ready(scratch)?;
        let plan = self.decide(cache, Some(ready.bound().graph()), Some(history));
        let start = match ready.bound().graph().is_whole() {
            true => None,
            false => self.start_timing(plan, history)?,
        };
        self.execute(cache, &mut ready, history)?;
        self.stop_timing(start, history);
        Ok(())
    }

    /// Queues a graph's step exactly once. The thread has a step open.
    pub fn execute(
        &mut self,
        cache: &Cache,
        ready: &mut Ready<'_>,
        history: &mut History,
    ) -> Result<()> {
        let plan = self.decide(cache, Some(ready.bound().graph()), Some(history));
        let obstacle = match plan {
            Plan::Eager(reason) => Some(reason),
            Plan::Capture => (self.build(ready.bound(), history).err())
                .map(|error| fall_back(error, history))
                .transpose()?,
            Plan::Replay => self.patch(ready.bound(), history)?,
        };
        let Some(reason) = obstacle else {
            return launch(plan, ready, history);
        };
        history.count_eager(reason);
        match reason {
            EagerReason::WarmUp => ready.issue_as_warm_up(&mut self.capturer),
            _ => ready.issue_eagerly(),
        }
    }

    pub fn build(
        &mut self,
        bound: &mut Bound<'_>,
        history: &mut History,
    ) -> Result<(), BuildError> {
        let start = Instant::now();
        bound.build(&mut self.capturer)?;
        let (time, stats) = (start.elapsed(), &mut history.stats);
        stats.counters.captures += 1;
        stats.counters.capture_time += time;
        let launches = bound.graph().step().ops().len();
        tracing::debug!(bucket = stats.id, launches, ?time, "captured");
        Ok(())
    }

    /// Brings the execs up to date, or returns why the step must be eager.
    pub fn patch(
        &mut self,
        bound: &mut Bound<'_>,
        history: &mut History,
    ) -> Result<Option<EagerReason>> {
        if !bound.is_stale() {
            return Ok(None);
        }
        match bound.patch(self.patch_budget) {
            Ok(Patching::NoHeadroom) => Ok(Some(EagerReason::LowMemory)),
            Ok(Patching::Done { patches, renewals }) => {
                history.stats.counters.patches += patches as u64;
                history.stats.counters.renewals += renewals as u64;
                tracing::trace!(bucket = history.stats.id, patches, renewals, "patched");
                Ok(None)
            }
            Err(error) => fall_back(error.into(), history).map(Some),
        }
    }

    #[inline]
    fn is_timing(&self, history: &History) -> bool {
        self.keep_faster && history.lacks_times()
    }

    /// Starts the clock, with the device idle, if this step is one that `keep_faster` times.
    pub fn start_timing(&self, plan: Plan, history: &History) -> Result<Option<Instant>> {
        let counts = matches!(plan, Plan::Replay | Plan::Eager(EagerReason::Timing));
        if !(counts && self.is_timing(history)) {
            return Ok(None);
        }
        self.queue.timeline.mark().wait()?;
        Ok(Some(Instant::now()))
    }

    pub fn stop_timing(&self, start: Option<Instant>, history: &mut History) {
        let Some(start) = start else { return };
        let call = start.elapsed();
        // The step has been queued, so a failure here is left for the next call to report.
        if self.queue.timeline.mark().wait().is_ok() {
            let completion = start.elapsed();
            history.add_time(StepTime { call, completion });
        }
    }
}

#[inline]
fn launch(plan: Plan, ready: &mut Ready<'_>, history: &mut History) -> Result<()> {
    ready.launch()?;
    history.stats.counters.replays += 1;
    history.stats.counters.hits += u64::from(plan == Plan::Replay);
    Ok(())
}

/// After a failure that eager launches may not share, backs the bucket off and says why it is eager.
pub(super) fn fall_back(error: BuildError, history: &mut History) -> Result<EagerReason> {
    let (reason, cause) = match error {
        BuildError::Refused(error @ (Error::DeviceLost { .. } | Error::StreamStuck { .. })) => {
            return Err(error);
        }
        BuildError::Refused(error) => (EagerReason::CaptureFailed, error.to_string()),
        BuildError::Foreign(name, error) => {
            let cause = format!("the foreign call `{name}` failed: {error}");
            drop_later(error);
            (EagerReason::StepFailed, cause)
        }
    };
    tracing::warn!(
        bucket = history.stats.id,
        cause,
        "no graph; running eagerly"
    );
    history.stats.last_failure = Some(cause);
    history.back_off(reason);
    Ok(reason)
}
