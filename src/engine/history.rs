//! What the engine remembers of a bucket, and the rules that send one to eager for a while.

use std::time::Duration;

use super::{BucketStats, EagerReason, StepTime};

/// A bucket rests for this many steps at first, and twice as long after each relapse.
const FIRST_REST: u32 = 4;
const LONGEST_REST: u32 = 4096;
/// A capture or a heavy patch adds this much strain, and a cheap hit takes one away.
const STRAIN_PER_SETBACK: u32 = 4;
const STRAIN_LIMIT: u32 = 3 * STRAIN_PER_SETBACK;
const TRIAL_STEPS: usize = 7;

#[derive(Default)]
pub(super) struct History {
    pub stats: BucketStats,
    /// The engine's clock at the bucket's last step; 0 if it has had none.
    pub last_used: u64,
    /// What its last graph needed, apart from scratch, and the scratch.
    pub bytes: (usize, usize),
    rest: Option<(EagerReason, u32)>,
    rest_length: u32,
    strain: u32,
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
        if let Some((reason, _)) = self.rest {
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
        if let Some((_, steps)) = &mut self.rest {
            *steps -= 1;
        }
        self.rest.take_if(|(_, steps)| *steps == 0);
    }

    pub fn begin_rest(&mut self, reason: EagerReason) {
        self.rest_length = (2 * self.rest_length).clamp(FIRST_REST, LONGEST_REST);
        self.rest = Some((reason, self.rest_length));
    }

    /// Notes a step that a graph served badly. Too many start a rest.
    pub fn setback(&mut self, reason: EagerReason) {
        self.strain = (self.strain + STRAIN_PER_SETBACK).min(STRAIN_LIMIT);
        if self.strain == STRAIN_LIMIT {
            let cause = self.stats.last_change.as_ref().map(ToString::to_string);
            tracing::warn!(bucket = self.stats.id, %reason, cause, "falling back to eager");
            self.begin_rest(reason);
        }
    }

    /// Notes a step that a graph served well.
    pub fn success(&mut self) {
        self.strain = self.strain.saturating_sub(1);
        if self.strain == 0 {
            self.rest_length = 0;
        }
    }

    /// Forgets every verdict, and keeps the statistics.
    pub fn pardon(&mut self) {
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

    pub fn is_on_trial(&self) -> bool {
        self.stats.graph_time.is_none()
    }

    /// Adds a timing. Graph and eager steps take turns until there are enough of each.
    pub fn add_time(&mut self, time: StepTime) {
        match self.holds_back() {
            Some(EagerReason::Timing) => self.eager_times.push(time),
            _ => self.graph_times.push(time),
        }
        if self.eager_times.len() == TRIAL_STEPS {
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
