//! A checkpoint on disk: its configuration, and its weights mapped into memory.
//!
//! Opening checks every tensor against the configuration, so loading cannot fail halfway.

mod draft_head;
mod end_tokens;
mod experts;
mod fp8;
mod gguf;
mod gguf_config;
pub(super) mod json_config;
mod sampling;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use self::experts::Stack;
use super::config::Config;
use super::error::{Error, Result};
use super::formats::files;
use super::formats::gguf::{Metadata, is_gguf, names};
use super::formats::shards::{self, ShardIndex};
use super::formats::weights_file::{Contents, Entry, Opener, WeightsFile};
use super::layers::{Storage, Stored, embedding, head};
use super::quant::blocks::BlockType;
use super::quant::{DType, Format, Rows, Tensor};
use super::text::tokenizer::Tokenizer;

/// A tensor's name in a file, that file's place in a checkpoint's list, and what its header says.
type Listed = (String, usize, Entry);

/// A model in the Hugging Face format or in GGUF, checked and ready to load.
///
/// The weights are mapped and not read, so their files must not change while this value lives.
///
/// ```
/// use hipgraph::model::{Checkpoint, Message};
///
/// let checkpoint = Checkpoint::open("tests/fixtures/llama")?;
/// assert_eq!(checkpoint.config().layers, 2);
///
/// let tokenizer = checkpoint.tokenizer()?;
/// let prompt = tokenizer.encode_chat(&[Message::user("Hello")])?;
/// assert_eq!(tokenizer.decode(&prompt)?, "user\nHello\nassistant\n");
/// # Ok::<(), hipgraph::model::Error>(())
/// ```
pub struct Checkpoint {
    /// The folder, or the GGUF file.
    path: PathBuf,
    config: Config,
    /// Only a GGUF file has any.
    gguf: Option<Metadata>,
    files: Vec<WeightsFile>,
    /// Those that the decoder reads, by name, each with its place in `files`.
    tensors: BTreeMap<String, (usize, Entry)>,
    /// Which of those make up each tensor that has a part for each expert.
    stacks: BTreeMap<String, Stack>,
}

