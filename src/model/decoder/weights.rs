//! The weights on the device, in the order that the kernels read them.
//!
//! Query, key and value are one matrix, with each rotary pair in adjacent rows, and gate and up are
//! interleaved. They stream from the mapped files through a small buffer.
#![allow(unsafe_code)]

use std::cell::Cell;

use super::Source;
use crate::model::checkpoint::Format;
use crate::model::kernels::{Kernels, Planned, Sizes, Spec, random};
use crate::model::{Checkpoint, Config, Progress, Result};
use crate::{Buffer, Stream};

const UPLOAD_BYTES: usize = 1 << 20;
/// How much larger than the others the random head is, so that its logits are spread like real ones.
const RANDOM_HEAD_GAIN: f32 = 2.0;

#[derive(Clone)]
pub(super) struct Matrix {
    pub values: Buffer<u8>,
    pub bias: Option<Buffer<f32>>,
}

pub(super) struct Layer {
    pub qkv: Matrix,
    pub head_gains: Option<Buffer<f32>>,
    pub out: Matrix,
    pub mlp_gain: Buffer<f32>,
    pub gate_up: Matrix,
    pub down: Matrix,
    /// Of the norm that comes after this layer.
    pub next_gain: Buffer<f32>,
}

pub(super) struct Weights {
    pub embedding: Matrix,
    pub first_gain: Buffer<f32>,
    pub frequencies: Buffer<f32>,
    pub layers: Vec<Layer>,
    pub head: Matrix,
}

/// How a matrix or a vector is put together from the rows of stored tensors.
struct Recipe<'a> {
    /// Without `.weight` or `.bias`.
    tensors: Vec<String>,
    rows: usize,
    /// For a row, the position of its tensor and its row there.
    origin: &'a dyn Fn(usize) -> (usize, usize),
}

impl Recipe<'_> {
    fn whole(tensor: String, rows: usize) -> Self {
        Self {
            tensors: vec![tensor],
            rows,
            origin: &|row| (0, row),
        }
    }
}

impl Weights {
    /// The size of the matrices that a step reads in full.
    pub fn step_bytes(config: &Config, sizes: Sizes) -> usize {
        let layer = sizes.joined_pitch + sizes.attended_pitch + 3 * sizes.mlp_pitch;
        (config.layers * layer + sizes.vocab_pitch) * sizes.hidden_pitch * sizes.weight_type.bytes()
    }

    /// The size of all the matrices.
    pub fn bytes(config: &Config, sizes: Sizes) -> usize {
        let table = sizes.vocab_pitch * sizes.hidden_pitch * sizes.weight_type.bytes();
        Self::step_bytes(config, sizes) + if config.tied_head { 0 } else { table }
    }

    pub fn load(
        stream: &Stream,
        source: Source<'_>,
        sizes: Sizes,
        progress: &dyn Fn(Progress),
    ) -> Result<Self> {
        let config = source.config();
        let loader = Loader {
            stream,
            config,
            sizes,
            supply: match source {
                Source::Checkpoint(checkpoint) => Supply::Stored(checkpoint),
                Source::Random(_) => {
                    let (kernels, fill) =
                        Kernels::single(stream.device(), sizes, Spec::Randomise, [4096, 1, 1])?;
                    Supply::Random(kernels, fill)
                }
            },
            storage: stream
                .zeros_unpooled(Self::bytes(config, sizes))?
                .labelled("weights"),
            used_bytes: Cell::new(0),
            progress,
        };
        let table = |name: &str| {
            let recipe = Recipe::whole(name.into(), sizes.vocab);
            loader.matrix(
                &recipe,
                sizes.hidden,
                [sizes.vocab_pitch, sizes.hidden_pitch],
                false,
            )
        };
        let embedding = table("model.embed_tokens")?;
        Ok(Self {
            first_gain: loader.gain_before(0)?,
            frequencies: stream.buffer_from(&config.rope_frequencies())?,
            layers: (0..config.layers)
                .map(|layer| loader.layer(layer))
                .collect::<Result<_>>()?,
            head: if config.tied_head {
                embedding.clone()
            } else {
                table("lm_head")?
            },
            embedding,
        })
    }
}

enum Supply<'a> {
    Stored(&'a Checkpoint),
    Random(Kernels, Planned),
}

struct Loader<'a> {
    stream: &'a Stream,
    config: &'a Config,
    sizes: Sizes,
    supply: Supply<'a>,
    storage: Buffer<u8>,
    used_bytes: Cell<usize>,
    progress: &'a dyn Fn(Progress),
}

