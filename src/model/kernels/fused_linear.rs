//! `kernels/linear/gemv.hip`, `gemm.hip` and `packed_product.hip`, which compute the same and share a twin.

use rayon::prelude::*;

use super::arguments::optional;
use super::cpu::Matrix;
use super::epilogue::{self, AT, Epilogue, PARAMETERS};
use super::source::{KernelSource, Recipe, float};
use super::structs::{ExpertReads, Unit};
use super::work::{Routed, Work, WorkRow};
use super::{Row, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};
use crate::model::quant::packing::{Packing, STRIP};

/// How a block shares out its work. The kernels' sources explain the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    pub threads: usize,
    pub tile: usize,
    pub depth: usize,
    pub resident: usize,
    /// Whether it spends registers on loading its inputs, and what its epilogue needs, ahead of time.
    pub loads_ahead: bool,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Method {
    Gemv {
        lanes: usize,
        loads: usize,
    },
    Gemm {
        unit: Unit,
        pass_rows: usize,
    },
    /// Without a unit, it takes dot instructions.
    Packed {
        unit: Option<Unit>,
        teams: usize,
        /// Whether it fills the device several times over.
        is_long: bool,
    },
}

/// A weight matrix times the rows of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FusedLinear {
    pub epilogue: Epilogue,
    pub rows: usize,
    pub outputs: usize,
    /// Of all the matrices that it takes side by side.
    pub columns: usize,
    pub routed: Option<Routed>,
    /// Whether it waits before it lets the next kernel start.
    pub releases_late: bool,
    pub packing: Option<Packing>,
    pub input: DType,
    pub bias: bool,
    /// How many sums of squares make up the norm's; 0 for no norm.
    pub parts: usize,
    pub(super) tiling: Tiling,
}

impl FusedLinear {
    pub fn blocks(&self) -> usize {
        self.outputs / self.tiling.tile
    }

    /// In a step of so many `rows`.
    pub fn grid(&self, rows: usize) -> [usize; 3] {
        let tiles = self
            .routed
            .map_or(1, |it| it.router.most_tiles(rows, self.rows) / it.joined());
        [self.blocks(), tiles, 1]
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let (kind, file, unit, mut defines) = match self.tiling.method {
            Method::Gemv { lanes, loads } => {
                let defines = vec![("LANES", lanes), ("LOADS", loads)];
                ("gemv", "linear/gemv.hip", None, defines)
            }
            Method::Gemm { unit, pass_rows } => {
                let defines = vec![("PASS_ROWS", pass_rows)];
                ("gemm", "linear/gemm.hip", Some(unit), defines)
            }
            Method::Packed {
                unit,
                teams,
                is_long,
            } => {
                let defines = vec![
                    ("TEAMS", teams),
                    ("IS_LONG", is_long.into()),
                    ("STRIPS", self.tiling.tile / teams / STRIP),
                ];
                ("packed", "linear/packed_product.hip", unit, defines)
            }
        };
        if let Some(unit) = unit {
            defines.extend([("UNIT", unit as usize), ("UNIT_TYPE", self.input as usize)]);
        }
        let mut macros = Vec::new();
        match self.epilogue {
            Epilogue::Plain | Epilogue::Add => {}
            Epilogue::Rotate(rotation) => defines.extend(rotation.defines()),
            Epilogue::Gate(activation) => macros = activation.macros(),
            Epilogue::Residual(scale) => macros.push(("OUTPUT_SCALE", float(scale))),
        }
        let (epilogue, targets) = self.epilogue.declaration();
        defines.extend([
            (epilogue, 1),
            ("ROWS", self.rows),
            ("OUTPUTS", self.outputs),
            ("COLUMNS", self.columns),
            ("BIAS", self.bias.into()),
            ("PARTS", self.parts),
            ("TILE", self.tiling.tile),
            ("DEPTH", self.tiling.depth),
            ("LOADS_AHEAD", self.tiling.loads_ahead.into()),
        ]);
        macros.extend([
            ("TARGETS", targets.declared()),
            ("TARGET_NAMES", targets.names()),
        ]);
        let shape = format!("{}x{}x{}", self.rows, self.outputs, self.columns);
        let mut recipe = Recipe {
            entry: "product",
            name: format!("{kind}-{epilogue}-{shape}").to_lowercase(),
            file,
            parameters: PARAMETERS,
            macros,
            threads: self.tiling.threads,
            resident: self.tiling.resident,
            input: self.input,
            packing: self.packing,
            defines,
            overlap: true,
        };
        recipe.route(self.routed, self.releases_late);
        recipe.build(
            sizes,
            move |call| with_number!(self.input, I => self.twin::<I>(sizes, call)),
        )
    }

