//! One step of the model, top to bottom. The same function is launched eagerly and captured.
#![allow(unsafe_code)]

use super::plan::{BATCH_LADDER, Kind, MAX_ROWS, StepKey, StepPlan};
use super::weights::{Layer, Matrix, Weights};
use super::workspace::Workspace;
use crate::model::Config;
use crate::model::kernels::{
    Choice, Kernels, Loaded, Product, RowRequest, Sequence, Sizes, Spec, pick_blocks,
};
use crate::{Arg, Buffer, Engine, Ladder, ParamArray, Result, Stream};

/// What lasts from one step to the next, whatever its shape.
///
/// The kernels are safe to launch as long as every request names a slot below `slots`, and every
/// token and position, in a request or in its sequence, is below the vocabulary and `capacity`.
pub(super) struct StepBuffers {
    pub slots: usize,
    pub capacity: u32,
    pub requests: ParamArray<RowRequest>,
    pub sequences: Buffer<Sequence>,
    /// By row.
    pub choices: Buffer<Choice>,
    /// By layer.
    caches: Vec<Buffer<u16>>,
    logits: Buffer<f32>,
    cutoffs: Buffer<[u32; 2]>,
    leaders: Buffer<[f32; 4]>,
}

impl StepBuffers {
    pub fn new(
        engine: &Engine<StepKey>,
        config: &Config,
        sizes: Sizes,
        slots: usize,
        capacity: usize,
    ) -> Result<Self> {
        let stream = engine.stream();
        let rows = Ladder::list(BATCH_LADDER).round_up(slots as u32)? as usize;
        let per_layer = slots * capacity * sizes.cached_per_token();
        let caches = stream
            .zeros_unpooled(config.layers * per_layer)?
            .labelled("KV cache");
        let cache = |layer: usize| caches.view(layer * per_layer..(layer + 1) * per_layer);
        Ok(Self {
            slots,
            capacity: capacity as u32,
            requests: engine.param_array(MAX_ROWS, RowRequest::PAD)?,
            sequences: stream.zeros(slots)?.labelled("sequences"),
            choices: stream.zeros(rows)?.labelled("choices"),
            caches: (0..config.layers).map(cache).collect::<Result<_>>()?,
            logits: stream.zeros(rows * sizes.vocab_pitch)?.labelled("logits"),
            cutoffs: stream.zeros(rows)?.labelled("cutoffs"),
            leaders: stream.zeros(rows * pick_blocks(sizes))?.labelled("leaders"),
        })
    }
}

/// A product's kernel and its grid.
struct Multiplier(Loaded, usize);

/// The kernels that turn the last layer's output into tokens.
struct Chooser {
    head: Multiplier,
    cutoff: Option<Loaded>,
    pick: Loaded,
}

/// A plan with its kernels loaded.
pub(super) struct Step {
    plan: StepPlan,
    work: Workspace,
    splits: usize,
    embed: Loaded,
    qkv: Multiplier,
    head_norm: Option<Loaded>,
    attention: Loaded,
    out: Multiplier,
    gate_up: Multiplier,
    down: Multiplier,
    chooser: Option<Chooser>,
}

impl Step {
    pub fn new(
        stream: &Stream,
        kernels: &mut Kernels,
        plan: StepPlan,
        kind: Kind,
        work: Workspace,
    ) -> Result<Self> {
        let multiplier = |kernels: &mut Kernels, product: Product| -> Result<_> {
            Ok(Multiplier(
                kernels.get(Spec::Product(product))?,
                product.blocks(),
            ))
        };
        let chooser = match kind {
            Kind::Prompt => None,
            Kind::Decode { cutoff } => Some(Chooser {
                head: multiplier(kernels, plan.head)?,
                cutoff: cutoff.then(|| kernels.get(Spec::Cutoff)).transpose()?,
                pick: kernels.get(Spec::Pick)?,
            }),
        };
        let multiprocessors = stream.device().info().multiprocessors as usize;
        Ok(Self {
            plan,
            work,
            splits: (plan.attention).splits(plan.sizes, plan.rows, plan.context, multiprocessors),
            embed: kernels.get(Spec::Embed(plan.embed))?,
            qkv: multiplier(kernels, plan.qkv)?,
            head_norm: plan
                .head_norm
                .then(|| kernels.get(Spec::HeadNorm))
                .transpose()?,
            attention: kernels.get(Spec::Attention(plan.attention))?,
            out: multiplier(kernels, plan.out)?,
            gate_up: multiplier(kernels, plan.gate_up)?,
            down: multiplier(kernels, plan.down)?,
            chooser,
        })
    }

