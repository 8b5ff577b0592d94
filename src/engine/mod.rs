//! The engine: graphs cached by bucket, and the policy for when to use one.

mod bucket;
mod cache;
mod history;
mod runner;
mod state;
mod stats;

use std::cell::RefCell;
use std::fmt;
use std::hash::Hash;

use bytemuck::Pod;
use parking_lot::ReentrantMutex;

pub use bucket::{Bucket, Ladder, Ladders};
use cache::Slot;
use state::State;
pub use stats::{BucketStats, Counters, EagerReason, Plan, Stats, StepTime};

use crate::graph::Graph;
use crate::stream::outside_step;
use crate::{Device, Error, Param, ParamArray, Result, Stream};

/// Settings for [`Engine::with_options`]. Start from `default()` and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most buckets that keep a graph. At least 1; the default is 64.
    pub max_entries: usize,
    /// The most memory that only graphs may keep: scratch, uploaded bytes, and buffers that were
    /// dropped. Weights that you still hold do not count. It is enforced whenever a graph is
    /// added. There is no limit by default.
    pub max_bytes: Option<usize>,
    /// Scratch to reserve for the engine's life, outside `max_bytes`. The default is 0: the arena
    /// grows as steps need it, and goes with the last graph that uses it.
    pub scratch_bytes: usize,
    /// Times seven steps of each bucket as a graph and seven eagerly, and keeps the faster way.
    /// Those steps wait for the device. Off by default.
    pub keep_faster: bool,
    /// On HIP and the CPU, an exec is replaced after this many patches, beyond one for each patched
    /// node, to take back their memory. The default is 2,048: at most about 12 MiB an exec.
    pub patch_budget: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            max_entries: 64,
            max_bytes: None,
            scratch_bytes: 0,
            keep_faster: false,
            patch_budget: 2048,
        }
    }
}

/// Records steps on one [`Stream`] as graphs, and caches them by a bucket of any type `K`.
///
/// A graph pins every buffer and kernel that its step used, and lets go once it has been evicted
/// and its last replay has ended.
///
/// Threads may share an engine: their calls take turns, as at a mutex. Apart from
/// [`stream`](Self::stream) and the making of parameters, every method fails with
/// [`Error::InsideStep`] when a step calls it. Dropping the engine waits for its stream.
pub struct Engine<K: Hash + Eq = Bucket> {
    stream: Stream,
    /// Reentrant, so that a `Drop` which calls back in gets an error and not a deadlock.
    state: ReentrantMutex<RefCell<State<K>>>,
}

