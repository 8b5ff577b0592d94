//! Turns a hub id or a path into a checkpoint's folder or GGUF file, downloading what is missing.
//!
//! The small files come first, then the headers of the weights, and only then the weights, so a
//! model that cannot be run is refused early.

mod cache;
mod checksum;
mod download;
mod environment;
mod failure;
mod gguf;
mod http;
mod remote;
mod snapshot;
mod weights;

use std::path::{Path, PathBuf};

use self::cache::Cache;
use self::download::{Download, Kind};
use self::remote::{MAIN, Remote, is_failed_transfer};
use super::checkpoint::json_config;
use super::error::{Error, Result};
use super::progress::Progress;
use crate::model::formats::files;
use crate::model::formats::gguf::is_gguf;
use crate::model::formats::shards::ShardIndex;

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
/// Each file is checked against the hub's checksum, and a download that was interrupted goes on
/// from where it was. `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`,
/// `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT` mean what they do in Python.
///
/// # Errors
///
/// [`Error::NotAFolder`] for what is not a folder, a GGUF file or shaped like an id;
/// [`Error::ChooseFile`] if the id does not single out one of several GGUF models;
/// [`Error::UnknownModel`], [`Error::GatedModel`], [`Error::Offline`] or [`Error::Download`] if the
/// files cannot be had; and the errors of `Checkpoint::open` for a model that is not cached yet.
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

    let root = environment::cache();
    let cache = Cache::of(&root, id);
    // Safetensors weights whose snapshot may lack a file that a model need not have.
    let mut usable = None;
    for snapshot in cache.snapshots() {
        if let Some(file) = gguf::cached(&snapshot, choice) {
            return Ok(file);
        }
        if choice.is_none() && snapshot.is_usable() {
            if snapshot.is_complete() {
                return Ok(snapshot.into_dir());
            }
            usable = Some(snapshot.into_dir());
            break;
        }
    }
    if environment::is_offline() {
        let id = id_or_dir.into();
        return usable.ok_or(Error::Offline { id, cache: root });
    }
    download(id, choice, &cache, &progress).or_else(|cause| match usable {
        Some(dir) => {
            tracing::warn!(%cause, "using the cached files of the model");
            Ok(dir)
        }
        None => Err(cause),
    })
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

fn download(
    id: &str,
    choice: Option<&str>,
    cache: &Cache,
    progress: &dyn Fn(Progress),
) -> Result<PathBuf> {
    let remote = Remote::new(id)?;
    let files = match choice {
        Some(_) => remote.list()?,
        None => match download_safetensors(&remote, cache, progress) {
            // A repository of GGUF files may have some of the other files too, such as `config.json`.
            Err(cause) if !is_failed_transfer(&cause) => {
                let files = remote.list().ok();
                files.filter(|it| gguf::is_only_format(it)).ok_or(cause)?
            }
            outcome => return outcome,
        },
    };
    gguf::download(&remote, cache, &files, choice, progress)
}

fn download_safetensors(
    remote: &Remote,
    cache: &Cache,
    progress: &dyn Fn(Progress),
) -> Result<PathBuf> {
    let fetch_text = |file| Download::new(remote, cache, file, Kind::Text).finish(&|_| ());
    let config = remote.describe(MAIN, files::CONFIG)?;
    let config = config.ok_or_else(|| Error::UnknownModel {
        id: remote.id.clone(),
    })?;
    // The rest comes from the same commit, even if the model changes meanwhile.
    let snapshot = cache.snapshot(&config.commit);
    fetch_text(config)?;
    json_config::read(snapshot.dir())?;

    let describe = |name| {
        let file = remote.describe(snapshot.commit(), name)?;
        if file.is_none() {
            snapshot.note_absent(name);
        }
        Ok::<_, Error>(file)
    };
    let fetch_if_any = |name| match snapshot.has(name) {
        true => Ok(()),
        false => describe(name)?.map_or(Ok(()), fetch_text),
    };
    for name in [
        files::GENERATION_CONFIG,
        files::TOKENIZER_CONFIG,
        files::SPECIAL_TOKENS,
        files::CHAT_TEMPLATE,
        files::TOKENIZER,
    ] {
        fetch_if_any(name)?;
    }
    if !snapshot.has(files::TOKENIZER) {
        let cure = "save the model again with transformers, and pass that folder";
        return Err(remote.lacking(files::TOKENIZER, cure));
    }

    let index;
    let names = if snapshot.has(files::WEIGHTS) || describe(files::WEIGHTS)?.is_some() {
        vec![files::WEIGHTS]
    } else {
        fetch_if_any(files::SHARD_INDEX)?;
        let cure = "choose a version with safetensors weights or GGUF files, not .bin";
        index = ShardIndex::read(snapshot.dir())?
            .ok_or_else(|| remote.lacking(files::WEIGHTS, cure))?;
        Vec::from_iter(index.shards())
    };
    weights::fetch(remote, cache, &snapshot, snapshot.dir(), &names, progress)?;
    Ok(snapshot.into_dir())
}
