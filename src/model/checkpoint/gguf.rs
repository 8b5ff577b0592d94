//! Opens a GGUF model as a checkpoint, with its tensors under their Hugging Face names.

use std::collections::BTreeMap;
use std::path::Path;

use super::layout::{self, EMBEDDING, HEAD};
use super::weights_file::{Entry, Opener, WeightsFile};
use super::{Checkpoint, Format};
use crate::model::config::{Architecture, Config, TensorFacts};
use crate::model::error::{Error, Result};
use crate::model::{files, gguf};

/// What each rotary frequency is divided by. The converter writes Llama 3's scaling this way.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// The tensors that have not been taken yet, by their names in the files.
struct Stored<'a> {
    files: &'a [WeightsFile],
    tensors: BTreeMap<String, (usize, Entry)>,
}

pub(super) fn open(path: &Path, opener: Opener) -> Result<Checkpoint> {
    let (files, metadata) = gguf::open(path, opener)?;
    let architecture = Architecture::of(&metadata)?;
    let mut stored = Stored::of(&files)?;
    let mut config = architecture.config(&stored.facts()?)?;
    stored.take_rope_divisors(&mut config)?;
    stored.split_fused_qkv(&config)?;

    let mut tensors = BTreeMap::new();
    for (name, shape) in layout::shapes(&config) {
        let taken = stored.take(&gguf_name(&name), &shape)?;
        tensors.insert(name, taken);
    }
    if let Some((name, (file, _))) = stored.tensors.first_key_value() {
        return Err(Error::Unsupported {
            path: files[*file].path().into(),
            feature: format!("a tensor `{name}`"),
            cure: "use a model without it",
        });
    }
    Ok(Checkpoint {
        path: path.into(),
        config,
        pairs_are_adjacent: architecture.pairs_are_adjacent(),
        gguf: Some(metadata),
        files,
        tensors,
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
                               Q5_1, Q4_K, Q5_K and Q6_K, such as Q4_K_M",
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

    fn facts(&self) -> Result<TensorFacts> {
        let has = |name| self.tensors.contains_key(&gguf_name(name));
        let (_, embedding) = self.find(&gguf_name(EMBEDDING))?;
        Ok(TensorFacts {
            vocab_size: trimmed(&embedding.shape).first().copied().unwrap_or(0),
            tied_head: !has(HEAD),
            qkv_bias: has("model.layers.0.self_attn.q_proj.bias")
                || self.tensors.contains_key("blk.0.attn_qkv.bias"),
            out_bias: has("model.layers.0.self_attn.o_proj.bias"),
        })
    }

    fn take_rope_divisors(&mut self, config: &mut Config) -> Result<()> {
        if !self.tensors.contains_key(ROPE_DIVISORS) {
            return Ok(());
        }
        let (file, entry) = self.take(ROPE_DIVISORS, &[config.head_size / 2])?;
        let file = &self.files[file];
        let divisors = file.tensor(ROPE_DIVISORS, &entry)?.to_f32();
        if !divisors.iter().all(|it| it.is_normal() && *it > 0.0) {
            let problem = format!("has something other than positive numbers in `{ROPE_DIVISORS}`");
            return Err(files::damaged(file.path(), problem));
        }
        config.divide_rope_frequencies(divisors);
        Ok(())
    }

    /// The converter's `--fuse-qkv` stores a layer's query, key and value rows as one tensor.
    fn split_fused_qkv(&mut self, config: &Config) -> Result<()> {
        let queries = config.heads * config.head_size;
        let keys = config.kv_heads * config.head_size;
        let all_rows = queries + 2 * keys;
        for layer in 0..config.layers {
            for (part, row_shape) in [("weight", &[config.hidden_size][..]), ("bias", &[])] {
                let name = |of| format!("blk.{layer}.attn_{of}.{part}");
                let shape = |rows| [&[rows], row_shape].concat();
                if !self.tensors.contains_key(&name("qkv")) {
                    continue;
                }
                let (file, fused) = self.take(&name("qkv"), &shape(all_rows))?;
                // A cut inside a quantised block would mix up the three.
                if part == "bias" && !matches!(fused.format, Ok(Format::Plain(_))) {
                    let problem = format!("has quantised the bias `{}`", name("qkv"));
                    return Err(files::damaged(self.files[file].path(), problem));
                }
                let mut start = fused.range.start;
                for (of, rows) in [("q", queries), ("k", keys), ("v", keys)] {
                    let end = start + fused.range.len() / all_rows * rows;
                    let entry = Entry {
                        format: fused.format.clone(),
                        shape: shape(rows),
                        range: start..end,
                    };
                    self.add(name(of), file, entry)?;
                    start = end;
                }
            }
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

/// GGUF's name for one of [`layout::shapes`].
fn gguf_name(name: &str) -> String {
    let words = name.split('.').filter_map(|word| {
        Some(match word {
            "model" | "self_attn" | "mlp" => return None,
            "embed_tokens" => "token_embd",
            "norm" => "output_norm",
            "lm_head" => "output",
            "layers" => "blk",
            "input_layernorm" => "attn_norm",
            "q_proj" => "attn_q",
            "k_proj" => "attn_k",
            "v_proj" => "attn_v",
            "o_proj" => "attn_output",
            "q_norm" => "attn_q_norm",
            "k_norm" => "attn_k_norm",
            "post_attention_layernorm" => "ffn_norm",
            "gate_proj" => "ffn_gate",
            "up_proj" => "ffn_up",
            "down_proj" => "ffn_down",
            same => same,
        })
    });
    Vec::from_iter(words).join(".")
}
