//! The engine: graphs cached by bucket, and the policy for when to use one.
//!
//! This file is the public face. `replay` goes on in [`runner`], `run` in [`run`], and `capture` and
//! `check` in [`capture`]. The calls for a framework's step are in [`framework`].

mod arena;
mod bucket;
mod cache;
mod capture;
mod entries;
mod entry;
mod framework;
mod history;
mod keys;
mod run;
mod runner;
mod stats;

use std::fmt;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Pod;

pub use bucket::{Bucket, Ladder, Ladders};
use cache::Cache;
pub use framework::{CaptureHooks, Operand, Operation};
use keys::{Keys, UnusedKeys};
use runner::Runner;
pub use stats::{BucketStats, Counters, EagerReason, Plan, Stats, StepTime};

use crate::graph::Graph;
use crate::queue::Queue;
use crate::record::Purpose;
use crate::stream::OpenStep;
use crate::sync::thread::{in_capture, noted, outside_capture};
use crate::sync::{Mutex, Rank, Section, drop_later};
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
    /// [`Engine::step_framework`] now and then captures a step again and compares it with its graph,
    /// to find host values that the graph has frozen. On by default; turn it off for a step that you
    /// trust.
    pub check_framework_steps: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            max_entries: 64,
            max_bytes: None,
            scratch_bytes: 0,
            keep_faster: false,
            patch_budget: 2048,
            check_framework_steps: true,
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
    cache: Arc<Cache>,
    turn: Mutex<Turn<K>>,
}

/// What a call has to itself.
struct Turn<K> {
    keys: Keys<K>,
    runner: Runner,
}

