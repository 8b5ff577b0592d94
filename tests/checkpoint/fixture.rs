//! The tiny checkpoints in `tests/fixtures`, and scratch copies of them to change or break.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use hipgraph::model::{Checkpoint, Message, Result, Tokenizer};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub const NAMES: [&str; 5] = ["llama", "llama3", "mistral", "qwen2", "qwen3"];

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The shard of `llama3` that holds the embedding.
pub fn a_shard() -> String {
    let index = read_json(&path("llama3/model.safetensors.index.json"));
    index["weight_map"]["model.embed_tokens.weight"]
        .as_str()
        .unwrap()
        .into()
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T, impl ToString>, words: &[&str]) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
}

/// What `template` makes of one message, less any special tokens.
pub fn rendered(template: &str) -> Result<String> {
    let tokenizer = Scratch::of("llama")
        .write("chat_template.jinja", template)
        .tokenizer()?;
    tokenizer.decode(&tokenizer.encode_chat(&[Message::user("<é>")])?)
}

pub type Tensors = std::collections::BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub struct Scratch(TempDir);

impl Scratch {
    pub fn of(name: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(path(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), dir.path().join(entry.file_name())).unwrap();
        }
        Self(dir)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(self, file: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.file(file), contents).unwrap();
        self
    }

    pub fn remove(self, file: &str) -> Self {
        fs::remove_file(self.file(file)).unwrap();
        self
    }

    pub fn edit(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut json = read_json(&self.file(file));
        edit(&mut json);
        self.write(file, json.to_string())
    }

    pub fn set(self, key: &str, value: Value) -> Self {
        self.edit("config.json", |json| json[key] = value)
    }

    pub fn unset(self, file: &str, key: &str) -> Self {
        self.edit(file, |json| drop(json.as_object_mut().unwrap().remove(key)))
    }

    pub fn edit_tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        let bytes = fs::read(self.file("model.safetensors")).unwrap();
        let mut tensors: Tensors = SafeTensors::deserialize(&bytes)
            .unwrap()
            .iter()
            .map(|(name, view)| {
                (
                    name.into(),
                    (view.dtype(), view.shape().into(), view.data().into()),
                )
            })
            .collect();
        edit(&mut tensors);
        let views = tensors.iter().map(|(name, (dtype, shape, data))| {
            (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        self.write(
            "model.safetensors",
            safetensors::serialize(views, None).unwrap(),
        )
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(self.0.path())
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.open()?.tokenizer()
    }
}
