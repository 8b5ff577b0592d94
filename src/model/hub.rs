//! Turns a hub id or a path into a checkpoint's folder or GGUF file, downloading what is missing.
//!
//! The small files come first, so an unsupported safetensors model is refused before its weights
//! are fetched.

mod environment;
mod file;
mod gguf;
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
use super::files;
use super::gguf::is_gguf;
use super::progress::Progress;

/// Gives the folder or the GGUF file of a model, for [`Checkpoint::open`](super::Checkpoint::open).
///
/// An existing folder or GGUF file is returned as it is. A hub id, `owner/name`, is looked up in
/// the Hugging Face cache, and the files that are missing there are downloaded. A wholly cached
/// model makes no network call. `progress` is called on this thread while weights arrive.
///
/// `owner/name:Q4_K_M` takes only the GGUF model with that type in its file's name, in any case. A
/// file's whole name may follow the colon too. A repository that has one GGUF model and no
/// safetensors weights needs no colon.
///
/// `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`, `HF_HUB_DISABLE_XET`,
/// `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT` mean what they do in Python. A file whose
/// Xet transfer fails or stalls is downloaded over plain HTTP, and its progress starts again.
///
/// # Errors
///
/// [`Error::NotAFolder`] for what is not a folder, a GGUF file or shaped like an id;
/// [`Error::ChooseFile`] if the id does not single out one of several GGUF models;
/// [`Error::UnknownModel`], [`Error::GatedModel`], [`Error::Offline`] or [`Error::Download`] if the
/// files cannot be had; and the errors of `Checkpoint::open` for the model's configuration.
pub fn locate(id_or_dir: &str, progress: impl Fn(Progress)) -> Result<PathBuf> {
    let path = Path::new(id_or_dir);
    let (id, choice) = match id_or_dir.split_once(':') {
        Some((id, choice)) if !choice.is_empty() => (id, Some(choice)),
        _ => (id_or_dir, None),
    };
    if path.exists() || !is_hub_id(id) {
        if !is_gguf(path) {
            files::check_folder(path)?;
        }
        return Ok(path.into());
    }
    if let Some(choice) = choice {
        return gguf::locate(id, choice, &progress);
    }
    let cache = hf_hub::resolve_cache_dir();
    let offline = environment::is_on("HF_HUB_OFFLINE");
    let snapshot = Snapshot::of_main(&cache, id);
    if let Some(file) = snapshot.as_ref().and_then(|it| gguf::cached(it, None)) {
        return Ok(file);
    }
    match snapshot.filter(Snapshot::is_usable) {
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
    download_safetensors(&mut remote, progress).or_else(|cause| {
        // A repository of GGUF files may have some of the other files too, such as `config.json`.
        let files = (!remote.has_failed()).then(|| remote.list().ok()).flatten();
        let files = files.filter(|it| gguf::is_only_format(it)).ok_or(cause)?;
        gguf::download(&mut remote, &files, None, progress)
    })
}

fn download_safetensors(remote: &mut Remote, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
    let config = remote.fetch("main", files::CONFIG, &|_| ())?;
    let snapshot = config
        .and_then(|config| Snapshot::holding(&config, files::CONFIG))
        .ok_or_else(|| Error::UnknownModel {
            id: remote.id().into(),
        })?;
    Config::read(snapshot.dir())?;

    // The rest comes from the same commit, even if the model changes meanwhile.
    let fetch = |remote: &mut Remote, file: &str, progress: &dyn Fn(Progress)| -> Result<bool> {
        let found =
            snapshot.has(file) || remote.fetch(snapshot.commit(), file, progress)?.is_some();
        if !found {
            snapshot.note_absent(file);
        }
        Ok(found)
    };
    for file in [
        files::GENERATION_CONFIG,
        files::TOKENIZER_CONFIG,
        files::SPECIAL_TOKENS,
        files::CHAT_TEMPLATE,
    ] {
        fetch(remote, file, &|_| ())?;
    }
    if !fetch(remote, files::TOKENIZER, &|_| ())? {
        let cure = "save the model again with transformers, and pass that folder";
        return Err(remote.lacking(files::TOKENIZER, cure));
    }

    snapshot.discard_if_damaged(files::WEIGHTS);
    if fetch(remote, files::WEIGHTS, progress)? {
        return Ok(snapshot.into_dir());
    }
    fetch(remote, files::SHARD_INDEX, &|_| ())?;
    let cure = "choose a version with safetensors weights or GGUF files, not .bin";
    let index =
        ShardIndex::read(snapshot.dir())?.ok_or_else(|| remote.lacking(files::WEIGHTS, cure))?;
    let fetch_shard = |shard: &str, progress: &dyn Fn(Progress)| {
        snapshot.discard_if_damaged(shard);
        if !fetch(remote, shard, progress)? {
            let cure = "its index lists that shard, so tell the model's owner";
            return Err(remote.lacking(shard, cure));
        }
        Ok(snapshot.dir().join(shard))
    };
    let total_bytes = index.total_bytes.unwrap_or(0);
    fetch_in_turn(index.shards(), total_bytes, fetch_shard, progress)?;
    Ok(snapshot.into_dir())
}

/// Fetches several files, with one progress for them all. `total_bytes` is 0 if it is not known.
fn fetch_in_turn<'a>(
    files: impl IntoIterator<Item = &'a str>,
    total_bytes: u64,
    mut fetch: impl FnMut(&str, &dyn Fn(Progress)) -> Result<PathBuf>,
    progress: &dyn Fn(Progress),
) -> Result<Vec<PathBuf>> {
    let (mut paths, mut earlier_bytes) = (Vec::new(), 0_u64);
    for file in files {
        let overall = |file: Progress| {
            let known_bytes = earlier_bytes.saturating_add(file.total_bytes);
            progress(Progress::of_bytes(
                earlier_bytes + file.done_bytes,
                known_bytes.max(total_bytes),
            ));
        };
        let path = fetch(file, &overall)?;
        earlier_bytes += path.metadata().map_or(0, |file| file.len());
        paths.push(path);
    }
    progress(Progress::of_bytes(earlier_bytes, earlier_bytes));
    Ok(paths)
}
