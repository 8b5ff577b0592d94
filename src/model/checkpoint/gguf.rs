//! Opens a GGUF model as a checkpoint, with its tensors under their Hugging Face names.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Vacant;
use std::path::Path;

use super::experts::Stack;
use super::gguf_config::GgufConfig;
use super::json_config::PLAIN;
use super::{Checkpoint, draft_head};
use crate::model::config::{Config, MOST_LAYERS};
use crate::model::error::{Error, Result};
use crate::model::formats::weights_file::{Entry, Opener, WeightsFile};
use crate::model::formats::{files, gguf};
use crate::model::layers::attention::{Biases, gguf_lacks_values};
use crate::model::layers::rope::GGUF_DIVISORS;
use crate::model::layers::{self, embedding, head};
use crate::model::quant::Format;

type Tensors = BTreeMap<String, (usize, Entry)>;

/// The tensors that have not been taken yet, by their names in the files.
struct Stored<'a> {
    files: &'a [WeightsFile],
    tensors: Tensors,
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
    let in_draft_head = |name: &str| {
        let layer = name.strip_prefix("blk.").and_then(|it| it.split_once('.'));
        let layer = layer.and_then(|(number, _)| number.parse().ok());
        layer.is_some_and(|it| (config.layers..config.layers + drafts).contains(&it))
    };
    let draft_tensors: Tensors;
    (draft_tensors, stored.tensors) =
        (stored.tensors.into_iter()).partition(|it| in_draft_head(&it.0));
    stored.check_types()?;
    let has = |name: &str| stored.tensors.contains_key(name);
    config.tied_head = !has(&head::TABLE.spelt(None, "weight")[1]);
    config.stored_biases = Some(Biases::in_gguf(has));
    config.stored_lacks_values = (0..config.layers).any(|it| gguf_lacks_values(it, has));
    stored.take_rope_divisors(&mut config)?;

    let (own, drafting) = draft_head::expected_tensors(&config)?;
    let (tensors, stacks) = stored.take_all(&own)?;
    let mut checkpoint = Checkpoint {
        path: path.into(),
        config,
        gguf: Some(metadata),
        files,
        tensors,
        stacks,
    };
    checkpoint.add_draft_head(drafting, |head, expected| {
        let (files, tensors) = (&head.files, draft_tensors);
        let stored = Stored { files, tensors };
        stored.check_types()?;
        (head.tensors, head.stacks) = stored.take_all(&expected)?;
        Ok(())
    });
    Ok(checkpoint)
}

impl<'a> Stored<'a> {
    fn of(files: &'a [WeightsFile]) -> Result<Self> {
        let tensors = BTreeMap::new();
        let mut stored = Self { files, tensors };
        for (index, file) in files.iter().enumerate() {
            for (name, entry) in file.entries() {
                stored.add(name.clone(), index, entry.clone())?;
            }
        }
        Ok(stored)
    }

    fn check_types(&self) -> Result<()> {
        for (name, (file, entry)) in &self.tensors {
            if let Err(type_name) = &entry.format {
                return Err(Error::Unsupported {
                    path: self.files[*file].path().into(),
                    feature: format!("`{name}` stored as {type_name}"),
                    cure: "use a file of the types F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, \
                           Q2_K to Q6_K, IQ4_XS, IQ4_NL, IQ3_S, IQ3_XXS and MXFP4, such as Q4_K_M",
                });
            }
        }
        Ok(())
    }

    /// A checkpoint's tensors and stacks, if those that are left are just the `expected`.
    fn take_all(
        mut self,
        expected: &[layers::Stored],
    ) -> Result<(Tensors, BTreeMap<String, Stack>)> {
        for pieces in expected.chunk_by(|a, b| a.gguf_whole == b.gguf_whole) {
            self.split_whole(pieces)?;
        }
        let (mut tensors, mut stacks) = (BTreeMap::new(), BTreeMap::new());
        for it in expected {
            let has = |name: &str| self.tensors.contains_key(name) || tensors.contains_key(name);
            let Some(stack) = Stack::find(it, true, has) else {
                // The converter drops a convolution's dimension of one input.
                let shape = match it.shape[..] {
                    [channels, 1, taps] => &vec![channels, taps],
                    _ => &it.shape,
                };
                tensors.insert(it.name.clone(), self.take(&it.gguf_name, shape)?);
                continue;
            };
            for (name, shape, _) in stack.expected() {
                if let Vacant(place) = tensors.entry(name.clone()) {
                    place.insert(self.take(&name, &shape)?);
                }
            }
            stacks.insert(it.name.clone(), stack);
        }
        if let Some((name, (file, _))) = self.tensors.first_key_value() {
            return Err(Error::Unsupported {
                path: self.files[*file].path().into(),
                feature: format!("a tensor `{name}`"),
                cure: PLAIN,
            });
        }
        Ok((tensors, stacks))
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