impl<K: Hash + Eq> Engine<K> {
    /// An engine with a new stream and the default settings.
    ///
    /// # Errors
    /// As for [`Device::stream`].
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(&device.stream()?, &EngineOptions::default())
    }

    /// An engine on a stream of your choice, which may be [borrowed](Device::borrow_stream).
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if `max_entries` is 0, and [`Error::OutOfMemory`].
    pub fn with_options(stream: &Stream, options: &EngineOptions) -> Result<Self> {
        if options.max_entries == 0 {
            let message = "`max_entries` is 0; to do without graphs, call `set_enabled(false)`";
            return Err(Error::invalid(message));
        }
        crate::device::outside_capture("make an engine")?;
        Ok(Self {
            stream: stream.clone(),
            state: ReentrantMutex::new(RefCell::new(State::new(stream, options)?)),
        })
    }

    /// The stream that steps launch on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A device parameter for kernels on this engine's stream.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`].
    pub fn param<T: Pod>(&self, value: T) -> Result<Param<T>> {
        Param::new(&self.stream, value)
    }

    /// A device parameter of `capacity` elements, all `pad` at first.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`].
    pub fn param_array<T: Pod>(&self, capacity: usize, pad: T) -> Result<ParamArray<T>> {
        ParamArray::new(&self.stream, capacity, pad)
    }

    /// Records `step` as the graph of `bucket`, in place of any older one. The closure is called
    /// once, and none of its launches run until [`replay`](Self::replay).
    ///
    /// Plain arguments are frozen; [`check`](Self::check) finds those that should not be. Buffers
    /// that the step makes and returns hold zeros at first, and every replay writes them again.
    /// If the driver's capture fails, this still succeeds: [`plan`](Self::plan) then says that
    /// replays will be eager, and the capture is tried again later.
    ///
    /// # Errors
    /// The step's own; [`Error::Spoiled`] if it ignored one; [`Error::Frozen`];
    /// [`Error::OverBudget`]; [`Error::OutOfMemory`]; [`Error::StreamStuck`]. The older graph stays.
    pub fn capture<T>(&self, bucket: K, step: impl FnOnce() -> Result<T>) -> Result<T> {
        self.locked(|state| state.capture(bucket, step))
    }

    /// Queues the step of `bucket`, with its parameters as they are now.
    ///
    /// With no patches and no breaks it does not allocate, log or wait, unless the host is 8 MiB of
    /// parameters ahead of the device.
    ///
    /// # Errors
    /// [`Error::NotCaptured`]; [`Error::Stale`]; [`Error::InvalidLaunch`] for a patched grid. None
    /// of the step has run after these. Also any error of a break.
    #[inline]
    pub fn replay(&self, bucket: K) -> Result<()> {
        self.locked(|state| state.replay(&bucket))
    }

    /// Queues `step` exactly once, as a graph where that pays, and returns its result.
    ///
    /// The closure is called every time, and what it recorded is compared with the bucket's graph:
    /// changed arguments are patched, and a changed structure is captured again. So nothing is ever
    /// frozen, and a buffer that you still hold from an earlier step is never overwritten.
    ///
    /// # Errors
    /// The step's own, after what it had recorded was queued; [`Error::OutOfMemory`];
    /// [`Error::StreamStuck`].
    pub fn run<T>(&self, bucket: K, step: impl FnOnce() -> Result<T>) -> Result<T> {
        self.locked(|state| state.run(bucket, step))
    }

    /// Records `step` again, runs none of it, and compares it with what `replay` would do.
    ///
    /// # Errors
    /// [`Error::Mismatch`], which names the first launch and argument that differ;
    /// [`Error::NotCaptured`]; the step's own.
    pub fn check<T>(&self, bucket: K, step: impl FnOnce() -> Result<T>) -> Result<()> {
        self.locked(|state| state.check(&bucket, step))
    }

    /// What `run`, or `replay` of a cached bucket, would do next. Changes nothing.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn plan(&self, bucket: K) -> Result<Plan> {
        self.locked(|state| Ok(state.plan(state.cache.peek(&bucket))))
    }

    /// Whether `bucket` can be replayed.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn contains(&self, bucket: K) -> Result<bool> {
        self.locked(|state| Ok(state.cache.cached.contains(&bucket)))
    }

    /// Drops the graph of `bucket` without waiting, and says whether it had one.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn invalidate(&self, bucket: K) -> Result<bool> {
        self.locked(|state| Ok(state.cache.invalidate(&bucket)))
    }

    /// Drops every graph without waiting.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn clear(&self) -> Result<()> {
        self.edit(|state| state.cache.invalidate_all())
    }

    /// While frozen, nothing is captured or evicted: `capture` fails, and `run` is eager where it
    /// would have captured.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        self.edit(|state| state.runner.frozen = frozen)
    }

    /// The off switch. With graphs off, every call keeps its meaning and launches eagerly.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn set_enabled(&self, enabled: bool) -> Result<()> {
        self.edit(|state| state.runner.enabled = enabled)
    }

    /// Totals for the whole engine.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn stats(&self) -> Result<Stats> {
        self.edit(|state| Stats {
            counters: state.cache.totals(),
            entries: state.cache.cached.len(),
            evictable_bytes: state.cache.evictable_bytes(&[]),
            scratch_bytes: state.arena.bytes(),
        })
    }

    /// Statistics for the cached buckets, most recent first, and then for up to 1,024 others (or
    /// `max_entries`, if that is more).
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn stats_by_bucket(&self) -> Result<Vec<(K, BucketStats)>>
    where
        K: Clone,
    {
        let describe = |(bucket, slot): (&K, &Slot)| {
            let stats = BucketStats {
                launches: slot.graphs.first().map_or(0, Graph::launches),
                pinned_bytes: Graph::pinned_bytes(&slot.graphs),
                ..slot.history.stats.clone()
            };
            (bucket.clone(), stats)
        };
        self.edit(|state| state.cache.slots().map(describe).collect())
    }

    /// A picture of the graph of `bucket` for Graphviz, with its kernels and
    /// [labelled](crate::Buffer::labelled) buffers.
    ///
    /// # Errors
    /// [`Error::NotCaptured`].
    pub fn to_dot(&self, bucket: K) -> Result<String> {
        self.locked(|state| {
            let slot = state.cache.cached.peek(&bucket).ok_or(Error::NotCaptured)?;
            Ok(slot.graphs[0].to_dot())
        })
    }

    #[inline]
    fn locked<T>(&self, body: impl FnOnce(&mut State<K>) -> Result<T>) -> Result<T> {
        let (action, cure) = (
            "enter an engine",
            "do it before or after; steps do not nest",
        );
        outside_step(action, cure)?;
        let guard = self.state.lock();
        let state = guard.try_borrow_mut();
        body(&mut *state.map_err(|_| Error::InsideStep { action, cure })?)
    }

    fn edit<T>(&self, body: impl FnOnce(&mut State<K>) -> T) -> Result<T> {
        self.locked(|state| Ok(body(state)))
    }
}

impl<K: Hash + Eq> Drop for Engine<K> {
    /// Graphs must be gone before their libraries are, so nothing is left for later.
    fn drop(&mut self) {
        self.state.get_mut().get_mut().cache.cached.clear();
        self.stream.timeline().mark().settle();
        self.stream.context().collect();
    }
}

impl<K: Hash + Eq> fmt::Debug for Engine<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.stream).finish()
    }
}
