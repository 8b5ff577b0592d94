//! One commit of a model in the Hugging Face cache, and whether it is all there.
//!
//! The layout is shared with Python. Under `models--owner--name`, `refs/main` names a commit,
//! `snapshots/<commit>` links to the files, and `.no_exist/<commit>` marks those the hub lacks.

use std::fs;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use walkdir::WalkDir;

use crate::model::checkpoint::shards::ShardIndex;
use crate::model::checkpoint::weights_file::WeightsFile;
use crate::model::error::{Error, Result};
use crate::model::json::Settings;
use crate::model::{files, gguf};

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

    /// The snapshot in which the file `name` is at `path`.
    pub(super) fn holding(path: &Path, name: &str) -> Option<Self> {
        let dir = path.ancestors().nth(name.split('/').count())?;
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
        let is_whole = |file: &str| self.is_whole(file);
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
        let is_settled = |file| self.has(file) || self.is_known_absent(file);
        let has_inline_template = || {
            Settings::read_or_empty(&self.dir.join(files::TOKENIZER_CONFIG))
                .is_ok_and(|settings| settings.get("chat_template").is_some())
        };
        is_settled(files::GENERATION_CONFIG)
            && is_settled(files::TOKENIZER_CONFIG)
            && (is_settled(files::CHAT_TEMPLATE) || has_inline_template())
    }

    pub(super) fn is_known_absent(&self, file: &str) -> bool {
        self.absent_dir.join(file).exists()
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
        if let Err(Error::DamagedFile { .. }) = self.open(weights) {
            discard(&self.dir.join(weights));
        }
    }

    /// Whether a file of weights is here at its full length.
    pub(super) fn is_whole(&self, weights: &str) -> bool {
        matches!(self.open(weights), Ok(Some(_)))
    }

    fn open(&self, weights: &str) -> Result<Option<WeightsFile>> {
        let path = self.dir.join(weights);
        match gguf::names::stem(weights) {
            Some(_) => Ok(gguf::open_part(&path)?.map(|(file, _)| file)),
            None => WeightsFile::open(&path),
        }
    }

    /// The names of the files that are here, with a `/` after each folder as on the hub.
    pub(super) fn files(&self) -> Vec<String> {
        let entries = WalkDir::new(&self.dir).into_iter().flatten();
        let names = entries.filter_map(|entry| {
            let name = entry.path().strip_prefix(&self.dir).ok()?.to_str()?;
            Some(name.replace(MAIN_SEPARATOR, "/")).filter(|name| self.has(name))
        });
        names.collect()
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
