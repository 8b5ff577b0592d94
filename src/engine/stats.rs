//! What the engine has done, and what it would do.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::Difference;

/// What the next step of a bucket will do. From [`Engine::plan`](crate::Engine::plan).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Plan {
    /// Launch the cached graph. `run` still captures again if the step's structure has changed.
    Replay,
    /// Build a graph and launch it. Under `run`, a step with foreign calls first warms up eagerly.
    Capture,
    /// Launch each kernel by itself.
    Eager(EagerReason),
}

/// Why a step ran without a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum EagerReason {
    /// Graphs are switched off.
    Disabled,
    /// The step needs a capture, and the engine is frozen.
    Frozen,
    /// The cache is full of graphs that were used more recently than this bucket.
    Overflow,
    /// Its graph alone would pass the byte limit.
    OverBudget,
    /// The step's structure keeps changing, or a framework keeps freeing the memory that it uses. See
    /// [`BucketStats::last_change`].
    Unstable,
    /// The step keeps changing so many nodes that patching them is slower on HIP.
    ManyPatches,
    /// The driver failed to capture or patch it. See [`BucketStats::last_failure`].
    CaptureFailed,
    /// Its foreign calls, or a framework's step, ran once for real, so that their libraries are set
    /// up before the capture.
    WarmUp,
    /// The step read, waited or used another stream.
    HostAction,
    /// A call in the step failed, or a foreign call did while it was being captured.
    StepFailed,
    /// Too little device memory is free to keep its graph, or to patch it safely.
    LowMemory,
    /// [`EngineOptions::keep_faster`](crate::EngineOptions::keep_faster) is timing it.
    Timing,
    /// That timing found eager faster.
    Slower,
    /// A framework's step differed from its graph, as when it passes a position from the host, or
    /// could not be compared with it. See [`BucketStats::last_change`].
    HostValue,
}

impl fmt::Display for EagerReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Disabled => "graphs are off",
            Self::Frozen => "the engine is frozen",
            Self::Overflow => "the cache is full",
            Self::OverBudget => "the graph is over the byte limit",
            Self::Unstable => "its structure keeps changing",
            Self::ManyPatches => "too many nodes keep changing",
            Self::CaptureFailed => "the driver's capture failed",
            Self::WarmUp => "warming up foreign calls",
            Self::HostAction => "the step acted on the host",
            Self::StepFailed => "a call in the step failed",
            Self::LowMemory => "too little device memory",
            Self::Timing => "being timed",
            Self::Slower => "the graph is slower",
            Self::HostValue => "the step takes a changing value from the host",
        })
    }
}

/// Running totals, for one bucket or for an engine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Steps that ran as a graph.
    pub replays: u64,
    /// Those of them that found their graph built.
    pub hits: u64,
    /// Graphs built.
    pub captures: u64,
    /// The time spent building them, not counting the step's closure.
    pub capture_time: Duration,
    /// Times that `step_framework` captured a step again to compare it with its graph.
    pub checks: u64,
    /// Times that a limit or a full device pushed the graph out of the cache.
    pub evictions: u64,
    /// Nodes patched.
    pub patches: u64,
    /// Execs replaced to take back the memory of their patches.
    pub renewals: u64,
    /// Steps that ran eagerly, by reason.
    pub eager: BTreeMap<EagerReason, u64>,
}

impl Counters {
    /// Steps that ran eagerly, for any reason.
    pub fn eager_runs(&self) -> u64 {
        self.eager.values().sum()
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.replays += other.replays;
        self.hits += other.hits;
        self.captures += other.captures;
        self.capture_time += other.capture_time;
        self.checks += other.checks;
        self.evictions += other.evictions;
        self.patches += other.patches;
        self.renewals += other.renewals;
        for (reason, count) in &other.eager {
            *self.eager.entry(*reason).or_default() += count;
        }
    }
}

/// The median times of a step, done one way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepTime {
    /// Until the call returned.
    pub call: Duration,
    /// Until the device had finished too.
    pub completion: Duration,
}

/// What is known about one bucket.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BucketStats {
    /// The number by which `tracing` events name it.
    pub id: u64,
    /// Its totals.
    pub counters: Counters,
    /// The operations in its recording; 0 if it is not cached.
    pub launches: usize,
    /// All the memory that it pins, shared weights and scratch included.
    pub pinned_bytes: usize,
    /// The latest thing that made `run` or `step_framework` patch, capture again or go eager.
    pub last_change: Option<Difference>,
    /// Why the latest capture or patch failed: the driver's error, or a foreign call's.
    pub last_failure: Option<String>,
    /// Its time as a graph, once `keep_faster` has measured it.
    pub graph_time: Option<StepTime>,
    /// Its time eagerly, likewise.
    pub eager_time: Option<StepTime>,
}

/// An engine at one moment. From [`Engine::stats`](crate::Engine::stats).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// Totals over every bucket that there has been.
    pub counters: Counters,
    /// The buckets in the cache.
    pub entries: usize,
    /// The memory that nothing but their graphs keeps, which is what `max_bytes` limits.
    pub evictable_bytes: usize,
    /// The scratch that the graphs share: the arena, and the pages of frameworks' temporaries.
    pub scratch_bytes: usize,
}
