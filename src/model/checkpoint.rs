//! A checkpoint on disk: its configuration, and its weights mapped into memory.
//!
//! Opening checks every tensor against the configuration, so loading cannot fail halfway.

pub(super) mod blocks;
mod gguf;
mod layout;
mod sampling;
pub(super) mod shards;
mod tensor;
pub(super) mod weights_file;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use self::layout::{EMBEDDING, HEAD};
use self::shards::ShardIndex;
pub(crate) use self::tensor::{DType, Format, Tensor};
use self::weights_file::{Contents, Entry, Opener, WeightsFile};
use super::config::Config;
use super::error::{Error, Result};
use super::files;
use super::gguf::{Metadata, is_gguf, names};
use super::tokenizer::Tokenizer;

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
    pairs_are_adjacent: bool,
    files: Vec<WeightsFile>,
    /// By full name, each with its place in `files`.
    tensors: BTreeMap<String, (usize, Entry)>,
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
            config: Config::read(path)?,
            gguf: None,
            pairs_are_adjacent: false,
            files: Vec::new(),
            tensors: BTreeMap::new(),
        };
        checkpoint.map_weights(opener)?;
        checkpoint.settle_tied_head();
        checkpoint.check_tensors()?;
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

    /// A tensor by its Hugging Face name. With a tied head, `lm_head.weight` is the embedding.
    pub(crate) fn tensor(&self, name: &str) -> Result<Tensor<'_>> {
        let (file, entry) = self.find(name)?;
        file.tensor(name, entry)
    }

    /// Every tensor that the decoder reads, in the order of their names.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        let names = layout::shapes(&self.config).into_keys();
        names.filter_map(|name| self.tensor(&name).ok())
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// The type of the matrices, if they all have the same and it is not quantised.
    pub(crate) fn matrix_type(&self) -> Option<DType> {
        let entries = self
            .tensors
            .iter()
            .filter(|(name, _)| !layout::is_harmless(name));
        let matrices = entries.filter(|(_, (_, entry))| entry.shape.len() == 2);
        let mut types = matrices.map(|(_, (_, entry))| match entry.format {
            Ok(Format::Plain(dtype)) => Some(dtype),
            _ => None,
        });
        let first = types.next()?;
        first.filter(|_| types.all(|other| other == first))
    }

    pub(crate) fn is_quantized(&self) -> bool {
        let mut entries = self.tensors.values().map(|(_, entry)| entry);
        entries.any(|entry| matches!(entry.format, Ok(Format::Blocks(_))))
    }

    /// Whether the two rows of each rotary pair lie side by side in the query and key matrices and
    /// their biases. If not, row `i` of a head pairs with row `i + head_size / 2`.
    pub(crate) fn pairs_are_adjacent(&self) -> bool {
        self.pairs_are_adjacent
    }

    /// Lets the system drop a tensor's pages. The tensor stays valid: a later read faults them in.
    pub(crate) fn release(&self, tensor: &Tensor) {
        for file in &self.files {
            file.release(tensor.bytes);
        }
    }

    fn find(&self, name: &str) -> Result<(&WeightsFile, &Entry)> {
        let stored = if name == HEAD && self.config.tied_head {
            EMBEDDING
        } else {
            name
        };
        match self.tensors.get(stored) {
            Some((file, entry)) => Ok((&self.files[*file], entry)),
            None => Err(Error::MissingTensor {
                dir: self.path.clone(),
                name: name.into(),
            }),
        }
    }

    fn map_weights(&mut self, opener: Opener) -> Result<()> {
        if let Some(file) = WeightsFile::open(&self.path.join(files::WEIGHTS), opener)? {
            return self.add(file, |_| true);
        }
        let index =
            ShardIndex::read(&self.path)?.ok_or_else(|| shards::explain_absence(&self.path))?;
        for shard in index.shards() {
            let path = self.path.join(shard);
            let file = WeightsFile::open(&path, opener)?.ok_or(Error::MissingFile {
                path,
                cure: "model.safetensors.index.json lists this shard, so download it too",
            })?;
            self.add(file, |name| {
                index.shard_of(name).is_none_or(|home| home == shard)
            })?;
        }
        Ok(())
    }

    fn add(&mut self, file: WeightsFile, belongs: impl Fn(&str) -> bool) -> Result<()> {
        for (name, entry) in file.entries().iter().filter(|(name, _)| belongs(name)) {
            let place = (self.files.len(), entry.clone());
            if self
                .tensors
                .insert(layout::full_name(name), place)
                .is_some()
            {
                return Err(files::damaged(
                    file.path(),
                    format!("holds a second `{name}`"),
                ));
            }
        }
        self.files.push(file);
        Ok(())
    }

    /// As in transformers 5: either tensor stands for both, and two that differ are not tied.
    fn settle_tied_head(&mut self) {
        if !self.config.tied_head {
            return;
        }
        let Some((file, head)) = self.tensors.remove(HEAD) else {
            return;
        };
        let Some((embedding_file, embedding)) = self.tensors.get(EMBEDDING) else {
            self.tensors.insert(EMBEDDING.into(), (file, head));
            return;
        };
        if !self.files[file].holds_same(&head, &self.files[*embedding_file], embedding) {
            self.config.tied_head = false;
            self.tensors.insert(HEAD.into(), (file, head));
        }
    }

    fn check_tensors(&self) -> Result<()> {
        let expected = layout::shapes(&self.config);
        // First, because a quantisation scale says more than the odd weight beside it.
        for (name, (file, _)) in &self.tensors {
            if !expected.contains_key(name) && !layout::is_harmless(name) {
                let path = self.files[*file].path().into();
                return Err(Error::UnexpectedTensor {
                    path,
                    name: name.clone(),
                });
            }
        }
        for (name, expected) in expected {
            self.tensor(&name)?;
            let (file, entry) = self.find(&name)?;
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
        Ok(())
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
