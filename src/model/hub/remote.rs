//! Fetches the files of a hub model into the cache, each whole or not at all, and explains failures.
//!
//! Files in Xet storage come from the Xet service until it first fails or stalls, and over plain
//! HTTP from then on. That also serves a slow line, where Xet seems stalled: it reports only whole
//! blocks, of up to 64 MiB.

use std::cell::Cell;
use std::iter;
use std::path::PathBuf;

use hf_hub::{HFClient, HFError, HFResult};

use super::file::HubFile;
use super::watchdog::Watchdog;
use super::without_xet::HttpClient;
use super::{Progress, environment};
use crate::model::error::{Error, Result};
use crate::model::files;

const CHECK_NETWORK: &str = "check the network and HF_ENDPOINT and try again, or pass a folder";
const CHECK_CACHE: &str = "check that the cache has room and can be written, or set HF_HOME";

pub(super) struct Remote {
    id: String,
    hub: HFClient,
    /// Present once Xet is out of use.
    http: Option<HttpClient>,
    watchdog: Watchdog,
    has_failed: bool,
}

impl Remote {
    pub(super) fn new(id: &str) -> Result<Self> {
        let use_xet = !environment::is_on("HF_HUB_DISABLE_XET");
        Self::connect(id, use_xet).map_err(|cause| Error::Download {
            id: id.into(),
            file: files::CONFIG.into(),
            cause: describe(&cause),
            cure: "check that HF_ENDPOINT is a URL and that the system has its certificates",
        })
    }

    fn connect(id: &str, use_xet: bool) -> HFResult<Self> {
        let http = (!use_xet).then(|| HttpClient::new(environment::token()));
        Ok(Self {
            id: id.into(),
            hub: HFClient::builder().retry_max_attempts(3).build()?,
            http: http.transpose()?,
            watchdog: Watchdog::new(environment::timeouts())?,
            has_failed: false,
        })
    }

    pub(super) fn id(&self) -> &str {
        &self.id
    }

    /// Whether a file could not be had, for another reason than that the model has none.
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// The names of all files on the main branch.
    pub(super) fn list(&self) -> Result<Vec<String>> {
        let (owner, name) = hf_hub::split_id(&self.id);
        let model = self.hub.model(owner, name);
        let request = |_| async move { model.info().expand(vec!["siblings".into()]).send().await };
        let info = (self.watchdog.run(request, &|_| ()))
            .map_err(|cause| self.explain("the list of files", &cause))?;
        let files = info.siblings.into_iter().flatten();
        Ok(files.map(|file| file.rfilename).collect())
    }

    /// The file's path in the cache, or `None` if the hub has no such file.
    pub(super) fn fetch(
        &mut self,
        revision: &str,
        name: &str,
        progress: &dyn Fn(Progress),
    ) -> Result<Option<PathBuf>> {
        match self.transfer(revision, name, progress) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(cause) => {
                self.has_failed = true;
                Err(self.explain(name, &cause))
            }
        }
    }

    /// The error for a file that is needed and that the hub does not have.
    pub(super) fn lacking(&self, file: &str, cure: &'static str) -> Error {
        self.failed(file, "the model has no such file".into(), cure)
    }

    fn transfer(
        &mut self,
        revision: &str,
        name: &str,
        progress: &dyn Fn(Progress),
    ) -> HFResult<PathBuf> {
        let file = self.file(revision, name);
        if self.store_without_xet(&file, progress)? {
            return self.download(&file, &|_| ());
        }
        let started = Cell::new(false);
        let outcome = self.download(&file, &|so_far| {
            started.set(true);
            progress(so_far);
        });
        match outcome {
            Err(cause) if started.get() && self.http.is_none() => {
                // Dropping the old watchdog ends a transfer that is stalled.
                *self = Self::connect(&self.id, false)?;
                let file = self.file(revision, name);
                if !self.store_without_xet(&file, progress)? {
                    return Err(cause);
                }
                tracing::warn!(name, %cause, "Xet failed, so the download went over HTTP");
                self.download(&file, &|_| ())
            }
            outcome => outcome,
        }
    }

    fn file(&self, revision: &str, name: &str) -> HubFile {
        HubFile {
            hub: self.hub.clone(),
            id: self.id.clone(),
            revision: revision.into(),
            name: name.into(),
        }
    }

    fn download(&self, file: &HubFile, progress: &dyn Fn(Progress)) -> HFResult<PathBuf> {
        self.watchdog
            .run(|reporter| file.clone().download(reporter), progress)
    }

    /// Returns false, having stored nothing, if Xet is in use or the file is not in Xet storage.
    fn store_without_xet(&self, file: &HubFile, progress: &dyn Fn(Progress)) -> HFResult<bool> {
        let Some(http) = self.http.clone() else {
            return Ok(false);
        };
        self.watchdog
            .run(|reporter| http.store_blob(file.clone(), reporter), progress)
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
