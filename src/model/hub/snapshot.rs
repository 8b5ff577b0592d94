//! One commit of a model in the Hugging Face cache, and whether it is all there.

use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::model::formats::json::Settings;
use crate::model::formats::shards::ShardIndex;
use crate::model::formats::weights_file::{Contents, WeightsFile};
use crate::model::formats::{files, gguf};

pub(super) struct Snapshot {
    dir: PathBuf,
    absent_dir: PathBuf,
    commit: String,
}

impl Snapshot {
    /// `model` is the model's folder in the cache.
    pub(super) fn new(model: &Path, commit: &str) -> Self {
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

    /// Whether a file of weights is here at its full length.
    pub(super) fn is_whole(&self, weights: &str) -> bool {
        is_whole(weights, &self.dir.join(weights))
    }

    /// The names of the files that are here, each after its folders as on the hub.
    pub(super) fn files(&self) -> Vec<String> {
        let entries = WalkDir::new(&self.dir).into_iter().flatten();
        let names = entries.filter_map(|entry| {
            let name = entry.path().strip_prefix(&self.dir).ok()?.to_str()?;
            self.has(name).then(|| name.into())
        });
        names.collect()
    }

    pub(super) fn has(&self, file: &str) -> bool {
        self.dir.join(file).is_file()
    }
}

/// Whether `path` holds the weights of this `name`, at the length that their header gives.
pub(super) fn is_whole(name: &str, path: &Path) -> bool {
    match gguf::names::stem(name) {
        Some(_) => matches!(gguf::open_part(path, &Contents::map), Ok(Some(_))),
        None => matches!(WeightsFile::open(path, &Contents::map), Ok(Some(_))),
    }
}
