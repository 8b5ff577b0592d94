//! `kernels/attention/attention.hip` and `kernels/attention/flash.hip`, which compute the same thing and share a twin.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::arguments::{arguments, optional};
use super::cpu::sigmoid;
use super::rotate::Rotation;
use super::source::{KernelSource, Pipeline, Recipe, float};
use super::{Heads, PAGE_TOKENS, Row, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};

arguments! {
    rows: "const Row*",
    /// Read only by a kernel that takes several tokens to a block.
    tiles: "const Tile*",
    tables: "const u32*",
    table_pitch: "u32",
    /// The product that `rotate` calls its sums, in one split. Null unless it rotates or gates.
    joined: "const float*",
    /// These three are null unless it rotates.
    bias: "const float*",
    gains: "const float*",
    rope: "const Pair*",
    queries: "float*",
    cache: "u16*",
    /// Null without sinks.
    sinks: "const float*",
    output: "Input::Stored*",
    partials: "float*",
    arrivals: "u32*",
}

/// What a layer's attention computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scores {
    pub heads: Heads,
    /// What the product of a query and a key is multiplied by.
    pub scale: f32,
    /// How many positions a query attends to, unless that is all.
    pub window: Option<usize>,
    /// Whether each head has one more score, which attends to nothing.
    pub has_sinks: bool,
}

/// How a kernel computes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Attention {
    pub scores: Scores,
    /// If it first does the work of `rotate`, for heads that have norms.
    pub rotation: Option<Rotation>,
    /// The type of its output, which is the next product's input.
    pub input: DType,
    /// The query heads that a block serves.
    pub block_heads: usize,
    /// The consecutive rows of a sequence that a block serves.
    pub tokens: usize,
    /// The keys that a thread holds a part of or, on matrix units, that a block takes at a step.
    pub(super) keys: usize,
    /// How many blocks share a head's output, on matrix units.
    pub(super) value_parts: usize,
    pub(super) threads: usize,
    /// On matrix units, those of them that may have queries.
    pub(super) query_threads: usize,
    pub(super) resident: usize,
    /// Whether the queries stay in shared memory, and not in registers.
    pub(super) keeps_queries: bool,
    /// Whether it can merge splits.
    pub merges: bool,
    /// If the live rows share out the splits of the pad rows, how many rows there are in all. Else 0.
    pub(super) sharing_rows: usize,
    /// `None` without matrix units.
    pub(super) pipeline: Option<Pipeline>,
}

impl Attention {
    /// The threads that share a key, without matrix units.
    pub(super) fn lanes(self) -> usize {
        (self.scores.heads.pitch / 8).next_power_of_two().min(32)
    }

    /// The fewest keys that a split takes, on matrix units.
    pub(super) fn least_share(self) -> usize {
        if self.sharing_rows > 0 { 32 } else { 512 }
    }

    pub fn can_rotate(self) -> bool {
        self.pipeline.is_none()
    }

    /// The floats that one split of one row leaves for the merge.
    pub fn partial_len(self) -> usize {
        self.scores.heads.queries * (self.scores.heads.pitch + 2)
    }

