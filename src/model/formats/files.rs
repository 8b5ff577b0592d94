//! The names of a checkpoint's files, and the one way they are opened.
//!
//! Only regular files are opened and text is read up to a limit, so that no file can hang the
//! reader or exhaust memory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use crate::model::error::{Error, Result};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const SHARD_INDEX: &str = "model.safetensors.index.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// The limit for every text file but the tokenizer.
pub(crate) const MAX_SETTINGS_BYTES: u64 = 16 << 20;
pub(crate) const MAX_TOKENIZER_BYTES: u64 = 128 << 20;

const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub(crate) fn check_folder(path: &Path) -> Result<()> {
    let problem = match fs::metadata(path) {
        Ok(metadata) if metadata.is_dir() => return Ok(()),
        Ok(_) => "is a file and not a folder",
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            return Err(unreadable(path, cause));
        }
        Err(_) => "does not exist",
    };
    Err(Error::NotAFolder {
        path: path.into(),
        problem,
    })
}

/// Opens a regular file, or gives `None` if nothing is at `path`.
pub(crate) fn open(path: &Path) -> Result<Option<File>> {
    // Looked at before it is opened, because opening a FIFO waits for a writer.
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => File::open(path)
            .map(Some)
            .map_err(|cause| unreadable(path, cause)),
        Ok(_) => Err(damaged(path, "is not a regular file")),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(unreadable(path, cause)),
        Err(_) if path.is_symlink() => Err(damaged(path, "is a link to a file that is missing")),
        Err(_) => Ok(None),
    }
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. Gives `None` if nothing is at `path`.
pub(crate) fn read_text(path: &Path, max_bytes: u64) -> Result<Option<String>> {
    let Some(file) = open(path)? else {
        return Ok(None);
    };
    let size = file
        .metadata()
        .map_err(|cause| unreadable(path, cause))?
        .len();
    if size > max_bytes {
        let limit = max_bytes >> 20;
        return Err(damaged(
            path,
            format!("has {size} bytes, past the limit of {limit} MiB"),
        ));
    }
    let mut bytes = Vec::new();
    file.take(max_bytes)
        .read_to_end(&mut bytes)
        .map_err(|cause| unreadable(path, cause))?;
    refuse_lfs_pointer(path, &bytes)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(Some(text.into_owned())),
        _ => Err(damaged(
            path,
            "is not UTF-8 text, nor UTF-16 with a byte-order mark",
        )),
    }
}

pub(crate) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(LFS_POINTER) {
        return Err(Error::LfsPointer { path: path.into() });
    }
    Ok(())
}

pub(crate) fn damaged(path: &Path, problem: impl Into<String>) -> Error {
    Error::DamagedFile {
        path: path.into(),
        problem: problem.into(),
    }
}

pub(crate) fn unreadable(path: &Path, cause: io::Error) -> Error {
    Error::Read {
        path: path.into(),
        cause,
    }
}
