//! One safetensors file, mapped into memory.
//!
//! A file opens only if its length is what its header says, so every entry lies inside the map.

#![allow(unsafe_code)]

use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::model::error::Result;
use crate::model::files;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(in crate::model) struct WeightsFile {
    path: PathBuf,
    map: Mmap,
    header: Metadata,
    data_start: usize,
}

/// What the header says of one tensor.
pub(super) struct Entry {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    range: Range<usize>,
}

impl WeightsFile {
    /// Gives `None` if nothing is at `path`.
    pub(in crate::model) fn open(path: &Path) -> Result<Option<Self>> {
        let Some(file) = files::open(path)? else {
            return Ok(None);
        };
        // SAFETY: the map is read-only and this crate never writes to a finished weights file.
        // That no other process does is the documented condition of holding a `Checkpoint`.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| files::unreadable(path, cause))?;
        files::refuse_lfs_pointer(path, &map)?;
        let (header, data_start) =
            read_header(&map).map_err(|problem| files::damaged(path, problem))?;
        Ok(Some(Self {
            path: path.into(),
            map,
            header,
            data_start,
        }))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (String, Entry)> {
        self.header.tensors().into_iter().map(|(name, info)| {
            let (start, end) = info.data_offsets;
            let range = self.data_start + start..self.data_start + end;
            (
                name,
                Entry {
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                    range,
                },
            )
        })
    }

    pub(super) fn bytes(&self, entry: &Entry) -> &[u8] {
        &self.map[entry.range.clone()]
    }

    /// Compares two tensors, a piece at a time so that neither becomes resident.
    pub(super) fn holds_same(&self, entry: &Entry, other_file: &Self, other: &Entry) -> bool {
        const PIECE_BYTES: usize = 16 << 20;
        let ours = self.bytes(entry).chunks(PIECE_BYTES);
        let theirs = other_file.bytes(other).chunks(PIECE_BYTES);
        (entry.dtype, &entry.shape) == (other.dtype, &other.shape)
            && ours.zip(theirs).all(|(ours, theirs)| {
                let same = ours == theirs;
                self.release(ours);
                other_file.release(theirs);
                same
            })
    }

    /// Lets the system drop the pages under `bytes`, if they are part of this file.
    #[cfg(unix)]
    pub(super) fn release(&self, bytes: &[u8]) {
        if bytes.is_empty() || !self.map.as_ptr_range().contains(&bytes.as_ptr()) {
            return;
        }
        let offset = bytes.as_ptr().addr() - self.map.as_ptr().addr();
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: `bytes` starts in the map and a slice cannot leave its allocation. The map is a
        // shared, read-only view of a file, so a dropped page comes back with the same contents
        // and no live borrow sees a change.
        let advised = unsafe { self.map.unchecked_advise_range(advice, offset, bytes.len()) };
        if let Err(cause) = advised {
            tracing::debug!(path = %self.path.display(), %cause, "mapped weights stay resident");
        }
    }

    /// Other systems take no such advice, and trim clean pages when memory is short.
    #[cfg(not(unix))]
    pub(super) fn release(&self, _bytes: &[u8]) {}
}

/// The header and the offset of the data, or what is wrong with the file.
fn read_header(file: &[u8]) -> Result<(Metadata, usize), String> {
    let cut_off = || format!("is cut off after {} bytes, inside its header", file.len());
    let (length, rest) = file.split_first_chunk().ok_or_else(cut_off)?;
    let length = u64::from_le_bytes(*length);
    if length > MAX_HEADER_BYTES {
        return Err("is not a safetensors file".into());
    }
    let (header, data) = rest.split_at_checked(length as usize).ok_or_else(cut_off)?;
    let header: Metadata = serde_json::from_slice(header)
        .map_err(|cause| format!("has a malformed safetensors header: {cause}"))?;

    let data_start = file.len() - data.len();
    let expected = header.data_len().saturating_add(data_start);
    if file.len() != expected {
        let fault = if file.len() < expected {
            "is cut off"
        } else {
            "is too long"
        };
        return Err(format!(
            "{fault}: it has {} bytes and its header describes {expected}",
            file.len()
        ));
    }
    Ok((header, data_start))
}
