//! The engine's calls for a step that is written in another framework.
#![allow(unsafe_code)]

use std::any::type_name;
use std::hash::Hash;
use std::sync::Arc;

use super::cache::Cache;
use super::entry::BucketId;
use super::keys::UnusedKeys;
use super::runner::Runner;
use super::{EagerReason, Engine, Plan, Turn};
use crate::graph::{Framework, Outputs};
use crate::stream::OpenStep;
use crate::{Error, Result, StepError};

type Step<'a> = &'a mut dyn FnMut() -> Result<Outputs>;

/// Calls `body` with `step` in a form that is not generic.
///
/// What the step returns stays in this frame, so that it is dropped outside the engine's turn.
fn with_step<T: Send + Sync + 'static, E, R>(
    mut step: impl FnMut() -> Result<T, E>,
    body: impl FnOnce(Step<'_>) -> Result<R>,
) -> Result<R, StepError<E>> {
    let (mut returned, mut failure) = (Vec::new(), None);
    let outcome = body(&mut || match step() {
        Ok(outputs) => {
            let outputs: Outputs = Arc::new(outputs);
            returned.push(outputs.clone());
            Ok(outputs)
        }
        Err(error) => {
            failure = Some(error);
            Err(Error::other("the step failed"))
        }
    });
    // A capture that the step broke is the cause of whatever the step then reported.
    outcome.map_err(|error| match (error, failure) {
        (Error::Other(_), Some(own)) => StepError::Step(own),
        (error, _) => StepError::Engine(error),
    })
}

fn once<T>(step: impl FnOnce() -> T) -> impl FnMut() -> T {
    let mut step = Some(step);
    move || step.take().expect("the step is called once")()
}

fn typed<T: Send + Sync + 'static>(outputs: Outputs) -> Result<Arc<T>> {
    outputs.downcast().map_err(|_| {
        Error::invalid(format!(
            "this bucket's outputs are not a `{}`; ask for the type that its step returned",
            type_name::<T>()
        ))
    })
}

impl<K: Hash + Eq> Engine<K> {
    /// Makes a step that is written in another framework the graph of `bucket`, in place of any
    /// older one. The closure is called once, inside the driver's capture of this engine's
    /// [stream](crate::Device::borrow_stream), so none of its work runs until a replay. Run it
    /// eagerly once before, so that its libraries are set up.
    ///
    /// It may allocate and free, with the driver's stream-ordered allocator or with
    /// [`Stream::allocate`](crate::Stream::allocate), and may make this engine's own calls too. The
    /// engine keeps what it returns, and every replay writes that memory again. Memory from the
    /// driver's allocator cannot outlive the step: copy a result into memory made before it.
    ///
    /// # Safety
    /// - The step's work can be repeated any number of times, as for
    ///   [`Stream::launch`](crate::Stream::launch). During the call nothing else queues work on the
    ///   stream, and no other thread unloads a module.
    /// - Memory that the step allocates and frees is moved. So kernels reach it only through
    ///   addresses inside it, which are arguments or aligned fields of arguments. No other 8
    ///   aligned bytes of an argument equal such an address.
    /// - The engine notices when memory that an argument points to has been freed to the driver or
    ///   to its own pool. Whatever else the step uses stays valid for as long as the bucket has
    ///   this graph: its kernels, memory reached through other memory, memory that the framework
    ///   caches in a pool of its own, and on HIP memory from `hipMallocAsync`. Returning a share of
    ///   it among the outputs sees to that. Nothing is freed during a call that replays it.
    /// - On HIP, it makes no cooperative launch and no launch of a partial block.
    /// - After an error, memory that the step took from the driver's allocator is not used.
    ///
    /// # Errors
    /// The step's own; [`Error::Uncapturable`]; and those of [`capture`](Self::capture). The older
    /// graph stays.
    pub unsafe fn capture_framework<T: Send + Sync + 'static, E>(
        &self,
        bucket: K,
        step: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, StepError<E>> {
        with_step(once(step), |step| {
            self.with_bucket(bucket, |runner, id| {
                if self.cache.is_frozen() {
                    return Err(Error::Frozen);
                }
                let (recording, framework) = Framework::record(&runner.queue, step)?;
                let outputs = typed(framework.outputs().clone());
                self.cache.entry(id).history.forget_verdicts();
                runner.capture(&self.cache, id, recording, Some(framework))?;
                outputs
            })
        })
    }

