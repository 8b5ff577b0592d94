//! The kernels of `kernels/delta`, which all take the same parameters.
//!
//! The CPU has only the recurrent one. The three of the chunked form are together tested against its twin.

use rayon::prelude::*;

use super::arguments::arguments;
use super::cpu::sigmoid;
use super::gate::Activation;
use super::source::{KernelSource, Pipeline, Recipe};
use super::structs::Unit;
use super::{NONE, PAGE_TOKENS, RowRequest, Sizes, Tile};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};

/// The inputs that the convolution takes in.
pub(crate) const TAPS: usize = 4;
/// What a head's keys and values may be as wide as.
pub(crate) const HEAD_SIZES: [usize; 3] = [32, 64, 128];
/// Of value heads to key heads.
pub(crate) const MOST_RATIO: usize = 8;
/// What `solve.hip` leaves for a head of a row.
pub(crate) const SOLVED_BYTES: usize = 4 * PAGE_TOKENS + 16;
const FINISH_THREADS: usize = 256;

arguments! {
    requests: "const RowRequest*",
    rows: "const Row*",
    /// A prefill step's rows, by sequence and by chunk.
    runs: "const Tile*",
    chunks: "const Tile*",
    sums: "const float*",
    taps: "const float*",
    /// The logarithm of a head's decay is its rate times a softplus.
    rates: "const float*",
    time_biases: "const float*",
    gain: "const float*",
    /// How many value heads of the rank's key heads come before its own.
    first_head: "u32",
    /// A slot has the states of `slot_heads` heads, of which this layer's begin at `first_state`.
    states: "float*",
    slot_heads: "u32",
    first_state: "u32",
    /// These two are null unless it is chunked.
    mixed: "u16*",
    solved: "void*",
    output: "Input::Stored*",
}

/// The heads of a delta-net that a rank holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaHeads {
    pub keys: usize,
    pub values: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// How many value heads read each key head, in the whole model.
    pub ratio: usize,
    /// Whether value heads take the key heads by turns, and not in groups.
    pub is_tiled: bool,
}

impl DeltaHeads {
    /// The queries, keys and values of a row.
    pub fn channels(&self) -> usize {
        2 * self.keys * self.key_size + self.values * self.value_size
    }

    /// Those with the gates, and their padding.
    pub fn joined_pitch(&self, sizes: Sizes) -> usize {
        sizes.pitch(self.channels() + self.values * (self.value_size + 2))
    }

    /// The floats in the state of one head, with its history.
    pub fn state_len(&self) -> usize {
        self.value_size * self.key_size + (TAPS - 1) * (2 * self.key_size + self.value_size)
    }

    pub(super) fn output_pitch(&self, sizes: Sizes) -> usize {
        sizes.pitch(self.values * self.value_size)
    }

    /// The columns of a value head's query, key and value.
    fn columns(&self, first_head: usize, head: usize) -> Vec<usize> {
        let key_head = match self.is_tiled {
            true => (first_head + head) % self.keys,
            false => (first_head + head) / self.ratio,
        };
        let part = |first: usize, size: usize| first..first + size;
        let [query, key] = [0, self.keys].map(|it| (it + key_head) * self.key_size);
        let value = 2 * self.keys * self.key_size + head * self.value_size;
        let keys = part(query, self.key_size).chain(part(key, self.key_size));
        keys.chain(part(value, self.value_size)).collect()
    }
}

/// Which of the kernels it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    Recurrent { has_runs: bool },
    Solve(Pipeline),
    Scan(Pipeline),
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Delta {
    pub heads: DeltaHeads,
    /// The type of its output, which is the next product's input.
    pub input: DType,
    pub(super) stage: Stage,
    /// What the matrix units multiply.
    pub(super) operands: DType,
}

impl Delta {
    pub fn is_chunked(self) -> bool {
        !matches!(self.stage, Stage::Recurrent { .. })
    }

