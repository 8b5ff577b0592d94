//! Opens a GGUF model as a checkpoint, with its tensors under their Hugging Face names.

use std::collections::BTreeMap;
use std::path::Path;

use super::Checkpoint;
use super::layout::{self, EMBEDDING, HEAD};
use super::weights_file::{Entry, Opener, WeightsFile};
use crate::model::config::{Architecture, Config, TensorFacts};
use crate::model::error::{Error, Result};
use crate::model::{files, gguf};

/// What each rotary frequency is divided by. The converter writes Llama 3's scaling this way.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// The tensors that have not been taken yet, by their names in the files.
struct Stored<'a> {
    files: &'a [WeightsFile],
    tensors: BTreeMap<&'a str, (usize, &'a Entry)>,
}

pub(super) fn open(path: &Path, opener: Opener) -> Result<Checkpoint> {
    let (files, metadata) = gguf::open(path, opener)?;
    let architecture = Architecture::of(&metadata)?;
    let mut stored = Stored::of(&files)?;
    let mut config = architecture.config(&stored.facts()?)?;
    stored.take_rope_divisors(&mut config)?;

    let mut tensors = BTreeMap::new();
    for (name, shape) in layout::shapes(&config) {
        let (file, entry) = stored.take(&gguf_name(&name), &shape)?;
        tensors.insert(name, (file, entry.clone()));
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
        let mut tensors = BTreeMap::new();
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
                if tensors.insert(name.as_str(), (index, entry)).is_some() {
                    let problem = format!("holds a second `{name}`");
                    return Err(files::damaged(file.path(), problem));
                }
            }
        }
        Ok(Self { files, tensors })
    }

    fn facts(&self) -> Result<TensorFacts> {
        let has = |name| self.tensors.contains_key(gguf_name(name).as_str());
        let (_, embedding) = self.find(&gguf_name(EMBEDDING))?;
        Ok(TensorFacts {
            vocab_size: embedding.shape.first().copied().unwrap_or(0),
            tied_head: !has(HEAD),
            qkv_bias: has("model.layers.0.self_attn.q_proj.bias"),
            out_bias: has("model.layers.0.self_attn.o_proj.bias"),
        })
    }

    fn take_rope_divisors(&mut self, config: &mut Config) -> Result<()> {
        if !self.tensors.contains_key(ROPE_DIVISORS) {
            return Ok(());
        }
        let (file, entry) = self.take(ROPE_DIVISORS, &[config.head_size / 2])?;
        let file = &self.files[file];
        let divisors = file.tensor(ROPE_DIVISORS, entry)?.to_f32();
        if !divisors.iter().all(|it| it.is_normal() && *it > 0.0) {
            let problem = format!("has something other than positive numbers in `{ROPE_DIVISORS}`");
            return Err(files::damaged(file.path(), problem));
        }
        config.divide_rope_frequencies(divisors);
        Ok(())
    }

    fn find(&self, name: &str) -> Result<(usize, &'a Entry)> {
        let lacking = || files::damaged(self.files[0].path(), format!("has no tensor `{name}`"));
        self.tensors.get(name).copied().ok_or_else(lacking)
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<(usize, &'a Entry)> {
        let (file, entry) = self.find(name)?;
        if entry.shape != shape {
            let found = &entry.shape;
            let problem =
                format!("has `{name}` in shape {found:?}, but its metadata calls for {shape:?}");
            return Err(files::damaged(self.files[file].path(), problem));
        }
        self.tensors.remove(name);
        Ok((file, entry))
    }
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
