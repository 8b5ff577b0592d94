//! A model as one rank holds it, and its forward pass from top to bottom.

use std::mem::replace;

use super::architecture::Architecture;
use super::builder::{Builder, Pass};
use super::draft_head::DraftHead;
use super::launch::Operand;
use super::needs::{Linear, Needs, Obstacle, Storage};
use super::stack::Stack;
use super::weights::{Matrix, Stored};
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
    stack: Stack,
    head: Linear,
    logit_cap: Option<f32>,
    draft_head: Option<DraftHead>,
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
        let stack = Stack::declare(&mut needs, 0, &model.layers, |it| {
            it.norm(head::NORM, model.logit_scale)
        })?;
        let head = match model.tied_head {
            true => embedding,
            false => embedding::declare_table(&mut needs, head::TABLE, true),
        };
        let draft_head = (model.draft_head.as_ref())
            .map(|blocks| DraftHead::declare(&mut needs, model.layers.len(), blocks))
            .transpose()?;
        Ok(Self {
            needs,
            embedding,
            embedding_scale: model.embedding_scale,
            stack,
            head,
            logit_cap: model.logit_cap,
            draft_head,
        })
    }

    /// Takes the rows through the last operation that has state.
    pub(super) fn emit_body(&self, builder: &mut Builder) {
        // The first block then takes the same kernel as its like in the other layers.
        let parts = builder.parts_after(self.stack.blocks[self.stack.blocks.len() - 1].1);
        embedding::emit(
            builder,
            self.embedding,
            self.embedding_scale,
            self.stack.gains[0],
            parts,
        );
        self.stack.emit_before_hinge(builder);
        self.stack.hinge().emit(builder);
    }

    /// Takes over the sampled rows of a prefill step, which has `from_rows` rows or more.
    pub(super) fn emit_gather(&self, builder: &mut Builder, from_rows: usize) {
        let block = self.stack.hinge();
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
        self.stack.emit_after_hinge(builder);
        head::emit_logits(builder, self.head, self.logit_cap);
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
            .stack
            .blocks
            .iter()
            .map(|(_, it)| it.matrix.choices())
            .fold(1, usize::max);
        (1 + choices) * (self.needs.sizes.hidden_pitch + widest) * size_of::<f32>()
    }
}