    pub fn launch(&self, stream: &Stream, weights: &Weights, state: &StepBuffers) -> Result<()> {
        let work = &self.work;
        let args: [&dyn Arg; _] = [
            &state.requests,
            &state.sequences,
            &weights.embedding.values,
            &weights.first_gain,
            &weights.frequencies,
            &work.rows,
            &work.turns,
            &work.residual,
            &work.normed,
            &work.layer_squares,
        ];
        // SAFETY: the buffers were sized for this plan, and `StepBuffers` gives the rule for the requests.
        unsafe { self.embed.launch(stream, [self.plan.rows, 1, 1], &args) }?;
        for (layer, cache) in weights.layers.iter().zip(&state.caches) {
            self.attend(stream, layer, cache, state.capacity)?;
            let to: [&dyn Arg; _] = [
                &layer.mlp_gain,
                &work.residual,
                &work.normed,
                &work.mlp_squares,
            ];
            self.multiply(stream, &self.out, &layer.out, (&work.attended, None), &to)?;
            let from = (&work.normed, Some(&work.mlp_squares));
            self.multiply(stream, &self.gate_up, &layer.gate_up, from, &[&work.gated])?;
            let to: [&dyn Arg; _] = [
                &layer.next_gain,
                &work.residual,
                &work.normed,
                &work.layer_squares,
            ];
            self.multiply(stream, &self.down, &layer.down, (&work.gated, None), &to)?;
        }
        (self.chooser.as_ref()).map_or(Ok(()), |chooser| {
            self.choose(stream, chooser, weights, state)
        })
    }

    fn attend(
        &self,
        stream: &Stream,
        layer: &Layer,
        cache: &Buffer<u16>,
        capacity: u32,
    ) -> Result<()> {
        let (work, StepPlan { sizes, rows, .. }) = (&self.work, self.plan);
        let from = (&work.normed, Some(&work.layer_squares));
        if let Some((head_norm, gains)) = self.head_norm.as_ref().zip(layer.head_gains.as_ref()) {
            self.multiply(stream, &self.qkv, &layer.qkv, from, &[&work.joined])?;
            let args: [&dyn Arg; _] = [
                &work.rows,
                &work.joined,
                gains,
                &work.turns,
                &work.queries,
                cache,
                &capacity,
            ];
            // SAFETY: the buffers were sized for this plan, and `embed` made the rows.
            unsafe { head_norm.launch(stream, [sizes.joined_heads(), rows, 1], &args) }?;
        } else {
            self.multiply(
                stream,
                &self.qkv,
                &layer.qkv,
                from,
                &[&work.turns, &work.queries, cache, &capacity],
            )?;
        }
        let grid = [sizes.heads / self.plan.attention.heads, self.splits, rows];
        let args: [&dyn Arg; _] = [
            &work.rows,
            &work.queries,
            cache,
            &capacity,
            &work.attended,
            &work.partials,
            &work.tickets,
        ];
        // SAFETY: the buffers were sized for this plan and the most splits, and `embed` made the rows.
        unsafe { self.attention.launch(stream, grid, &args) }
    }

    fn choose(
        &self,
        stream: &Stream,
        chooser: &Chooser,
        weights: &Weights,
        state: &StepBuffers,
    ) -> Result<()> {
        let (work, rows) = (&self.work, self.plan.rows);
        let from = (&work.normed, Some(&work.layer_squares));
        self.multiply(stream, &chooser.head, &weights.head, from, &[&state.logits])?;
        if let Some(cutoff) = &chooser.cutoff {
            let args: [&dyn Arg; _] = [&work.rows, &state.sequences, &state.logits, &state.cutoffs];
            // SAFETY: the state was sized for the largest batch, and `embed` made the rows.
            unsafe { cutoff.launch(stream, [rows, 1, 1], &args) }?;
        }
        let args: [&dyn Arg; _] = [
            &work.rows,
            &state.logits,
            &state.cutoffs,
            &u32::from(chooser.cutoff.is_some()),
            &state.sequences,
            &state.choices,
            &state.leaders,
            &work.tickets,
        ];
        // SAFETY: the state was sized for the largest batch, and `embed` made the rows.
        unsafe {
            chooser
                .pick
                .launch(stream, [pick_blocks(self.plan.sizes), rows, 1], &args)
        }
    }

    /// Launches a product of `matrix` with an input and, if it has a norm, its sums of squares.
    fn multiply(
        &self,
        stream: &Stream,
        Multiplier(kernel, blocks): &Multiplier,
        matrix: &Matrix,
        (input, squares): (&Buffer<u8>, Option<&Buffer<f32>>),
        targets: &[&dyn Arg],
    ) -> Result<()> {
        // A kernel with no bias or no norm never reads that argument.
        let unread = &self.work.turns;
        let (bias, squares) = (
            matrix.bias.as_ref().unwrap_or(unread),
            squares.unwrap_or(unread),
        );
        let shared: [&dyn Arg; _] = [&matrix.values, bias, &self.work.rows, input, squares];
        let args: smallvec::SmallVec<[_; 9]> = shared.iter().chain(targets).copied().collect();
        // SAFETY: this module pairs each kernel with the matrix and the buffers of its plan.
        unsafe { kernel.launch(stream, [*blocks, 1, 1], &args) }
    }
}
