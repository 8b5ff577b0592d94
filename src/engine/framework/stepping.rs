//! `step_framework`: when a step warms up, is captured, is checked, is replayed or goes eager.
//!
//! A call takes one turn, unless that turn throws its capture away. The closure's outputs are then
//! dropped, which can only happen between turns, and it shows whether the closure has kept anything
//! else that it made. Such a tensor would never be written.

use super::adopted::Framework;
use super::capture::{Captured, Leftovers};
use super::compare::{self, Doubt, HostBytes};
use super::{Outputs, Step};
use crate::engine::cache::Cache;
use crate::engine::capture::check_budget;
use crate::engine::entry::{BucketId, Entry};
use crate::engine::runner::Runner;
use crate::graph::Graph;
use crate::record::Recording;
use crate::stream::OpenStep;
use crate::{Difference, EagerReason, Error, Plan, Result};

/// The unchecked replays before each check of a graph. The last repeats.
const GAPS: [u32; 6] = [0, 0, 16, 128, 1024, 4096];

/// When a graph is next checked. At first that is twice in a row, which suits a graph that was
/// captured ahead of time.
#[derive(Default)]
pub(in crate::engine) struct Schedule {
    /// The position in [`GAPS`].
    stage: usize,
    unchecked: u32,
}

impl Schedule {
    /// Says whether this step is to be checked, and otherwise counts it.
    fn is_due(&mut self) -> bool {
        let is_due = self.unchecked >= GAPS[self.stage];
        self.unchecked += u32::from(!is_due);
        is_due
    }

    fn advance(&mut self) {
        self.stage = (self.stage + 1).min(GAPS.len() - 1);
        self.unchecked = 0;
    }
}

/// Which of a call's turns this is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    First,
    /// A capture was thrown away, and has left nothing behind.
    Again,
    /// A check has passed, but the closure keeps what it makes, so its graph must be the newest.
    Recapture,
}

pub(super) enum Stepped {
    Ran(Outputs),
    /// Nothing has run: a check has passed, or else a capture could not run for this reason.
    Discarded(Option<Error>),
}

/// One turn of one call.
pub(super) struct Stepper<'a> {
    pub runner: &'a mut Runner,
    pub cache: &'a Cache,
    pub id: BucketId,
    pub step: Step<'a>,
    pub leftovers: &'a mut Leftovers,
}

/// `None` unless the bucket has a graph of a framework's step.
pub(super) fn kept_outputs(cache: &Cache, id: BucketId) -> Option<Outputs> {
    let entries = cache.lock();
    let framework = Framework::of(entries.peek(id)?.latest.as_ref()?)?;
    Some(Outputs::clone(&framework.outputs))
}

/// The first way in which a replay of `graph` would not do what `captured` does.
pub(super) fn difference(
    graph: &mut Graph,
    captured: &Captured,
    doubt: Doubt,
) -> Result<Option<Difference>> {
    graph.step().check_inputs()?;
    graph.refresh()?;
    let new = (&captured.recording, &captured.trace);
    Ok(match Framework::of(graph) {
        Some(old) => compare::first_difference((graph.step(), &old.trace), new, doubt),
        None => graph.step().first_difference(new.0),
    })
}

