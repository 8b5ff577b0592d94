//! The step that a thread is in, and where each stream operation goes because of it.
//!
//! A recorder lives in its thread's local storage, so recording a launch takes no lock.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::Stream;
use crate::backend::Raw;
use crate::memory::Span;
use crate::param::{PatchedCell, PatchedValue};
use crate::queue::{Claim, Issuer, Queue};
use crate::record::{Arg, ArgKind, Guide, Purpose, Recorder, Recording, Value, Values};
use crate::sync::drop_later;
use crate::sync::thread::{InStep, in_step, noted, outside_capture, outside_step, step_failure};
use crate::{Error, Result};

thread_local! {
    static MODE: RefCell<Mode> = const { RefCell::new(Mode::Eager) };
}

#[derive(Default)]
enum Mode {
    /// Operations go straight to the driver.
    #[default]
    Eager,
    Recording(Box<Recorder>),
    /// The step cannot succeed any more, for this cause.
    Spoiled(String),
}

/// Reaches this thread's mode. A thread that is exiting has none, and is eager.
#[inline]
fn with_mode<T>(body: impl FnOnce(&mut Mode) -> T) -> Option<T> {
    MODE.try_with(|mode| body(&mut mode.borrow_mut())).ok()
}

fn purpose() -> Option<Purpose> {
    with_mode(|mode| match mode {
        Mode::Recording(recorder) => Some(recorder.purpose),
        _ => None,
    })?
}

/// Ends the recording. Under `run`, what was recorded is issued and the rest of the step is eager.
/// Otherwise the step is spoiled, for `cause`.
#[cold]
fn stop_recording(cause: impl FnOnce() -> String) -> Result<()> {
    let Some(Mode::Recording(recorder)) = purpose().and_then(|_| with_mode(std::mem::take)) else {
        return Ok(());
    };
    let spoil = |cause| _ = with_mode(|mode| *mode = Mode::Spoiled(cause));
    if recorder.purpose != Purpose::Run {
        spoil(cause());
        return Ok(());
    }
    let queue = recorder.queue.clone();
    (recorder.finish().issue_once(&queue)).inspect_err(|error| spoil(error.to_string()))
}

/// Ends the recording if a call in the step has failed.
#[inline]
fn stop_after_failure() -> Result<()> {
    step_failure().map_or(Ok(()), |cause| stop_recording(|| cause))
}

/// The cure for most actions that a captured step is refused.
pub(super) const AFTER_REPLAY: &str =
    "a captured step has not run yet, so do it after `replay` or in `Stream::eager`";

/// Makes way for an action that needs everything before it to have been queued.
pub(crate) fn host_action(action: &'static str, cure: &'static str) -> Result<()> {
    if purpose().is_none() {
        outside_capture(action)?;
    }
    let refuse = || outside_step(action, cure);
    match purpose() {
        Some(Purpose::Run) => stop_recording(String::new),
        Some(_) => refuse(),
        None if with_mode(|mode| matches!(mode, Mode::Spoiled(_))) == Some(true) => refuse(),
        None => Ok(()),
    }
}

/// Allocates at once, even in a recorded step. A recording pins buffers that an eager step would
/// have freed by now, so under `run` a failure makes the step eager and is tried again.
pub(super) fn with_memory<T>(allocate: impl Fn() -> Result<T>) -> Result<T> {
    match allocate() {
        Err(Error::OutOfMemory { .. }) if purpose() == Some(Purpose::Run) => {
            stop_recording(String::new).and_then(|()| allocate())
        }
        outcome => outcome,
    }
    .map_err(noted)
}

/// Where an operation goes.
pub(super) enum Target<'a, 'q> {
    Recorder(&'a mut Recorder),
    Driver(&'a mut Issuer<'q>),
}

impl Target<'_, '_> {
    pub fn recorder(&mut self) -> Option<&mut Recorder> {
        match self {
            Self::Recorder(recorder) => Some(recorder),
            Self::Driver(_) => None,
        }
    }

    /// What the next operation takes for a buffer.
    #[inline]
    pub fn value_of(&mut self, span: &Span) -> Result<Value> {
        match self {
            Self::Recorder(recorder) => recorder.value_of(span),
            Self::Driver(issuer) => Value::memory(span, issuer.queue),
        }
    }

    /// The present value of a patched parameter, which the next operation has at `position`.
    pub fn bind(&mut self, cell: &Arc<PatchedCell>, position: Option<usize>) -> PatchedValue {
        match self {
            Self::Recorder(recorder) => recorder.bind(cell, position),
            Self::Driver(_) => cell.read().0,
        }
    }

    /// What the next operation takes for its arguments.
    #[inline]
    pub fn values_of(&mut self, args: &[&dyn Arg]) -> Result<Values> {
        let (mut values, mut fields) = (Values::new(), Vec::new());
        for (position, arg) in args.iter().enumerate() {
            let mut kind = arg.source().0;
            if let ArgKind::Struct(it) = &mut kind {
                let place = |(offset, field)| (Value::Field(position, offset), field);
                fields.extend(it.fields.drain(..).map(place));
            }
            values.push(self.value_at(position, kind)?);
        }
        for (place, field) in fields {
            values.push(place);
            values.push(self.value_at(values.len(), field)?);
        }
        Ok(values)
    }