    pub fn grid(self, splits: usize, tiles: usize) -> [usize; 3] {
        [
            self.scores.heads.queries / self.block_heads * self.value_parts,
            splits,
            tiles,
        ]
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let heads = self.scores.heads;
        let mut recipe = Recipe {
            threads: self.threads,
            resident: self.resident,
            input: self.input,
            macros: vec![("SCORE_SCALE", float(self.scores.scale))],
            defines: heads.defines(),
            ..Recipe::new("attention", "attention/attention.hip", PARAMETERS)
        };
        recipe.defines.extend([
            ("BLOCK_HEADS", self.block_heads),
            ("KEYS", self.keys),
            ("WINDOW", self.scores.window.unwrap_or(0)),
            ("SINKS", self.scores.has_sinks.into()),
            ("MERGES", self.merges.into()),
            ("SHARING_ROWS", self.sharing_rows),
        ]);
        let twin = move |call: &Call| with_number!(self.input, I => self.twin::<I>(sizes, call));
        let merging = if self.merges { "-merging" } else { "" };
        let Some(pipeline) = self.pipeline else {
            recipe.name = format!("attention-{}h-{}k{merging}", self.block_heads, self.keys);
            recipe.defines.push(("LANES", self.lanes()));
            if let Some(rotation) = self.rotation {
                recipe.name.insert_str(0, "rotate-");
                recipe
                    .defines
                    .extend(rotation.own_defines().into_iter().chain([("ROTATES", 1)]));
            }
            return recipe.build(sizes, twin);
        };
        recipe.name = format!("flash-{}h-{}t{merging}", self.block_heads, self.tokens);
        recipe.file = "attention/flash.hip";
        // Of 64 elements each. A head in parts gets enough for all threads to make as many copies.
        let panels = heads
            .pitch
            .div_ceil(64)
            .next_multiple_of(if self.value_parts > 1 { 4 } else { 1 });
        recipe.defines.extend([
            ("HEAD_PANELS", panels),
            ("VALUE_PARTS", self.value_parts),
            ("TOKENS", self.tokens),
            ("LEAST_SHARE", self.least_share()),
            ("QUERY_THREADS", self.query_threads),
            ("KEEPS_QUERIES", self.keeps_queries.into()),
        ]);
        let lines = (panels + panels / self.value_parts) * self.keys;
        let mut source = pipeline.build(recipe, DType::F16, pipeline.stages * lines, sizes, twin);
        if self.keeps_queries {
            // Each thread keeps eight elements of every 16 of a query.
            source.shared_bytes += self.query_threads * heads.pitch.next_multiple_of(16);
        }
        source
    }