impl Stepper<'_> {
    /// `accept` refuses outputs of another type than the caller's.
    pub fn take_turn(
        mut self,
        attempt: Attempt,
        accept: fn(&Outputs) -> Result<()>,
    ) -> Result<Stepped> {
        if attempt == Attempt::Recapture {
            return self.capture();
        }
        if let Some(outputs) = kept_outputs(self.cache, self.id).filter(|_| self.runner.enabled) {
            accept(&outputs)?;
            let outcome = match attempt == Attempt::First && self.is_check_due() {
                true => self.check(),
                false => (self.runner.replay(self.cache, self.id)).map(|()| Stepped::Ran(outputs)),
            };
            let Err(Error::MemoryFreed(at)) = outcome else {
                return outcome;
            };
            let mut entry = self.cache.entry(self.id);
            start_afresh(&mut entry);
            entry.history.stats.last_change = Some(*at);
            entry.history.setback(EagerReason::Unstable);
        }
        if let Some(reason) = self.reason_for_eager() {
            return self.call_eagerly(reason);
        }
        // This capture is the first of two steps in a row.
        let mut checks = Schedule::default();
        checks.advance();
        self.cache.entry(self.id).history.checks = checks;
        self.capture()
    }

    fn is_check_due(&self) -> bool {
        let mut entries = self.cache.lock();
        entries.hit(self.id).is_some_and(|(entry, _)| {
            entry.history.success();
            self.runner.framework.checks_steps && entry.history.checks.is_due()
        })
    }

    fn reason_for_eager(&self) -> Option<EagerReason> {
        let entries = self.cache.lock();
        let entry = entries.peek(self.id);
        match self.runner.plan(self.cache, &entries, entry) {
            _ if !self.runner.enabled => Some(EagerReason::Disabled),
            Plan::Eager(reason) => Some(reason),
            _ if self.cache.is_frozen() => Some(EagerReason::Frozen),
            _ if !entry.is_some_and(|it| it.history.is_warm) => Some(EagerReason::WarmUp),
            _ => None,
        }
    }

    fn call_eagerly(self, reason: EagerReason) -> Result<Stepped> {
        let queue = self.runner.queue.clone();
        let _open = OpenStep::open(&queue)?;
        let mut entry = self.cache.entry(self.id);
        self.runner.touch(&mut entry.history);
        entry.history.count_eager(reason);
        drop(entry);
        queue.timeline.expose();
        let mut outputs = None;
        (queue.driver()).with_current(&mut || (self.step)().map(|it| outputs = Some(it)))?;
        self.cache.entry(self.id).history.is_warm = true;
        Ok(Stepped::Ran(outputs.expect("the step has returned")))
    }

    fn capture(mut self) -> Result<Stepped> {
        let open = OpenStep::open(&self.runner.queue)?;
        match (self.runner.framework).capture(&open, self.step, self.leftovers) {
            Err(error @ Error::OutOfMemory { .. }) => self.give_up(error),
            captured => self.run(open, captured?),
        }
    }

    /// Runs a captured step, and makes it the bucket's graph if it can be.
    fn run(&mut self, open: OpenStep, captured: Captured) -> Result<Stepped> {
        let (outputs, frees) = (Outputs::clone(&captured.outputs), captured.frees.clone());
        let (recording, framework) = match self.settle(captured) {
            Ok(settled) => settled,
            Err(error) => return self.give_up(error),
        };
        let mut entry = self.cache.entry(self.id);
        let budget = check_budget(
            self.cache,
            &recording,
            &recording.pack(),
            &mut entry.history,
        );
        let obstacle = match frees {
            Some(at) => {
                tracing::warn!(bucket = self.id, cause = %at, "the step frees older memory");
                entry.history.stats.last_change = Some(at);
                Some(EagerReason::Unstable)
            }
            None => budget.is_err().then_some(EagerReason::OverBudget),
        };
        drop(entry);
        if let Some(reason) = obstacle {
            let stepped = self.run_once(recording, framework, reason)?;
            if let Stepped::Ran(_) = stepped {
                self.cache.entry(self.id).history.back_off(reason);
            }
            return Ok(stepped);
        }
        if let Err(error) = (self.runner).capture(self.cache, self.id, recording, Some(framework)) {
            return self.give_up(error);
        }
        drop(open);
        self.runner.replay_as_step(self.cache, self.id)?;
        Ok(Stepped::Ran(outputs))
    }

    /// Captures the step again, and compares it with the bucket's graph.
    fn check(&mut self) -> Result<Stepped> {
        let open = OpenStep::open(&self.runner.queue)?;
        let mut entry = self.cache.entry(self.id);
        let compared = self.compare(&open, &mut entry);
        let (captured, difference) = match compared {
            // The older graph names the memory that has just gone.
            Ok((captured, None)) if captured.frees.is_some() => {
                drop(entry);
                return self.run(open, captured);
            }
            Ok((_, None)) => {
                entry.history.checks.advance();
                return Ok(Stepped::Discarded(None));
            }
            Ok((captured, Some(difference))) => (captured, difference),
            Err(error) => {
                start_afresh(&mut entry);
                drop(entry);
                return match error {
                    Error::OutOfMemory { .. } => self.give_up(error),
                    _ => Err(error),
                };
            }
        };
        tracing::warn!(
            bucket = self.id,
            cause = %difference,
            "the step differs from its graph, so this bucket runs eagerly from now on; \
             keep that value in device memory"
        );
        entry.drop_graphs();
        entry.history.has_host_value = true;
        entry.history.stats.last_change = Some(difference.clone());
        if entry.history.checks.unchecked > 0 {
            return Err(Error::Mismatch(Box::new(difference)));
        }
        drop(entry);
        match self.settle(captured) {
            Ok((recording, framework)) => {
                self.run_once(recording, framework, EagerReason::HostValue)
            }
            Err(error) => self.give_up(error),
        }
    }

    fn compare(
        &mut self,
        open: &OpenStep,
        entry: &mut Entry,
    ) -> Result<(Captured, Option<Difference>)> {
        let graph = entry.latest.as_mut().ok_or(Error::NotCaptured)?;
        graph.check_watches()?;
        let trace = &Framework::of(graph).ok_or(Error::NotCaptured)?.trace;
        if !trace.layout.host_reads.is_empty() {
            self.runner.queue.timeline.mark().wait()?;
        }
        // SAFETY: the watches have just found that memory live, and the stream is idle.
        let host_bytes = unsafe { HostBytes::read(trace) };
        entry.history.stats.counters.checks += 1;
        let captured = (self.runner.framework).capture(open, self.step, self.leftovers)?;
        let difference = difference(graph, &captured, Doubt::Fails)?;
        // SAFETY: an equal capture has just copied from that memory, and has run nothing.
        let difference = difference.or_else(|| unsafe { host_bytes.first_change() });
        Ok((captured, difference))
    }

    fn settle(&self, captured: Captured) -> Result<(Recording, Box<Framework>)> {
        captured.settle(&self.runner.queue, &self.runner.framework.pages)
    }

    /// Runs a captured step that is not to be cached.
    fn run_once(
        &mut self,
        recording: Recording,
        framework: Box<Framework>,
        reason: EagerReason,
    ) -> Result<Stepped> {
        let queue = self.runner.queue.clone();
        let outputs = Outputs::clone(&framework.outputs);
        let mut entry = self.cache.entry(self.id);
        entry.drop_graphs();
        self.runner.touch(&mut entry.history);
        let prepare = || {
            let placement = recording.find_memory(recording.pack(), &queue)?;
            let scratch = self.cache.scratch(&queue, placement.scratch_bytes)?;
            let step = recording.place(placement, &queue, None);
            let mut graph = Graph::captured(step, Some(framework));
            if graph.is_whole() {
                (self.runner).build_whole(&mut graph.bind(scratch.clone()), &mut entry.history)?;
            }
            Ok((graph, scratch))
        };
        let (mut graph, scratch) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => {
                drop(entry);
                return self.give_up(error);
            }
        };
        match graph.is_whole() {
            true => graph.ready(scratch)?.launch(),
            false => graph.ready(scratch)?.issue_eagerly(),
        }?;
        entry.history.count_eager(reason);
        Ok(Stepped::Ran(outputs))
    }

    /// Backs the bucket off after a capture that could not be made to run, so that the next turn is
    /// eager.
    fn give_up(&mut self, error: Error) -> Result<Stepped> {
        let reason = match error {
            Error::OutOfMemory { .. } => EagerReason::LowMemory,
            Error::DeviceLost { .. } | Error::StreamStuck { .. } => return Err(error),
            _ => EagerReason::CaptureFailed,
        };
        tracing::warn!(bucket = self.id, cause = %error, "no graph; running eagerly");
        let mut entry = self.cache.entry(self.id);
        entry.drop_graphs();
        entry.history.stats.last_failure = Some(error.to_string());
        entry.history.back_off(reason);
        Ok(Stepped::Discarded(Some(error)))
    }
}

/// The next step warms up again, since whatever changed may need its libraries set up.
fn start_afresh(entry: &mut Entry) {
    entry.drop_graphs();
    entry.history.is_warm = false;
}
