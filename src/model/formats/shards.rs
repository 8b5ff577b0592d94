//! The index of a sharded checkpoint, whose shards all lie inside its folder.
//!
//! That rule is about the names in the index. Links are followed, since the hub cache is made of
//! them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path};

use crate::model::error::{Error, Result};
use crate::model::formats::files;
use crate::model::formats::json::Settings;

pub(crate) struct ShardIndex {
    shard_by_tensor: BTreeMap<String, String>,
}

impl ShardIndex {
    /// Gives `None` if `dir` has no index.
    pub(crate) fn read(dir: &Path) -> Result<Option<Self>> {
        let Some(json) = Settings::read(&dir.join(files::SHARD_INDEX))? else {
            return Ok(None);
        };
        let key = "weight_map";
        let shard_by_tensor: BTreeMap<String, String> = json
            .parse_key(key)?
            .ok_or_else(|| json.invalid(&[key], "an object that gives each tensor's file"))?;
        if let Some((tensor, _)) = shard_by_tensor
            .iter()
            .find(|(_, shard)| !stays_inside(shard))
        {
            return Err(json.invalid(
                &[key, tensor],
                "the name of a file inside the model's folder",
            ));
        }
        Ok(Some(Self { shard_by_tensor }))
    }

    pub(crate) fn shards(&self) -> BTreeSet<&str> {
        self.shard_by_tensor.values().map(String::as_str).collect()
    }

    pub(crate) fn shard_of(&self, tensor: &str) -> Option<&str> {
        self.shard_by_tensor.get(tensor).map(String::as_str)
    }
}

/// Whether `name`, which a stranger may have chosen, can only mean a file inside a folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    let path = Path::new(name);
    let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let is_odd = |it: char| it == '\\' || it.is_control();
    path.file_name().is_some() && path.components().all(is_inside) && !name.contains(is_odd)
}

/// Whether `dir` has `model.safetensors` or an index.
pub(crate) fn has_weights(dir: &Path) -> bool {
    [files::WEIGHTS, files::SHARD_INDEX]
        .iter()
        .any(|name| dir.join(name).symlink_metadata().is_ok())
}

/// The error for a folder that has neither `model.safetensors` nor an index.
pub(crate) fn explain_absence(dir: &Path) -> Error {
    let names: BTreeSet<String> = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect();
    if names
        .iter()
        .any(|name| name.starts_with("model-") && name.ends_with(".safetensors"))
    {
        let cure = "the shards beside it cannot be read without it, so download it too";
        return Error::MissingFile {
            path: dir.join(files::SHARD_INDEX),
            cure,
        };
    }
    let is_foreign =
        |name: &&String| name.ends_with(".pth") || name.contains("model") && name.ends_with(".bin");
    match names.iter().find(is_foreign) {
        Some(name) => Error::Unsupported {
            path: dir.into(),
            feature: format!("weights only in the format of {name}"),
            cure: "download the safetensors version, or convert them with transformers",
        },
        None => Error::MissingFile {
            path: dir.join(files::WEIGHTS),
            cure: "download the model's safetensors weights into this folder",
        },
    }
}