impl Checkpoint {
    /// Opens the model at `path`, which is one of these:
    ///
    /// - a folder with `config.json` and safetensors weights;
    /// - a GGUF file, or any part of a split one;
    /// - a folder that has one GGUF model and no safetensors weights.
    ///
    /// # Errors
    ///
    /// If a file is missing or damaged, if the weights disagree with the configuration, if a folder
    /// has several GGUF models ([`Error::ChooseFile`]), or if the model needs something that is not
    /// implemented ([`Error::Unsupported`]).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if is_gguf(path) {
            return gguf::open(path, &Contents::map);
        }
        files::check_folder(path)?;
        if !shards::has_weights(path)
            && let Some(file) = names::in_folder(path)?
        {
            return gguf::open(&file, &Contents::map);
        }
        Self::of_safetensors(path, &Contents::map)
    }

    /// Makes the checks of [`open`](Self::open) on a folder of safetensors weights or on a
    /// `.gguf` file, for which `opener` may give only headers.
    #[cfg(feature = "hub")]
    pub(super) fn check(path: &Path, opener: Opener) -> Result<()> {
        match names::stem(&path.to_string_lossy()) {
            Some(_) => gguf::open(path, opener).map(drop),
            None => Self::of_safetensors(path, opener).map(drop),
        }
    }

    fn of_safetensors(path: &Path, opener: Opener) -> Result<Self> {
        let mut checkpoint = Self {
            path: path.into(),
            config: json_config::read(path)?,
            gguf: None,
            files: Vec::new(),
            tensors: BTreeMap::new(),
            stacks: BTreeMap::new(),
        };
        let listed = checkpoint.map_weights(opener)?;
        checkpoint.add(&listed, |config, name| (config.family.tensor_name)(name))?;
        checkpoint.settle_tied_head();
        let (own, drafting) = draft_head::expected_tensors(&checkpoint.config)?;
        checkpoint.check_tensors(own)?;
        checkpoint.add_draft_head(drafting, |head, expected| {
            head.add(&listed, draft_head::tensor_name)?;
            head.check_tensors(expected)
        });
        Ok(checkpoint)
    }

    /// The model's sizes and end tokens.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Loads the tokenizer and the chat template. Each call builds them anew.
    ///
    /// # Errors
    ///
    /// If `tokenizer.json` is missing, or if it or a file of its settings is damaged. For a GGUF
    /// file, if its vocabulary is absent ([`Error::NoVocabulary`]), damaged or not implemented.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.gguf {
            Some(metadata) => Tokenizer::of_gguf(metadata, &self.config),
            None => Tokenizer::read(&self.path, &self.config),
        }
    }

    /// A tensor by its Hugging Face name.
    pub(crate) fn tensor(&self, name: &str) -> Result<Tensor<'_>> {
        let (file, entry) = self.find(name)?;
        file.tensor(name, entry)
    }

    /// The rows of a tensor, or of one expert's part of it.
    pub(crate) fn rows(&self, name: &str, expert: usize) -> Result<Rows<'_>> {
        match self.stacks.get(name) {
            Some(stack) => stack.rows(self, expert),
            None => self.own_rows(name),
        }
    }

    fn bytes(&self, name: &str) -> Result<&[u8]> {
        self.find(name).map(|(file, entry)| file.bytes(entry))
    }

    /// The type and the bytes of every tensor that the decoder reads, in the order of their names.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (Option<&Format>, &[u8])> {
        let each = self.tensors.values();
        each.map(|(file, entry)| (entry.format.as_ref().ok(), self.files[*file].bytes(entry)))
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// How the weights are stored. They keep their type on the device, unless there is a mix. A draft
    /// head has no say in that: unless the model is quantised, it takes the model's type.
    pub(crate) fn storage(&self) -> Result<Storage> {
        let mut storage = Storage {
            pairs_are_adjacent: self.is_gguf() && self.config.family.gguf_pairs_are_adjacent,
            is_gguf: self.is_gguf(),
            ..Storage::default()
        };
        // A GGUF file is chosen for its size, which f32 would double.
        let of_a_mix = if self.is_gguf() {
            DType::F16
        } else {
            DType::F32
        };
        let mut is_quantized = false;
        let (own, drafting) = draft_head::expected_tensors(&self.config)?;
        for stored in own {
            let formats = self.formats(&stored)?;
            is_quantized |= formats.iter().any(|it| matches!(it, Format::Blocks(_)));
            if let Some(kind) = common_blocks(&formats) {
                storage.blocks.insert(stored.name, kind);
            } else if let Format::Plain(dtype) = formats[0]
                && stored.is_typical()
            {
                let is_mix = storage.weight_type.is_some_and(|it| it != dtype);
                storage.weight_type = Some(if is_mix { of_a_mix } else { dtype });
            }
        }
        if is_quantized {
            storage.weight_type = None;
            for stored in drafting {
                let kind = common_blocks(&self.formats(&stored)?);
                storage.blocks.extend(kind.map(|it| (stored.name, it)));
            }
        }
        Ok(storage)
    }

    /// The type of a tensor, or of each expert's part of it.
    fn formats(&self, stored: &Stored) -> Result<Vec<Format>> {
        let experts = 0..stored.experts.as_ref().map_or(1, |it| it.count);
        let formats = experts.map(|it| Ok(self.rows(&stored.name, it)?.tensor.format));
        formats.collect()
    }

    /// Lets the system drop the pages of a tensor's bytes. They stay valid: a later read faults them in.
    pub(crate) fn release(&self, bytes: &[u8]) {
        for file in &self.files {
            file.release(bytes);
        }
    }

    fn find(&self, name: &str) -> Result<(&WeightsFile, &Entry)> {
        match self.tensors.get(name) {
            Some((file, entry)) => Ok((&self.files[*file], entry)),
            None => Err(Error::MissingTensor {
                dir: self.path.clone(),
                name: name.into(),
            }),
        }
    }

    fn map_weights(&mut self, opener: Opener) -> Result<Vec<Listed>> {
        let mut listed = Vec::new();
        let mut keep = |file: WeightsFile, belongs: &dyn Fn(&str) -> bool| {
            let entries = file.entries().iter().filter(|(name, _)| belongs(name));
            listed.extend(entries.map(|(name, it)| (name.clone(), self.files.len(), it.clone())));
            self.files.push(file);
        };
        if let Some(file) = WeightsFile::open(&self.path.join(files::WEIGHTS), opener)? {
            keep(file, &|_| true);
            return Ok(listed);
        }
        let index =
            ShardIndex::read(&self.path)?.ok_or_else(|| shards::explain_absence(&self.path))?;
        for shard in index.shards() {
            let path = self.path.join(shard);
            let file = WeightsFile::open(&path, opener)?.ok_or(Error::MissingFile {
                path,
                cure: "model.safetensors.index.json lists this shard, so download it too",
            })?;
            keep(file, &|name| {
                index.shard_of(name).is_none_or(|home| home == shard)
            });
        }
        Ok(listed)
    }

    /// Adds the tensors that have a `usual` name.
    fn add(&mut self, listed: &[Listed], usual: fn(&Config, &str) -> Option<String>) -> Result<()> {
        for (name, file, entry) in listed {
            if let Some(usual) = usual(&self.config, name)
                && self.tensors.insert(usual, (*file, entry.clone())).is_some()
            {
                let problem = format!("holds a second `{name}`");
                return Err(files::damaged(self.files[*file].path(), problem));
            }
        }
        Ok(())
    }

    /// As in transformers 5: either tensor stands for both, and two that differ are not tied.
    fn settle_tied_head(&mut self) {
        if !self.config.tied_head {
            return;
        }
        let [[head_name, _], [table_name, _]] =
            [head::TABLE, embedding::TABLE].map(|it| it.spelt(None, "weight"));
        let Some((file, head)) = self.tensors.remove(&head_name) else {
            return;
        };
        let Some((embedding_file, embedding)) = self.tensors.get(&table_name) else {
            self.tensors.insert(table_name, (file, head));
            return;
        };
        if !self.files[file].holds_same(&head, &self.files[*embedding_file], embedding) {
            self.config.tied_head = false;
            self.tensors.insert(head_name, (file, head));
        }
    }

    fn check_tensors(&mut self, needed: Vec<Stored>) -> Result<()> {
        let mut expected = BTreeMap::new();
        for it in needed {
            let Some(stack) = Stack::find(&it, false, |name| self.tensors.contains_key(name))
            else {
                expected.insert(it.name, (it.shape, false));
                continue;
            };
            let parts = stack.expected().into_iter();
            expected.extend(parts.map(|(name, shape, is_bytes)| (name, (shape, is_bytes))));
            self.stacks.insert(it.name, stack);
        }
        let scales = (expected.iter()).filter_map(|(name, it)| self.expected_scales(name, &it.0));
        expected.extend(Vec::from_iter(
            scales.map(|(name, shape)| (name, (shape, false))),
        ));
        // First, because a quantisation scale says more than the odd weight beside it.
        for (name, (file, _)) in &self.tensors {
            if !expected.contains_key(name) {
                let path = self.files[*file].path().into();
                return Err(Error::UnexpectedTensor {
                    path,
                    name: name.clone(),
                });
            }
        }
        for (name, (expected, is_bytes)) in expected {
            let (file, entry) = self.find(&name)?;
            if !is_bytes {
                self.own_rows(&name)?;
            } else if entry.format != Err("U8".into()) {
                let problem = format!("has `{name}` in another type than U8");
                return Err(files::damaged(file.path(), problem));
            }
            if entry.shape != expected {
                let (path, found) = (file.path().into(), entry.shape.clone());
                return Err(Error::TensorShape {
                    path,
                    name,
                    found,
                    expected,
                });
            }
        }
        self.check_scales()
    }
}

/// Experts share a layout, so if only some are quantised, all become f16.
fn common_blocks(formats: &[Format]) -> Option<BlockType> {
    match formats[0] {
        Format::Blocks(kind) if formats.iter().all(|it| *it == formats[0]) => Some(kind),
        _ => None,
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("path", &self.path)
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
