//! A CPU stream: a worker thread that runs jobs in order, and HIP's capture state machine.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::call::Node;
use super::{Faults, refuse};
use crate::backend::{Raw, status};
use crate::{Error, Result};

/// Every live stream of the process, so that a raw handle alone is enough to reach one.
static STREAMS: LazyLock<RwLock<HashMap<Raw, Arc<Queue>>>> = LazyLock::new(RwLock::default);

#[expect(clippy::large_enum_variant, reason = "a launch must not allocate")]
pub(super) enum Job {
    Kernel(Node),
    /// The nodes, and a token by which the exec knows that it is in flight.
    Graph(Arc<Vec<Node>>, Arc<()>),
    /// Made only by `Driver::copy`, whose caller vouches for the ranges.
    Copy {
        to: usize,
        from: usize,
        bytes: usize,
    },
    Wait(Arc<Queue>, u64),
    Stamp(Arc<OnceLock<Instant>>),
}

#[derive(Default)]
enum Capture {
    #[default]
    Off,
    Open(ThreadId, Vec<Node>),
    /// Never left, as on HIP 6.2 to 7.13.
    Invalidated,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    submitted: u64,
    completed: u64,
    capture: Capture,
    closed: bool,
}

pub(super) struct Queue {
    faults: Arc<Faults>,
    state: Mutex<State>,
    work_arrived: Condvar,
    work_done: Condvar,
}

pub(super) fn create(handle: Raw, faults: Arc<Faults>) -> Result<()> {
    let queue = Arc::new(Queue {
        faults,
        state: Mutex::new(State {
            jobs: VecDeque::with_capacity(256),
            ..State::default()
        }),
        work_arrived: Condvar::new(),
        work_done: Condvar::new(),
    });
    let worker = queue.clone();
    let thread = thread::Builder::new().name("hipgraph-stream".into());
    thread.spawn(move || worker.serve()).map_err(Error::other)?;
    STREAMS.write().insert(handle, queue);
    Ok(())
}

/// The worker finishes what is queued and then ends.
pub(super) fn destroy(handle: Raw) {
    let queue = STREAMS.write().remove(&handle);
    if let Some(queue) = queue {
        queue.state.lock().closed = true;
        queue.work_arrived.notify_one();
    }
}

pub(super) fn find(call: &'static str, handle: Raw) -> Result<Arc<Queue>> {
    let queue = STREAMS.read().get(&handle).cloned();
    queue.ok_or_else(|| refuse(call, status::INVALID_HANDLE))
}

/// Invalidates a device's open captures, or only those of one thread. Says whether there were any.
pub(super) fn invalidate_captures(device: &Faults, thread: Option<ThreadId>) -> bool {
    let streams = STREAMS.read();
    let mut any = false;
    for queue in streams.values() {
        if !std::ptr::eq(&*queue.faults, device) {
            continue;
        }
        let mut state = queue.state.lock();
        if matches!(state.capture, Capture::Open(owner, _) if thread.is_none_or(|id| id == owner)) {
            state.capture = Capture::Invalidated;
            any = true;
        }
    }
    any
}

impl Queue {
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                MutexGuard::unlocked(&mut state, || self.perform(job));
                state.completed += 1;
                self.work_done.notify_all();
            } else if state.closed {
                return;
            } else {
                self.work_arrived.wait(&mut state);
            }
        }
    }

    fn perform(&self, job: Job) {
        if self.faults.lost.get().is_some() {
            return;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| match job {
            Job::Kernel(node) => self.faults.run(|| node.run()),
            Job::Graph(nodes, _in_flight) => self.faults.run(|| nodes.iter().for_each(Node::run)),
            Job::Copy { to, from, bytes } => self.faults.run(|| {
                // SAFETY: the ranges are disjoint and live until the copy ends.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
            }),
            Job::Wait(other, count) => other.wait_for(count),
            Job::Stamp(time) => drop(time.set(Instant::now())),
        }));
        if let Err(panic) = outcome {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            let cause = format!("a CPU kernel panicked ({})", text.unwrap_or("no message"));
            self.faults.lost.get_or_init(|| cause);
        }
    }

    /// Locks the stream for a call that has no place in a capture, and spoils any that is open.
    fn uncaptured(&self, call: &'static str, code: i32) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        match state.capture {
            Capture::Off => Ok(state),
            Capture::Open(..) => {
                state.capture = Capture::Invalidated;
                Err(refuse(call, code))
            }
            Capture::Invalidated => Err(refuse(call, status::CAPTURE_INVALIDATED)),
        }
    }

    /// Queues a job, if there is one, and returns how many have been queued in all.
    pub fn submit(&self, call: &'static str, job: Option<Job>) -> Result<u64> {
        let mut state = self.uncaptured(call, status::CAPTURE_UNSUPPORTED)?;
        if let Some(job) = job {
            state.jobs.push_back(job);
            state.submitted += 1;
            self.work_arrived.notify_one();
        }
        Ok(state.submitted)
    }

    pub fn launch(&self, node: Node) -> Result<()> {
        if let Capture::Open(_, nodes) = &mut self.state.lock().capture {
            nodes.push(node);
            return Ok(());
        }
        self.submit("launch", Some(Job::Kernel(node))).map(drop)
    }

    /// Whether `count` jobs have ended. HIP refuses to say while the stream is capturing.
    pub fn has_completed(&self, call: &'static str, count: u64) -> Result<bool> {
        Ok(self.uncaptured(call, status::CAPTURED_EVENT)?.completed >= count)
    }

    pub fn wait_for(&self, count: u64) {
        let mut state = self.state.lock();
        self.work_done
            .wait_while(&mut state, |state| state.completed < count);
    }

    pub fn begin_capture(&self) -> Result<()> {
        let mut state = self.uncaptured("capture_begin", status::CAPTURE_UNSUPPORTED)?;
        state.capture = Capture::Open(thread::current().id(), Vec::new());
        Ok(())
    }

    pub fn captured_nodes(&self) -> Option<usize> {
        match &self.state.lock().capture {
            Capture::Open(_, nodes) => Some(nodes.len()),
            _ => None,
        }
    }

    pub fn end_capture(&self) -> Result<Vec<Node>> {
        let mut state = self.state.lock();
        match std::mem::take(&mut state.capture) {
            Capture::Open(_, nodes) => Ok(nodes),
            other => {
                state.capture = other;
                Err(refuse("capture_end", status::CAPTURE_INVALIDATED))
            }
        }
    }
}
