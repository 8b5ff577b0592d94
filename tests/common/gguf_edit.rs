//! Changes the header of a GGUF fixture in place, by searching for its keys and names.
#![allow(dead_code, reason = "each test target uses a part of this")]

use std::fs;
use std::path::Path;

use tempfile::NamedTempFile;

pub const LLAMA: &str = "llama/llama-Q4_0.gguf";
pub const QWEN2: &str = "qwen2/qwen2-Q4_K_M.gguf";

/// Where a header has its version and its counts, and where its keys start.
pub const VERSION: usize = 4;
pub const TENSOR_COUNT: usize = 8;
pub const KEY_COUNT: usize = 16;
const KEYS: usize = 24;
const ALIGNMENT: usize = 32;

/// A value as a file stores it, after the number of its type.
pub struct Value(pub u32, pub Vec<u8>);

pub fn number(value: u32) -> Value {
    Value(4, value.to_le_bytes().into())
}

pub fn float(value: f32) -> Value {
    Value(6, value.to_le_bytes().into())
}

pub fn truth(value: bool) -> Value {
    Value(7, vec![value.into()])
}

pub fn string(value: &str) -> Value {
    Value(8, [&value.len().to_le_bytes(), value.as_bytes()].concat())
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    let (types, items): (Vec<_>, Vec<_>) = items.into_iter().map(|it| (it.0, it.1)).unzip();
    let head = [&types[0].to_le_bytes()[..], &items.len().to_le_bytes()].concat();
    Value(9, [head, items.concat()].concat())
}

#[derive(Clone)]
pub struct Edited(pub Vec<u8>);

impl Edited {
    /// `file` is within `tests/fixtures/gguf`.
    pub fn of(file: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/gguf");
        Self(fs::read(folder.join(file)).unwrap())
    }

    /// The position that follows a key, a token or a tensor's name.
    pub fn after(&self, name: &str) -> Option<usize> {
        let Value(_, stored) = string(name);
        let start = self.0.windows(stored.len()).position(|it| it == stored)?;
        Some(start + stored.len())
    }

    pub fn write(mut self, position: usize, bytes: &[u8]) -> Self {
        self.0[position..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Overwrites what lies `skip` bytes after a name.
    pub fn write_after(self, name: &str, skip: usize, bytes: &[u8]) -> Self {
        let position = self.after(name).unwrap() + skip;
        self.write(position, bytes)
    }

    pub fn rename(self, name: &str, to: &str) -> Self {
        assert_eq!(name.len(), to.len());
        let position = self.after(name).unwrap() - name.len();
        self.write(position, to.as_bytes())
    }

    pub fn unset(self, key: &str) -> Self {
        self.rename(key, &key.to_uppercase())
    }

    pub fn set(mut self, key: &str, value: Value) -> Self {
        if self.after(key).is_some() {
            self = self.unset(key);
        }
        let stored = |key, Value(kind, bytes)| [string(key).1, kind.to_le_bytes().into(), bytes];
        let added = stored(key, value).concat();
        // A second key keeps the tensors aligned.
        let padding_key = format!("padding.{key}");
        let padding = |len| stored(&padding_key, string(&" ".repeat(len))).concat();
        let len = added.len() + padding(0).len();
        let padding = padding(len.next_multiple_of(ALIGNMENT) - len);
        self.0.splice(KEYS..KEYS, [added, padding].concat());
        self.0[KEY_COUNT] += 2;
        self
    }

    /// The file's name has no `.gguf`, so it is known by its first bytes.
    pub fn save(&self) -> NamedTempFile {
        self.save_as("")
    }

    pub fn save_as(&self, ending: &str) -> NamedTempFile {
        let file = NamedTempFile::with_suffix(ending).unwrap();
        fs::write(&file, &self.0).unwrap();
        file
    }
}
