//! What this thread is in the middle of, and what it is therefore refused.

use std::cell::{Cell, RefCell};

use super::Section;
use crate::{Error, Result};

thread_local! {
    static IN_STEP: Cell<bool> = const { Cell::new(false) };
    static IN_CAPTURE: Cell<bool> = const { Cell::new(false) };
    /// The message of the first call that failed in the open step.
    static FAILURE: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// While this lives, the thread is in a step.
pub(crate) struct InStep {
    _section: Section,
}

impl InStep {
    pub fn enter() -> Self {
        IN_STEP.set(true);
        let _section = Section::enter();
        Self { _section }
    }
}

impl Drop for InStep {
    fn drop(&mut self) {
        IN_STEP.set(false);
        let _ = FAILURE.try_with(RefCell::take);
    }
}

/// While this lives, the thread has the driver's capture open. Allocating, freeing, polling or
/// waiting would invalidate it.
pub(crate) struct InCapture {
    _section: Section,
}

impl InCapture {
    pub fn enter() -> Self {
        IN_CAPTURE.set(true);
        let _section = Section::enter();
        Self { _section }
    }
}

impl Drop for InCapture {
    fn drop(&mut self) {
        IN_CAPTURE.set(false);
    }
}

#[inline]
pub(crate) fn in_step() -> bool {
    IN_STEP.get()
}

#[inline]
pub(crate) fn in_capture() -> bool {
    IN_CAPTURE.get()
}

/// Refuses what would invalidate the driver's capture, which is open during a foreign call or a
/// framework's step.
#[inline]
pub(crate) fn outside_capture(action: &'static str) -> Result<()> {
    if in_capture() {
        let cure = "a foreign call or a framework's step may only queue work, so do this before it";
        return Err(Error::InsideStep { action, cure });
    }
    Ok(())
}

/// Refuses an action anywhere inside a step.
#[inline]
pub(crate) fn outside_step(action: &'static str, cure: &'static str) -> Result<()> {
    if in_step() {
        return Err(noted(Error::InsideStep { action, cure }));
    }
    Ok(())
}

/// Tells the open step, if there is one, that a call has failed. Its recording ends there, even if
/// the step ignores the error.
#[cold]
pub(crate) fn noted(error: Error) -> Error {
    if in_step() {
        let cause = error.to_string();
        let _ = FAILURE.try_with(|failure| {
            failure.borrow_mut().get_or_insert(cause);
        });
    }
    error
}

/// The message of the first call that failed in the open step.
#[inline]
pub(crate) fn step_failure() -> Option<String> {
    let failure = FAILURE.try_with(|failure| failure.borrow().clone());
    failure.ok().flatten()
}
