//! Gets one cached graph onto the device: builds it if need be, patches it, and launches it, or
//! else runs its recording eagerly and counts why.

use std::time::Instant;

use super::history::History;
use super::{EagerReason, EngineOptions, Plan, StepTime};
use crate::graph::{Capturer, Graph, Patching};
use crate::stream::Scope;
use crate::{Error, Result, Stream};

pub(super) struct Runner {
    pub stream: Stream,
    pub enabled: bool,
    pub frozen: bool,
    keep_faster: bool,
    patch_budget: usize,
    capturer: Capturer,
    clock: u64,
}

impl Runner {
    pub fn new(stream: Stream, options: &EngineOptions) -> Self {
        Self {
            stream,
            enabled: true,
            frozen: false,
            keep_faster: options.keep_faster,
            patch_budget: options.patch_budget,
            capturer: Capturer::default(),
            clock: 0,
        }
    }

    /// The one decision behind `plan`, `run` and `replay`.
    #[inline]
    pub fn decide(
        &self,
        graph: Option<&Graph>,
        history: Option<&History>,
        admitted: impl FnOnce() -> bool,
    ) -> Plan {
        if !self.enabled {
            return Plan::Eager(EagerReason::Disabled);
        }
        if let Some(reason) = history.and_then(History::holds_back) {
            return Plan::Eager(reason);
        }
        match graph {
            Some(graph) if graph.is_built() => Plan::Replay,
            _ if self.frozen => Plan::Eager(EagerReason::Frozen),
            Some(graph) if graph.needs_warm_up(&self.capturer) => Plan::Eager(EagerReason::WarmUp),
            None if !admitted() => Plan::Eager(EagerReason::Overflow),
            _ => Plan::Capture,
        }
    }

    #[inline]
    pub fn touch(&mut self, history: &mut History) {
        self.clock += 1;
        history.last_used = self.clock;
    }

    /// Runs the step that `graph` stands for, with its patched parameters as they are now.
    ///
    /// Between two tokens the host's caches go cold, so the usual case costs what it touches. Keep
    /// it short, and the rest out of line.
    #[inline]
    pub fn replay(&mut self, graph: &mut Graph, history: &mut History) -> Result<()> {
        graph.refresh()?;
        let plan = self.decide(Some(graph), Some(history), || true);
        if plan != Plan::Replay || graph.has_breaks() || graph.is_dirty() || self.times(history) {
            return self.replay_in_scope(graph, history);
        }
        // One exec goes to the driver in one call, so other threads need not be kept off the stream.
        self.touch(history);
        launch(plan, graph, history)
    }

    #[cold]
    #[inline(never)]
    fn replay_in_scope(&mut self, graph: &mut Graph, history: &mut History) -> Result<()> {
        let plan = self.decide(Some(graph), Some(history), || true);
        let _scope = Scope::enter(&self.stream)?;
        self.touch(history);
        let start = self.start_timing(plan, history)?;
        self.execute(graph, history)?;
        self.stop_timing(start, history);
        Ok(())
    }

    /// Runs the step that `graph` stands for, exactly once. The thread is in a scope.
    #[inline]
    pub fn execute(&mut self, graph: &mut Graph, history: &mut History) -> Result<()> {
        let plan = self.decide(Some(graph), Some(history), || true);
        let obstacle = match plan {
            Plan::Eager(reason) => Some(reason),
            Plan::Capture => self.build(graph, history)?,
            Plan::Replay => self.patch(graph, history)?,
        };
        if let Some(reason) = obstacle {
            history.count_eager(reason);
            return match reason {
                EagerReason::WarmUp => graph.issue_as_warm_up(&mut self.capturer),
                _ => graph.issue_eagerly(),
            };
        }
        launch(plan, graph, history)
    }

    /// Builds the execs, or returns why the step must be eager.
    pub fn build(
        &mut self,
        graph: &mut Graph,
        history: &mut History,
    ) -> Result<Option<EagerReason>> {
        let start = Instant::now();
        if let Err(error) = graph.build(&mut self.capturer) {
            return give_up(error, history);
        }
        let (time, stats) = (start.elapsed(), &mut history.stats);
        stats.counters.captures += 1;
        stats.counters.capture_time += time;
        tracing::debug!(
            bucket = stats.id,
            launches = graph.launches(),
            ?time,
            "captured"
        );
        Ok(None)
    }

    /// Brings the execs up to date, or returns why the step must be eager.
    #[inline]
    pub fn patch(
        &mut self,
        graph: &mut Graph,
        history: &mut History,
    ) -> Result<Option<EagerReason>> {
        if !graph.is_dirty() {
            return Ok(None);
        }
        match graph.patch(self.patch_budget) {
            Ok(Patching::NoHeadroom) => Ok(Some(EagerReason::LowMemory)),
            Ok(Patching::Done { patches, renewals }) => {
                history.stats.counters.patches += patches as u64;
                history.stats.counters.renewals += renewals as u64;
                tracing::trace!(bucket = history.stats.id, patches, renewals, "patched");
                Ok(None)
            }
            Err(error) => {
                graph.unbuild();
                give_up(error, history)
            }
        }
    }

    #[inline]
    fn times(&self, history: &History) -> bool {
        self.keep_faster && history.is_on_trial()
    }

    /// Starts the clock, with the device idle, if this step is one that `keep_faster` times.
    #[inline]
    pub fn start_timing(&self, plan: Plan, history: &History) -> Result<Option<Instant>> {
        let counts = matches!(plan, Plan::Replay | Plan::Eager(EagerReason::Timing));
        if !(counts && self.times(history)) {
            return Ok(None);
        }
        self.stream.timeline().mark().wait()?;
        Ok(Some(Instant::now()))
    }

    #[inline]
    pub fn stop_timing(&self, start: Option<Instant>, history: &mut History) {
        let Some(start) = start else { return };
        let call = start.elapsed();
        // The step has been queued, so a failure here is left for the next call to report.
        if self.stream.timeline().mark().wait().is_ok() {
            let completion = start.elapsed();
            history.add_time(StepTime { call, completion });
        }
    }
}

#[inline]
fn launch(plan: Plan, graph: &mut Graph, history: &mut History) -> Result<()> {
    graph.launch()?;
    history.stats.counters.replays += 1;
    history.stats.counters.hits += u64::from(plan == Plan::Replay);
    Ok(())
}

/// After a failure that eager launches would not share, rests the bucket and goes on.
fn give_up(error: Error, history: &mut History) -> Result<Option<EagerReason>> {
    if matches!(error, Error::DeviceLost { .. } | Error::StreamStuck { .. }) {
        return Err(error);
    }
    tracing::warn!(bucket = history.stats.id, %error, "no graph; running eagerly");
    history.stats.last_failure = Some(error.to_string());
    history.begin_rest(EagerReason::CaptureFailed);
    Ok(Some(EagerReason::CaptureFailed))
}
