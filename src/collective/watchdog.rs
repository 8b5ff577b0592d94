//! The thread that makes a communicator, watches it and ends it.
//!
//! A collective's kernel waits for the other ranks without limit, and only an abort from another
//! thread releases it. This thread takes none of the engine's locks and polls no event, so a capture
//! that holds HIP's gate cannot hold it up.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::nccl::{Collective, Handle, Nccl};
use crate::backend::cpu::exclusive_transfer;
use crate::{Device, Error, Result, cpu};

const ROUND: Duration = Duration::from_millis(50);
/// How long a drop waits for the library to end a communicator.
const LAST_WAIT: Duration = Duration::from_secs(3);
/// How long a call into the library may go on after a failure, before it counts as stuck.
const STUCK: Duration = Duration::from_secs(8);
/// After a round this long, the process must have been suspended.
const SUSPENDED: Duration = Duration::from_secs(1);

/// Whether the process has a rank. With two, one could wait in a capture, under HIP's gate, for the
/// other, which needs that gate.
static HAS_RANK: AtomicBool = AtomicBool::new(false);

/// What a rank's threads share.
#[derive(Default)]
pub(super) struct Health {
    /// Locked for each call into a GPU's library. `None` once it has ended, and for a lone rank.
    handle: Mutex<Option<Handle>>,
    failure: OnceLock<String>,
    /// When each open [`Watch`] began.
    watches: Mutex<Vec<Instant>>,
}

/// Work that must end within the timeout.
pub(super) struct Watch<'a>(&'a Health, Instant);

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.fail("this rank panicked".into());
        }
        let mut watches = self.0.watches.lock();
        if let Some(index) = watches.iter().position(|start| *start == self.1) {
            watches.swap_remove(index);
        }
    }
}

impl Health {
    /// Only the first cause is kept.
    pub fn fail(&self, cause: String) {
        let _ = self.failure.set(cause);
    }

    pub fn check(&self) -> Result<()> {
        match self.failure.get().cloned() {
            Some(cause) => Err(Error::RanksFailed { cause }),
            None => Ok(()),
        }
    }

    pub fn watch(&self) -> Watch<'_> {
        let start = Instant::now();
        self.watches.lock().push(start);
        Watch(self, start)
    }

    /// # Safety
    /// `buffer` has the collective's bytes, and `stream` is of this rank's GPU.
    pub unsafe fn queue_on_gpu(
        &self,
        collective: Collective,
        buffer: *mut c_void,
        stream: *mut c_void,
    ) -> Result<()> {
        match &*self.handle.lock() {
            // SAFETY: the lock keeps the handle alive and ours. The caller vouches for the rest.
            Some(handle) => unsafe { handle.queue(collective, buffer, stream) },
            None => self.check(),
        }
    }

    /// A library for the CPU has no streams. It is called when the stream gets there, and returns
    /// when it is done or aborted. So it must accept an abort at any time, and calls after one.
    ///
    /// It works on a private copy of the buffer. Only the copying takes turns with other transfers,
    /// so none of them is held up while the library waits for another rank.
    ///
    /// # Safety
    /// `buffer` has the collective's bytes whenever the queued work runs.
    pub unsafe fn queue_on_cpu(
        self: Arc<Self>,
        collective: Collective,
        buffer: *mut c_void,
        stream: *mut c_void,
    ) -> Result<()> {
        let buffer = buffer as usize;
        cpu::enqueue(stream, move || {
            let Some(handle) = *self.handle.lock() else {
                return;
            };
            let mut words = Box::<[u32]>::new_uninit_slice(collective.bytes.div_ceil(4));
            let (buffer, private) = (buffer as *mut u8, words.as_mut_ptr().cast());
            let transfer = |from: *mut u8, to: *mut u8| {
                let _exclusive = exclusive_transfer();
                // SAFETY: the buffer and its copy are distinct and have these bytes, and the lock
                // keeps other transfers off the buffer.
                unsafe { std::ptr::copy_nonoverlapping(from, to, collective.bytes) };
            };
            transfer(buffer, private);
            // SAFETY: such a library needs no lock. The copy has the collective's bytes, and is
            // aligned for every `Float`.
            let outcome = unsafe { handle.queue(collective, private.cast(), std::ptr::null_mut()) };
            outcome.unwrap_or_else(|error| self.fail(error.to_string()));
            transfer(private, buffer);
        })
    }

    /// No watch counts the time before `awake_since`.
    fn look_for_failure(&self, timeout: Duration, awake_since: Instant) {
        // SAFETY: the lock keeps the handle alive and ours.
        let check = |handle: Handle| unsafe { handle.check() };
        if let Some(handle) = self.handle.try_lock()
            && let Some(Err(error)) = handle.map(check)
        {
            self.fail(format!("a rank has ended or cannot be reached ({error})"));
        }
        if (self.watches.lock().iter()).any(|start| awake_since.max(*start).elapsed() > timeout) {
            self.fail(format!(
                "a rank has not answered for {timeout:?}; see what the others have printed"
            ));
        }
    }

    /// Returns when the communicator has ended: after a failure, or once `is_dropped` disconnects.
    fn guard(&self, timeout: Duration, is_dropped: &Receiver<()>) {
        let (mut awake_since, mut last_round) = (Instant::now(), Instant::now());
        while self.check().is_ok()
            && is_dropped.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout)
        {
            if std::mem::replace(&mut last_round, Instant::now()).elapsed() > SUSPENDED {
                awake_since = last_round;
            }
            self.look_for_failure(timeout, awake_since);
        }
        let Some(mut locked) = self.handle.try_lock_for(STUCK) else {
            self.end_the_process()
        };
        let Some(handle) = locked.take() else { return };
        drop(locked);
        match self.check() {
            // SAFETY: every graph and queued call has a share of the watchdog, which has been dropped.
            Ok(()) => unsafe { handle.destroy() },
            // SAFETY: no call for a GPU can reach the handle now, and a CPU's library allows this.
            Err(_) => unsafe { handle.abort() },
        }
    }

    /// A thread waits inside the library for the lost rank. An abort would free the communicator
    /// under it, and nothing else can release it or its GPU.
    fn end_the_process(&self) -> ! {
        let cause = self.failure.get().map_or("", String::as_str);
        let _ = writeln!(
            std::io::stderr(),
            "error: the ranks cannot go on: {cause}; a collective is stuck, so this process ends"
        );
        std::process::abort()
    }
}

