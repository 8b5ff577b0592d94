//! A model as one rank holds it, and its forward pass from top to bottom.

use std::mem::replace;

use super::architecture::{Architecture, Operation};
use super::builder::{Addition, Builder, Emit, Pass};
use super::launch::Operand;
use super::needs::{Linear, Needs, Obstacle, Storage};
use super::parallel::Parallel;
use super::weights::{Matrix, Order, Stored};
use super::{embedding, head};
use crate::model::error::{Error, Result};
use crate::model::kernels::gather::{self, Gather};
use crate::model::kernels::{Sizes, Spec};

/// No model has more heads, so none is split over more ranks.
const MOST_RANKS: usize = 1 << 10;

/// The whole of a model, or with tensor parallelism a part of each of its matrices.
pub(crate) struct Share {
    pub needs: Needs,
    embedding: Linear,
    embedding_scale: f32,
    blocks: Vec<(Box<dyn Emit>, Addition)>,
    /// Of each block's norm, and then of the head's.
    gains: Vec<Operand>,
    head: Linear,
    logit_cap: Option<f32>,
    /// The last block that has state. After its operation, a row matters only if it is sampled.
    last_stateful: usize,
}

impl Share {
    pub fn new(model: &Architecture, storage: &Storage, rank: usize, ranks: usize) -> Result<Self> {
        Self::declare(model, storage, rank, ranks).map_err(|cause| {
            let fits = |ranks: &usize| Self::declare(model, storage, 0, *ranks).is_ok();
            let choices = (1..=MOST_RANKS).filter(fits).collect();
            Error::CannotSplit {
                ranks,
                cause,
                choices,
            }
        })
    }

    /// Every tensor that a checkpoint of `model` must have.
    pub fn tensors(model: &Architecture) -> Result<Vec<Stored>> {
        let needs = Self::new(model, &Storage::default(), 0, 1)?.needs;
        let matrices =
            (needs.matrices.iter()).flat_map(|it| it.joined.stored(Some(it.stored_columns)));
        let vectors = needs.vectors.iter().flat_map(|it| &it.parts);
        let vectors = vectors.flat_map(|(it, _)| it.stored(None));
        let mut tensors = Vec::from_iter(matrices.chain(vectors));
        // Several pieces may be of one tensor.
        tensors.dedup_by(|a, b| a.name == b.name);
        Ok(tensors)
    }

    fn declare(
        model: &Architecture,
        storage: &Storage,
        rank: usize,
        ranks: usize,
    ) -> Result<Self, Obstacle> {
        if ranks == 0 {
            return Err("it needs one at least".into());
        }
        let sizes = Sizes::new(
            storage.weight_type,
            model.hidden_size,
            model.vocab_size,
            model.norm_epsilon,
        );
        let mut needs = Needs::new(sizes, storage.clone(), rank, ranks);
        needs.gain_offset = f32::from(model.gains_lack_one && !storage.is_gguf);
        let embedding = embedding::declare_table(&mut needs, embedding::TABLE, model.tied_head);
        let (mut blocks, mut gains, mut last_stateful) = (Vec::new(), Vec::new(), 0);
        for (index, layer) in model.layers.iter().enumerate() {
            needs.layer = Some(index);
            for block in layer {
                let state = (needs.caches.len(), needs.slot_bytes);
                let mut norms = vec![(needs.gain(block.norm), 1.0)];
                if matches!(block.operation, Operation::Parallel(_)) {
                    norms.extend(Parallel::more_norms(&needs));
                }
                gains.push(needs.norms(norms));
                let operation: Box<dyn Emit> = match &block.operation {
                    Operation::Attention(it) => Box::new(it.declare(&mut needs)?),
                    Operation::DeltaNet(it) => Box::new(it.declare(&mut needs)?),
                    Operation::Mlp(it) => Box::new(it.declare(&mut needs)?),
                    Operation::Experts(it) => Box::new(it.declare(&mut needs, Operand::Null)?),
                    Operation::Parallel(it) => Box::new(it.declare(&mut needs)?),
                };
                let addition = Addition {
                    matrix: operation.output(),
                    post_gain: (block.post_norm).map_or(Operand::Null, |it| needs.norm(it, 1.0)),
                    scale: block.scale,
                    residual_scale: block.residual_scale.map_or(Operand::Null, |name| {
                        let joined = needs.join([(name, 1, 0..1)], Order::Stacked);
                        needs.vector(joined, 1, 0.0, 1.0)
                    }),
                };
                blocks.push((operation, addition));
                if (needs.caches.len(), needs.slot_bytes) != state {
                    last_stateful = blocks.len() - 1;
                }
            }
        }
        needs.layer = None;
        gains.push(needs.norm(head::NORM, model.logit_scale));
        let head = match model.tied_head {
            true => embedding,
            false => embedding::declare_table(&mut needs, head::TABLE, true),
        };
        Ok(Self {
            needs,
            embedding,
            embedding_scale: model.embedding_scale,
            blocks,
            gains,
            head,
            logit_cap: model.logit_cap,
            last_stateful,
        })
    }

