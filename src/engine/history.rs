//! What the engine remembers of a bucket, and the rules that send one to eager for a while.

use std::time::Duration;

use super::framework::Schedule;
use super::{BucketStats, EagerReason, StepTime};

/// A bucket backs off for this many steps at first, and twice as long after each relapse.
const FIRST_BACK_OFF: u32 = 4;
const LONGEST_BACK_OFF: u32 = 4096;
/// A capture or a heavy patch adds this much penalty, and a cheap hit takes one away.
const PENALTY_PER_SETBACK: u32 = 4;
const PENALTY_LIMIT: u32 = 3 * PENALTY_PER_SETBACK;
/// `keep_faster` times this many steps each way.
const TIMED_STEPS: usize = 7;

#[derive(Clone, Copy, Default)]
pub(super) struct GraphSize {
    /// What only the graph keeps alive, apart from scratch.
    pub own_bytes: usize,
    pub scratch_bytes: usize,
}

#[derive(Default)]
pub(super) struct History {
    pub stats: BucketStats,
    /// The engine's clock at the bucket's last step; 0 if it has had none.
    pub last_used: u64,
    /// Of its last graph, if the engine has a byte limit.
    pub graph_size: GraphSize,
    /// Whether a framework's step has run for it, so that its libraries are set up.
    pub is_warm: bool,
    /// When its framework's step is next compared with its graph.
    pub checks: Schedule,
    /// Whether such a check has found that no graph can stand for the step.
    pub has_host_value: bool,
    /// While it is backing off: why, and for how many more steps.
    eager_for: Option<(EagerReason, u32)>,
    back_off_steps: u32,
    penalty: u32,
    graph_times: Vec<StepTime>,
    eager_times: Vec<StepTime>,
}

impl History {
    pub fn new(id: u64) -> Self {
        let mut history = Self::default();
        history.stats.id = id;
        history
    }

    /// Why the next step should be eager although it could have a graph.
    #[inline]
    pub fn holds_back(&self) -> Option<EagerReason> {
        if self.has_host_value {
            return Some(EagerReason::HostValue);
        }
        if let Some((reason, _)) = self.eager_for {
            return Some(reason);
        }
        match (self.stats.graph_time, self.stats.eager_time) {
            (Some(graph), Some(eager)) => {
                (eager.completion < graph.completion).then_some(EagerReason::Slower)
            }
            _ => (self.eager_times.len() < self.graph_times.len()).then_some(EagerReason::Timing),
        }
    }

    pub fn count_eager(&mut self, reason: EagerReason) {
        let count = self.stats.counters.eager.entry(reason).or_default();
        *count += 1;
        if count.is_power_of_two() {
            tracing::info!(bucket = self.stats.id, %reason, count, "ran eagerly");
        }
        if let Some((_, steps)) = &mut self.eager_for {
            *steps -= 1;
        }
        self.eager_for.take_if(|(_, steps)| *steps == 0);
    }

    pub fn back_off(&mut self, reason: EagerReason) {
        self.back_off_steps = (2 * self.back_off_steps).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF);
        self.eager_for = Some((reason, self.back_off_steps));
    }

    /// Notes a step that a graph served badly. Too many make it back off.
    pub fn setback(&mut self, reason: EagerReason) {
        self.penalty = (self.penalty + PENALTY_PER_SETBACK).min(PENALTY_LIMIT);
        if self.penalty == PENALTY_LIMIT {
            let cause = self.stats.last_change.as_ref().map(ToString::to_string);
            tracing::warn!(bucket = self.stats.id, %reason, cause, "falling back to eager");
            self.back_off(reason);
        }
    }

    /// Notes a step that a graph served well.
    pub fn success(&mut self) {
        self.penalty = self.penalty.saturating_sub(1);
        if self.penalty == 0 {
            self.back_off_steps = 0;
        }
    }

    /// Forgets every verdict, and keeps the statistics.
    pub fn forget_verdicts(&mut self) {
        let stats = BucketStats {
            graph_time: None,
            eager_time: None,
            ..std::mem::take(&mut self.stats)
        };
        *self = Self {
            stats,
            last_used: self.last_used,
            ..Self::default()
        };
    }

    pub fn lacks_times(&self) -> bool {
        self.stats.graph_time.is_none()
    }

    /// Adds a timing. Graph and eager steps take turns until there are enough of each.
    pub fn add_time(&mut self, time: StepTime) {
        match self.holds_back() {
            Some(EagerReason::Timing) => self.eager_times.push(time),
            _ => self.graph_times.push(time),
        }
        if self.eager_times.len() == TIMED_STEPS {
            self.stats.graph_time = Some(median(&self.graph_times));
            self.stats.eager_time = Some(median(&self.eager_times));
        }
    }
}

fn median(times: &[StepTime]) -> StepTime {
    let middle = |part: fn(&StepTime) -> Duration| {
        let mut parts: Vec<_> = times.iter().map(part).collect();
        parts.sort_unstable();
        parts[parts.len() / 2]
    };
    StepTime {
        call: middle(|time| time.call),
        completion: middle(|time| time.completion),
    }
}
