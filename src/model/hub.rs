//! Turns a hub id or a path into a checkpoint's folder, downloading what is missing.
//!
//! The small files come first, so an unsupported model is refused before its weights are fetched.

mod environment;
mod file;
mod remote;
mod snapshot;
mod watchdog;
mod without_xet;

use std::path::{Path, PathBuf};

use self::remote::Remote;
use self::snapshot::Snapshot;
use super::checkpoint::shards::ShardIndex;
use super::config::Config;
use super::error::{Error, Result};
use super::progress::Progress;
use super::{files, gguf};

/// Gives the folder of a model, for [`Checkpoint::open`](super::Checkpoint::open).
///
/// An existing folder is returned as it is. A hub id, `owner/name`, is looked up in the Hugging
/// Face cache, and the files that are missing there are downloaded. A wholly cached model makes no
/// network call. `progress` is called on this thread while weights arrive.
///
/// `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`, `HF_HUB_DISABLE_XET`,
/// `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT` mean what they do in Python. A file whose
/// Xet transfer fails or stalls is downloaded over plain HTTP, and its progress starts again.
///
/// # Errors
///
/// [`Error::NotAFolder`] for what is neither a folder nor shaped like an id;
/// [`Error::UnknownModel`], [`Error::GatedModel`], [`Error::Offline`] or [`Error::Download`] if the
/// files cannot be had; and the errors of `Checkpoint::open` for the model's configuration.
pub fn locate(id_or_dir: &str, progress: impl Fn(Progress)) -> Result<PathBuf> {
    let path = Path::new(id_or_dir);
    if path.exists() || !is_hub_id(id_or_dir) {
        if !gguf::is_gguf(path) {
            files::check_folder(path)?;
        }
        return Ok(path.into());
    }
    let id = id_or_dir;
    let cache = hf_hub::resolve_cache_dir();
    let offline = environment::is_on("HF_HUB_OFFLINE");
    let usable = Snapshot::of_main(&cache, id).filter(Snapshot::is_usable);
    match usable {
        Some(snapshot) if offline || snapshot.is_complete() => Ok(snapshot.into_dir()),
        None if offline => Err(Error::Offline {
            id: id.into(),
            cache,
        }),
        // All that may be lacking is a file that the model need not have.
        Some(snapshot) => download(id, &progress).or_else(|cause| {
            tracing::warn!(%cause, "using the cached files of the model");
            Ok(snapshot.into_dir())
        }),
        None => download(id, &progress),
    }
}

fn is_hub_id(text: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && !name.contains("..")
    };
    text.split_once('/')
        .is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

fn download(id: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
    let mut remote = Remote::new(id)?;
    let config = remote.fetch("main", files::CONFIG, &|_| ())?;
    let snapshot = config
        .and_then(|config| Snapshot::holding(&config))
        .ok_or_else(|| Error::UnknownModel { id: id.into() })?;
    Config::read(snapshot.dir())?;

    // The rest comes from the same commit, even if the model changes meanwhile.
    let mut fetch = |file: &str, progress: &dyn Fn(Progress)| -> Result<bool> {
        let found =
            snapshot.has(file) || remote.fetch(snapshot.commit(), file, progress)?.is_some();
        if !found {
            snapshot.note_absent(file);
        }
        Ok(found)
    };
    let lacking = |file: &str, cure| Error::Download {
        id: id.into(),
        file: file.into(),
        cause: "the model has no such file".into(),
        cure,
    };
    for file in [
        files::GENERATION_CONFIG,
        files::TOKENIZER_CONFIG,
        files::SPECIAL_TOKENS,
        files::CHAT_TEMPLATE,
    ] {
        fetch(file, &|_| ())?;
    }
    if !fetch(files::TOKENIZER, &|_| ())? {
        return Err(lacking(
            files::TOKENIZER,
            "save the model again with transformers, and pass that folder",
        ));
    }

    snapshot.discard_if_damaged(files::WEIGHTS);
    if fetch(files::WEIGHTS, progress)? {
        return Ok(snapshot.into_dir());
    }
    fetch(files::SHARD_INDEX, &|_| ())?;
    let index = ShardIndex::read(snapshot.dir())?.ok_or_else(|| {
        lacking(
            files::WEIGHTS,
            "choose a version with safetensors weights, not .bin or GGUF",
        )
    })?;
    let mut earlier_bytes = 0_u64;
    for shard in index.shards() {
        let overall = |shard: Progress| {
            let known_bytes = earlier_bytes.saturating_add(shard.total_bytes);
            progress(Progress::of_bytes(
                earlier_bytes + shard.done_bytes,
                known_bytes.max(index.total_bytes.unwrap_or(0)),
            ));
        };
        snapshot.discard_if_damaged(shard);
        if !fetch(shard, &overall)? {
            return Err(lacking(
                shard,
                "its index lists that shard, so tell the model's owner",
            ));
        }
        earlier_bytes += snapshot
            .dir()
            .join(shard)
            .metadata()
            .map_or(0, |file| file.len());
    }
    progress(Progress::of_bytes(earlier_bytes, earlier_bytes));
    Ok(snapshot.into_dir())
}
