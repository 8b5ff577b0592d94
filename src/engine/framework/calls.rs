//! The engine's calls for a step that is written in another framework.

use std::any::type_name;
use std::hash::Hash;
use std::sync::Arc;

use super::capture::Leftovers;
use super::compare::Doubt;
use super::stepping::{Attempt, Stepped, Stepper, difference, kept_outputs};
use super::{CaptureHooks, Outputs, Step};
use crate::engine::entry::BucketId;
use crate::engine::keys::UnusedKeys;
use crate::engine::runner::Runner;
use crate::engine::{Engine, Turn};
use crate::stream::OpenStep;
use crate::sync::UserValue;
use crate::{Error, Result, StepError};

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
    /// - The engine notices when memory that an argument points to has been freed to the driver or
    ///   to the engine's pool, or [reported](crate::Stream::report_free). Whatever else the step
    ///   uses stays valid for as long as the bucket has this graph: its kernels, memory reached
    ///   through other memory, and on HIP older memory from `hipMallocAsync`. Returning a share of
    ///   it among the outputs sees to that. None of it is freed during a call that replays it.
    /// - A framework with a caching pool of its own has [hooks](Self::set_capture_hooks).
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
                let (open, wrapping) = (OpenStep::open(&runner.queue)?, &mut runner.framework);
                let captured = wrapping.capture(&open, step, &mut Leftovers::default())?;
                let outputs = typed(captured.outputs.clone())?;
                let (recording, framework) =
                    (captured.repeatable()?).settle(&runner.queue, &wrapping.pages)?;
                self.cache.entry(id).history.forget_verdicts();
                runner.capture(&self.cache, id, recording, Some(framework))?;
                Ok(outputs)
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
    /// cache is full, or there is no memory for one. When memory that the graph names looks freed,
    /// the bucket starts afresh. The closure is called twice in one step if its capture cannot be
    /// made to run, or if it stores a tensor that it made during a check.
    ///
    /// A replay skips the closure, so whatever changes from step to step must be in device memory.
    /// To find what is not, the third step is captured too and compared with the graph. If they
    /// differ it runs as just captured, a warning names the kernel and the argument, and the bucket
    /// is eager until it is invalidated. Further checks follow at growing intervals, unless
    /// [they are off](crate::EngineOptions::check_framework_steps).
    ///
    /// # Safety
    /// As for `capture_framework`.
    ///
    /// # Errors
    /// [`Error::Mismatch`] if one of those further checks finds a difference: the steps since the
    /// check before may have been stale, this one has not run, and later ones are eager. Also the
    /// step's own; [`Error::Uncapturable`]; [`Error::StreamStuck`]; and those of
    /// [`replay_framework`](Self::replay_framework), but for `MemoryFreed`.
    pub unsafe fn step_framework<T: Send + Sync + 'static, E>(
        &self,
        bucket: K,
        mut step: impl FnMut() -> Result<T, E>,
    ) -> Result<Arc<T>, StepError<E>> {
        let id = (self.with_bucket(bucket, |_, id| Ok(id))).map_err(StepError::Engine)?;
        let accept = |outputs: &Outputs| typed::<T>(outputs.clone()).map(drop);
        let mut attempt = Attempt::First;
        loop {
            let mut leftovers = Leftovers::default();
            let stepped = with_step(&mut step, |step| {
                self.in_turn(|Turn { runner, .. }| {
                    let stepper = Stepper {
                        runner,
                        cache: &self.cache,
                        id,
                        step,
                        leftovers: &mut leftovers,
                    };
                    stepper.take_turn(attempt, accept)
                })
            })?;
            attempt = match stepped {
                Stepped::Ran(outputs) => return typed(outputs).map_err(StepError::Engine),
                Stepped::Discarded(_) if !leftovers.are_held() => Attempt::Again,
                Stepped::Discarded(None) => Attempt::Recapture,
                Stepped::Discarded(Some(error)) => return Err(StepError::Engine(error)),
            };
        }
    }

    /// Captures a framework's step again, runs none of it, and compares it with what `replay` would
    /// do. Call it when the host's values, such as the position, differ from those at the capture.
    ///
    /// # Safety
    /// As for [`capture_framework`](Self::capture_framework).
    ///
    /// # Errors
    /// [`Error::Mismatch`], which names the first kernel and argument that differ;
    /// [`Error::NotCaptured`]; [`Error::Uncapturable`]; the step's own.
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
                let open = OpenStep::open(&runner.queue)?;
                let captured =
                    (runner.framework).capture(&open, step, &mut Leftovers::default())?;
                let found = difference(graph, &captured.repeatable()?, Doubt::Passes)?;
                found.map_or(Ok(()), |found| Err(Error::Mismatch(Box::new(found))))
            })
        })
    }

    /// Has `begin` called before each capture of a framework's step, checks included. A framework
    /// with a caching pool of its own needs this, or a replay would write into whichever tensors have
    /// the memory of its temporaries next. `begin` may not call the engine, and its error fails the
    /// capture.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn set_capture_hooks(
        &self,
        begin: impl FnMut() -> Result<Box<dyn CaptureHooks>> + Send + 'static,
    ) -> Result<()> {
        self.edit(|turn| turn.runner.framework.hooks = Some(UserValue::new(Box::new(begin))))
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
