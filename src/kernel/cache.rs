//! The disk cache of compiled code. Unless it is required, trouble with it only costs a compile.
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

/// Whether a compiler might read a file for these texts and options. NVRTC cannot list what it has
/// read, so such a program is not cached. A wrong yes costs only a compile.
///
/// A header that `is_given` to the compiler as text is not a file.
pub(super) fn can_read_files<'a>(
    texts: impl IntoIterator<Item = &'a str>,
    options: &[&str],
    is_given: &dyn Fn(&str) -> bool,
) -> bool {
    let reads_file = |text: &str| text_reads_file(text, is_given);
    let option_reads_file = |option: &&str| match option.strip_prefix("-D") {
        Some(definition) => reads_file(definition),
        None => names_file(option),
    };
    texts.into_iter().any(reads_file) || options.iter().any(option_reads_file)
}

fn text_reads_file(source: &str, is_given: &dyn Fn(&str) -> bool) -> bool {
    // A backslash joins two lines, and `%:` is another way to write `#`.
    let join = |line| str::strip_suffix(line, '\\').unwrap_or(line);
    let text = String::from_iter(source.lines().map(str::trim_end).map(join)).replace("%:", "#");
    // A comment after the `#` could hide any directive.
    let directives = ["include", "import", "embed", "/*"];
    let reads = |rest: &str| {
        let rest = rest.trim_start();
        directives.iter().any(|it| rest.starts_with(it)) && !included(rest).is_some_and(is_given)
    };
    let elsewhere = ["__has_include", "__has_embed", ".incbin", ".include"];
    text.split('#').skip(1).any(reads) || elsewhere.iter().any(|word| text.contains(word))
}

/// `a.h`, from text that starts with `include <a.h>` or `include "a.h"`.
fn included(directive: &str) -> Option<&str> {
    let rest = directive.strip_prefix("include")?.trim_start();
    let between = |open, close| Some(rest.strip_prefix(open)?.split_once(close)?.0);
    between('<', '>').or_else(|| between('"', '"'))
}

/// True of the options for headers, such as `-I`, `-imacros` and `--pre-include`, and of any that
/// holds a path.
fn names_file(option: &str) -> bool {
    let is_for_headers =
        ["-I", "-i"].iter().any(|start| option.starts_with(start)) || option.contains("include");
    let mut values = option.split(['=', ',', ' ', '@']);
    is_for_headers || values.any(|value| value.contains('/') || Path::new(value).exists())
}

/// What it means if an entry cannot be stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Storing {
    /// A later compile, and no more.
    Optional,
    /// A failure.
    Required,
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

    /// The digest of its key.
    pub fn into_name(self) -> String {
        self.name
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

    pub fn store(&self, code: &[u8], storing: Storing) -> io::Result<()> {
        fs::create_dir_all(self.folder)?;
        // Opened with the usual mode, so that a cache made by one user serves another.
        let create = |path: &Path| fs::File::create_new(path);
        let mut file = tempfile::Builder::new().make_in(self.folder, create)?;
        file.write_all(&self.checksum(code))?;
        file.write_all(code)?;
        if storing == Storing::Required {
            // A network file system may report a full disk no sooner than this.
            file.as_file().sync_data()?;
        }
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

    fn is_given(name: &str) -> bool {
        name == "given.h"
    }

    #[test]
    fn an_entry_is_found_only_under_its_whole_key() {
        let folder = tempfile::tempdir().unwrap();
        let entry = |key: [&'static str; 2]| Entry::new(folder.path(), key);
        entry(["ab", "c"])
            .store(b"code", Storing::Optional)
            .unwrap();
        assert_eq!(entry(["ab", "c"]).load().unwrap(), b"code");
        assert_eq!(entry(["a", "bc"]).load(), None);
    }

    #[test]
    fn every_way_to_read_a_file_is_seen() {
        for source in [
            "#include <a.h>",
            "int x;\r\n  # \t include HEADER",
            "#inc\\\nlude \"a.h\"",
            "%:include \"a.h\"",
            "# /* why */ include \"a.h\"",
            "#include <given.h>\n#include <a.h>",
            "#include_next <given.h>",
            "#import \"a.h\"",
            "#embed \"a.bin\"",
            "#if __has_include(<a.h>)",
            "asm(\".incbin \\\"a.bin\\\"\");",
        ] {
            assert!(can_read_files([source], &[], &is_given), "{source}");
        }
        for option in [
            "-Iheaders",
            "-includea.h",
            "-imacros",
            "--pre-include=a.h",
            "--rocm-device-lib-path=/opt/bitcode",
            "@Cargo.toml",
            "Cargo.toml",
            "-DHAS=__has_include(<a.h>)",
        ] {
            assert!(can_read_files([], &[option], &is_given), "{option}");
        }
    }

    #[test]
    fn a_program_that_reads_no_file_is_cached() {
        let source = "#include <given.h>\n# include \"given.h\"\n// This includes the bias.\nvoid embed() {}";
        let options = ["-O3", "-ffp-contract=off", "--use_fast_math", "-DHALF=1/2."];
        assert!(!can_read_files([source], &options, &is_given));
    }

    #[test]
    fn a_damaged_entry_is_a_miss_and_can_be_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let entry = Entry::new(folder.path(), ["key"]);
        let path = folder.path().join(&entry.name);
        entry.store(b"code", Storing::Optional).unwrap();
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            fs::write(&path, &whole[..at]).unwrap();
            assert_eq!(entry.load(), None);
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            fs::write(&path, flipped).unwrap();
            assert_eq!(entry.load(), None);
        }
        entry.store(b"code", Storing::Optional).unwrap();
        assert_eq!(entry.load().unwrap(), b"code");
    }
}
