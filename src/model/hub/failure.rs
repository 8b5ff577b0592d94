//! Why a step of a download failed, whether to try it again, and what to tell the user.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use crate::model::error::Error;

/// The waits between attempts.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];

/// No text in here holds more of a URL than its origin, since the rest may grant access.
pub(super) enum Failure {
    /// The connection could not be made, or broke.
    Connection(String),
    /// Nothing arrived in the time allowed.
    Silence(String),
    Status {
        status: u16,
        /// The hub's own name for the error, such as `GatedRepo`. Mirrors may give none.
        code: Option<String>,
        origin: String,
    },
    /// The hub said something that cannot be used.
    BadAnswer(String),
    /// What arrived is not the file that the hub described.
    Damaged(String),
    Cache(PathBuf, io::Error),
}

impl Failure {
    /// For `map_err`, on work with `path`.
    pub(super) fn in_cache(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Cache(path.into(), cause)
    }

    /// The error for a `file` of the model `id`.
    pub(super) fn explain(self, id: &str, file: &str) -> Error {
        const NETWORK: &str = "check the network and HF_ENDPOINT and try again, or pass a folder";
        let id = id.into();
        let (cause, cure) = match self {
            Self::Status {
                status,
                code,
                origin,
            } => {
                let cure = match (status, code.as_deref()) {
                    (_, Some("GatedRepo")) => return Error::GatedModel { id },
                    // The hub answers 401 for an unknown id too, so as not to reveal private models.
                    (401, _) | (_, Some("RepoNotFound")) => return Error::UnknownModel { id },
                    (403, _) => "check that HF_TOKEN and your network allow this model",
                    _ => NETWORK,
                };
                (format!("{origin} answered with status {status}"), cure)
            }
            Self::Connection(cause) | Self::Silence(cause) => (cause, NETWORK),
            Self::BadAnswer(cause) => {
                (cause, "check that HF_ENDPOINT is the hub or a mirror of it")
            }
            Self::Damaged(cause) => (
                cause,
                "it was not kept, so try again, or set HF_ENDPOINT to another mirror",
            ),
            Self::Cache(path, cause) => (
                format!("{cause} at {}", path.display()),
                "check that the cache has room and can be written, or set HF_HOME",
            ),
        };
        Error::Download {
            id,
            file: file.into(),
            cause,
            cure,
        }
    }

    /// Silence is not, because it has already had all the time that the user allows.
    fn is_worth_retrying(&self) -> bool {
        match self {
            Self::Connection(_) => true,
            Self::Status { status, .. } => matches!(status, 408 | 429 | 500 | 502..=504),
            _ => false,
        }
    }
}

/// Makes up to three attempts.
pub(super) fn retrying<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for pause in PAUSES {
        match attempt() {
            Err(failure) if failure.is_worth_retrying() => thread::sleep(pause),
            outcome => return outcome,
        }
    }
    attempt()
}
