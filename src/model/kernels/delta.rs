//! The kernels of `kernels/delta`, which all take the same parameters.
//!
//! The CPU has no chunked form. Its three kernels are together tested against the recurrent twin.

mod twins;

use super::arguments::arguments;
use super::source::{KernelSource, Pipeline, Recipe};
use super::structs::Unit;
use super::{PAGE_TOKENS, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::with_number;

/// The inputs that the convolution takes in.
pub(crate) const TAPS: usize = 4;
/// What a head's keys and values may be as wide as.
pub(crate) const HEAD_SIZES: [usize; 3] = [32, 64, 128];
/// Of value heads to key heads.
pub(crate) const MOST_RATIO: usize = 8;
/// What `solve.hip` leaves for a head of a row.
pub(crate) const SOLVED_BYTES: usize = 4 * PAGE_TOKENS + 16;
const FINISH_THREADS: usize = 256;
/// Of the kernels that keep a head's state in registers.
const LINES_THREADS: usize = 512;

arguments! {
    requests: "const RowRequest*",
    rows: "const Row*",
    /// The rows by sequence, and in a prefill step by chunk.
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
    /// Null unless it is a round's.
    journal: "float*",
    sequences: "const Sequence*",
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

    /// The floats that the journal has for a row of one layer.
    pub fn entry_len(&self) -> usize {
        2 * self.channels() - self.keys * self.key_size + self.values
    }
}

/// Which of the kernels it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    Recurrent {
        has_runs: bool,
    },
    Solve(Pipeline),
    Scan(Pipeline),
    Finish,
    /// These two are a round's, in which a sequence has up to so many rows.
    Verify(usize),
    Commit(usize),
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
        matches!(self.stage, Stage::Solve(_) | Stage::Scan(_) | Stage::Finish)
    }

    pub fn grid(
        self,
        rows: usize,
        [sequences, chunks]: [usize; 2],
        slot_heads: usize,
    ) -> [usize; 3] {
        let DeltaHeads {
            values, value_size, ..
        } = self.heads;
        match self.stage {
            Stage::Recurrent { .. } | Stage::Verify(_) => [values, sequences, 1],
            Stage::Commit(_) => [slot_heads, sequences, 1],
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
        let of_round = |name: &str, file, most_rows, resident| {
            let mut recipe = recipe(
                &format!("{name}-{most_rows}"),
                file,
                LINES_THREADS,
                resident,
            );
            (recipe.defines).extend([("MOST_ROWS", most_rows), ("ENTRY_LEN", heads.entry_len())]);
            recipe
        };
        let recurrent = move |call: &Call| with_number!(self.input, I => twins::recurrent::<I>(self, sizes, call));
        let key_lines = 2 * heads.key_size.div_ceil(64) * PAGE_TOKENS;
        let no_twin = |_: &Call| unreachable!("the CPU has no matrix units");
        match self.stage {
            Stage::Recurrent { has_runs } => {
                let name = if has_runs { "runs" } else { "step" };
                let mut recipe = recipe(
                    name,
                    "delta/recurrent.hip",
                    LINES_THREADS,
                    if has_runs { 1 } else { 2 },
                );
                recipe.defines.push(("HAS_RUNS", has_runs.into()));
                recipe.build(sizes, recurrent)
            }
            // Two blocks would share a multiprocessor while others have none, and take twice as long.
            Stage::Verify(rows) => {
                of_round("verify", "delta/verify.hip", rows, 1).build(sizes, recurrent)
            }
            Stage::Commit(rows) => of_round("commit", "delta/commit.hip", rows, 2)
                .build(sizes, move |call| twins::commit(heads, call)),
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
                // There the keys also have a turned copy.
                let turned_lines = usize::from(pipeline.unit != Unit::Mma) * key_lines / 2;
                let lines = pipeline.stages * (key_lines + 3 * PAGE_TOKENS) + turned_lines;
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