    /// # Safety
    /// The call is a launch of this kernel.
    unsafe fn work(self, call: &Call) -> Vec<Work> {
        // SAFETY: the caller vouches for the buffers that this kind of product is passed.
        unsafe {
            match self.routed {
                None => Work::dense(Row::live(call.slice(AT.rows, self.rows)).len()),
                Some(routed) if routed.is_sorted => routed.sorted(call, AT.tiles, AT.members),
                Some(routed @ Routed { router, .. }) => {
                    if !routed.is_down && !router.is_shared() {
                        (*call.pointer::<ExpertReads>(AT.reads)).add_layer(router.chosen);
                    }
                    let scales = optional(call, AT.expert_scales, router.experts);
                    routed.alone(call.slice(AT.logits, router.experts), scales)
                }
            }
        }
    }

    fn twin<I: Number>(self, sizes: Sizes, call: &Call) {
        let (outputs, parts) = (self.outputs, self.parts);
        let joined = self.routed.map_or(1, Routed::joined);
        let shape @ [_, columns] = [outputs, self.columns / joined];
        let is_gate = matches!(self.epilogue, Epilogue::Gate(_));
        let multiply = |work: &Work| {
            let (expert, inputs) = (work.expert, work.inputs());
            // SAFETY: the launch passes buffers of the shapes that the kernel states, and the
            // epilogue writes none of these.
            let (weights, bias, input, squares) = unsafe {
                (
                    Matrix::of(call, AT.weights, expert, sizes, self.packing, shape),
                    optional(call, AT.bias, (expert + 1) * outputs),
                    call.slice::<I>(AT.input, inputs * columns),
                    optional(call, AT.squares, inputs * parts),
                )
            };
            let rows = work.rows.iter();
            let input = rows
                .clone()
                .map(|it| &input[it.input * columns..][..columns]);
            let sums = weights.multiply(0..columns, input);
            let finish = |(index, &row): (usize, &WorkRow)| {
                let scale = squares.map_or(1.0, |squares| {
                    let squares = &squares[row.input * parts..][..parts];
                    sizes.norm_scale(squares.iter().sum()) * I::HEADROOM
                });
                let share = if is_gate { 1.0 } else { row.weight };
                let bias = |n| bias.map_or(0.0, |it| it[expert * outputs + n] * share);
                let output = |n: usize| sums[n * work.rows.len() + index] * scale + bias(n);
                (row, Vec::from_iter((0..outputs).map(output)))
            };
            Vec::from_iter(rows.enumerate().map(finish))
        };
        // SAFETY: this is the kernel's twin.
        let work = unsafe { self.work(call) };
        let mut results: Vec<_> = work.par_iter().flat_map_iter(multiply).collect();
        for result in results.chunks_mut(joined) {
            let ((row, y), others) = result.split_first_mut().expect("no chunk is empty");
            for (_, other) in others {
                y.iter_mut().zip(other).for_each(|(to, x)| *to += *x);
            }
            // SAFETY: these are this product's arguments, and the row is one of its own.
            unsafe { epilogue::store::<I>(self.epilogue, self.tiling.tile, sizes, call, *row, y) };
        }
    }
}