    /// Takes the rows through the last operation that has state.
    pub(super) fn emit_body(&self, builder: &mut Builder) {
        // The first block then takes the same kernel as its like in the other layers.
        let parts = builder.parts_after(self.blocks[self.blocks.len() - 1].1);
        embedding::emit(
            builder,
            self.embedding,
            self.embedding_scale,
            self.gains[0],
            parts,
        );
        for index in 0..self.last_stateful {
            self.blocks[index].0.emit(builder);
            self.emit_addition(builder, index);
        }
        self.blocks[self.last_stateful].0.emit(builder);
    }

    /// Takes over the sampled rows of a prefill step, which has `from_rows` rows or more.
    pub(super) fn emit_gather(&self, builder: &mut Builder, from_rows: usize) {
        let (block, _) = &self.blocks[self.last_stateful];
        let buffers = |it: &mut Builder| {
            (
                it.input_type(),
                it.row_list(0),
                it.residual(),
                block.input(it),
            )
        };
        let (to, rows, residual, inner) = buffers(builder);
        let pass = replace(&mut builder.pass, Pass::Prefill { batch: 0 });
        let count = replace(&mut builder.rows, from_rows);
        let (from, from_rows, from_residual, from_inner) = buffers(builder);
        (builder.pass, builder.rows) = (pass, count);

        let sampled = Operand::SampledRows;
        let args = gather::Named {
            sampled,
            from_rows,
            from_residual,
            from_inner,
            rows,
            residual,
            inner,
        };
        let inner_pitch = block.output().shape[1];
        builder.launch(
            Spec::Gather(Gather {
                from,
                to,
                inner_pitch,
            }),
            [count, 1, 1],
            args,
        );
    }

    /// Takes the rows from the end of the body to their logits.
    pub(super) fn emit_tail(&self, builder: &mut Builder) {
        self.emit_addition(builder, self.last_stateful);
        for index in self.last_stateful + 1..self.blocks.len() {
            self.blocks[index].0.emit(builder);
            self.emit_addition(builder, index);
        }
        head::emit_logits(builder, self.head, self.logit_cap);
    }

    fn emit_addition(&self, builder: &mut Builder, index: usize) {
        let (block, addition) = &self.blocks[index];
        let input = block.input(builder);
        builder.add(*addition, input, index + 1, self.gains[index + 1]);
    }

    /// Whether a matrix is the embedding table or the head.
    pub fn is_table(&self, matrix: usize) -> bool {
        [self.embedding.weights, self.head.weights].contains(&Operand::Matrix(matrix))
    }

    /// With experts, that of one.
    pub fn bytes_of(&self, matrix: &Matrix) -> usize {
        self.needs.sizes.matrix_bytes(matrix.packing, matrix.shape)
    }

    /// The size of the matrices.
    pub fn bytes(&self) -> usize {
        self.needs
            .matrices
            .iter()
            .map(|it| self.bytes_of(it) * it.joined.experts())
            .sum()
    }

    /// The size of those that a step reads in full, and of one expert of each layer. An untied
    /// embedding table, which is first, is neither.
    pub fn step_bytes(&self) -> [usize; 2] {
        let is_untied = self.embedding.weights != self.head.weights;
        let mut bytes = [0; 2];
        for matrix in self.needs.matrices.iter().skip(is_untied.into()) {
            bytes[usize::from(matrix.joined.has_experts())] += self.bytes_of(matrix);
        }
        bytes
    }

    /// About the most scratch that a row of a large step takes.
    pub fn row_bytes(&self) -> usize {
        let inner = (self.needs.matrices.iter().enumerate()).filter(|it| !self.is_table(it.0));
        let widest = inner.map(|(_, it)| it.shape[0]).max().unwrap_or(0);
        let choices = self
            .blocks
            .iter()
            .map(|(_, it)| it.matrix.choices())
            .fold(1, usize::max);
        (1 + choices) * (self.needs.sizes.hidden_pitch + widest) * size_of::<f32>()
    }
}
