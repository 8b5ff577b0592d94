//! The step that a thread is in, and the routing of each stream operation because of it.
//!
//! A recording lives in its thread's local storage, so recording a launch takes no lock.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::{Queue, Recording, Stream};
use crate::backend::CAPTURING;
use crate::device::outside_capture;
use crate::{Error, Result};

thread_local! {
    static STEP: RefCell<Option<Step>> = const { RefCell::new(None) };
}

/// What happens when a step does something that cannot be recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The recording is discarded.
    #[default]
    Capture,
    /// What was recorded is issued, and the rest of the step is eager.
    Run,
}

struct Step {
    stream: Stream,
    /// `None` while operations go straight to the driver.
    recording: Option<Box<Recording>>,
    /// Why the step cannot succeed any more.
    spoiled: Option<String>,
    saw_failure: bool,
}

/// Reaches this thread's step, if it has one. Nothing that can run a user's code may be in `body`.
fn with_step<T>(body: impl FnOnce(&mut Step) -> T) -> Option<T> {
    let reach = |step: &RefCell<Option<Step>>| step.try_borrow_mut().ok()?.as_mut().map(body);
    STEP.try_with(reach).ok().flatten()
}

/// Refuses an action anywhere inside a step.
#[inline]
pub(crate) fn outside_step(action: &'static str, cure: &'static str) -> Result<()> {
    match with_step(|_| ()) {
        None => Ok(()),
        Some(()) => refuse(action, cure),
    }
}

#[cold]
#[inline(never)]
fn refuse(action: &'static str, cure: &'static str) -> Result<()> {
    noting_failure(|| Err(Error::InsideStep { action, cure }))
}

/// Makes way for an action that needs everything before it to have been queued.
pub(super) fn host_action(action: &'static str) -> Result<()> {
    outside_capture(action)?;
    match with_step(|step| step.recording.as_ref().map(|recording| recording.purpose)).flatten() {
        None => Ok(()),
        Some(Purpose::Run) => go_eager(),
        Some(Purpose::Capture) => outside_step(
            action,
            "a captured step has not run yet, so do it after `replay` or in `Stream::eager`",
        ),
    }
}

/// Runs a stream operation. Its failure ends the recording, even if the step ignores the error.
#[inline]
pub(super) fn noting_failure<T>(operation: impl FnOnce() -> Result<T>) -> Result<T> {
    operation().inspect_err(note_failure)
}

#[cold]
fn note_failure(error: &Error) {
    let cause = error.to_string();
    let purpose = with_step(|step| {
        let purpose = step.recording.as_ref()?.purpose;
        step.saw_failure = true;
        if purpose == Purpose::Capture {
            step.spoiled.get_or_insert(cause);
        }
        Some(purpose)
    });
    if purpose.flatten() == Some(Purpose::Run) {
        // If this fails too, the step is spoiled and its end reports why.
        let _ = go_eager();
    }
}

/// Issues what has been recorded, and leaves the rest of the step eager.
fn go_eager() -> Result<()> {
    let taken = with_step(|step| Some((step.recording.take()?, step.stream.clone())));
    let Some((mut recording, stream)) = taken.flatten() else {
        return Ok(());
    };
    recording.seal();
    recording.issue_once(&stream).inspect_err(|error| {
        let cause = error.to_string();
        with_step(|step| step.spoiled = Some(cause));
    })
}

/// Where an operation goes.
pub(super) enum Target<'a> {
    Recording(&'a mut Recording),
    Driver(&'a mut Queue),
}

impl Target<'_> {
    pub fn recording(&mut self) -> Option<&mut Recording> {
        match self {
            Self::Recording(recording) => Some(recording),
            Self::Driver(_) => None,
        }
    }
}

impl Stream {
    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Gives `operation` the recording of this thread's step on this stream, or else the driver.
    #[inline]
    pub(super) fn route<T>(&self, operation: impl FnOnce(Target<'_>) -> Result<T>) -> Result<T> {
        let mut operation = Some(operation);
        let recorded = with_step(|step| {
            if let Some(cause) = &step.spoiled {
                let cause = cause.clone();
                return Some(Err(Error::Spoiled { cause }));
            }
            let recording = step.recording.as_mut().filter(|_| step.stream.is(self))?;
            Some(operation.take()?(Target::Recording(recording)))
        });
        let outcome = match (recorded.flatten(), operation) {
            (None, Some(operation)) => self.on_host("use another stream", |queue| {
                operation(Target::Driver(queue))
            }),
            (outcome, _) => outcome.expect("the operation ran"),
        };
        noting_failure(|| outcome)
    }

    /// Does something that no recording can hold.
    pub(super) fn on_host<T>(
        &self,
        action: &'static str,
        operation: impl FnOnce(&mut Queue) -> Result<T>,
    ) -> Result<T> {
        host_action(action)?;
        operation(&mut *self.lock_queue()?)
    }

    /// The driver's side of the stream, unless another thread's step has claimed it.
    #[inline]
    pub(super) fn lock_queue(&self) -> Result<MutexGuard<'_, Queue>> {
        outside_capture("use a stream")?;
        let queue = self.0.queue.lock();
        if queue.claimed && !self.is_in_this_threads_step() {
            return Err(Error::StreamBusy);
        }
        Ok(queue)
    }

    #[cold]
    #[inline(never)]
    fn is_in_this_threads_step(&self) -> bool {
        with_step(|step| step.stream.is(self)) == Some(true)
    }
}

/// How the recording of a step ended.
pub(crate) enum Recorded {
    Whole(Box<Recording>),
    /// The step did something on the host, and so ran eagerly.
    HostAction,
    /// A call in the step failed, and so it ran eagerly.
    Failure,
}

/// A thread's claim on a stream, for the length of a step.
pub(crate) struct Scope {
    stream: Stream,
    this_thread: PhantomData<*const ()>,
}

impl Scope {
    /// The thread must be outside any step.
    pub fn enter(stream: &Stream) -> Result<Self> {
        stream.lock_queue()?.claimed = true;
        let scope = Self {
            stream: stream.clone(),
            this_thread: PhantomData,
        };
        let step = Step {
            stream: stream.clone(),
            recording: None,
            spoiled: None,
            saw_failure: false,
        };
        let stored = STEP.try_with(|slot| slot.replace(Some(step)));
        stored.map_err(Error::other)?;
        Ok(scope)
    }

    /// Runs `step` with the stream's operations going to `recording`, which must be fresh.
    pub fn record<T>(
        &self,
        recording: Box<Recording>,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Recorded)> {
        debug_assert!(!CAPTURING.get());
        let purpose = recording.purpose;
        with_step(|state| state.recording = Some(recording));
        let outcome = catch_unwind(AssertUnwindSafe(step));
        if purpose == Purpose::Run && !matches!(outcome, Ok(Ok(_))) {
            // The step's own failure is the one to report.
            let _ = go_eager();
        }
        let end = with_step(|state| {
            (
                state.recording.take(),
                state.spoiled.take(),
                state.saw_failure,
            )
        });
        let (recording, spoiled, saw_failure) = end.unwrap_or_default();
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        match (spoiled, recording) {
            (Some(cause), _) => Err(Error::Spoiled { cause }),
            (None, Some(mut recording)) => {
                recording.seal();
                Ok((value, Recorded::Whole(recording)))
            }
            (None, None) if saw_failure => Ok((value, Recorded::Failure)),
            (None, None) => Ok((value, Recorded::HostAction)),
        }
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let _step = STEP.try_with(RefCell::take);
        self.stream.0.queue.lock().claimed = false;
    }
}
