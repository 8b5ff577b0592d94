//! Failures on demand, and the state that the streams of one CPU device share.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use parking_lot::{Mutex, RwLock};

use super::{refuse, worker};
use crate::backend::status;
use crate::{Error, Result};

/// Makes a CPU device misbehave, for tests. Returned by [`Device::faults`](crate::Device::faults).
#[derive(Debug)]
pub struct Faults {
    calls: AtomicU64,
    failing_call: AtomicU64,
    failing_name: Mutex<Option<&'static str>>,
    pub(super) poison: AtomicBool,
    pub(super) memory_limit: AtomicUsize,
    pub(super) live: AtomicUsize,
    pub(super) lost: OnceLock<String>,
    /// Held for reading while a job touches memory.
    running: RwLock<()>,
}

impl Faults {
    pub(super) fn new(memory_limit: usize) -> Self {
        Self {
            calls: 0.into(),
            failing_call: u64::MAX.into(),
            failing_name: Mutex::new(None),
            poison: false.into(),
            memory_limit: memory_limit.into(),
            live: 0.into(),
            lost: OnceLock::new(),
            running: RwLock::new(()),
        }
    }

    /// Fills memory with `0xFF` bytes (NaN, as floats) when it is new, idle in the pool or freed.
    /// Freed memory then stays mapped until the device is dropped.
    pub fn poison_freed_memory(&self, poison: bool) {
        self.poison.store(poison, SeqCst);
    }

    /// Sets the size of the device's memory.
    pub fn set_memory_limit(&self, bytes: usize) {
        self.memory_limit.store(bytes, SeqCst);
    }

    /// Fails the driver call that comes after `calls` more have succeeded, once. A call that
    /// destroys something still destroys it.
    pub fn fail_after(&self, calls: u64) {
        let number = self.calls().saturating_add(calls);
        self.failing_call.store(number, SeqCst);
    }

    /// Fails the next driver call of this name, once. Among the names are `allocate`, `launch`,
    /// `capture_begin`, `capture_end`, `graph_instantiate`, `exec_patch` and `exec_launch`.
    pub fn fail_next(&self, call: &'static str) {
        *self.failing_name.lock() = Some(call);
    }

    /// Does what a synchronous copy on any thread does on HIP: invalidates every open capture on
    /// this device, and leaves those streams unusable.
    pub fn invalidate_captures(&self) {
        worker::invalidate_captures(self, None);
    }

    /// The number of driver calls so far.
    pub fn calls(&self) -> u64 {
        self.calls.load(SeqCst)
    }

    /// The number of allocations, streams, events, graphs and execs that exist now.
    pub fn live_objects(&self) -> usize {
        self.live.load(SeqCst)
    }

    /// Counts a driver call and decides whether it may go ahead.
    pub(super) fn admit(&self, call: &'static str) -> Result<()> {
        let number = self.calls.fetch_add(1, SeqCst);
        self.alive()?;
        let named = self.failing_name.lock().take_if(|name| *name == call);
        if named.is_some() || number == self.failing_call.load(SeqCst) {
            return Err(refuse(call, status::UNKNOWN));
        }
        Ok(())
    }

    /// Does a stream's work on memory, unless the device is lost.
    pub(super) fn run(&self, work: impl FnOnce()) {
        let _running = self.running.read();
        if self.lost.get().is_none() {
            work();
        }
    }

    /// Memory is released once a loss is known, so that waits for the kernels of other streams.
    pub(super) fn alive(&self) -> Result<()> {
        match self.lost.get().cloned() {
            Some(cause) => {
                drop(self.running.write());
                Err(Error::DeviceLost { cause })
            }
            None => Ok(()),
        }
    }
}