    /// One pass for each KV head of each row, with no splits.
    fn twin<I: Number>(self, sizes: Sizes, call: &Call) {
        let Scores {
            heads,
            scale,
            window,
            ..
        } = self.scores;
        let oldest = |row: &Row| (row.length as usize).saturating_sub(window.unwrap_or(usize::MAX));
        let pitch = heads.pitch;
        let (blocks, table_pitch) = (call.grid().z as usize, call.value::<u32>(AT.table_pitch));
        let count = match self.tokens {
            1 => blocks,
            // SAFETY: there is a tile for each z of the grid.
            _ => (unsafe { call.slice::<super::Tile>(AT.tiles, blocks) }.iter())
                .map(|tile| tile.count as usize)
                .sum(),
        };
        if let Some(rotation) = self.rotation {
            let at = [
                AT.rows, AT.joined, AT.bias, AT.gains, AT.rope, AT.queries, AT.cache,
            ];
            // SAFETY: a kernel that rotates is passed all of these, and one split.
            unsafe { rotation.apply(sizes, call, at, count, 1) };
        }
        // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
        let (rows, joined, queries, sinks, output) = unsafe {
            (
                Row::live(call.slice(AT.rows, count)),
                optional(call, AT.joined, count * heads.joined_pitch).filter(|_| heads.is_gated),
                call.slice::<f32>(AT.queries, count * heads.queries * pitch),
                optional(call, AT.sinks, heads.queries),
                call.slice_mut::<I>(AT.output, count * heads.attended_pitch),
            )
        };
        let table_of = |row: &Row| {
            let first = row.slot as usize * table_pitch as usize;
            let end = first + (row.length as usize).div_ceil(PAGE_TOKENS);
            // SAFETY: a live row's table covers its length.
            &(unsafe { call.slice::<u32>(AT.tables, end) })[first + oldest(row) / PAGE_TOKENS..]
        };
        let tables: Vec<&[u32]> = rows.iter().map(table_of).collect();
        let pages = (tables.iter().copied().flatten().max()).map_or(0, |last| *last as usize + 1);
        // SAFETY: the cache has every page that a table names.
        let cache = unsafe { call.slice::<f16>(AT.cache, heads.cache_index(pages, 0, 0)) };

        let group = heads.queries / heads.kv;
        let attend = |index: usize, kv_head: usize, output: &mut [I]| {
            let first = (index * heads.queries + kv_head * group) * pitch;
            let mut queries = queries[first..][..group * pitch].to_vec();
            if self.pipeline.is_some() {
                queries
                    .iter_mut()
                    .for_each(|x| *x = f16::narrow(*x).widen());
            }
            let mut mixes = vec![Mix::new(pitch); group];
            for (mix, sink) in mixes
                .iter_mut()
                .zip(sinks.into_iter().flatten().skip(kv_head * group))
            {
                (mix.peak, mix.total) = (sink.max(f32::MIN), 1.0);
            }
            let mut entries = vec![0.0; PAGE_TOKENS * 2 * pitch];
            let (oldest, length) = (oldest(&rows[index]), rows[index].length as usize);
            for (number, page) in (oldest / PAGE_TOKENS..).zip(tables[index]) {
                let first = oldest.max(number * PAGE_TOKENS);
                let tokens = length.min((number + 1) * PAGE_TOKENS) - first;
                let entries = &mut entries[..tokens * 2 * pitch];
                let stored =
                    &cache[heads.cache_index(*page as usize, first % PAGE_TOKENS, kv_head)..];
                stored[..entries.len()].convert_to_f32_slice(entries);
                for (mix, query) in mixes.iter_mut().zip(queries.chunks(pitch)) {
                    mix.add(query, scale, entries);
                }
            }
            for (head, (output, mix)) in
                (kv_head * group..).zip(output.chunks_mut(heads.size).zip(mixes))
            {
                let gates = index * heads.joined_pitch + heads.joined_column(head) + heads.size;
                for (at, (to, sum)) in (gates..).zip(output.iter_mut().zip(mix.sums)) {
                    *to = I::narrow(sum / mix.total * joined.map_or(1.0, |it| sigmoid(it[at])));
                }
            }
        };
        let live = output.par_chunks_mut(heads.attended_pitch).take(rows.len());
        live.enumerate().for_each(|(index, output)| {
            let each = output.par_chunks_mut(group * heads.size).take(heads.kv);
            (each.enumerate()).for_each(|(kv_head, output)| attend(index, kv_head, output));
        });
    }
}

/// One head's softmax-weighted sum so far. `sums` and `total` are relative to `exp(peak)`.
#[derive(Clone)]
struct Mix {
    peak: f32,
    total: f32,
    sums: Vec<f32>,
}

impl Mix {
    fn new(head_pitch: usize) -> Self {
        Self {
            peak: f32::MIN,
            total: 0.0,
            sums: vec![0.0; head_pitch],
        }
    }

    /// Takes in up to a page of `entries`, each a key and then its value.
    fn add(&mut self, query: &[f32], scale: f32, entries: &[f32]) {
        let pitch = query.len();
        let mut scores = [f32::MIN; PAGE_TOKENS];
        for (score, entry) in scores.iter_mut().zip(entries.chunks(2 * pitch)) {
            let mut lanes = [0.0; 8];
            for (q, k) in query
                .as_chunks::<8>()
                .0
                .iter()
                .zip(entry.as_chunks::<8>().0)
            {
                for lane in 0..8 {
                    lanes[lane] += q[lane] * k[lane];
                }
            }
            *score = lanes.iter().sum::<f32>() * scale;
        }
        let peak = scores.into_iter().fold(self.peak, f32::max);
        let decay = (self.peak - peak).exp();
        (self.peak, self.total) = (peak, self.total * decay);
        self.sums.iter_mut().for_each(|sum| *sum *= decay);
        for (score, entry) in scores.iter().zip(entries.chunks(2 * pitch)) {
            let weight = (score - peak).exp();
            self.total += weight;
            for (sum, value) in self.sums.iter_mut().zip(&entry[pitch..]) {
                *sum += weight * value;
            }
        }
    }
}
