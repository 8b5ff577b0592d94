//! One commit of a model in the Hugging Face cache, and whether it is all there.
//!
//! The layout is shared with Python. Under `models--owner--name`, `refs/main` names a commit,
//! `snapshots/<commit>` links to the files, and `.no_exist/<commit>` marks those the hub lacks.

use std::fs;
use std::path::{Path, PathBuf};

use crate::model::checkpoint::shards::ShardIndex;
use crate::model::checkpoint::weights_file::WeightsFile;
use crate::model::error::Error;
use crate::model::files;
use crate::model::json::Settings;

pub(super) struct Snapshot {
    dir: PathBuf,
    absent_dir: PathBuf,
    commit: String,
}

impl Snapshot {
    /// The commit that the main branch had at the last download.
    pub(super) fn of_main(cache: &Path, id: &str) -> Option<Self> {
        let model = cache.join(model_folder(id));
        let commit =
            files::read_text(&model.join("refs/main"), files::MAX_SETTINGS_BYTES).ok()??;
        Some(Self::new(&model, commit.trim()))
    }

    /// The snapshot that has `file` at its top.
    pub(super) fn holding(file: &Path) -> Option<Self> {
        let dir = file.parent()?;
        Some(Self::new(
            dir.parent()?.parent()?,
            dir.file_name()?.to_str()?,
        ))
    }

    fn new(model: &Path, commit: &str) -> Self {
        Self {
            dir: model.join("snapshots").join(commit),
            absent_dir: model.join(".no_exist").join(commit),
            commit: commit.into(),
        }
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn into_dir(self) -> PathBuf {
        self.dir
    }

    pub(super) fn commit(&self) -> &str {
        &self.commit
    }

    /// Whether the files that every model needs are here, with the weights at their full length.
    pub(super) fn is_usable(&self) -> bool {
        let is_whole = |file: &str| matches!(WeightsFile::open(&self.dir.join(file)), Ok(Some(_)));
        let has_shards = || {
            let index = ShardIndex::read(&self.dir).ok().flatten();
            index.is_some_and(|index| index.shards().into_iter().all(is_whole))
        };
        self.has(files::CONFIG)
            && self.has(files::TOKENIZER)
            && (is_whole(files::WEIGHTS) || has_shards())
    }

    /// Whether each optional file that matters is here or known not to exist.
    pub(super) fn is_complete(&self) -> bool {
        let is_settled = |file| self.has(file) || self.absent_dir.join(file).exists();
        let has_inline_template = || {
            Settings::read_or_empty(&self.dir.join(files::TOKENIZER_CONFIG))
                .is_ok_and(|settings| settings.get("chat_template").is_some())
        };
        is_settled(files::GENERATION_CONFIG)
            && is_settled(files::TOKENIZER_CONFIG)
            && (is_settled(files::CHAT_TEMPLATE) || has_inline_template())
    }

    /// Saves asking for `file` again. A failure only costs that request.
    pub(super) fn note_absent(&self, file: &str) {
        let noted = fs::create_dir_all(&self.absent_dir)
            .and_then(|()| fs::write(self.absent_dir.join(file), ""));
        if let Err(cause) = noted {
            tracing::debug!(file, %cause, "cannot note in the cache that a file does not exist");
        }
    }

    /// Makes way for a new download of weights that are cut off.
    pub(super) fn discard_if_damaged(&self, weights: &str) {
        let path = self.dir.join(weights);
        if let Err(Error::DamagedFile { .. }) = WeightsFile::open(&path) {
            discard(&path);
        }
    }

    pub(super) fn has(&self, file: &str) -> bool {
        self.dir.join(file).is_file()
    }
}

/// The name of a model's folder in the cache.
pub(super) fn model_folder(id: &str) -> String {
    format!("models--{}", id.replace('/', "--"))
}

/// Removes a snapshot's file and its blob, which `hf-hub` would otherwise link again.
pub(super) fn discard(file: &Path) {
    let is_blob = |target: &PathBuf| target.parent().is_some_and(|dir| dir.ends_with("blobs"));
    let blob = fs::canonicalize(file).ok().filter(is_blob);
    for path in blob.as_deref().into_iter().chain([file]) {
        if let Err(cause) = fs::remove_file(path) {
            tracing::warn!(path = %path.display(), %cause, "cannot remove a damaged download");
        }
    }
}
