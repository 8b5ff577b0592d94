//! What lasts on the device from one step to the next, and what the host tells each step.

use std::cmp::Reverse;
use std::hash::Hash;

use bytemuck::Zeroable;

use super::batcher::Batch;
use super::options::Limits;
use super::plan::Plans;
use crate::model::kernels::top_logprobs::MOST_LISTED;
use crate::model::kernels::{Choice, NONE, PAGE_TOKENS, RowRequest, Sequence, Sizes, Tile, sample};
use crate::{Buffer, Engine, ParamArray, Result, Stream};

/// The kernels are safe to launch as long as the batches come from one batcher with these limits,
/// and none is left out: every slot, page and position is then in range, and every page table is
/// filled as far as it is read. Batches from another rank must pass a
/// [`Checker`](super::ranks::Checker) instead.
pub(super) struct State {
    pub decode_requests: ParamArray<RowRequest>,
    /// What those hold, so that they are written only when they change.
    requested: Vec<RowRequest>,
    pub prefill_requests: ParamArray<RowRequest>,
    pub tiles: ParamArray<Tile>,
    tile_tokens: usize,
    /// The rows of a prefill step that choose a token.
    pub sampled: ParamArray<u32>,
    /// By slot, as are the penalties' counts and the page tables.
    pub sequences: Buffer<Sequence>,
    pub counts: Buffer<u32>,
    vocab_pitch: usize,
    pub tables: Buffer<u32>,
    pub table_pitch: u32,
    /// By layer.
    pub caches: Vec<Buffer<u16>>,
    /// By sampled row, as are the rest.
    pub logits: Buffer<f32>,
    pub cutoffs: Buffer<[u32; 2]>,
    pub leaders: Buffer<[f32; 4]>,
    pub choices: Buffer<Choice>,
    pub likeliest: Buffer<Choice>,
}

impl State {
    pub fn new<K: Hash + Eq>(
        engine: &Engine<K>,
        layers: usize,
        sizes: Sizes,
        limits: Limits,
        plans: &Plans,
    ) -> Result<Self> {
        let stream = engine.stream();
        let rows = plans.decode.last().map_or(0, |plan| plan.pass.rows);
        let prefill_rows = plans.prefill.last().map_or(0, |plan| plan.pass.rows);
        let per_layer = limits.pages * PAGE_TOKENS * sizes.cached_per_token();
        let caches = (stream.zeros_unpooled(layers * per_layer)?).labelled("KV cache");
        let cache = |layer: usize| caches.view(layer * per_layer..(layer + 1) * per_layer);
        let table_pitch = limits.context.div_ceil(PAGE_TOKENS);
        Ok(Self {
            decode_requests: engine.param_array(rows, RowRequest::PAD)?,
            requested: Vec::new(),
            prefill_requests: engine.param_array(prefill_rows, RowRequest::PAD)?,
            tiles: engine.param_array(plans.most_tiles, Tile::zeroed())?,
            tile_tokens: plans.tile_tokens,
            sampled: engine.param_array(rows, NONE)?,
            sequences: stream.zeros(limits.batch)?.labelled("sequences"),
            counts: (stream.zeros_unpooled(limits.batch * sizes.vocab_pitch)?)
                .labelled("token counts"),
            vocab_pitch: sizes.vocab_pitch,
            tables: (stream.zeros(limits.batch * table_pitch)?).labelled("page tables"),
            table_pitch: table_pitch as u32,
            caches: (0..layers).map(cache).collect::<Result<_>>()?,
            logits: (stream.zeros_unpooled(rows * sizes.vocab_pitch)?).labelled("logits"),
            cutoffs: stream.zeros(rows)?.labelled("cutoffs"),
            leaders: (stream.zeros(rows * sample::pick_blocks(sizes))?).labelled("leaders"),
            choices: stream.zeros(rows)?.labelled("choices"),
            likeliest: stream.zeros(rows * MOST_LISTED)?.labelled("likeliest"),
        })
    }

    /// Queues the settings, shared pages and counts of the sequences that join with `batch`.
    pub fn admit(&self, stream: &Stream, batch: &Batch) -> Result<()> {
        for run in batch.admitted.chunk_by(|a, b| a.slot + 1 == b.slot) {
            let sequences = Vec::from_iter(run.iter().map(|it| it.sequence));
            let place = self.sequences.view(run[0].slot..run[0].slot + run.len())?;
            stream.write(&place, &sequences)?;
        }
        for it in (batch.admitted.iter()).filter(|it| !it.shared_pages.is_empty()) {
            let first = it.slot * self.table_pitch as usize;
            let place = self.tables.view(first..first + it.shared_pages.len())?;
            stream.write(&place, &it.shared_pages)?;
        }
        for it in &batch.admitted {
            if let Some((prompt, chosen)) = &it.history {
                let place = (self.counts)
                    .view(it.slot * self.vocab_pitch..(it.slot + 1) * self.vocab_pitch)?;
                stream.write(&place, &sample::counts(self.vocab_pitch, prompt, chosen))?;
            }
        }
        Ok(())
    }

    pub fn describe_decode(&mut self, batch: &Batch) -> Result<()> {
        if self.requested != batch.rows {
            self.decode_requests.set(&batch.rows)?;
            self.requested.clone_from(&batch.rows);
        }
        Ok(())
    }

    pub fn describe_prefill(&self, batch: &Batch) -> Result<()> {
        let (mut tiles, mut first) = (Vec::new(), 0);
        let sequences = batch.rows.chunk_by(|a, b| a.slot == b.slot);
        for rows in sequences.flat_map(|rows| rows.chunks(self.tile_tokens)) {
            let count = rows.len() as u32;
            tiles.push(Tile { first, count });
            first += count;
        }
        // The tiles with the most keys start first, so that all end at about the same time.
        tiles.sort_by_key(|tile| Reverse(batch.rows[tile.first as usize].position));
        self.tiles.set(&tiles)?;
        self.sampled.set(&batch.sampled_rows)?;
        self.prefill_requests.set(&batch.rows)
    }
}
