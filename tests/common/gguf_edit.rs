//! Changes a GGUF fixture, by searching its header for keys and names.
#![allow(dead_code, reason = "each test target uses a part of this")]

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::NamedTempFile;

pub const LLAMA: &str = "llama/llama-Q4_0.gguf";
pub const MISTRAL: &str = "mistral/mistral-F16.gguf";
pub const MISTRAL_PIECES: &str = "mistral-pieces/mistral-pieces-Q5_1.gguf";
pub const QWEN2: &str = "qwen2/qwen2-Q4_K_M.gguf";

/// Where a header has its version and its counts, and where its keys start.
pub const VERSION: usize = 4;
pub const TENSOR_COUNT: usize = 8;
pub const KEY_COUNT: usize = 16;
const KEYS: usize = 24;
const ALIGNMENT: usize = 32;

pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const TYPES: &str = "tokenizer.ggml.token_type";

// The types of tensors.
pub const F32: usize = 0;
pub const Q8_0: usize = 8;

// The types of tokens.
pub const NORMAL: u8 = 1;
pub const USER_DEFINED: u8 = 4;
pub const UNUSED: u8 = 5;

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

pub struct Tensor {
    /// In the file's order, with the length of a row first.
    pub shape: Vec<usize>,
    pub type_number: usize,
    /// With any padding that follows.
    pub bytes: Vec<u8>,
}

/// The part of a header that has not been read yet.
struct Unread<'a>(&'a [u8]);

impl<'a> Unread<'a> {
    fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len).unwrap()
    }

    fn number(&mut self, len: usize) -> usize {
        let highest_first = self.bytes(len).iter().rev();
        highest_first.fold(0, |number, &byte| number << 8 | usize::from(byte))
    }

    fn string(&mut self) -> String {
        let len = self.number(8);
        String::from_utf8_lossy(self.bytes(len)).into()
    }

    fn skip_value(&mut self, value_type: usize) {
        let len = match value_type {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            8 => self.number(8),
            9 => {
                let item_type = self.number(4);
                return (0..self.number(8)).for_each(|_| self.skip_value(item_type));
            }
            _ => 8,
        };
        self.bytes(len);
    }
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

    pub fn tokens(&self) -> Vec<String> {
        let mut unread = Unread(&self.0[self.after(TOKENS).unwrap() + 8..]);
        (0..unread.number(8)).map(|_| unread.string()).collect()
    }

    /// Gives some tokens other spellings.
    pub fn respell(self, changes: &[(usize, &str)]) -> Self {
        let mut tokens = self.tokens();
        for &(id, spelling) in changes {
            tokens[id] = spelling.into();
        }
        self.set(TOKENS, list(tokens.iter().map(|token| string(token))))
    }

    pub fn retype(self, id: usize, token_type: u8) -> Self {
        // The items follow the list's type, their own type and their count.
        self.write_after(TYPES, 16 + 4 * id, &[token_type])
    }

    /// Writes the tensors anew, as `change` leaves them.
    pub fn change_tensors(self, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> Self {
        let mut unread = Unread(&self.0[TENSOR_COUNT..]);
        let tensor_count = unread.number(8);
        for _ in 0..unread.number(8) {
            unread.string();
            let value_type = unread.number(4);
            unread.skip_value(value_type);
        }
        let mut file = self.0[..self.0.len() - unread.0.len()].to_vec();

        let mut listed = Vec::new();
        for _ in 0..tensor_count {
            let name = unread.string();
            let shape = (0..unread.number(4)).map(|_| unread.number(8)).collect();
            listed.push((name, shape, unread.number(4), unread.number(8)));
        }
        let data_start = (self.0.len() - unread.0.len()).next_multiple_of(ALIGNMENT);
        let mut data = self.0.get(data_start..).unwrap_or_default().to_vec();
        let mut tensors = BTreeMap::new();
        for (name, shape, type_number, offset) in listed.into_iter().rev() {
            let bytes = data.split_off(offset);
            tensors.insert(
                name,
                Tensor {
                    shape,
                    type_number,
                    bytes,
                },
            );
        }

        change(&mut tensors);
        for (name, tensor) in &tensors {
            file.extend(string(name).1);
            file.extend(number(tensor.shape.len() as u32).1);
            file.extend(tensor.shape.iter().flat_map(|size| size.to_le_bytes()));
            file.extend(number(tensor.type_number as u32).1);
            file.extend(data.len().to_le_bytes());
            data.extend(&tensor.bytes);
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
        file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        Self([file, data].concat()).write(TENSOR_COUNT, &tensors.len().to_le_bytes())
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
