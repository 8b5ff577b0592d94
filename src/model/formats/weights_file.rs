//! One file of weights, mapped into memory.
//!
//! A file opens only if it is as long as its header says, so every entry lies inside the map.
//! A file that is still on the hub opens from its header alone, to be checked and not to be read.

#![allow(unsafe_code)]

use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::tensor::Metadata;

use crate::model::error::{Error, Result};
use crate::model::formats::files;
use crate::model::quant::{DType, Format, Tensor};

/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) struct WeightsFile {
    path: PathBuf,
    /// Absent if only the header was seen. Every tensor is then empty.
    map: Option<Mmap>,
    entries: Entries,
}

/// As much of a file as is at hand.
pub(crate) enum Contents {
    Whole(Mmap),
    #[cfg(feature = "hub")]
    Header {
        start: Vec<u8>,
        /// Not every mirror gives it.
        file_len: Option<usize>,
    },
}

/// Gives the file at a path, or `None` if there is none. For a model on disk it is [`Contents::map`].
pub(crate) type Opener<'a> = &'a dyn Fn(&Path) -> Result<Option<Contents>>;

/// A file's tensors, by the names that it gives them.
pub(crate) type Entries = Vec<(String, Entry)>;

/// What the header says of one tensor.
#[derive(Clone)]
pub(crate) struct Entry {
    /// The tensor's type, or the name of one that is not implemented.
    pub(crate) format: Result<Format, String>,
    pub(crate) shape: Vec<usize>,
    pub(crate) range: Range<usize>,
}

impl Contents {
    pub(crate) fn map(path: &Path) -> Result<Option<Self>> {
        let Some(file) = files::open(path)? else {
            return Ok(None);
        };
        // SAFETY: the map is read-only and this crate never writes to a finished weights file.
        // That no other process does is the documented condition of holding a `Checkpoint`.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| files::unreadable(path, cause))?;
        Ok(Some(Self::Whole(map)))
    }
}

impl WeightsFile {
    /// Opens a safetensors file. Gives `None` if nothing is at `path`.
    pub(crate) fn open(path: &Path, opener: Opener) -> Result<Option<Self>> {
        let opened = Self::open_with(path, opener, |start, file_len| {
            let entries = read_header(start, file_len);
            Ok((entries.map_err(|it| files::damaged(path, it))?, ()))
        })?;
        Ok(opened.map(|(file, ())| file))
    }

    /// Opens a file whose tensors `read` finds, along with whatever else its header holds. `read`
    /// gets at least the header, and the file's length if that is known.
    pub(crate) fn open_with<T>(
        path: &Path,
        opener: Opener,
        read: impl FnOnce(&[u8], Option<usize>) -> Result<(Entries, T)>,
    ) -> Result<Option<(Self, T)>> {
        let read = |start: &[u8], file_len| {
            files::refuse_lfs_pointer(path, start)?;
            read(start, file_len)
        };
        let ((entries, rest), map) = match opener(path)? {
            None => return Ok(None),
            Some(Contents::Whole(map)) => (read(&map, Some(map.len()))?, Some(map)),
            #[cfg(feature = "hub")]
            Some(Contents::Header { start, file_len }) => (read(&start, file_len)?, None),
        };
        let path = path.into();
        Ok(Some((Self { path, map, entries }, rest)))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn entries(&self) -> &Entries {
        &self.entries
    }

    pub(crate) fn tensor(&self, name: &str, entry: &Entry) -> Result<Tensor<'_>> {
        let format = entry.format.clone().map_err(|stored| Error::Unsupported {
            path: self.path.clone(),
            feature: format!("`{name}` stored as {stored}"),
            cure: "use the model's unquantised bf16, f16 or f32 weights",
        })?;
        let bytes = self.bytes(entry);
        Ok(Tensor { format, bytes })
    }

    pub(crate) fn bytes(&self, entry: &Entry) -> &[u8] {
        (self.map.as_ref()).map_or(&[], |map| &map[entry.range.clone()])
    }

    /// Compares two tensors, a piece at a time so that neither becomes resident.
    pub(crate) fn holds_same(&self, entry: &Entry, other_file: &Self, other: &Entry) -> bool {
        const PIECE_BYTES: usize = 16 << 20;
        let ours = self.bytes(entry).chunks(PIECE_BYTES);
        let theirs = other_file.bytes(other).chunks(PIECE_BYTES);
        (&entry.format, &entry.shape) == (&other.format, &other.shape)
            && ours.zip(theirs).all(|(ours, theirs)| {
                let same = ours == theirs;
                self.release(ours);
                other_file.release(theirs);
                same
            })
    }

    /// Lets the system drop the pages under `bytes`, if they are part of this file.
    pub(crate) fn release(&self, bytes: &[u8]) {
        let Some(map) = &self.map else {
            return;
        };
        if bytes.is_empty() || !map.as_ptr_range().contains(&bytes.as_ptr()) {
            return;
        }
        let offset = bytes.as_ptr().addr() - map.as_ptr().addr();
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: `bytes` starts in the map and a slice cannot leave its allocation. The map is a
        // shared, read-only view of a file, so a dropped page comes back with the same contents
        // and no live borrow sees a change.
        let advised = unsafe { map.unchecked_advise_range(advice, offset, bytes.len()) };
        if let Err(cause) = advised {
            tracing::debug!(path = %self.path.display(), %cause, "mapped weights stay resident");
        }
    }
}

/// Whether `start` is too little of a safetensors file to judge it by.
#[cfg(feature = "hub")]
pub(crate) fn ends_in_header(start: &[u8]) -> bool {
    start.split_first_chunk().is_none_or(|(length, rest)| {
        (rest.len() as u64 + 1..=MAX_HEADER_BYTES).contains(&u64::from_le_bytes(*length))
    })
}

/// The tensors of the safetensors file that has this `start`, or what is wrong with it.
fn read_header(start: &[u8], file_len: Option<usize>) -> Result<Entries, String> {
    let cut_off = || format!("is cut off after {} bytes, inside its header", start.len());
    let (length, rest) = start.split_first_chunk().ok_or_else(cut_off)?;
    let length = u64::from_le_bytes(*length);
    if length > MAX_HEADER_BYTES {
        return Err("is not a safetensors file".into());
    }
    let (header, data) = rest.split_at_checked(length as usize).ok_or_else(cut_off)?;
    let header: Metadata = serde_json::from_slice(header)
        .map_err(|cause| format!("has a malformed safetensors header: {cause}"))?;

    let data_start = start.len() - data.len();
    let expected = header.data_len().saturating_add(data_start);
    // No file is longer than this, so no offset overflows.
    let file_len = file_len.unwrap_or(expected.min(isize::MAX as usize));
    if file_len != expected {
        let fault = if file_len < expected {
            "is cut off"
        } else {
            "is too long"
        };
        return Err(format!(
            "{fault}: it has {file_len} bytes and its header describes {expected}"
        ));
    }
    let entries = header.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let dtype = DType::of(info.dtype).ok_or_else(|| info.dtype.to_string());
        let entry = Entry {
            format: dtype.map(Format::Plain),
            shape: info.shape.clone(),
            range: data_start + start..data_start + end,
        };
        (name, entry)
    });
    Ok(entries.collect())
}