    pub fn grid(self, rows: usize, sequences: usize, chunks: usize) -> [usize; 3] {
        let DeltaHeads {
            values, value_size, ..
        } = self.heads;
        match self.stage {
            Stage::Recurrent { .. } => [values, sequences, 1],
            Stage::Solve(_) => [self.heads.keys, chunks, 1],
            Stage::Scan(_) => [values * value_size.div_ceil(64), sequences, 1],
            Stage::Finish => [(values * value_size / 8).div_ceil(FINISH_THREADS), rows, 1],
        }
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let heads = self.heads;
        let recipe = |name: &str, file, threads, resident| Recipe {
            name: format!("delta-{name}"),
            threads,
            resident,
            input: self.input,
            defines: vec![
                ("KEY_HEADS", heads.keys),
                ("VALUE_HEADS", heads.values),
                ("KEY_SIZE", heads.key_size),
                ("VALUE_SIZE", heads.value_size),
                ("RATIO", heads.ratio),
                ("IS_TILED", heads.is_tiled.into()),
                ("JOINED_PITCH", heads.joined_pitch(sizes)),
                ("OUTPUT_PITCH", heads.output_pitch(sizes)),
                ("SOLVED_BYTES", SOLVED_BYTES),
            ],
            ..Recipe::new("delta", file, PARAMETERS)
        };
        let key_lines = 2 * heads.key_size.div_ceil(64) * PAGE_TOKENS;
        let no_twin = |_: &Call| unreachable!("the CPU has no matrix units");
        match self.stage {
            Stage::Recurrent { has_runs } => {
                let name = if has_runs { "runs" } else { "step" };
                let mut recipe = recipe(
                    name,
                    "delta/recurrent.hip",
                    512,
                    if has_runs { 1 } else { 2 },
                );
                recipe.defines.push(("HAS_RUNS", has_runs.into()));
                recipe.build(
                    sizes,
                    move |call| with_number!(self.input, I => twin::<I>(heads, has_runs, sizes, call)),
                )
            }
            Stage::Solve(pipeline) => {
                let teams = heads.ratio.next_power_of_two().max(4);
                let resident = if pipeline.unit == Unit::Mma {
                    16 / teams
                } else {
                    2
                };
                let recipe = recipe("solve", "delta/solve.hip", 32 * teams, resident);
                pipeline.build(recipe, self.operands, key_lines, sizes, no_twin)
            }
            Stage::Scan(pipeline) => {
                // AMD's copies pass through registers, so more threads share them.
                let threads = if pipeline.unit == Unit::Mma { 128 } else { 256 };
                let recipe = recipe("scan", "delta/scan.hip", threads, 1);
                let lines = pipeline.stages * (key_lines + 3 * PAGE_TOKENS);
                pipeline.build(recipe, self.operands, lines, sizes, no_twin)
            }
            Stage::Finish => {
                let mut recipe = recipe("finish", "delta/finish.hip", FINISH_THREADS, 1);
                recipe.defines.push(("UNIT_TYPE", self.operands as usize));
                recipe.build(sizes, no_twin)
            }
        }
    }
}

