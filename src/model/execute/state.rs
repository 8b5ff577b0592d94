//! What lasts on the device from one step to the next, and what the host tells each step.

use std::cmp::Reverse;
use std::hash::Hash;
use std::ops::Range;

use bytemuck::Zeroable;

use crate::model::kernels::top_logprobs::MOST_LISTED;
use crate::model::kernels::{
    Choice, ExpertReads, NONE, PAGE_TOKENS, RowRequest, Sequence, Tile, draw,
};
use crate::model::layers::{Needs, Plan};
use crate::model::schedule::{Batch, History, Limits, Scored};
use crate::{Buffer, Engine, ParamArray, Result, Stream, Ticket};

/// The queued reads of a step's results. Each sampled row has a choice, whose token is [`NONE`] if it
/// follows a refused draft, and room for a list.
pub(crate) struct Pending {
    pub choices: Ticket<Choice>,
    pub likeliest: Option<Ticket<Choice>>,
}

/// The kernels are safe to launch as long as the batches come from one batcher with these limits,
/// and none is left out: every slot, page and position is then in range, and every page table is
/// filled as far as it is read. Batches from another rank must pass a
/// [`Checker`](crate::model::schedule::Checker) instead.
pub(super) struct State {
    pub decode_requests: ParamArray<RowRequest>,
    /// What those hold, so that they are written only when they change.
    requested: Vec<RowRequest>,
    pub prefill_requests: ParamArray<RowRequest>,
    pub tiles: ParamArray<Tile>,
    tile_tokens: usize,
    /// Its rows by sequence, and those cut at the ends of pages. Only recurrent layers read these,
    /// and the kernels of a round the first.
    pub runs: ParamArray<Tile>,
    pub chunks: ParamArray<Tile>,
    /// The rows of a prefill step that choose a token.
    pub sampled: ParamArray<u32>,
    /// By slot, as are the biases, the penalties' counts and the page tables.
    pub sequences: Buffer<Sequence>,
    pub biases: Buffer<f32>,
    pub counts: Buffer<u32>,
    pub vocab_pitch: usize,
    /// The place of each slot's mask, and then the masks. All zeros is no mask at all.
    pub masks: Buffer<u32>,
    /// `[slot][group][entry]`, from the first table of each group on.
    pub tables: Vec<Buffer<u32>>,
    pub table_pitch: u32,
    /// `[slot][position]`: the tokens so far, and then any drafts. Only if the decoder makes those.
    pub text: Option<Buffer<u32>>,
    pub text_pitch: u32,
    /// By model and layer.
    pub caches: Vec<Vec<Buffer<u8>>>,
    /// The recurrent state of each sequence, and then of each snapshot.
    pub slots: Buffer<u8>,
    slot_bytes: usize,
    pub choices: Buffer<Choice>,
    pub likeliest: Buffer<Choice>,
    pub expert_reads: Buffer<ExpertReads>,
}

impl State {
    /// The size of the biases, counts, masks, page tables and text, which are all that is large but the cache.
    pub fn sequence_bytes(needs: &Needs, limits: &Limits) -> usize {
        let tables = limits.pools.len() * limits.context.div_ceil(PAGE_TOKENS);
        let text = usize::from(limits.drafting.is_on()) * limits.context;
        let by_token = 2 * needs.sizes.vocab_pitch + needs.sizes.vocab.div_ceil(32);
        limits.batch * (by_token + tables + text) * size_of::<u32>()
    }

