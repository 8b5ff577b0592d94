//! Opens a GGUF model as a checkpoint, with its tensors under their Hugging Face names.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Vacant;
use std::path::Path;

use super::Checkpoint;
use super::experts::Stack;
use super::gguf_config::GgufConfig;
use super::json_config::PLAIN;
use crate::model::config::{Config, MOST_LAYERS};
use crate::model::error::{Error, Result};
use crate::model::formats::weights_file::{Entry, Opener, WeightsFile};
use crate::model::formats::{files, gguf};
use crate::model::layers::attention::{Biases, gguf_lacks_values};
use crate::model::layers::rope::GGUF_DIVISORS;
use crate::model::layers::{self, Share, embedding, head};
use crate::model::quant::Format;

/// The tensors that have not been taken yet, by their names in the files.
struct Stored<'a> {
    files: &'a [WeightsFile],
    tensors: BTreeMap<String, (usize, Entry)>,
}

pub(super) fn open(path: &Path, opener: Opener) -> Result<Checkpoint> {
    let (files, metadata) = gguf::open(path, opener)?;
    let settings = GgufConfig::of(&metadata)?;
    let mut stored = Stored::of(&files)?;
    let (_, table) = stored.find(&embedding::TABLE.spelt(None, "weight")[1])?;
    let mut config = settings.read(trimmed(&table.shape).first().copied().unwrap_or(0))?;
    // A draft head is stored as further layers.
    let key = "mtp_num_hidden_layers";
    let drafts = match config.optional_size(key)? {
        None | Some(0) => 0,
        Some(_) => config.count(key, MOST_LAYERS)?,
    };
    for layer in config.layers..config.layers + drafts {
        let prefix = format!("blk.{layer}.");
        stored.tensors.retain(|name, _| !name.starts_with(&prefix));
    }
    let has = |name: &str| stored.tensors.contains_key(name);
    config.tied_head = !has(&head::TABLE.spelt(None, "weight")[1]);
    config.stored_biases = Some(Biases::in_gguf(has));
    config.stored_lacks_values = (0..config.layers).any(|it| gguf_lacks_values(it, has));
    stored.take_rope_divisors(&mut config)?;

    let expected = Share::tensors(&config.architecture()?)?;
    for pieces in expected.chunk_by(|a, b| a.gguf_whole == b.gguf_whole) {
        stored.split_whole(pieces)?;
    }
    let (mut tensors, mut stacks) = (BTreeMap::new(), BTreeMap::new());
    for it in &expected {
        let has = |name: &str| stored.tensors.contains_key(name) || tensors.contains_key(name);
        let Some(stack) = Stack::find(it, true, has) else {
            // The converter drops a convolution's dimension of one input.
            let shape = match it.shape[..] {
                [channels, 1, taps] => &vec![channels, taps],
                _ => &it.shape,
            };
            tensors.insert(it.name.clone(), stored.take(&it.gguf_name, shape)?);
            continue;
        };
        for (name, shape, _) in stack.expected() {
            if let Vacant(place) = tensors.entry(name.clone()) {
                place.insert(stored.take(&name, &shape)?);
            }
        }
        stacks.insert(it.name.clone(), stack);
    }
    if let Some((name, (file, _))) = stored.tensors.first_key_value() {
        return Err(Error::Unsupported {
            path: files[*file].path().into(),
            feature: format!("a tensor `{name}`"),
            cure: PLAIN,
        });
    }
    Ok(Checkpoint {
        path: path.into(),
        config,
        gguf: Some(metadata),
        files,
        tensors,
        stacks,
    })
}

impl<'a> Stored<'a> {
    fn of(files: &'a [WeightsFile]) -> Result<Self> {
        let tensors = BTreeMap::new();
        let mut stored = Self { files, tensors };
        for (index, file) in files.iter().enumerate() {
            for (name, entry) in file.entries() {
                if let Err(type_name) = &entry.format {
                    return Err(Error::Unsupported {
                        path: file.path().into(),
                        feature: format!("`{name}` stored as {type_name}"),
                        cure: "use a file of the types F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, \
                               Q5_1, Q2_K to Q6_K, IQ4_XS, IQ4_NL, IQ3_S, IQ3_XXS and MXFP4, such as \
                               Q4_K_M",
                    });
                }
                stored.add(name.clone(), index, entry.clone())?;
            }
        }
        Ok(stored)
    }

    fn add(&mut self, name: String, file: usize, entry: Entry) -> Result<()> {
        if self.tensors.contains_key(&name) {
            let problem = format!("holds a second `{name}`");
            return Err(files::damaged(self.files[file].path(), problem));
        }
        self.tensors.insert(name, (file, entry));
        Ok(())
    }

    fn take_rope_divisors(&mut self, config: &mut Config) -> Result<()> {
        if !self.tensors.contains_key(GGUF_DIVISORS) {
            return Ok(());
        }
        let model = config.architecture()?;
        let last = model.attentions().last().map_or(0, |it| it.head_size);
        let (file, entry) = self.take(GGUF_DIVISORS, &[last / 2])?;
        let file = &self.files[file];
        let divisors = file.tensor(GGUF_DIVISORS, &entry)?.to_f32();
        if !divisors.iter().all(|it| it.is_normal() && *it > 0.0) {
            let problem = format!("has something other than positive numbers in `{GGUF_DIVISORS}`");
            return Err(files::damaged(file.path(), problem));
        }
        config.rope_divisors = divisors;
        Ok(())
    }

    /// If the file has `pieces` as one tensor, cuts that into them.
    fn split_whole(&mut self, pieces: &[layers::Stored]) -> Result<()> {
        let name = pieces[0].gguf_whole.as_ref();
        let Some(name) = name.filter(|it| self.tensors.contains_key(*it)) else {
            return Ok(());
        };
        let mut shape = pieces[0].shape.clone();
        shape[0] = pieces.iter().map(|it| it.shape[0]).sum();
        let (file, whole) = self.take(name, &shape)?;
        // A cut inside a quantised block would mix up the pieces.
        if shape.len() == 1 && !matches!(whole.format, Ok(Format::Plain(_))) {
            let problem = format!("has quantised the bias `{name}`");
            return Err(files::damaged(self.files[file].path(), problem));
        }
        let mut start = whole.range.start;
        for piece in pieces {
            let end = start + whole.range.len() / shape[0] * piece.shape[0];
            let entry = Entry {
                format: whole.format.clone(),
                shape: piece.shape.clone(),
                range: start..end,
            };
            self.add(piece.gguf_name.clone(), file, entry)?;
            start = end;
        }
        Ok(())
    }

    fn find(&self, name: &str) -> Result<(usize, Entry)> {
        let lacking = || files::damaged(self.files[0].path(), format!("has no tensor `{name}`"));
        self.tensors.get(name).cloned().ok_or_else(lacking)
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<(usize, Entry)> {
        let (file, mut entry) = self.find(name)?;
        if trimmed(&entry.shape) != trimmed(shape) {
            let found = &entry.shape;
            let problem =
                format!("has `{name}` in shape {found:?}, but its metadata calls for {shape:?}");
            return Err(files::damaged(self.files[file].path(), problem));
        }
        self.tensors.remove(name);
        entry.shape = shape.into();
        Ok((file, entry))
    }
}

/// A shape without its outer dimensions of 1, which a file may write or leave out.
fn trimmed(shape: &[usize]) -> &[usize] {
    &shape[shape.iter().take_while(|&&size| size == 1).count()..]
}
