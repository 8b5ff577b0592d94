//! A model in llama.cpp's GGUF format: one file, or the parts of a split one.
//!
//! This module reads the container. What the metadata means is up to `checkpoint` and `text`.
//! The `gguf-rs-lib` crate is not used, since it refuses version 2 and any key with a hyphen.

mod header;
mod metadata;
pub(crate) mod names;
mod reader;
mod tensor_types;
pub(crate) mod vocabulary;

use std::io::Read;
use std::path::Path;

#[cfg(feature = "hub")]
pub(crate) use self::header::ends_in_header;
pub(crate) use self::metadata::Metadata;
use crate::model::error::{Error, Result};
use crate::model::formats::files;
use crate::model::formats::json::Size;
use crate::model::formats::weights_file::{Opener, WeightsFile};

const MAGIC: [u8; 4] = *b"GGUF";

/// Whether `path` is a GGUF file, by its name or else by its first bytes.
pub(crate) fn is_gguf(path: &Path) -> bool {
    let starts_with_magic = || {
        let mut start = [0; MAGIC.len()];
        let file = files::open(path).ok().flatten();
        file.is_some_and(|mut file| file.read_exact(&mut start).is_ok()) && start == MAGIC
    };
    path.is_file() && (names::stem(&path.to_string_lossy()).is_some() || starts_with_magic())
}

/// Opens one file, with no regard to other parts. Gives `None` if nothing is at `path`.
pub(crate) fn open_part(path: &Path, opener: Opener) -> Result<Option<(WeightsFile, Metadata)>> {
    WeightsFile::open_with(path, opener, |start, len| header::read(path, start, len))
}

/// Opens the file at `path` and any other parts of it. The metadata is that of the first part.
pub(crate) fn open(path: &Path, opener: Opener) -> Result<(Vec<WeightsFile>, Metadata)> {
    let open_needed = |path: &Path| {
        open_part(path, opener)?.ok_or_else(|| Error::MissingFile {
            path: path.into(),
            cure: "the model is split into parts, so download this one too",
        })
    };
    let (file, metadata) = open_needed(path)?;
    let (_, count) = place(&metadata)?;
    if count == 1 {
        return Ok((vec![file], metadata));
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let names = names::parts(&name);
    if names.len() != count {
        return Err(Error::Unsupported {
            path: path.into(),
            feature: format!("{count} parts, under a name that does not say so"),
            cure: "name the parts as llama-gguf-split does, as in model-00001-of-00003.gguf",
        });
    }
    let open_numbered = |index: usize| {
        let (file, metadata) = open_needed(&path.with_file_name(&names[index]))?;
        if place(&metadata)? != (index, count) {
            let problem = format!("is not part {} of {count}", index + 1);
            return Err(files::damaged(file.path(), problem));
        }
        Ok((file, metadata))
    };
    let (first, metadata) = open_numbered(0)?;
    let mut parts = vec![first];
    for index in 1..count {
        parts.push(open_numbered(index)?.0);
    }
    Ok((parts, metadata))
}

/// Which part a file is, from 0, and of how many.
fn place(metadata: &Metadata) -> Result<(usize, usize)> {
    let number = |key| Ok::<_, Error>(metadata.settings.parse_key(key)?.map_or(0, |Size(it)| it));
    // A file that was merged from parts has a count of 0.
    Ok((number("split.no")?, number("split.count")?.max(1)))
}
