//! Fetches one file of a hub model into the cache: whole, or not at all.
//!
//! `hf-hub` 1.0.0 has no timeouts, and stores the body of a download without looking at its status
//! or its length. So each download runs on a thread that can be left behind, and is then measured.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{fs, iter, thread};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFResult};

use super::{Progress, snapshot};
use crate::model::error::{Error, Result};
use crate::model::files;

const CHECK_NETWORK: &str = "check the network and HF_ENDPOINT and try again, or pass a folder";
const CHECK_CACHE: &str = "check that the cache has room and can be written, or set HF_HOME";
/// How long `hf-hub` stays silent while another process holds a file's lock.
const LOCK_WAIT: Duration = Duration::from_secs(10);

/// How long the hub may stay silent.
pub(super) struct Timeouts {
    /// Before it describes a file.
    pub(super) answer: Duration,
    /// In the middle of a file.
    pub(super) data: Duration,
}

pub(super) struct Remote {
    id: String,
    client: HFClientSync,
    timeouts: Timeouts,
}

enum Event {
    Advanced(Progress),
    Finished(HFResult<PathBuf>),
}

impl Remote {
    pub(super) fn new(id: &str, timeouts: Timeouts) -> Result<Self> {
        let client = HFClient::builder()
            .retry_max_attempts(3)
            .build_sync()
            .map_err(|cause| Error::Download {
                id: id.into(),
                file: files::CONFIG.into(),
                cause: describe(&cause),
                cure: "check that HF_ENDPOINT is a URL and that the system has its certificates",
            })?;
        Ok(Self {
            id: id.into(),
            client,
            timeouts,
        })
    }

    /// The file's path in the cache, or `None` if the hub has no such file.
    pub(super) fn fetch(
        &self,
        revision: &str,
        file: &str,
        progress: &dyn Fn(Progress),
    ) -> Result<Option<PathBuf>> {
        let (sender, events) = mpsc::channel();
        let (client, id) = (self.client.clone(), self.id.clone());
        let (revision, name) = (revision.to_owned(), file.to_owned());
        thread::Builder::new()
            .spawn(move || download(&client, &id, &revision, &name, sender))
            .map_err(|cause| self.failed(file, cause.to_string(), "try again"))?;

        let mut patience = self.timeouts.answer;
        loop {
            match events.recv_timeout(patience) {
                Ok(Event::Advanced(so_far)) => {
                    patience = self.timeouts.data.saturating_add(LOCK_WAIT);
                    progress(so_far);
                }
                Ok(Event::Finished(Ok(path))) => return Ok(Some(path)),
                Ok(Event::Finished(Err(HFError::EntryNotFound { .. }))) => return Ok(None),
                Ok(Event::Finished(Err(cause))) => return Err(self.explain(file, &cause)),
                Err(RecvTimeoutError::Timeout) => {
                    let cause = format!("the hub sent nothing for {} s", patience.as_secs());
                    return Err(self.failed(file, cause, CHECK_NETWORK));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(self.failed(file, "the download stopped".into(), CHECK_NETWORK));
                }
            }
        }
    }

    fn explain(&self, file: &str, cause: &HFError) -> Error {
        let id = self.id.clone();
        match cause {
            // The hub answers 401 for an unknown id too, so as not to reveal private models.
            HFError::AuthRequired { context } | HFError::Forbidden { context }
                if context.error_code.as_deref() == Some("GatedRepo") =>
            {
                Error::GatedModel { id }
            }
            HFError::AuthRequired { .. } | HFError::RepoNotFound { .. } => {
                Error::UnknownModel { id }
            }
            HFError::Forbidden { .. } => self.failed(
                file,
                describe(cause),
                "check that HF_TOKEN and your network allow this model",
            ),
            HFError::Io(_) => self.failed(file, describe(cause), CHECK_CACHE),
            _ => self.failed(file, describe(cause), CHECK_NETWORK),
        }
    }

    fn failed(&self, file: &str, cause: String, cure: &'static str) -> Error {
        Error::Download {
            id: self.id.clone(),
            file: file.into(),
            cause,
            cure,
        }
    }
}

/// For a failed request, its address and innermost cause: the rest says only that it failed.
fn describe(error: &HFError) -> String {
    let causes = iter::successors(Some(error as &dyn std::error::Error), |cause| {
        cause.source()
    });
    match (error, causes.last()) {
        (HFError::Request { url: Some(url), .. }, Some(root)) => format!("{root} at {url}"),
        (HFError::Request { .. }, Some(root)) => root.to_string(),
        _ => error.to_string(),
    }
}

fn download(client: &HFClientSync, id: &str, revision: &str, file: &str, events: Sender<Event>) {
    let (owner, name) = hf_hub::split_id(id);
    let model = client.model(owner, name);
    let reporter = Arc::new(Reporter {
        events,
        total_bytes: AtomicU64::new(0),
    });
    let result = loop {
        let request = model.download_file().filename(file).revision(revision);
        match request.progress(Arc::clone(&reporter)).send() {
            // Another process is fetching the same file, so wait for it.
            Err(HFError::CacheLockTimeout { .. }) if reporter.advance(0) => {}
            result => break result,
        }
    };
    let measured = result.and_then(|path| {
        let expected = reporter.total_bytes.load(Ordering::Relaxed);
        let found = fs::metadata(&path)?.len();
        // Zero means that the hub gave no size, or was not asked because the file was cached.
        if expected != 0 && found != expected {
            snapshot::discard(&path);
            return Err(HFError::Other(format!(
                "{found} bytes arrived and not {expected}"
            )));
        }
        Ok(path)
    });
    reporter.send(Event::Finished(measured));
}

struct Reporter {
    events: Sender<Event>,
    total_bytes: AtomicU64,
}

impl Reporter {
    /// Whether anyone is still listening.
    fn send(&self, event: Event) -> bool {
        self.events.send(event).is_ok()
    }

    fn advance(&self, done_bytes: u64) -> bool {
        let total_bytes = self.total_bytes.load(Ordering::Relaxed).max(done_bytes);
        self.send(Event::Advanced(Progress {
            done_bytes,
            total_bytes,
        }))
    }
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        let done_bytes = match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.total_bytes.store(*total_bytes, Ordering::Relaxed);
                0
            }
            DownloadEvent::Progress { files } => match files.first() {
                Some(file) => file.bytes_completed,
                None => return,
            },
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => *bytes_completed,
            DownloadEvent::Complete => return,
        };
        self.advance(done_bytes);
    }
}