/// Calls `body` with `step` in a form that is not generic, and returns what the step did.
///
/// That value stays in this frame, so whatever fails it is dropped outside the engine's turn.
fn with_step<T>(
    step: impl FnOnce() -> Result<T>,
    body: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<()>,
) -> Result<T> {
    let (mut step, mut value) = (Some(step), None);
    body(&mut || {
        value = step.take().map(|step| step()).transpose()?;
        Ok(())
    })?;
    Ok(value.expect("a call that succeeds has called its step once"))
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
        outside_capture("make an engine")?;
        Ok(Self {
            stream: stream.clone(),
            cache: Cache::new(&stream.0, options)?,
            turn: Mutex::new(
                Rank::Engine,
                Turn {
                    keys: Keys::new(),
                    runner: Runner::new(&stream.0, options),
                },
            ),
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
        self.stream.param(value)
    }

    /// A device parameter of `capacity` elements, all `pad` at first.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`].
    pub fn param_array<T: Pod>(&self, capacity: usize, pad: T) -> Result<ParamArray<T>> {
        self.stream.param_array(capacity, pad)
    }

    /// Records `step` as the graph of `bucket`, in place of any older one. The closure is called
    /// once, and none of its launches run until [`replay`](Self::replay).
    ///
    /// Plain arguments are frozen; [`check`](Self::check) finds those that should not be. Buffers
    /// that the step makes and returns hold zeros at first, and every replay writes them again.
    /// If the driver's capture or a foreign call in it fails, this still succeeds:
    /// [`plan`](Self::plan) then says which, replays are eager, and the capture is tried again later.
    ///
    /// # Errors
    /// The step's own; [`Error::Spoiled`] if it ignored one; [`Error::Frozen`];
    /// [`Error::OverBudget`]; [`Error::OutOfMemory`]; [`Error::StreamStuck`]. The older graph stays.
    pub fn capture<T>(&self, bucket: K, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let (mut bucket, mut unused) = (Some(bucket), UnusedKeys::new());
        with_step(step, |step| {
            self.in_turn(|Turn { keys, runner }| {
                if self.cache.is_frozen() {
                    return Err(Error::Frozen);
                }
                let open = OpenStep::open(&runner.queue)?;
                let recording = capture::record(&open, Purpose::Capture, None, step)?;
                let id = keys.add(
                    bucket.take().expect("it is taken once"),
                    &self.cache,
                    &mut unused,
                );
                self.cache.entry(id).history.forget_verdicts();
                runner.capture(&self.cache, id, recording, None)
            })
        })
    }

    /// Queues the last step that `bucket` captured or ran, with its parameters as they are now.
    ///
    /// With no patches and no breaks it does not allocate, log or wait, unless the host is 8 MiB of
    /// parameters ahead of the device, or a full device has made the engine give up its arena.
    ///
    /// # Errors
    /// [`Error::NotCaptured`]; [`Error::Stale`]; [`Error::MemoryFreed`]; [`Error::OutOfMemory`];
    /// [`Error::InvalidLaunch`] for a patched grid. None of the step has run after these. Also any
    /// error of a break.
    #[inline]
    pub fn replay(&self, bucket: K) -> Result<()> {
        self.in_turn(|Turn { keys, runner }| {
            runner.replay(&self.cache, keys.find(&bucket).ok_or(Error::NotCaptured)?)
        })
    }

    /// Queues `step` exactly once, as a graph where that pays, and returns its result.
    ///
    /// The closure is called every time, and what it recorded is compared with the bucket's graph:
    /// changed arguments are patched, and a changed structure is captured again. So nothing is ever
    /// frozen, and a buffer that you still hold from an earlier step is never overwritten.
    ///
    /// On a full device the engine gives up its arena and its graphs, and goes eager last. So a step
    /// that fits eagerly fits here, apart from memory that a break or a foreign call owns.
    ///
    /// # Errors
    /// The step's own, after what it had recorded was queued; [`Error::OutOfMemory`];
    /// [`Error::StreamStuck`].
    pub fn run<T>(&self, bucket: K, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let (mut bucket, mut unused) = (Some(bucket), UnusedKeys::new());
        let id = self.in_turn(|Turn { keys, .. }| {
            let id = keys.add(
                bucket.take().expect("it is taken once"),
                &self.cache,
                &mut unused,
            );
            run::release_breaks(&self.cache, id);
            Ok(id)
        })?;
        with_step(step, |step| {
            let mut waiting = None;
            // A `Drop` that panics between the two turns must not cost the step its execution.
            let first_turn = catch_unwind(AssertUnwindSafe(|| {
                self.in_turn(|turn| {
                    turn.runner
                        .run(&self.cache, id, step)
                        .map(|left| waiting = left)
                })
            }));
            let second_turn = waiting.map_or(Ok(()), |recording| {
                self.in_turn(|turn| turn.runner.issue_once(&self.cache, *recording))
            });
            first_turn
                .unwrap_or_else(|panic| resume_unwind(panic))
                .and(second_turn)
        })
    }

    /// Records `step` again, runs none of it, and compares it with what `replay` would do.
    ///
    /// # Errors
    /// [`Error::Mismatch`], which names the first launch and argument that differ;
    /// [`Error::NotCaptured`]; the step's own.
    pub fn check<T>(&self, bucket: K, step: impl FnOnce() -> Result<T>) -> Result<()> {
        let check = |step: &mut dyn FnMut() -> Result<()>| {
            self.in_turn(|Turn { keys, runner }| {
                runner.check(&self.cache, keys.find(&bucket), step)
            })
        };
        with_step(step, check).map(drop)
    }

    /// What `run`, or `replay` of a cached bucket, would do next. Changes nothing.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn plan(&self, bucket: K) -> Result<Plan> {
        self.in_turn(|Turn { keys, runner }| {
            let (id, entries) = (keys.find(&bucket), self.cache.lock());
            Ok(runner.plan(&self.cache, &entries, id.and_then(|id| entries.peek(id))))
        })
    }

    /// Whether `bucket` can be replayed.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn contains(&self, bucket: K) -> Result<bool> {
        Ok(self.with_latest(&bucket, |_| ())?.is_some())
    }

    /// Drops the graph of `bucket` without waiting, and says whether it had one.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn invalidate(&self, bucket: K) -> Result<bool> {
        self.edit(|turn| {
            turn.keys
                .find(&bucket)
                .is_some_and(|id| self.cache.lock().invalidate(id))
        })
    }

    /// Drops every graph without waiting.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn clear(&self) -> Result<()> {
        self.edit(|_| self.cache.lock().invalidate_all())
    }

    /// While frozen, nothing is captured or evicted: `capture` fails, and `run` is eager where it
    /// would have captured. Only a `run` that would otherwise fail for memory still evicts, and then
    /// only graphs that `run` made. `step_framework` goes on checking the graphs that it has.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        self.edit(|_| self.cache.frozen.store(frozen, SeqCst))
    }

    /// The off switch. With graphs off, every call keeps its meaning and launches eagerly. `run`
    /// still records its step, so for an eager baseline call the step itself. The exception is a
    /// `replay` of a framework's step that uses CUDA's allocator, which can only launch its graph.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn set_enabled(&self, enabled: bool) -> Result<()> {
        self.edit(|turn| turn.runner.enabled = enabled)
    }

    /// The running totals of [`stats`](Self::stats) alone, which are cheap enough for every step.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn counters(&self) -> Result<Counters> {
        self.edit(|_| self.cache.lock().counters())
    }

    /// Totals for the whole engine. It looks at every buffer of every graph.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn stats(&self) -> Result<Stats> {
        self.edit(|_| self.cache.lock().stats())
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
        self.edit(|turn| {
            let (keys, all) = (turn.keys.by_id(), self.cache.lock().stats_by_bucket());
            let with_key = |stats: BucketStats| Some((K::clone(keys.get(&stats.id)?), stats));
            all.into_iter().filter_map(with_key).collect()
        })
    }

    /// A picture of the graph of `bucket` for Graphviz, with its kernels and
    /// [labelled](crate::Buffer::labelled) buffers.
    ///
    /// # Errors
    /// [`Error::NotCaptured`].
    pub fn to_dot(&self, bucket: K) -> Result<String> {
        (self.with_latest(&bucket, Graph::to_dot)?).ok_or(Error::NotCaptured)
    }

    /// Waits for this thread's turn. Users' values that `body` lets go of are dropped after it.
    #[inline]
    fn in_turn<T>(&self, body: impl FnOnce(&mut Turn<K>) -> Result<T>) -> Result<T> {
        if Section::is_open() {
            let cure = "do it before or after; steps do not nest";
            return Err(noted(Error::InsideStep {
                action: "enter an engine",
                cure,
            }));
        }
        let mut turn = self.turn.lock();
        let outcome = body(&mut turn);
        drop(turn);
        outcome
    }

    fn edit<T>(&self, body: impl FnOnce(&mut Turn<K>) -> T) -> Result<T> {
        self.in_turn(|turn| Ok(body(turn)))
    }

    /// Looks at the graph that `bucket` would replay, if it has one.
    fn with_latest<T>(&self, bucket: &K, look: impl FnOnce(&Graph) -> T) -> Result<Option<T>> {
        self.edit(|turn| {
            let (id, entries) = (turn.keys.find(bucket)?, self.cache.lock());
            Some(look(entries.peek(id)?.latest.as_ref()?))
        })
    }
}

/// Keys are on the heap, and are never pinned.
impl<K: Hash + Eq> Unpin for Engine<K> {}

impl<K: Hash + Eq> Drop for Engine<K> {
    fn drop(&mut self) {
        let shutdown = Shutdown {
            cache: self.cache.clone(),
            queue: self.stream.0.clone(),
        };
        // It waits, which a thread cannot do while it has a capture open.
        if in_capture() {
            drop_later(shutdown);
        }
    }
}

/// Graphs must be gone before their libraries are, so dropping this leaves nothing for later.
struct Shutdown {
    cache: Arc<Cache>,
    queue: Arc<Queue>,
}

impl Drop for Shutdown {
    fn drop(&mut self) {
        let _users_values_last = Section::enter();
        self.cache.lock().invalidate_all();
        self.queue.timeline.mark().settle();
        self.queue.context().collect();
    }
}

impl<K: Hash + Eq> fmt::Debug for Engine<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.stream).finish()
    }
}
