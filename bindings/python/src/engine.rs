//! An engine whose buckets are numbers, and whose steps are Python callables.
//!
//! The callable is only ever called inside a capture. A step that the engine wants eager is counted
//! here, and left to the caller to run. Every call that may wait releases the GIL.

use std::collections::BTreeMap;
use std::sync::Arc;

use hipgraph::{
    Backend, CaptureHooks, Device, EagerReason, EngineOptions, Operand, Operation, Plan,
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::{raise, raise_step};

#[pyclass(frozen, module = "hipgraph._native")]
pub struct Stream(hipgraph::Stream);

#[pymethods]
impl Stream {
    #[new]
    fn new(py: Python<'_>, backend: &str, ordinal: usize) -> PyResult<Self> {
        let backend = match backend {
            "hip" => Backend::Hip,
            "cuda" => Backend::Cuda,
            _ => Backend::Cpu,
        };
        let open = || Device::open(backend, ordinal)?.stream();
        py.detach(open).map(Self).map_err(raise)
    }

    /// Its `hipStream_t` or `CUstream`.
    #[getter]
    fn handle(&self) -> usize {
        self.0.as_raw() as usize
    }

    /// Waits for its work, and drops what evicted graphs were keeping.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).map_err(raise)
    }
}

/// What a callable tells of its capture.
#[derive(Default)]
struct Account {
    operations: Vec<Operation>,
    bytes: usize,
}

/// `Some` while a capture is open.
type OpenAccount = Arc<Mutex<Option<Account>>>;

struct Hooks {
    open: OpenAccount,
    bytes: usize,
}