fn twin<I: Number>(heads: DeltaHeads, has_runs: bool, sizes: Sizes, call: &Call) {
    let [first_head, slot_heads, first_state] =
        [AT.first_head, AT.slot_heads, AT.first_state].map(|at| call.value::<u32>(at) as usize);
    let (pitch, output_pitch) = (heads.joined_pitch(sizes), heads.output_pitch(sizes));
    let runs = match has_runs {
        // SAFETY: there is a run for each y of the grid.
        true => unsafe { call.slice::<Tile>(AT.runs, call.grid().y as usize) }.to_vec(),
        false => Vec::from_iter((0..call.grid().y).map(|first| Tile { first, count: 1 })),
    };
    let count = runs.iter().map(|it| it.count as usize).sum();
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (requests, sums, taps, rates, time_biases, gain) = unsafe {
        (
            call.slice::<RowRequest>(AT.requests, count),
            call.slice::<f32>(AT.sums, count * pitch),
            call.slice::<[f32; TAPS]>(AT.taps, heads.channels()),
            call.slice::<f32>(AT.rates, heads.values),
            call.slice::<f32>(AT.time_biases, heads.values),
            call.slice::<f32>(AT.gain, heads.value_size),
        )
    };
    let (size, len) = (heads.value_size, heads.state_len());
    let state_of = |slot: u32, head: usize| {
        let at = (slot as usize * slot_heads + first_state + head) * len;
        // SAFETY: a request's slot and snapshot are in the buffer. Neither is another sequence's, and
        // one task has each head of a sequence.
        unsafe { std::slice::from_raw_parts_mut(call.pointer::<f32>(AT.states).add(at), len) }
    };
    let take_run = |(run, head): (Tile, usize)| {
        let columns = heads.columns(first_head, head);
        for index in run.first as usize..(run.first + run.count) as usize {
            let RowRequest { slot, snapshot, .. } = requests[index];
            if slot == NONE {
                return;
            }
            let (row, state) = (&sums[index * pitch..][..pitch], state_of(slot, head));
            let (lines, history) = state.split_at_mut(size * heads.key_size);
            let mut mixed = convolve(&columns, taps, row, history);
            let (gates, head_gates) = row[heads.channels()..].split_at(heads.values * size);
            let time = head_gates[heads.values + head] + time_biases[head];
            let softplus = if time > 20.0 {
                time
            } else {
                time.exp().ln_1p()
            };
            let (decay, beta) = ((rates[head] * softplus).exp(), sigmoid(head_gates[head]));
            let results = delta_rule(lines, &mut mixed, heads.key_size, decay, beta);
            let scale = (dot(&results, &results) / size as f32 + sizes.epsilon).sqrt();
            for (at, result) in (head * size..).zip(results) {
                let gated = Activation::Silu.glu(gates[at], result / scale * gain[at % size]);
                // SAFETY: the output has this row, and one task has each head of it.
                unsafe {
                    *call.pointer::<I>(AT.output).add(index * output_pitch + at) = I::narrow(gated)
                };
            }
            if snapshot != NONE {
                state_of(snapshot, head).copy_from_slice(state);
            }
        }
    };
    let each = |run| (0..heads.values).into_par_iter().map(move |it| (run, it));
    runs.into_par_iter().flat_map(each).for_each(take_run);
}

/// The activations of these `columns` of a `row`, which then joins their `history`.
fn convolve(columns: &[usize], taps: &[[f32; TAPS]], row: &[f32], history: &mut [f32]) -> Vec<f32> {
    let len = columns.len();
    let each = columns.iter().enumerate().map(|(at, &column)| {
        let window = [
            history[at],
            history[len + at],
            history[2 * len + at],
            row[column],
        ];
        [_, history[at], history[len + at], history[2 * len + at]] = window;
        Activation::Silu.glu(dot(&taps[column], &window), 1.0)
    });
    each.collect()
}

/// Writes the key and the value of `mixed` into the state's `lines`, and reads those with its query.
fn delta_rule(
    lines: &mut [f32],
    mixed: &mut [f32],
    size: usize,
    decay: f32,
    beta: f32,
) -> Vec<f32> {
    for part in mixed.chunks_mut(size).take(2) {
        let length = (dot(part, part) + 1e-6).sqrt();
        part.iter_mut().for_each(|x| *x /= length);
    }
    let (query, key, values) = (&mixed[..size], &mixed[size..2 * size], &mixed[2 * size..]);
    let each = lines.chunks_mut(size).zip(values).map(|(line, value)| {
        let update = beta * (value - decay * dot(line, key));
        for (to, k) in line.iter_mut().zip(key) {
            *to = *to * decay + k * update;
        }
        dot(line, query) / (size as f32).sqrt()
    });
    each.collect()
}

/// Of a multiple of four terms, in a form that the compiler can vectorise.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 4];
    for (a, b) in a.as_chunks::<4>().0.iter().zip(b.as_chunks::<4>().0) {
        lanes = [
            lanes[0] + a[0] * b[0],
            lanes[1] + a[1] * b[1],
            lanes[2] + a[2] * b[2],
            lanes[3] + a[3] * b[3],
        ];
    }
    lanes.iter().sum()
}
