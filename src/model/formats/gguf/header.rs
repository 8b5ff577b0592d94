//! The header of a GGUF file: its version, its metadata, and where each tensor lies.
//!
//! A header is accepted only if its tensors lie inside the file and do not overlap, so a small
//! file cannot describe a large model.

use std::ops::Range;
use std::path::Path;

use super::reader::{Problem, Reader};
use super::{MAGIC, Metadata, tensor_types};
use crate::model::error::{Error, Result};
use crate::model::formats::files;
use crate::model::formats::json::Size;
use crate::model::formats::weights_file::{Entries, Entry};
use crate::model::quant::Format;

/// The limit for tensors and for keys. The largest model that is allowed has about 15,000 tensors.
const MAX_COUNT: u64 = 1 << 16;
const MAX_DIMENSIONS: u32 = 4;

/// What the header says of one tensor.
struct Listed<'a> {
    name: &'a str,
    /// With the length of a row last, which is the reverse of the file's order.
    shape: Vec<usize>,
    type_number: u32,
    /// From the start of the data.
    offset: u64,
}

/// Reads the header of the file that has this `start`.
pub(super) fn read(
    path: &Path,
    start: &[u8],
    file_len: Option<usize>,
) -> Result<(Entries, Metadata)> {
    read_from(path, &mut Reader::new(start), file_len)
}

/// Whether `start` is too little of a GGUF file to judge it by.
#[cfg(feature = "hub")]
pub(crate) fn ends_in_header(start: &[u8]) -> bool {
    let mut reader = Reader::new(start);
    read_from(Path::new(""), &mut reader, None).is_err() && reader.has_run_out
}

fn read_from(
    path: &Path,
    reader: &mut Reader,
    file_len: Option<usize>,
) -> Result<(Entries, Metadata)> {
    let damaged = |problem| files::damaged(path, problem);
    if reader.array().map_err(damaged)? != MAGIC {
        return Err(damaged("is not a GGUF file".into()));
    }
    check_version(path, reader.u32().map_err(damaged)?)?;
    let (metadata, tensors) = read_tables(path, reader).map_err(damaged)?;

    let key = "general.alignment";
    let Size(alignment) = metadata.settings.parse_key(key)?.unwrap_or(Size(32));
    if !alignment.is_power_of_two() {
        return Err(metadata.settings.invalid(&[key], "a power of two"));
    }
    let data = reader.position().next_multiple_of(alignment)..file_len.unwrap_or(usize::MAX);
    let entries = tensors.into_iter().map(|tensor| tensor.locate(&data));
    let mut entries: Entries = entries.collect::<Result<_, _>>().map_err(damaged)?;
    refuse_overlap(&mut entries).map_err(damaged)?;
    Ok((entries, metadata))
}

/// Versions 2 and 3 differ only in that 3 may be big-endian.
fn check_version(path: &Path, version: u32) -> Result<()> {
    let feature = match version {
        2 | 3 => return Ok(()),
        _ if (1..=3).contains(&version.swap_bytes()) => "big-endian byte order".into(),
        _ => format!("GGUF version {version}"),
    };
    Err(Error::Unsupported {
        path: path.into(),
        feature,
        cure: "use a little-endian file of version 2 or 3",
    })
}

fn read_tables<'a>(
    path: &Path,
    reader: &mut Reader<'a>,
) -> Result<(Metadata, Vec<Listed<'a>>), Problem> {
    let mut count = |what| match reader.u64()? {
        count @ ..=MAX_COUNT => Ok(count),
        count => Err(format!(
            "claims {count} {what}, past the limit of {MAX_COUNT}"
        )),
    };
    let (tensor_count, key_count) = (count("tensors")?, count("keys")?);
    let metadata = Metadata::read(path, reader, key_count)?;
    let tensors = (0..tensor_count).map(|_| Listed::read(reader));
    Ok((metadata, tensors.collect::<Result<_, _>>()?))
}

impl<'a> Listed<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Problem> {
        let (name, dimensions) = (reader.name()?, reader.u32()?);
        if dimensions > MAX_DIMENSIONS {
            return Err(format!("gives `{name}` {dimensions} dimensions"));
        }
        let mut shape = Vec::new();
        for _ in 0..dimensions {
            shape.insert(0, reader.u64()?.try_into().unwrap_or(usize::MAX));
        }
        Ok(Self {
            name,
            shape,
            type_number: reader.u32()?,
            offset: reader.u64()?,
        })
    }

    /// Finds the tensor's bytes, which must lie in `data`.
    fn locate(self, data: &Range<usize>) -> Result<(String, Entry), Problem> {
        let (name, shape) = (self.name, &self.shape);
        let format = tensor_types::format_of(self.type_number);
        let range = match format {
            // It is refused by name later, after the model's architecture, which says more.
            Err(_) => 0..0,
            Ok(format) => {
                let start = data.start as u128 + u128::from(self.offset);
                let end = start + self.bytes(format)? as u128;
                if end > data.end as u128 {
                    return Err(format!(
                        "is cut off: it has {} bytes, and `{name}` of shape {shape:?} ends at {end}",
                        data.end
                    ));
                }
                start as usize..end as usize
            }
        };
        let entry = Entry {
            format,
            shape: self.shape,
            range,
        };
        Ok((name.into(), entry))
    }

    fn bytes(&self, format: Format) -> Result<usize, Problem> {
        let (name, shape) = (self.name, &self.shape);
        let row_len = shape.last().copied().unwrap_or(1);
        if let Format::Blocks(kind) = format
            && !row_len.is_multiple_of(kind.block_len())
        {
            return Err(format!(
                "has rows of {row_len} in `{name}`, which {kind:?}'s blocks of {} do not fill",
                kind.block_len()
            ));
        }
        let len = (shape.iter()).try_fold(1_usize, |len, &size| len.checked_mul(size));
        // No type takes more than four bytes for an element.
        len.filter(|len| len.checked_mul(4).is_some())
            .map(|len| format.bytes(len))
            .ok_or_else(|| format!("gives `{name}` the absurd shape {shape:?}"))
    }
}

fn refuse_overlap(entries: &mut Entries) -> Result<(), Problem> {
    entries.sort_by_key(|(_, entry)| (entry.range.start, entry.range.end));
    for ((name, entry), (next_name, next)) in entries.iter().zip(entries.iter().skip(1)) {
        if entry.range.end > next.range.start {
            return Err(format!(
                "stores `{name}` and `{next_name}` in the same bytes"
            ));
        }
    }
    Ok(())
}