    pub fn new<K: Hash + Eq>(
        engine: &Engine<K>,
        needs: &[&Needs],
        limits: &Limits,
        plans: &[Plan],
    ) -> Result<Self> {
        let most = |of: fn(&Plan) -> usize| plans.iter().map(of).fold(1, usize::max);
        let (stream, rows) = (engine.stream(), most(|it| it.decode_rows));
        let all = (stream.zeros_unpooled(limits.cache_bytes())?).labelled("KV cache");
        // The slots come first, and the pages after them.
        let mut end = (limits.batch + limits.snapshots) * limits.slot_bytes;
        let slots = all.view(..end)?;
        let [runs, chunks] = plans[0].resources.most_runs.unwrap_or([1; 2]);
        let mut cache = |&(group, token_bytes): &(usize, usize)| {
            let start = end;
            end += limits.pools[group].pages * PAGE_TOKENS * token_bytes;
            all.view(start..end)
        };
        let (groups, entries) = (limits.pools.len(), limits.context.div_ceil(PAGE_TOKENS));
        let tables = (stream.zeros(limits.batch * groups * entries)?).labelled("page tables");
        let vocab_pitch = needs[0].sizes.vocab_pitch;
        let mask_words = needs[0].sizes.vocab.div_ceil(32);
        let text =
            (limits.drafting.is_on()).then(|| stream.zeros_unpooled(limits.batch * limits.context));
        Ok(Self {
            decode_requests: engine.param_array(rows, RowRequest::PAD)?,
            requested: Vec::new(),
            prefill_requests: engine.param_array(plans[0].prefill_rows, RowRequest::PAD)?,
            tiles: engine.param_array(most(|it| it.resources.most_tiles), Tile::zeroed())?,
            tile_tokens: plans[0].resources.tile_tokens,
            runs: engine.param_array(runs.max(rows), Tile::zeroed())?,
            chunks: engine.param_array(chunks, Tile::zeroed())?,
            sampled: engine.param_array(rows, NONE)?,
            sequences: stream.zeros(limits.batch)?.labelled("sequences"),
            counts: (stream.zeros_unpooled(limits.batch * vocab_pitch)?).labelled("token counts"),
            biases: (stream.zeros_unpooled(limits.batch * vocab_pitch)?).labelled("biases"),
            vocab_pitch,
            masks: (stream.zeros(limits.batch * (1 + mask_words))?).labelled("masks"),
            tables: (0..groups)
                .map(|it| tables.view(it * entries..))
                .collect::<Result<_>>()?,
            table_pitch: (groups * entries) as u32,
            text: text.transpose()?.map(|it| it.labelled("text")),
            text_pitch: limits.context as u32,
            caches: (needs.iter())
                .map(|it| it.caches.iter().map(&mut cache).collect())
                .collect::<Result<_>>()?,
            slots,
            slot_bytes: limits.slot_bytes,
            choices: stream.zeros(rows)?.labelled("choices"),
            likeliest: stream.zeros(rows * MOST_LISTED)?.labelled("likeliest"),
            expert_reads: stream.zeros(1)?.labelled("expert reads"),
        })
    }

    /// Tells the device what the next step is to do.
    pub fn describe(&mut self, stream: &Stream, batch: &Batch) -> Result<()> {
        self.admit(stream, batch)?;
        for it in &batch.corrections {
            stream.write(&self.sequences.view(it.slot..=it.slot)?, &[it.sequence])?;
            self.write_history(stream, it.slot, &it.sequence, it.history.as_ref())?;
        }
        if batch.rows.len() > batch.sampled_rows.len() {
            // That may replace the runs.
            self.requested.clear();
            return self.describe_prefill(batch);
        }
        if self.requested != batch.rows {
            if batch.round.is_some() {
                (self.runs).set(&tiles_of(batch.rows.chunk_by(|a, b| a.slot == b.slot)))?;
            }
            self.decode_requests.set(&batch.rows)?;
            self.requested.clone_from(&batch.rows);
        }
        Ok(())
    }

    /// Has the next `Gather` take these rows, and the next `Score` their tokens.
    pub fn describe_scored(&self, stream: &Stream, scored: &[Scored]) -> Result<()> {
        let given = |it: &Scored| Choice {
            token: it.token,
            logprob: 0.0,
        };
        let choices = Vec::from_iter(scored.iter().map(given));
        stream.write(&self.choices.view(..choices.len())?, &choices)?;
        (self.sampled).set(&Vec::from_iter(scored.iter().map(|it| it.row)))
    }