impl Loader<'_> {
    fn layer(&self, index: usize) -> Result<Layer> {
        let (config, sizes) = (self.config, self.sizes);
        let Sizes {
            hidden,
            hidden_pitch,
            head_size,
            ..
        } = sizes;
        let (queries, keys, mlp) = (
            sizes.heads * head_size,
            sizes.kv_heads * head_size,
            config.intermediate_size,
        );
        let name = |part: &str| format!("model.layers.{index}.{part}");
        // A checkpoint pairs element i of a head with element i + head_size / 2.
        let paired =
            |row: usize| row - row % head_size + row % head_size / 2 + row % 2 * (head_size / 2);

        let qkv = Recipe {
            tensors: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
                .map(name)
                .into(),
            rows: queries + 2 * keys,
            origin: &|row| match row.checked_sub(queries) {
                None => (0, paired(row)),
                Some(row) if row < keys => (1, paired(row)),
                Some(row) => (2, row - keys),
            },
        };
        let head_gains = Recipe {
            tensors: ["self_attn.q_norm", "self_attn.k_norm"].map(name).into(),
            rows: 2 * head_size,
            origin: &|row| (row / head_size, paired(row % head_size)),
        };
        let gate_up = Recipe {
            tensors: ["mlp.gate_proj", "mlp.up_proj"].map(name).into(),
            rows: 2 * mlp,
            origin: &|row| (row % 2, row / 2),
        };
        let whole = |part| Recipe::whole(name(part), hidden);
        let head_gains = config
            .qk_norm
            .then(|| self.vector(&head_gains, "weight", 2 * head_size));
        Ok(Layer {
            qkv: self.matrix(
                &qkv,
                hidden,
                [sizes.joined_pitch, hidden_pitch],
                config.qkv_bias,
            )?,
            head_gains: head_gains.transpose()?,
            out: self.matrix(
                &whole("self_attn.o_proj"),
                queries,
                [hidden_pitch, sizes.attended_pitch],
                config.out_bias,
            )?,
            mlp_gain: self.vector(&whole("post_attention_layernorm"), "weight", hidden_pitch)?,
            gate_up: self.matrix(&gate_up, hidden, [2 * sizes.mlp_pitch, hidden_pitch], false)?,
            down: self.matrix(
                &whole("mlp.down_proj"),
                mlp,
                [hidden_pitch, sizes.mlp_pitch],
                false,
            )?,
            next_gain: self.gain_before(index + 1)?,
        })
    }

    /// The gain of the norm that opens a layer, or, past the last, the head.
    fn gain_before(&self, layer: usize) -> Result<Buffer<f32>> {
        let name = match layer < self.config.layers {
            true => format!("model.layers.{layer}.input_layernorm"),
            false => "model.norm".into(),
        };
        self.vector(
            &Recipe::whole(name, self.sizes.hidden),
            "weight",
            self.sizes.hidden_pitch,
        )
    }

    /// A gain or a bias, as f32. In a random model it is all ones.
    fn vector(&self, recipe: &Recipe<'_>, suffix: &str, pitch: usize) -> Result<Buffer<f32>> {
        let mut values = vec![1.0; recipe.rows];
        if let Supply::Stored(checkpoint) = self.supply {
            let read = |name| Ok(checkpoint.tensor(&format!("{name}.{suffix}"))?.to_f32());
            let tensors: Vec<_> = recipe.tensors.iter().map(read).collect::<Result<_>>()?;
            let origins = (0..recipe.rows).map(recipe.origin);
            values = origins.map(|(tensor, row)| tensors[tensor][row]).collect();
        }
        values.resize(pitch, 0.0);
        Ok(self
            .stream
            .buffer_from(&values)?
            .labelled(&recipe.tensors[0]))
    }

    /// The next matrix of the storage, padded to `[outputs, pitch]`.
    fn matrix(
        &self,
        recipe: &Recipe<'_>,
        columns: usize,
        [outputs, pitch]: [usize; 2],
        bias: bool,
    ) -> Result<Matrix> {
        let start = self.used_bytes.get();
        let end = start + outputs * pitch * self.sizes.weight_type.bytes();
        let values = self.storage.view(start..end)?;
        match &self.supply {
            Supply::Stored(checkpoint) => {
                self.upload(checkpoint, recipe, columns, pitch, &values)?
            }
            Supply::Random(kernels, fill) => {
                let gain = if outputs == self.sizes.vocab_pitch {
                    RANDOM_HEAD_GAIN
                } else {
                    1.0
                };
                let bound = gain * (3.0 / columns as f32).sqrt();
                let args = random::Args {
                    weights: &values,
                    rows: &recipe.rows,
                    columns: &columns,
                    pitch: &pitch,
                    seed: &start,
                    bound: &bound,
                };
                // SAFETY: the view has `outputs` rows of `pitch` weights, which cover what is filled.
                unsafe { kernels.launch(self.stream, *fill, args) }?;
            }
        }
        self.used_bytes.set(end);
        (self.progress)(Progress::of_bytes(end as u64, self.storage.len() as u64));
        let bias = bias
            .then(|| self.vector(recipe, "bias", outputs))
            .transpose()?;
        Ok(Matrix { values, bias })
    }

    fn upload(
        &self,
        checkpoint: &Checkpoint,
        recipe: &Recipe<'_>,
        columns: usize,
        pitch: usize,
        to: &Buffer<u8>,
    ) -> Result<()> {
        let read = |name| checkpoint.tensor(&format!("{name}.weight"));
        let tensors: Vec<_> = recipe.tensors.iter().map(read).collect::<Result<_>>()?;
        let row_bytes = pitch * self.sizes.weight_type.bytes();
        let (batch_rows, mut batch) = (UPLOAD_BYTES.div_ceil(row_bytes), Vec::new());
        for first in (0..recipe.rows).step_by(batch_rows) {
            batch.clear();
            for row in first..recipe.rows.min(first + batch_rows) {
                let (tensor, row) = (recipe.origin)(row);
                let (stored, end) = (tensors[tensor].row(row, columns), batch.len() + row_bytes);
                if stored.format == Format::Plain(self.sizes.weight_type) {
                    batch.extend_from_slice(stored.bytes);
                } else {
                    batch.extend_from_slice(bytemuck::cast_slice(&stored.to_f32()));
                }
                batch.resize(end, 0);
            }
            let start = first * row_bytes;
            self.stream
                .write(&to.view(start..start + batch.len())?, &batch)?;
        }
        tensors.iter().for_each(|tensor| checkpoint.release(tensor));
        Ok(())
    }
}
