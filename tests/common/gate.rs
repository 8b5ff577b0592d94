//! Holds a stream still, so that a test decides what is in flight and no clock does.

use std::sync::Arc;
use std::time::Duration;

use hipgraph::{Foreign, Result};
use parking_lot::{Condvar, Mutex};

use super::{Library, Ops, is_cpu};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Closed,
    Open,
    TimedOut,
}

/// Work queued after a gate starts once the gate is dropped.
///
/// A vendor's runtime, or a sanitizer, may wait for the device in any call. So on a GPU a gate
/// soon opens by itself and is then excused. On the CPU that means the engine waited: a failure.
pub struct Gate {
    state: Arc<(Mutex<State>, Condvar)>,
    strict: bool,
}

impl Gate {
    pub fn close(ops: &Ops) -> Result<Self> {
        let state = Arc::new((Mutex::new(State::Closed), Condvar::new()));
        let strict = is_cpu(ops.device());
        let patience = Duration::from_millis(if strict { 30_000 } else { 200 });
        let shared = state.clone();
        let block = Arc::new(move || {
            let mut state = shared.0.lock();
            (shared.1).wait_while_for(&mut state, |state| *state == State::Closed, patience);
            if *state == State::Closed {
                *state = State::TimedOut;
            }
        });
        let library = Library::new(ops);
        let call = Foreign::new("gate", move |call| library.on_host(call, block.clone()));
        // SAFETY: the work goes on the stream that is handed over, and touches no device memory.
        unsafe { ops.foreign(call, &[]) }?;
        Ok(Self { state, strict })
    }

    /// Asserts something that is true for as long as the stream is held.
    #[track_caller]
    pub fn assert(&self, holds: bool) {
        assert!(holds || (!self.strict && *self.state.0.lock() == State::TimedOut));
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let before = std::mem::replace(&mut *self.state.0.lock(), State::Open);
        self.state.1.notify_all();
        let waited = self.strict && before == State::TimedOut;
        assert!(
            !waited || std::thread::panicking(),
            "the host waited for a held stream"
        );
    }
}