    /// Does [`replay`](Self::replay), and returns the outputs that the framework's step returned
    /// when it was captured. The next replay of the bucket overwrites them.
    ///
    /// # Errors
    /// [`Error::MemoryFreed`]; [`Error::InvalidArgument`] if the outputs are not a `T`; and those of
    /// `replay`. None of the step has run after these.
    pub fn replay_framework<T: Send + Sync + 'static>(&self, bucket: K) -> Result<Arc<T>> {
        self.in_turn(|Turn { keys, runner }| {
            let id = keys.find(&bucket).ok_or(Error::NotCaptured)?;
            let outputs = typed(kept_outputs(&self.cache, id).ok_or(Error::NotCaptured)?)?;
            runner.replay(&self.cache, id).map(|()| outputs)
        })
    }

    /// Queues a framework's step exactly once, and calls the closure only when it has to.
    ///
    /// A bucket's first step is eager, to set its libraries up. The second is captured as by
    /// [`capture_framework`](Self::capture_framework), and later ones are replays. The step is also
    /// eager while graphs are off, and when the bucket can get no graph: the engine is frozen, the
    /// cache is full, or there is no memory for one. If the capture is what finds that out, the
    /// closure is called a second time.
    ///
    /// A replay skips the closure, so whatever changes from step to step must be in device memory.
    /// [`check_framework`](Self::check_framework) finds what is not.
    ///
    /// # Safety
    /// As for `capture_framework`.
    ///
    /// # Errors
    /// The step's own; [`Error::Uncapturable`]; [`Error::StreamStuck`]; and those of
    /// [`replay_framework`](Self::replay_framework). After [`Error::MemoryFreed`] the bucket starts
    /// afresh.
    pub unsafe fn step_framework<T: Send + Sync + 'static, E>(
        &self,
        bucket: K,
        step: impl FnMut() -> Result<T, E>,
    ) -> Result<Arc<T>, StepError<E>> {
        with_step(step, |step| {
            self.with_bucket(bucket, |runner, id| {
                if let Some(reason) = runner.prepare_framework(&self.cache, id, step)? {
                    return typed(runner.call_eagerly(&self.cache, id, reason, step)?);
                }
                let outputs = typed(kept_outputs(&self.cache, id).ok_or(Error::NotCaptured)?)?;
                let outcome = runner.replay(&self.cache, id);
                if let Err(Error::MemoryFreed(_)) = outcome {
                    self.cache.lock().invalidate(id);
                }
                outcome.map(|()| outputs)
            })
        })
    }

    /// Captures a framework's step again, runs none of it, and compares it with what `replay` would
    /// do. Call it when the host's values, such as the position, differ from those at the capture.
    ///
    /// # Safety
    /// As for [`capture_framework`](Self::capture_framework).
    ///
    /// # Errors
    /// [`Error::Mismatch`], which names the first kernel and argument that differ;
    /// [`Error::NotCaptured`]; [`Error::MemoryFreed`]; [`Error::Uncapturable`]; the step's own.
    pub unsafe fn check_framework<T: Send + Sync + 'static, E>(
        &self,
        bucket: K,
        step: impl FnOnce() -> Result<T, E>,
    ) -> Result<(), StepError<E>> {
        with_step(once(step), |step| {
            self.in_turn(|Turn { keys, runner }| {
                let lent = (keys.find(&bucket))
                    .and_then(|id| self.cache.lend(|entries| entries.take_quietly(id)));
                let mut entry = lent.ok_or(Error::NotCaptured)?;
                let graph = entry.latest.as_mut().ok_or(Error::NotCaptured)?;
                let (mut recording, _framework) = Framework::record(&runner.queue, step)?;
                recording.overlook_stack_addresses(graph.step())?;
                graph.check(&recording)
            })
        })
    }

    /// Takes a turn, with the number of `bucket`.
    fn with_bucket<T>(
        &self,
        bucket: K,
        body: impl FnOnce(&mut Runner, BucketId) -> Result<T>,
    ) -> Result<T> {
        let (mut bucket, mut unused) = (Some(bucket), UnusedKeys::new());
        self.in_turn(|Turn { keys, runner }| {
            let bucket = bucket.take().expect("it is taken once");
            body(runner, keys.add(bucket, &self.cache, &mut unused))
        })
    }
}

/// `None` unless the bucket has a graph of a framework's step.
fn kept_outputs(cache: &Cache, id: BucketId) -> Option<Outputs> {
    let entries = cache.lock();
    let framework = entries.peek(id)?.latest.as_ref()?.framework()?;
    Some(framework.outputs().clone())
}

impl Runner {
    /// Sees to it that the bucket has a graph of `step`, or else says why the step is to be eager.
    fn prepare_framework(
        &mut self,
        cache: &Cache,
        id: BucketId,
        step: Step<'_>,
    ) -> Result<Option<EagerReason>> {
        if self.enabled && kept_outputs(cache, id).is_some() {
            return Ok(None);
        }
        let entries = cache.lock();
        let entry = entries.peek(id);
        match self.plan(cache, &entries, entry) {
            Plan::Eager(reason) => return Ok(Some(reason)),
            _ if cache.is_frozen() => return Ok(Some(EagerReason::Frozen)),
            _ if !entry.is_some_and(|it| it.history.is_warm) => {
                return Ok(Some(EagerReason::WarmUp));
            }
            _ => drop(entries),
        }
        let captured = Framework::record(&self.queue, step)
            .and_then(|(recording, framework)| self.capture(cache, id, recording, Some(framework)));
        let reason = match captured {
            Err(Error::OverBudget { .. }) => EagerReason::OverBudget,
            Err(Error::OutOfMemory { .. }) => EagerReason::LowMemory,
            outcome => return outcome.map(|()| None),
        };
        cache.entry(id).history.back_off(reason);
        Ok(Some(reason))
    }

    fn call_eagerly(
        &mut self,
        cache: &Cache,
        id: BucketId,
        reason: EagerReason,
        step: Step<'_>,
    ) -> Result<Outputs> {
        let _open = OpenStep::open(&self.queue)?;
        let mut entry = cache.entry(id);
        self.touch(&mut entry.history);
        entry.history.count_eager(reason);
        drop(entry);
        self.queue.timeline.expose();
        let mut outputs = None;
        (self.queue.driver()).with_current(&mut || step().map(|it| outputs = Some(it)))?;
        cache.entry(id).history.is_warm = true;
        Ok(outputs.expect("the step has returned"))
    }
}
