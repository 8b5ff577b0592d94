//! The disk cache of compiled code. It is disposable: any trouble with it only costs a compile.
//!
//! An entry is named by the SHA-256 of all that shaped it, and holds a checksum of name and code,
//! then the code. Entries appear by rename, so processes can share a folder.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

const CHECKSUM_BYTES: usize = 32;
const MAX_ENTRY_BYTES: u64 = 1 << 30;

/// `HIPGRAPH_CACHE_DIR`, else `hipgraph` in the user's cache folder.
pub(crate) fn default_folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("HIPGRAPH_CACHE_DIR").filter(|folder| !folder.is_empty());
    let usual = || Some(dirs::cache_dir()?.join("hipgraph"));
    chosen.map(PathBuf::from).or_else(usual)
}

pub(super) struct Entry<'a> {
    folder: &'a Path,
    name: String,
}

impl<'a> Entry<'a> {
    pub fn new<'k>(folder: &'a Path, key: impl IntoIterator<Item = &'k str>) -> Self {
        let digest = digest(key.into_iter().map(str::as_bytes));
        let name = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        Self { folder, name }
    }

    pub fn load(&self) -> Option<Vec<u8>> {
        let path = self.folder.join(&self.name);
        let metadata = fs::metadata(&path).ok()?;
        if !metadata.is_file() || metadata.len() > MAX_ENTRY_BYTES {
            return None;
        }
        let contents = fs::read(path).ok()?;
        let (checksum, code) = contents.split_at_checked(CHECKSUM_BYTES)?;
        (checksum == self.checksum(code)).then(|| code.to_vec())
    }

    pub fn store(&self, code: &[u8]) -> io::Result<()> {
        fs::create_dir_all(self.folder)?;
        // Opened with the usual mode, so that a cache made by one user serves another.
        let create = |path: &Path| fs::File::create_new(path);
        let mut file = tempfile::Builder::new().make_in(self.folder, create)?;
        file.write_all(&self.checksum(code))?;
        file.write_all(code)?;
        file.persist(self.folder.join(&self.name))?;
        Ok(())
    }

    fn checksum(&self, code: &[u8]) -> [u8; CHECKSUM_BYTES] {
        digest([self.name.as_bytes(), code])
    }
}

fn digest<'k>(parts: impl IntoIterator<Item = &'k [u8]>) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_found_only_under_its_whole_key() {
        let folder = tempfile::tempdir().unwrap();
        let entry = |key: [&'static str; 2]| Entry::new(folder.path(), key);
        entry(["ab", "c"]).store(b"code").unwrap();
        assert_eq!(entry(["ab", "c"]).load().unwrap(), b"code");
        assert_eq!(entry(["a", "bc"]).load(), None);
    }

    #[test]
    fn a_damaged_entry_is_a_miss_and_can_be_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let entry = Entry::new(folder.path(), ["key"]);
        let path = folder.path().join(&entry.name);
        entry.store(b"code").unwrap();
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            fs::write(&path, &whole[..at]).unwrap();
            assert_eq!(entry.load(), None);
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            fs::write(&path, flipped).unwrap();
            assert_eq!(entry.load(), None);
        }
        entry.store(b"code").unwrap();
        assert_eq!(entry.load().unwrap(), b"code");
    }
}
