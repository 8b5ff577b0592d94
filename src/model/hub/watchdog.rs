//! Runs a request to the hub, and gives up on it when no new bytes arrive.
//!
//! `hf-hub` 1.0.0 has no timeouts, and goes on reporting progress while a Xet transfer is stalled.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFError, HFResult};
use tokio::runtime::{Builder, Runtime};

use super::Progress;

/// How long `hf-hub` stays silent while another process holds a file's lock.
const LOCK_WAIT: Duration = Duration::from_secs(10);

/// How long the hub may stay silent.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// Before it describes a file.
    pub(super) answer: Duration,
    /// In the middle of a file.
    pub(super) data: Duration,
}

/// Owns the threads that requests run on. Dropping it cancels them, and frees their locks.
pub(super) struct Watchdog {
    /// Absent only during the drop.
    runtime: Option<Runtime>,
    timeouts: Timeouts,
}

/// What a request tells its watchdog.
pub(super) struct Reporter {
    events: Sender<Event>,
    total_bytes: AtomicU64,
}

enum Event {
    /// The file's size is known, and its transfer waits for the cache's lock.
    Waiting,
    /// This many bytes have arrived so far.
    Arrived(u64),
    Ended,
}

impl Watchdog {
    pub(super) fn new(timeouts: Timeouts) -> io::Result<Self> {
        // Given a runtime of one thread, the Xet client would start its own, out of our reach.
        let runtime = Some(Builder::new_multi_thread().enable_all().build()?);
        Ok(Self { runtime, timeouts })
    }

    /// Waits for `request`. `progress` is called on this thread, once the file's size is known.
    pub(super) fn run<T: Send + 'static, F: Future<Output = HFResult<T>> + Send + 'static>(
        &self,
        request: impl FnOnce(Arc<Reporter>) -> F,
        progress: &dyn Fn(Progress),
    ) -> HFResult<T> {
        let ((sender, events), (answer, outcome)) = (mpsc::channel(), mpsc::channel());
        let reporter = Arc::new(Reporter {
            events: sender.clone(),
            total_bytes: AtomicU64::new(0),
        });
        let request = request(Arc::clone(&reporter));
        let runtime = self.runtime.as_ref().expect("only the drop takes it");
        let task = runtime.spawn(request);
        runtime.spawn(async move {
            let stopped = |_| Err(HFError::Other("the download stopped".into()));
            let _ = answer.send(task.await.unwrap_or_else(stopped));
            let _ = sender.send(Event::Ended);
        });

        let (mut patience, mut since) = (self.timeouts.answer, Instant::now());
        let mut done_bytes = None;
        loop {
            match events.recv_timeout(patience.saturating_sub(since.elapsed())) {
                Ok(Event::Waiting) => patience = self.timeouts.data.saturating_add(LOCK_WAIT),
                Ok(Event::Arrived(bytes)) if Some(bytes) <= done_bytes => continue,
                Ok(Event::Arrived(bytes)) => {
                    (patience, done_bytes) = (self.timeouts.data, Some(bytes))
                }
                Err(RecvTimeoutError::Timeout) => {
                    let seconds = patience.as_secs();
                    return Err(HFError::Other(format!(
                        "the hub sent nothing for {seconds} s"
                    )));
                }
                Ok(Event::Ended) | Err(_) => return outcome.recv().expect("it was sent first"),
            }
            since = Instant::now();
            let done_bytes = done_bytes.unwrap_or(0);
            progress(Progress::of_bytes(
                done_bytes,
                reporter.total_bytes.load(Relaxed).max(done_bytes),
            ));
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // A runtime's own drop would wait for a thread that is blocked on a lock or on DNS.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Reporter {
    /// Says that a file of this size, or of 0 if unknown, waits for the cache's lock.
    pub(super) fn waiting(&self, total_bytes: u64) {
        self.total_bytes.store(total_bytes, Relaxed);
        let _ = self.events.send(Event::Waiting);
    }

    pub(super) fn arrived(&self, done_bytes: u64) {
        let _ = self.events.send(Event::Arrived(done_bytes));
    }

    /// Refuses a file whose size is not the one that the hub gave, if it gave one.
    pub(super) fn check_size(&self, found: u64) -> HFResult<()> {
        match self.total_bytes.load(Relaxed) {
            expected if expected == 0 || expected == found => Ok(()),
            expected => Err(HFError::Other(format!(
                "{found} bytes arrived and not {expected}"
            ))),
        }
    }
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.waiting(*total_bytes);
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files
                    .iter()
                    .for_each(|file| self.arrived(file.bytes_completed));
            }
            _ => {}
        }
    }
}
