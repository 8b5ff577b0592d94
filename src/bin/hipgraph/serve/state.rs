//! What the server's tasks and its worker share.

use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use axum::http::StatusCode;
use hipgraph::model::{Config, Effort, Request, Tokenizer};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::access::Access;
use super::failure::Failure;
use super::metrics::Metrics;
use super::worker::Message;
use crate::args::Serve;

/// A server goes through these in order, and may skip some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Loading,
    Ready,
    Stopping,
    Failed,
}

pub struct Server {
    /// In seconds since 1970.
    pub started: i64,
    pub client_timeout: Duration,
    pub metrics: Metrics,
    pub access: Access,
    phase: Mutex<Phase>,
    model: OnceLock<Model>,
}

/// What is known once the model has loaded.
pub struct Model {
    /// What replies call it.
    pub name: String,
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// The settings of a request that names none.
    pub defaults: Request,
    /// How hard it reasons for a request that does not say.
    pub effort: Option<Effort>,
    /// The default of a chat's `verbose`.
    pub is_verbose: bool,
    pub context_tokens: usize,
    /// A request holds one of these places from its headers until the worker is done with it, and
    /// one more for each choice after its first.
    pub places: Semaphore,
    pub most_requests: usize,
    pub worker: mpsc::Sender<Message>,
}

impl Model {
    /// The text of `tokens`, with the special ones spelt out.
    pub fn spell(&self, tokens: &[u32]) -> hipgraph::model::Result<String> {
        let (mut text, mut stream) = (String::new(), self.tokenizer.stream());
        for &token in tokens {
            text += &stream.push(token)?;
            text += self.tokenizer.special_name(token).unwrap_or_default();
        }
        Ok(text + &stream.finish()?)
    }

    pub fn take_places(&self, count: usize) -> Result<SemaphorePermit<'_>, Failure> {
        self.places.try_acquire_many(count as u32).map_err(|_| {
            let message = format!(
                "the server has its limit of {} open requests; try again soon",
                self.most_requests
            );
            Failure::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }
}

impl Server {
    pub fn new(args: &Serve, access: Access) -> Self {
        Self {
            started: jiff::Timestamp::now().as_second(),
            client_timeout: Duration::from_secs(args.client_timeout as u64),
            metrics: Metrics::new(),
            access,
            phase: Mutex::new(Phase::Loading),
            model: OnceLock::new(),
        }
    }

    /// Moves on to `phase`, unless the server is past it. Returns the phase that it was in.
    pub fn enter(&self, phase: Phase) -> Phase {
        let mut now = self.phase.lock();
        let before = *now;
        *now = before.max(phase);
        before
    }

    /// Starts taking requests.
    pub fn open(&self, model: Model) {
        self.model.get_or_init(|| model);
        self.enter(Phase::Ready);
    }

    pub fn loaded_model(&self) -> Option<&Model> {
        self.model.get()
    }

    /// The model, if the server takes requests.
    pub fn ready_model(&self) -> Result<&Model, Failure> {
        match (*self.phase.lock(), self.model.get()) {
            (Phase::Ready, Some(model)) => Ok(model),
            (Phase::Stopping, _) => Err(Failure::stopping()),
            (Phase::Failed, _) => Err(Failure::unavailable(
                "failed",
                "the model or its device has failed",
            )),
            _ => Err(Failure::unavailable(
                "loading",
                "the model is loading; try again soon",
            )),
        }
    }
}
