//! One file of a hub model, and its download through `hf-hub`.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use hf_hub::{HFClient, HFError, HFResult};

use super::snapshot;
use super::watchdog::Reporter;

#[derive(Clone)]
pub(super) struct HubFile {
    pub(super) hub: HFClient,
    pub(super) id: String,
    pub(super) revision: String,
    pub(super) name: String,
}

impl HubFile {
    /// Gives the file's path in the cache.
    pub(super) async fn download(self, reporter: Arc<Reporter>) -> HFResult<PathBuf> {
        let (owner, name) = hf_hub::split_id(&self.id);
        let model = self.hub.model(owner, name);
        let path = loop {
            let request = model
                .download_file()
                .filename(&self.name)
                .revision(&self.revision);
            match request.progress(Arc::clone(&reporter)).send().await {
                // Another process is fetching the same file, so wait for it.
                Err(HFError::CacheLockTimeout { .. }) => {}
                outcome => break outcome?,
            }
        };
        // `hf-hub` 1.0.0 stores a response's body without looking at its status or its length.
        let measured = reporter.check_size(fs::metadata(&path)?.len());
        measured.inspect_err(|_| snapshot::discard(&path))?;
        Ok(path)
    }
}
