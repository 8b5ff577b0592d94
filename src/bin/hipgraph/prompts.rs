//! Reads the file of `--prompts`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Result;

const MAX_BYTES: u64 = 256 << 20;

/// The lines that are not blank, each with its number.
pub fn read(path: &Path) -> Result<Vec<(usize, String)>> {
    let refuse = |problem: String| format!("--prompts {}: {problem}", path.display());
    let mut bytes = Vec::new();
    let file = match path.to_str() {
        Some("-") => Ok(Box::new(std::io::stdin()) as Box<dyn Read>),
        _ => File::open(path).map(|file| Box::new(file) as _),
    };
    file.and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| refuse(format!("{cause}; name a text file with one prompt a line")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse(format!("it is over {} MiB; split it", MAX_BYTES >> 20)).into());
    }
    let text =
        decode(bytes).ok_or_else(|| refuse("it is not Unicode text; save it as UTF-8".into()))?;
    let lines = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let prompts: Vec<_> = ((1..).zip(lines.split(['\n', '\r'])))
        .filter(|(_, line)| !line.trim().is_empty())
        .map(|(number, line)| (number, line.to_owned()))
        .collect();
    if prompts.is_empty() {
        return Err(refuse("it has no prompts; write one on each line".into()).into());
    }
    Ok(prompts)
}

/// UTF-8, or the UTF-16 with a byte-order mark that Windows tools write.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes)
                .ok()
                .filter(|text| !text.contains('\0'));
        }
    };
    let (pairs, []) = bytes.as_chunks() else {
        return None;
    };
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<std::result::Result<_, _>>()
        .ok()
}