impl CaptureHooks for Hooks {
    fn end(&mut self) -> Option<Vec<Operation>> {
        let account = self.open.lock().take()?;
        self.bytes = account.bytes;
        Some(account.operations)
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The object that keeps a graph's memory. `None` for a step that is to be eager.
type Memory = Option<Py<PyAny>>;

#[pyclass(frozen, module = "hipgraph._native")]
pub struct Engine {
    engine: hipgraph::Engine<u64>,
    open: OpenAccount,
}

impl Engine {
    /// `record` returns the object that keeps its memory, that memory's size, and its operations.
    fn call(&self, record: &Py<PyAny>) -> PyResult<Memory> {
        if self.open.lock().is_none() {
            return Ok(None);
        }
        let (memory, bytes, listed): (_, _, Vec<(String, Vec<String>)>) =
            Python::attach(|py| record.call0(py)?.extract(py))?;
        let operation = |(name, operands): (_, Vec<_>)| Operation {
            name,
            operands: operands.into_iter().map(Operand::Value).collect(),
        };
        let operations = listed.into_iter().map(operation).collect();
        *self.open.lock() = Some(Account { operations, bytes });
        Ok(Some(memory))
    }
}

fn share(py: Python<'_>, memory: &Memory) -> Memory {
    memory.as_ref().map(|it| it.clone_ref(py))
}

#[pymethods]
impl Engine {
    /// `before_capture` is called before the driver begins each capture, a check's included.
    #[new]
    fn new(
        stream: &Stream,
        before_capture: Py<PyAny>,
        max_entries: usize,
        max_bytes: Option<usize>,
    ) -> PyResult<Self> {
        let mut options = EngineOptions::default();
        (options.max_entries, options.max_bytes) = (max_entries, max_bytes);
        let engine = hipgraph::Engine::with_options(&stream.0, &options).map_err(raise)?;
        let open = OpenAccount::default();
        let shared = open.clone();
        let begin = move || {
            Python::attach(|py| before_capture.call0(py)).map_err(hipgraph::Error::other)?;
            *shared.lock() = Some(Account::default());
            let open = shared.clone();
            Ok(Box::new(Hooks { open, bytes: 0 }) as _)
        };
        engine.set_capture_hooks(begin).map_err(raise)?;
        Ok(Self { engine, open })
    }

    /// Whether the cache would take a graph of a bucket that has none.
    fn has_room(&self, bucket: u64) -> PyResult<bool> {
        Ok(self.engine.plan(bucket).map_err(raise)? == Plan::Capture)
    }

    /// Counts an eager step of a bucket that has just been invalidated.
    fn warm_up(&self, py: Python<'_>, bucket: u64) -> PyResult<()> {
        // SAFETY: the step does nothing.
        let step = || unsafe { self.engine.step_framework(bucket, || Ok(Memory::None)) };
        py.detach(step).map(drop).map_err(raise_step)
    }

    fn step(&self, py: Python<'_>, bucket: u64, record: Py<PyAny>) -> PyResult<Memory> {
        // SAFETY: the package captures only steps that can be repeated, under its lock and in a
        // private pool. What `record` returns keeps that pool and all the older memory in use.
        let step = || unsafe { self.engine.step_framework(bucket, || self.call(&record)) };
        Ok(share(py, &*py.detach(step).map_err(raise_step)?))
    }

    fn capture(&self, py: Python<'_>, bucket: u64, record: Py<PyAny>) -> PyResult<Memory> {
        // SAFETY: as in `step`.
        let capture = || unsafe { self.engine.capture_framework(bucket, || self.call(&record)) };
        Ok(share(py, &*py.detach(capture).map_err(raise_step)?))
    }

    fn check(&self, py: Python<'_>, bucket: u64, record: Py<PyAny>) -> PyResult<()> {
        // SAFETY: as in `step`.
        let check = || unsafe { self.engine.check_framework(bucket, || self.call(&record)) };
        py.detach(check).map_err(raise_step)
    }

    fn replay(&self, py: Python<'_>, bucket: u64) -> PyResult<Memory> {
        let replay = || self.engine.replay_framework(bucket);
        Ok(share(py, &*py.detach(replay).map_err(raise)?))
    }

    fn contains(&self, bucket: u64) -> PyResult<bool> {
        self.engine.contains(bucket).map_err(raise)
    }

    fn invalidate(&self, py: Python<'_>, bucket: u64) -> PyResult<bool> {
        py.detach(|| self.engine.invalidate(bucket)).map_err(raise)
    }

    fn to_dot(&self, bucket: u64) -> PyResult<String> {
        self.engine.to_dot(bucket).map_err(raise)
    }

    /// Why the engine keeps a bucket eager, if it does: a reason, and the details.
    fn refusal(&self, bucket: u64) -> PyResult<Option<(&'static str, String)>> {
        let Plan::Eager(reason) = self.engine.plan(bucket).map_err(raise)? else {
            return Ok(None);
        };
        let all = self.engine.stats_by_bucket().map_err(raise)?;
        let stats = all.into_iter().find(|(key, _)| *key == bucket);
        let details = stats.and_then(|(_, stats)| match reason {
            EagerReason::HostValue => stats.last_change.map(|it| it.to_string()),
            EagerReason::CaptureFailed => stats.last_failure,
            _ => None,
        });
        let details = details.unwrap_or_else(|| reason.to_string());
        Ok(Some((name_of(reason), details)))
    }

    /// The totals by name, and the eager steps by reason.
    fn stats(&self) -> PyResult<(Totals, Totals)> {
        let stats = self.engine.stats().map_err(raise)?;
        let counters = stats.counters;
        let totals = Totals::from([
            ("captures", counters.captures),
            ("replays", counters.replays),
            ("checks", counters.checks),
            ("evictions", counters.evictions),
            ("entries", stats.entries as u64),
            ("bytes", stats.evictable_bytes as u64),
        ]);
        let mut eager = Totals::new();
        for (reason, count) in counters.eager {
            *eager.entry(name_of(reason)).or_default() += count;
        }
        Ok((totals, eager))
    }
}

type Totals = BTreeMap<&'static str, u64>;

/// What the package calls a reason.
fn name_of(reason: EagerReason) -> &'static str {
    match reason {
        EagerReason::WarmUp => "warm_up",
        EagerReason::Overflow => "overflow",
        EagerReason::HostValue => "host_value",
        EagerReason::OverBudget => "over_budget",
        EagerReason::LowMemory => "low_memory",
        _ => "capture_failed",
    }
}