    /// What the next operation takes at `position` among its values.
    #[inline]
    fn value_at(&mut self, position: usize, kind: ArgKind<'_>) -> Result<Value> {
        Ok(match kind {
            ArgKind::Plain(bytes) => Value::plain(bytes),
            ArgKind::Pointer(address) => Value::plain(&address.to_ne_bytes()),
            ArgKind::Struct(it) => Value::Plain(it.bytes.into()),
            ArgKind::Span(span) => self.value_of(span)?,
            ArgKind::Param(slot) => {
                let is_readable = match self {
                    Self::Recorder(recorder) => Arc::ptr_eq(&recorder.queue.params, &slot.table),
                    Self::Driver(issuer) => issuer.can_read(&slot.table),
                };
                if !is_readable {
                    return Err(Error::invalid(
                        "this parameter belongs to another engine; \
                         launch on the stream of the engine that made it",
                    ));
                }
                self.value_of(&slot.span)?
            }
            ArgKind::Patched(cell) => match (self.bind(cell, Some(position)), &mut *self) {
                (PatchedValue::Plain(bytes), _) => Value::Plain(bytes),
                (PatchedValue::Buffer(span), Self::Recorder(it)) => it.value_of_bound(&span)?,
                (PatchedValue::Buffer(span), driver) => driver.value_of(&span)?,
                (PatchedValue::Grid(_), _) => unreachable!("a patched grid is not an `Arg`"),
            },
        })
    }
}

impl Stream {
    /// Gives `operation` the recorder of this thread's step on this stream, or else the driver.
    #[inline]
    pub(super) fn route<T>(
        &self,
        operation: impl FnOnce(Target<'_, '_>) -> Result<T>,
    ) -> Result<T> {
        if !in_step() {
            return self.with_issuer(|issuer| operation(Target::Driver(issuer)));
        }
        stop_after_failure()?;
        let mut operation = Some(operation);
        let recorded = with_mode(|mode| match mode {
            Mode::Recording(recorder) if Arc::ptr_eq(&recorder.queue, &self.0) => {
                Some(operation.take()?(Target::Recorder(recorder)))
            }
            Mode::Spoiled(cause) => Some(Err(Error::Spoiled {
                cause: cause.clone(),
            })),
            _ => None,
        });
        let outcome = match (recorded.flatten(), operation) {
            (None, Some(operation)) => self.on_host("use another stream", |issuer| {
                operation(Target::Driver(issuer))
            }),
            (outcome, _) => outcome.expect("the operation ran"),
        };
        outcome.map_err(noted)
    }

    /// Does something that no recording can hold.
    pub(super) fn on_host<T>(
        &self,
        action: &'static str,
        operation: impl FnOnce(&mut Issuer<'_>) -> Result<T>,
    ) -> Result<T> {
        host_action(action, AFTER_REPLAY)?;
        self.with_issuer(operation)
    }

    #[inline]
    fn with_issuer<T>(&self, operation: impl FnOnce(&mut Issuer<'_>) -> Result<T>) -> Result<T> {
        let mut issuer = self.0.lock()?;
        let outcome = operation(&mut issuer);
        drop(issuer);
        outcome
    }
}

/// How the recording of a step ended.
#[expect(
    clippy::large_enum_variant,
    reason = "it is returned once and taken apart"
)]
pub(crate) enum Recorded {
    Whole(Recording),
    /// The step did something on the host, and so ran eagerly.
    HostAction,
    /// A call in the step failed, and so it ran eagerly.
    Failure,
}

/// While this lives, the thread is in a step and has the stream to itself.
pub(crate) struct OpenStep {
    claim: Claim,
    _in_step: InStep,
}

impl OpenStep {
    /// The thread must be outside any step.
    pub fn open(queue: &Arc<Queue>) -> Result<Self> {
        Ok(Self {
            claim: queue.claim()?,
            _in_step: InStep::enter(),
        })
    }

    /// Calls `step` with the stream's operations going to a recorder. If it fails or panics under
    /// `run`, what it had recorded is issued first.
    pub fn record(
        &self,
        purpose: Purpose,
        guide: Option<Guide>,
        step: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Recorded> {
        let recorder = Recorder::new(self.claim.queue(), purpose, guide);
        Ok(match Self::call(Box::new(recorder), step)? {
            Ok(recorder) => Recorded::Whole(recorder.finish()),
            Err(eager) => eager,
        })
    }

    /// As `record` under `capture`, while the driver captures the stream. Also returns the node that
    /// marks each operation's place in the driver's graph.
    pub fn record_framework(
        &self,
        step: &mut dyn FnMut() -> Result<()>,
    ) -> Result<(Recording, Vec<Raw>)> {
        let mut recorder = Box::new(Recorder::new(self.claim.queue(), Purpose::Capture, None));
        recorder.markers = Some(Vec::new());
        let Ok(mut recorder) = Self::call(recorder, step)? else {
            unreachable!("only a step under `run` goes eager")
        };
        let markers = recorder.markers.take().unwrap_or_default();
        Ok((recorder.finish(), markers))
    }

    /// Returns the recorder, or else why the step ran eagerly.
    #[inline]
    fn call(
        recorder: Box<Recorder>,
        step: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Result<Box<Recorder>, Recorded>> {
        with_mode(|mode| *mode = Mode::Recording(recorder))
            .ok_or_else(|| Error::other("this thread is exiting, and cannot record a step"))?;
        let outcome = catch_unwind(AssertUnwindSafe(step));
        let failure = step_failure();
        let has_failed = failure.is_some();
        if has_failed || !matches!(outcome, Ok(Ok(()))) {
            // If this fails the step is spoiled, but a failure of its own is the one to report.
            drop_later(stop_recording(|| failure.unwrap_or_default()));
        }
        let mode = with_mode(std::mem::take).unwrap_or_default();
        outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        match mode {
            Mode::Recording(recorder) => Ok(Ok(recorder)),
            Mode::Spoiled(cause) => Err(Error::Spoiled { cause }),
            Mode::Eager if has_failed => Ok(Err(Recorded::Failure)),
            Mode::Eager => Ok(Err(Recorded::HostAction)),
        }
    }
}
