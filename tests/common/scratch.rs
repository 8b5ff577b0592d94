//! Scratch copies of the tiny checkpoints in `tests/fixtures`, to change or break.
#![allow(dead_code, reason = "each test target uses a part of this")]

use std::fs;
use std::path::{Path, PathBuf};

use hipgraph::model::{Checkpoint, Result, Tokenizer};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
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

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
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

    /// Makes the model answer any prompt with `script`, again and again. The tokens must differ from
    /// each other and from the prompt's last.
    pub fn reciting(self, script: &[u32]) -> Self {
        let config = read_json(&self.file("config.json"));
        let [rows, width] =
            ["vocab_size", "hidden_size"].map(|it| config[it].as_u64().unwrap() as usize);
        // A token's embedding says which place in the script is next, and the layers add nothing.
        let mut embedding = vec![0f32; rows * width];
        let mut head = embedding.clone();
        for token in 0..rows {
            let place = script.iter().position(|it| *it as usize == token);
            embedding[token * width + place.map_or(0, |it| it + 1) % script.len()] = 1.0;
            place.inspect(|place| head[token * width + place] = 100.0);
        }
        let tensor = |shape: &[usize], values: &[f32]| {
            (
                Dtype::F32,
                shape.to_vec(),
                bytemuck::cast_slice(values).to_vec(),
            )
        };
        let untied = self.set("tie_word_embeddings", false.into());
        untied.edit_tensors(|tensors| {
            tensors.values_mut().for_each(|(.., bytes)| bytes.fill(0));
            tensors.extend([
                (
                    "model.embed_tokens.weight".into(),
                    tensor(&[rows, width], &embedding),
                ),
                ("lm_head.weight".into(), tensor(&[rows, width], &head)),
                (
                    "model.norm.weight".into(),
                    tensor(&[width], &vec![1.0; width]),
                ),
            ]);
        })
    }

    /// The ids of tokens that `tokenizer.json` spells in these ways.
    pub fn ids<const N: usize>(&self, pieces: [&str; N]) -> [u32; N] {
        let file = read_json(&self.file("tokenizer.json"));
        pieces.map(|piece| file["model"]["vocab"][piece].as_u64().expect(piece) as u32)
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(self.path())
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.open()?.tokenizer()
    }
}