    pub fn read(&self, stream: &Stream, has_lists: bool) -> Result<Pending> {
        let likeliest = has_lists.then(|| stream.read(&self.likeliest));
        Ok(Pending {
            likeliest: likeliest.transpose()?,
            choices: stream.read(&self.choices)?,
        })
    }

    /// Queues the settings, shared pages, recurrent state, biases and history of the sequences that join with `batch`.
    fn admit(&self, stream: &Stream, batch: &Batch) -> Result<()> {
        for run in batch.admitted.chunk_by(|a, b| a.slot + 1 == b.slot) {
            let sequences = Vec::from_iter(run.iter().map(|it| it.sequence));
            let place = self.sequences.view(run[0].slot..run[0].slot + run.len())?;
            stream.write(&place, &sequences)?;
        }
        for it in &batch.admitted {
            let end = it.slot * self.table_pitch as usize + it.reused_pages;
            let each = self.tables.iter().zip(&it.shared_pages);
            for (tables, pages) in each.filter(|(_, pages)| !pages.is_empty()) {
                stream.write(&tables.view(end - pages.len()..end)?, pages)?;
            }
            let slot =
                |at: usize| (self.slots).view(at * self.slot_bytes..(at + 1) * self.slot_bytes);
            match it.snapshot {
                Some(snapshot) => stream.copy(&slot(it.slot)?, &slot(snapshot as usize)?)?,
                None if self.slot_bytes > 0 => stream.fill(&slot(it.slot)?, 0)?,
                None => {}
            }
            if it.sequence.is_biased != 0 {
                let biases = draw::biases(self.vocab_pitch, &it.biases);
                stream.write(&self.biases.view(self.by_token(it.slot))?, &biases)?;
            }
            self.write_history(stream, it.slot, &it.sequence, it.history.as_ref())?;
        }
        Ok(())
    }

    /// Queues a sequence's text and counts.
    fn write_history(
        &self,
        stream: &Stream,
        slot: usize,
        sequence: &Sequence,
        history: Option<&History>,
    ) -> Result<()> {
        let Some((prompt, chosen)) = history else {
            return Ok(());
        };
        if let Some(text) = &self.text {
            let (first, tokens) = (
                slot * self.text_pitch as usize,
                [&prompt[..], chosen].concat(),
            );
            stream.write(&text.view(first..first + tokens.len())?, &tokens)?;
        }
        if sequence.has_penalties() {
            let counts = draw::counts(self.vocab_pitch, prompt, chosen);
            stream.write(&self.counts.view(self.by_token(slot))?, &counts)?;
        }
        Ok(())
    }

    /// A slot's part of a buffer that has a word for each token.
    fn by_token(&self, slot: usize) -> Range<usize> {
        slot * self.vocab_pitch..(slot + 1) * self.vocab_pitch
    }

    fn describe_prefill(&self, batch: &Batch) -> Result<()> {
        let runs = batch.rows.chunk_by(|a, b| a.slot == b.slot);
        if self.slot_bytes > 0 {
            let ends_page = |it: &RowRequest| it.position as usize % PAGE_TOKENS == PAGE_TOKENS - 1;
            let chunks = runs.clone().flat_map(|it| it.split_inclusive(ends_page));
            self.chunks.set(&tiles_of(chunks))?;
            self.runs.set(&tiles_of(runs.clone()))?;
        }
        let mut tiles = tiles_of(runs.flat_map(|it| it.chunks(self.tile_tokens)));
        // The tiles with the most keys start first, so that all end at about the same time.
        tiles.sort_by_key(|tile| Reverse(batch.rows[tile.first as usize].position));
        self.tiles.set(&tiles)?;
        self.prefill_requests.set(&batch.rows)
    }
}

/// A tile for each of the `parts` of a step's rows.
fn tiles_of<'a>(parts: impl Iterator<Item = &'a [RowRequest]>) -> Vec<Tile> {
    let tile = |end: &mut u32, rows: &[RowRequest]| {
        let (first, count) = (*end, rows.len() as u32);
        *end += count;
        Some(Tile { first, count })
    };
    parts.scan(0, tile).collect()
}
