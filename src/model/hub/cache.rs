//! One model's folder in the Hugging Face cache, whose layout is shared with Python.
//!
//! | Under `models--owner--name` | Holds |
//! |---|---|
//! | `blobs/<checksum>` | a file's bytes, with `.incomplete` after the name while they arrive |
//! | `snapshots/<commit>/<file>` | a link to a blob |
//! | `.no_exist/<commit>/<file>` | nothing: it marks a file that the hub lacks |
//! | `refs/main` | the commit of the last download |
//!
//! A blob's lock is `.locks/models--owner--name/<checksum>.lock`, beside that folder.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use walkdir::WalkDir;

use super::failure::Failure;
use super::snapshot::Snapshot;
use crate::model::formats::files;

pub(super) struct Cache {
    dir: PathBuf,
    locks_dir: PathBuf,
}

impl Cache {
    pub(super) fn of(root: &Path, id: &str) -> Self {
        let folder = format!("models--{}", id.replace('/', "--"));
        Self {
            dir: root.join(&folder),
            locks_dir: root.join(".locks").join(folder),
        }
    }

    pub(super) fn snapshot(&self, commit: &str) -> Snapshot {
        Snapshot::new(&self.dir, commit)
    }

    /// The snapshots of the main branch: the one that `refs/main` names, then the newest first.
    pub(super) fn snapshots(&self) -> Vec<Snapshot> {
        let Some(main) = read_ref(&self.dir.join("refs/main")) else {
            return Vec::new();
        };
        // These are `main`, and the other branches and tags that Python has fetched.
        let refs = WalkDir::new(self.dir.join("refs")).into_iter().flatten();
        let named: HashSet<_> = refs.filter_map(|it| read_ref(it.path())).collect();
        let entries = fs::read_dir(self.dir.join("snapshots")).into_iter();
        let mut older = Vec::from_iter(entries.flatten().flatten().filter_map(|entry| {
            let commit = entry.file_name().into_string().ok()?;
            let changed = entry.metadata().ok()?.modified().ok()?;
            (!named.contains(&commit)).then_some((Reverse(changed), commit))
        }));
        older.sort();
        let older = older.into_iter().map(|(_, commit)| commit);
        let commits = [main].into_iter().chain(older);
        commits.map(|commit| self.snapshot(&commit)).collect()
    }

    /// Called only once a model is whole, so a download that fails leaves the cached ones in use.
    pub(super) fn set_main(&self, snapshot: &Snapshot) -> Result<(), Failure> {
        self.replace(&self.dir.join("refs/main"), |new| {
            File::create_new(new)?.write_all(snapshot.commit().as_bytes())
        })
    }

    pub(super) fn blob(&self, blob: &str) -> PathBuf {
        self.dir.join("blobs").join(blob)
    }

    /// Waits for any other process that is writing the blob. Closing the file unlocks it.
    pub(super) fn lock(&self, blob: &str) -> Result<File, Failure> {
        let path = self.locks_dir.join(format!("{blob}.lock"));
        let file = open_or_create(&path)?;
        file.lock().map_err(Failure::in_cache(&path))?;
        Ok(file)
    }

    /// Makes `blob` the file `name` of a snapshot.
    pub(super) fn link(&self, snapshot: &Snapshot, name: &str, blob: &str) -> Result<(), Failure> {
        // The link is relative, so that the cache can be moved.
        let parts = Path::new(name).components();
        let depth = parts.filter(|it| *it != Component::CurDir).count() + 1;
        let target = format!("{}blobs/{blob}", "../".repeat(depth));
        self.replace(&snapshot.dir().join(name), |new| symlink(&target, new))
    }

    /// Puts what `make` creates at `path` in one step, so no other process sees half of it.
    fn replace(&self, path: &Path, make: impl Fn(&Path) -> io::Result<()>) -> Result<(), Failure> {
        create_folder_of(path)?;
        (tempfile::Builder::new().make_in(&self.dir, make))
            .and_then(|new| Ok(new.persist(path)?))
            .map_err(Failure::in_cache(path))
    }
}

/// Whether `text` may name a snapshot's folder. Not every mirror has git's hashes for commits.
pub(super) fn is_commit(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || it == '-' || it == '_';
    (1..=64).contains(&text.len()) && text.chars().all(is_plain)
}

/// Opens a file to append to.
pub(super) fn open_or_create(path: &Path) -> Result<File, Failure> {
    create_folder_of(path)?;
    let file = File::options().append(true).create(true).open(path);
    file.map_err(Failure::in_cache(path))
}

fn create_folder_of(path: &Path) -> Result<(), Failure> {
    let created = path.parent().map_or(Ok(()), fs::create_dir_all);
    created.map_err(Failure::in_cache(path))
}

fn read_ref(path: &Path) -> Option<String> {
    let text = files::read_text(path, files::MAX_SETTINGS_BYTES).ok()??;
    Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
}
