//! A CPU stream: a worker thread that runs jobs in order, and HIP's capture state machine.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::call::Node;
use super::{Faults, exclusive_transfer, refuse};
use crate::backend::{Raw, status};
use crate::sync::Section;
use crate::{Error, Result};

/// Every live stream of the process, so that a raw handle alone is enough to reach one.
static STREAMS: LazyLock<RwLock<HashMap<Raw, Arc<Worker>>>> = LazyLock::new(RwLock::default);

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
    Wait(Arc<Worker>, u64),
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
struct Backlog {
    jobs: VecDeque<Job>,
    submitted: u64,
    completed: u64,
    capture: Capture,
    closed: bool,
}

pub(super) struct Worker {
    faults: Arc<Faults>,
    backlog: Mutex<Backlog>,
    work_arrived: Condvar,
    work_done: Condvar,
    /// Held while a kernel or a graph runs, and by [`pause`].
    turn: Mutex<()>,
}

pub(super) fn create(handle: Raw, faults: Arc<Faults>) -> Result<()> {
    let worker = Arc::new(Worker {
        faults,
        backlog: Mutex::new(Backlog {
            jobs: VecDeque::with_capacity(256),
            ..Backlog::default()
        }),
        work_arrived: Condvar::new(),
        work_done: Condvar::new(),
        turn: Mutex::new(()),
    });
    let served = worker.clone();
    let thread = thread::Builder::new().name("hipgraph-stream".into());
    thread.spawn(move || served.serve()).map_err(Error::other)?;
    STREAMS.write().insert(handle, worker);
    Ok(())
}

/// The worker finishes what is queued and then ends.
pub(super) fn destroy(handle: Raw) {
    let worker = STREAMS.write().remove(&handle);
    if let Some(worker) = worker {
        worker.backlog.lock().closed = true;
        worker.work_arrived.notify_one();
    }
}

pub(super) fn find(call: &'static str, handle: Raw) -> Result<Arc<Worker>> {
    let worker = STREAMS.read().get(&handle).cloned();
    worker.ok_or_else(|| refuse(call, status::INVALID_HANDLE))
}

/// Calls `work` while none of `streams` is running a kernel or a graph. It waits for those that have
/// begun, and not for those that are queued.
pub(crate) fn pause<R>(streams: &[Raw], work: impl FnOnce() -> R) -> R {
    // In one order, so that two callers cannot deadlock. A borrowed stream may be named twice.
    let mut streams = streams.to_vec();
    streams.sort_unstable_by_key(|stream| stream.0);
    streams.dedup();
    let workers = Vec::from_iter(streams.iter().filter_map(|it| find("pause", *it).ok()));
    let _turns = Vec::from_iter(workers.iter().map(|worker| worker.turn.lock()));
    work()
}

/// Invalidates a device's open captures, or only those of one thread. Says whether there were any.
pub(super) fn invalidate_captures(device: &Faults, thread: Option<ThreadId>) -> bool {
    let _nodes_hold_user_closures = Section::enter();
    let streams = STREAMS.read();
    let mut any = false;
    for worker in streams.values() {
        if !std::ptr::eq(&*worker.faults, device) {
            continue;
        }
        let mut backlog = worker.backlog.lock();
        if matches!(backlog.capture, Capture::Open(owner, _) if thread.is_none_or(|id| id == owner))
        {
            backlog.capture = Capture::Invalidated;
            any = true;
        }
    }
    any
}

impl Worker {
    fn serve(&self) {
        let mut backlog = self.backlog.lock();
        loop {
            if let Some(job) = backlog.jobs.pop_front() {
                MutexGuard::unlocked(&mut backlog, || self.perform(job));
                backlog.completed += 1;
                self.work_done.notify_all();
            } else if backlog.closed {
                return;
            } else {
                self.work_arrived.wait(&mut backlog);
            }
        }
    }

    fn perform(&self, job: Job) {
        if self.faults.lost.get().is_some() {
            return;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| match job {
            Job::Kernel(node) => self.run(std::slice::from_ref(&node)),
            Job::Graph(nodes, _in_flight) => self.run(&nodes),
            Job::Copy { to, from, bytes } => self.faults.run(|| {
                let _exclusive = exclusive_transfer();
                // SAFETY: the ranges are disjoint and live until the copy ends, and the lock keeps
                // other transfers off them.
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

    fn run(&self, nodes: &[Node]) {
        let _turn = self.turn.lock();
        self.faults.run(|| nodes.iter().for_each(Node::run));
    }

    /// Locks the stream for a call that has no place in a capture, and spoils any that is open.
    fn uncaptured(&self, call: &'static str, code: i32) -> Result<MutexGuard<'_, Backlog>> {
        let mut backlog = self.backlog.lock();
        match backlog.capture {
            Capture::Off => Ok(backlog),
            Capture::Open(..) => {
                backlog.capture = Capture::Invalidated;
                Err(refuse(call, code))
            }
            Capture::Invalidated => Err(refuse(call, status::CAPTURE_INVALIDATED)),
        }
    }

    /// Queues a job, if there is one, and returns how many have been queued in all.
    pub fn submit(&self, call: &'static str, job: Option<Job>) -> Result<u64> {
        let _nodes_hold_user_closures = Section::enter();
        let mut backlog = self.uncaptured(call, status::CAPTURE_UNSUPPORTED)?;
        if let Some(job) = job {
            backlog.jobs.push_back(job);
            backlog.submitted += 1;
            self.work_arrived.notify_one();
        }
        Ok(backlog.submitted)
    }

    pub fn launch(&self, node: Node) -> Result<()> {
        if let Capture::Open(_, nodes) = &mut self.backlog.lock().capture {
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
        let mut backlog = self.backlog.lock();
        self.work_done
            .wait_while(&mut backlog, |backlog| backlog.completed < count);
    }

    pub fn begin_capture(&self) -> Result<()> {
        let mut backlog = self.uncaptured("capture_begin", status::CAPTURE_UNSUPPORTED)?;
        backlog.capture = Capture::Open(thread::current().id(), Vec::new());
        Ok(())
    }

    pub fn captured_nodes(&self) -> Option<usize> {
        match &self.backlog.lock().capture {
            Capture::Open(_, nodes) => Some(nodes.len()),
            _ => None,
        }
    }

    pub fn end_capture(&self) -> Result<Vec<Node>> {
        let mut backlog = self.backlog.lock();
        match std::mem::take(&mut backlog.capture) {
            Capture::Open(_, nodes) => Ok(nodes),
            other => {
                backlog.capture = other;
                Err(refuse("capture_end", status::CAPTURE_INVALIDATED))
            }
        }
    }
}
