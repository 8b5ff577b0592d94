//! Compares a file with the checksum that the hub gives as its ETag.
//!
//! That is the SHA-256 of a large file, and git's SHA-1 of a small one.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

const SHA256_DIGITS: usize = 64;

/// Reads a file as it grows, so that a long download ends with no second pass over it.
pub(super) struct Checker<'a> {
    file: BufReader<File>,
    expected: Option<&'a str>,
    sha256: Sha256,
    hashed_bytes: u64,
}

impl<'a> Checker<'a> {
    pub(super) fn new(path: &Path, expected: Option<&'a str>) -> io::Result<Self> {
        Ok(Self {
            file: BufReader::with_capacity(128 << 10, File::open(path)?),
            expected,
            sha256: Sha256::new(),
            hashed_bytes: 0,
        })
    }

    /// Catches up with a file that now has `len` bytes.
    pub(super) fn follow(&mut self, len: u64) -> io::Result<()> {
        // Git's hash starts with the file's size, so it has to wait for the end.
        if self.expected.is_some_and(|it| it.len() == SHA256_DIGITS) {
            let new = (&mut self.file).take(len - self.hashed_bytes);
            for_each_piece(new, |piece| self.sha256.update(piece))?;
            self.hashed_bytes = len;
        }
        Ok(())
    }

    /// Whether the finished file, of `len` bytes, has its checksum. True if the hub gave none.
    pub(super) fn matches(mut self, len: u64) -> io::Result<bool> {
        self.follow(len)?;
        let Some(expected) = self.expected else {
            return Ok(true);
        };
        if expected.len() == SHA256_DIGITS {
            return Ok(hex(&self.sha256.finalize()) == expected);
        }
        // Some mirrors give the SHA-1 of the contents alone.
        let mut hashers = [Sha1::new_with_prefix(format!("blob {len}\0")), Sha1::new()];
        for_each_piece(self.file, |piece| {
            hashers.iter_mut().for_each(|it| it.update(piece));
        })?;
        Ok((hashers.into_iter()).any(|it| hex(&it.finalize()) == expected))
    }
}

fn for_each_piece(mut from: impl BufRead, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    while let piece @ [_, ..] = from.fill_buf()? {
        let len = piece.len();
        take(piece);
        from.consume(len);
    }
    Ok(())
}

pub(super) fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}
