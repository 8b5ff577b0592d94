//! `kernels/linear/gemv.hip`, `gemm.hip` and `packed_product.hip`, which compute the same and share a twin.

use super::arguments::optional;
use super::cpu::Matrix;
use super::epilogue::{self, AT, Epilogue, PARAMETERS};
use super::source::{KernelSource, Recipe, float};
use super::structs::Unit;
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
    },
}

/// A weight matrix times the rows of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FusedLinear {
    pub epilogue: Epilogue,
    pub rows: usize,
    pub outputs: usize,
    pub columns: usize,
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
            Method::Packed { unit, teams } => {
                let defines = vec![
                    ("TEAMS", teams),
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
            Epilogue::Plain => {}
            Epilogue::Rotate(rotation) => defines.extend(rotation.defines()),
            Epilogue::Gate(activation) => defines.push(activation.define()),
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
        ]);
        macros.extend([
            ("TARGETS", targets.declared()),
            ("TARGET_NAMES", targets.names()),
        ]);
        let shape = format!("{}x{}x{}", self.rows, self.outputs, self.columns);
        let recipe = Recipe {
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
        recipe.build(
            sizes,
            move |call| with_number!(self.input, I => self.twin::<I>(sizes, call)),
        )
    }

    fn twin<I: Number>(self, sizes: Sizes, call: &Call) {
        let (outputs, columns, parts) = (self.outputs, self.columns, self.parts);
        // SAFETY: the launch passes buffers of the shapes that the kernel states, and the epilogue
        // writes none of these.
        let (weights, bias, rows, input, squares) = unsafe {
            (
                Matrix::of(call, AT.weights, sizes, self.packing, [outputs, columns]),
                optional(call, AT.bias, outputs),
                Row::live(call.slice(AT.rows, self.rows)),
                call.slice::<I>(AT.input, self.rows * columns),
                optional(call, AT.squares, self.rows * parts),
            )
        };
        let live = rows.len();
        if live == 0 {
            return;
        }
        let sums = weights.multiply(0..columns, input.chunks(columns).take(live));
        for (index, &row) in rows.iter().enumerate() {
            let scale = squares.map_or(1.0, |squares| {
                sizes.norm_scale(squares[index * parts..][..parts].iter().sum()) * I::HEADROOM
            });
            let output = |n: usize| sums[n * live + index] * scale + bias.map_or(0.0, |it| it[n]);
            let y: Vec<f32> = (0..outputs).map(output).collect();
            // SAFETY: these are this product's arguments, and the row is one of its own.
            unsafe {
                epilogue::store::<I>(self.epilogue, self.tiling.tile, sizes, call, index, row, &y)
            };
        }
    }
}
