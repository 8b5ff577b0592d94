//! A model as one rank holds it, and its forward pass from top to bottom.

use std::mem::replace;

use super::architecture::Architecture;
use super::builder::{Builder, Pass};
use super::draft_head::DraftHead;
use super::embedding::{Embedding, Reading};
use super::launch::Operand;
use super::needs::{Group, Linear, Needs, Obstacle, Storage};
use super::stack::Stack;
use super::weights::{Matrix, Stored};
use super::{embedding, head};
use crate::model::error::{Error, Result};
use crate::model::kernels::gather::{self, Gather};
use crate::model::kernels::{Picking, Sizes, Spec};

/// No model has more heads, so none is split over more ranks.
const MOST_RANKS: usize = 1 << 10;

/// The whole of a model, or with tensor parallelism a part of each of its matrices.
pub(crate) struct Share {
    pub needs: Needs,
    embedding: Embedding,
    stack: Stack,
    head: Linear,
    logit_cap: Option<f32>,
    draft_head: Option<DraftHead>,
    /// How many of the matrices are not the draft head's.
    own_matrices: usize,
}

impl Share {
    pub fn new(model: &Architecture, storage: &Storage, rank: usize, ranks: usize) -> Result<Self> {
        Self::declare(model, storage, rank, ranks, &[]).map_err(|cause| {
            let fits = |ranks: &usize| Self::declare(model, storage, 0, *ranks, &[]).is_ok();
            let choices = (1..=MOST_RANKS).filter(fits).collect();
            Error::CannotSplit {
                ranks,
                cause,
                choices,
            }
        })
    }

    /// A model that drafts for this one. Its keys and values lie in the same pages, so its groups'
    /// sizes are those of both models.
    pub fn of_draft(&self, mut model: Architecture, storage: &Storage) -> Self {
        let groups = &self.needs.groups;
        let windows: Option<Vec<usize>> = groups.iter().map(|it| it.window).collect();
        if let Some(widest) = windows.into_iter().flatten().max() {
            model.narrow_windows(widest);
        }
        model.draft_head = None;
        Self::declare(&model, storage, 0, 1, groups).expect("one rank holds any model")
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
        target_groups: &[Group],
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
        (needs.is_draft, needs.groups) = (!target_groups.is_empty(), target_groups.into());
        needs.gain_offset = f32::from(model.gains_lack_one && !storage.is_gguf);
        let embedding = embedding::declare_table(&mut needs, embedding::TABLE, model.tied_head);
        let stack = Stack::declare(&mut needs, 0, &model.layers, |it| {
            it.norm(head::NORM, model.logit_scale)
        })?;
        let head = match model.tied_head {
            true => embedding,
            false => embedding::declare_table(&mut needs, head::TABLE, true),
        };
        let own_matrices = needs.matrices.len();
        let draft_head = (model.draft_head.as_ref())
            .map(|blocks| DraftHead::declare(&mut needs, model.layers.len(), blocks))
            .transpose()?;
        Ok(Self {
            needs,
            embedding: Embedding {
                table: embedding,
                scale: model.embedding_scale,
            },
            own_matrices,
            stack,
            head,
            logit_cap: model.logit_cap,
            draft_head,
        })
    }

    /// Takes the rows through the last operation that has state.
    pub(super) fn emit_body(&self, builder: &mut Builder) {
        self.emit_start(builder, Reading::Step);
        self.stack.hinge().emit(builder);
    }

    fn emit_start(&self, builder: &mut Builder, reading: Reading) {
        // The first block then takes the same kernel as its like in the other layers.
        let parts = builder.parts_after(self.stack.blocks[self.stack.blocks.len() - 1].1);
        (self.embedding).emit(builder, reading, self.stack.gains[0], parts);
        self.stack.emit_before_hinge(builder);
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

    /// Keeps of each recurrent state the rows that a round has accepted.
    pub(super) fn emit_commit(&self, builder: &mut Builder) {
        (self.stack.blocks.iter()).for_each(|(block, _)| block.emit_commit(builder));
    }

    /// Whether it makes drafts: as a draft model, or by its draft head.
    pub fn drafts(&self) -> bool {
        self.needs.is_draft || self.draft_head.is_some()
    }

    /// Makes the next draft of each of up to `batch` sequences.
    pub(super) fn emit_draft(&self, builder: &mut Builder, batch: usize) {
        let stack = self.emit_drafter_start(builder, Reading::Draft, batch);
        stack.hinge().emit(builder);
        stack.emit_after_hinge(builder);
        head::emit_logits(builder, self.head, self.logit_cap);
        head::emit_choice(builder, Picking::Draft, false);
    }

    /// Adds the rows of the step that has just ended to the drafter's keys and values.
    pub(super) fn emit_follow(&self, builder: &mut Builder, batch: usize) {
        if self.draft_head.is_some() && builder.pass.is_prefill() {
            // The step finished only its sampled rows, and the head reads the hidden state of all.
            self.stack.emit_after_hinge(builder);
        }
        let stack = self.emit_drafter_start(builder, Reading::Again, batch);
        stack.hinge().emit_state(builder);
    }

    /// Takes rows up to the hinge of the stack that drafts, and returns that.
    fn emit_drafter_start(&self, builder: &mut Builder, reading: Reading, batch: usize) -> &Stack {
        let Some(head) = &self.draft_head else {
            self.emit_start(builder, reading);
            return &self.stack;
        };
        let model_gain = self.stack.last_gain();
        head.emit_start(builder, reading, self.embedding, model_gain, batch);
        &head.stack
    }

    /// About what a draft reads: the matrices of a draft model, or of a draft head and the logits.
    pub fn draft_bytes(&self) -> usize {
        if self.needs.is_draft {
            return self.step_bytes()[0];
        }
        let own = self.needs.matrices[self.own_matrices..].iter();
        let logits = (self.needs.sizes).matrix_bytes(self.head.packing, self.head.shape);
        own.map(|it| self.bytes_of(it)).sum::<usize>() + logits
    }

    /// How many experts a row chooses in a layer, and of how many.
    pub fn routing(&self) -> Option<(usize, usize)> {
        let routings = self
            .stack
            .blocks
            .iter()
            .filter_map(|it| it.1.matrix.routing);
        routings
            .map(|it| (it.router.chosen, it.router.experts))
            .next()
    }

    /// Whether a matrix is the embedding table or the head.
    pub fn is_table(&self, matrix: usize) -> bool {
        [self.embedding.table.weights, self.head.weights].contains(&Operand::Matrix(matrix))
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
    /// embedding table, which is first, is neither, and nor is a draft head.
    pub fn step_bytes(&self) -> [usize; 2] {
        let is_untied = self.embedding.table.weights != self.head.weights;
        let mut bytes = [0; 2];
        for matrix in self.needs.matrices[..self.own_matrices]
            .iter()
            .skip(is_untied.into())
        {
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