/// Dropping it ends the communicator.
pub(super) struct Watchdog {
    on_drop: Option<Sender<()>>,
    /// It disconnects when the thread ends.
    reports: Mutex<Receiver<Result<()>>>,
}

impl Watchdog {
    /// Returns once every rank has come, with the handle in `health`.
    pub fn join(
        device: &Device,
        [rank, ranks]: [usize; 2],
        timeout: Duration,
        health: Arc<Health>,
    ) -> Result<Self> {
        let (nccl, driver) = (
            Nccl::load(device.info().backend)?,
            device.context().driver.clone(),
        );
        let address = std::env::var("NCCL_COMM_ID").map_err(|_| {
            Error::invalid("set NCCL_COMM_ID to HOST:PORT, where the ranks will find rank 0")
        })?;
        if HAS_RANK.swap(true, SeqCst) {
            let message = "this process is a rank already, or its last communicator has not ended; \
                           start a new process for each GPU";
            return Err(Error::invalid(message));
        }
        let ((on_drop, is_dropped), (report, reports)) = (mpsc::channel(), mpsc::channel());
        // Nothing interrupts the library's wait for the others, so a timeout leaves this behind.
        let work = move || {
            let joined = driver.with_current(&mut || {
                let handle = nccl.join([rank, ranks], timeout)?;
                *health.handle.lock() = Some(handle);
                let _ = report.send(Ok(()));
                health.guard(timeout, &is_dropped);
                Ok(())
            });
            HAS_RANK.store(false, SeqCst);
            let _ = report.send(joined);
        };
        let thread = thread::Builder::new().name("hipgraph-watchdog".into());
        (thread.spawn(work).map_err(Error::other))
            .inspect_err(|_| HAS_RANK.store(false, SeqCst))?;
        let problem = match reports.recv_timeout(timeout) {
            Ok(Ok(())) => {
                let (on_drop, reports) = (Some(on_drop), Mutex::new(reports));
                return Ok(Self { on_drop, reports });
            }
            Ok(Err(error @ Error::Unavailable { .. })) => return Err(error),
            Ok(Err(error)) => format!("({error})"),
            Err(_) => format!("within {timeout:?}"),
        };
        let cause = format!(
            "the {ranks} ranks did not meet at {address} {problem}; start them all, check that \
             each can reach that address, and raise the timeout if one was still downloading"
        );
        Err(Error::RanksFailed { cause })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.on_drop = None;
        let _ = self.reports.get_mut().recv_timeout(LAST_WAIT);
    }
}
