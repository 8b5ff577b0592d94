//! `kernels/linear/matmul.hip`.

use rayon::prelude::*;

use super::arguments::{arguments, optional};
use super::cpu::Matrix;
use super::gate::Activation;
use super::source::{KernelSource, Pipeline, Recipe};
use super::work::{Routed, Work, WorkRow};
use super::{Row, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};
use crate::model::quant::packing::{Packing, SPAN};

/// The columns that a block takes at a step.
pub(super) const STEP_COLUMNS: usize = 64;

arguments! {
    rows: "const Row*",
    weights: "const Weight::Stored*",
    input: "const Input::Stored*",
    output: "void*",
    outputs: "u32",
    columns: "u32",
    /// These three are null without experts, and the bias may be with them.
    bias: "const float*",
    tiles: "const ExpertTile*",
    members: "const Member*",
}

/// A weight matrix of any shape times many rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TiledLinear {
    pub packing: Option<Packing>,
    pub input: DType,
    /// If its outputs are pairs of gate and up, what combines them.
    pub gate: Option<Activation>,
    pub routed: Option<Routed>,
    pub tile_rows: usize,
    pub(super) tile_outputs: usize,
    pub(super) threads: usize,
    pub(super) waves_down: usize,
    pub(super) resident: usize,
    /// `None` without matrix units.
    pub(super) pipeline: Option<Pipeline>,
}

impl TiledLinear {
    /// Without experts, `rows` is a whole number of tiles.
    pub fn grid(&self, rows: usize, outputs: usize, splits: usize) -> [usize; 3] {
        let across = outputs.div_ceil(self.tile_outputs);
        match self.routed {
            Some(it) => [across, it.router.most_tiles(rows, self.tile_rows), 1],
            None => [rows / self.tile_rows * across, 1, splits],
        }
    }

    /// Splits begin at multiples of this many columns.
    fn grain(&self) -> usize {
        self.packing.map_or(STEP_COLUMNS, |_| SPAN)
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let epilogue = if self.gate.is_some() { "gate" } else { "plain" };
        let mut recipe = Recipe {
            name: format!("matmul-{epilogue}-{}x{}", self.tile_rows, self.tile_outputs),
            threads: self.threads,
            resident: self.resident,
            input: self.input,
            packing: self.packing,
            defines: vec![
                ("GATED", self.gate.is_some().into()),
                ("TILE_ROWS", self.tile_rows),
                ("TILE_OUTPUTS", self.tile_outputs),
                ("GRAIN", self.grain()),
                ("WAVES_DOWN", self.waves_down),
            ],
            ..Recipe::new("matmul", "linear/matmul.hip", PARAMETERS)
        };
        recipe.macros = self.gate.map_or(Vec::new(), Activation::macros);
        recipe.route(self.routed, false);
        let twin = move |call: &Call| with_number!(self.input, I => self.twin::<I>(sizes, call));
        let Some(pipeline) = self.pipeline else {
            return recipe.build(sizes, twin);
        };
        // Unpacked weights have two sets of lines, however many stages the inputs have.
        let weight_stages = self.packing.map_or(pipeline.stages, |_| 2);
        let lines = pipeline.stages * self.tile_rows + weight_stages * self.tile_outputs;
        pipeline.build(recipe, self.input, lines, sizes, twin)
    }

    /// It leaves pad rows alone, where the kernel may fill them with anything.
    fn twin<I: Number>(self, sizes: Sizes, call: &Call) {
        let [outputs, columns] = [AT.outputs, AT.columns].map(|at| call.value::<u32>(at) as usize);
        let (tiles, splits) = (call.grid().x as usize, call.grid().z as usize);
        let count = tiles / outputs.div_ceil(self.tile_outputs) * self.tile_rows;
        // SAFETY: the launch passes the tiles of a product with experts, or else the rows.
        let work = unsafe {
            match self.routed {
                Some(routed) => routed.sorted(call, AT.tiles, AT.members),
                None => Work::dense(Row::live(call.slice(AT.rows, count)).len()),
            }
        };
        let (shape, grain) = ([outputs, columns], self.grain());
        for split in 0..splits {
            let [start, end] = [split, split + 1].map(|it| columns / grain * it / splits * grain);
            let multiply = |work: &Work| {
                // SAFETY: the launch passes buffers of the shapes that the kernel states, apart
                // from its output.
                let (weights, input) = unsafe {
                    (
                        Matrix::of(call, AT.weights, work.expert, sizes, self.packing, shape),
                        call.slice::<I>(AT.input, work.inputs() * columns),
                    )
                };
                let row = |it: &WorkRow| &input[it.input * columns..][start..end];
                weights.multiply(start..end, work.rows.iter().map(row))
            };
            let all_sums: Vec<_> = work.par_iter().map(multiply).collect();
            for (Work { expert, rows }, sums) in work.iter().zip(all_sums) {
                // SAFETY: a bias has the outputs of every expert.
                let bias = unsafe { optional(call, AT.bias, (expert + 1) * outputs) };
                let bias = |n: usize| bias.map_or(0.0, |it| it[expert * outputs + n]);
                for (index, row) in rows.iter().enumerate() {
                    let sum = |n: usize| sums[n * rows.len() + index];
                    let at = (split * count + row.output) * outputs;
                    if let Some(activation) = self.gate {
                        // SAFETY: the output has an element for each pair of each row.
                        let output = unsafe { call.slice_mut::<I>(AT.output, (at + outputs) / 2) };
                        for (n, to) in output[at / 2..].iter_mut().enumerate() {
                            let [gate, up] = [2 * n, 2 * n + 1].map(|n| sum(n) + bias(n));
                            *to = I::narrow(activation.glu(gate, up) * row.weight);
                        }
                    } else {
                        // SAFETY: the output has each row of each split.
                        let output = unsafe { call.slice_mut::<f32>(AT.output, at + outputs) };
                        for (n, to) in output[at..].iter_mut().enumerate() {
                            *to = sum(n) + bias(n) * row.weight;
                        }
                    }
                }
            }
        }
    }
}

/// Adds a bias, and row `index` of every split of a product's `sums`, which have `count` rows each.
pub(super) fn add_splits(
    to: &mut [f32],
    bias: Option<&[f32]>,
    sums: &[f32],
    index: usize,
    count: usize,
) {
    let splits = sums.chunks(to.len()).skip(index).step_by(count);
    for part in bias.into_iter().chain(splits) {
        to.iter_mut().zip(part).for_each(|(to, x)| *to += x);
    }
}
