//! `kernels/gemv.hip`, `gemm.hip` and `packed_product.hip`, which compute the same and share a twin.

use super::arguments::arguments;
use super::matrix::Matrix;
use super::number::{Number, with_number};
use super::source::{KernelSource, Recipe, hip};
use super::{Epilogue, Packing, Row, STRIP, Sizes, Unit, epilogue};
use crate::cpu::Call;
use crate::model::checkpoint::DType;

// The epilogue's own parameters follow these.
arguments! {
    weights: "const Weight::Stored*",
    /// Null without a bias.
    bias: "const float*",
    rows: "const Row*",
    input: "const Input::Stored*",
    /// Null without a norm.
    squares: "const float*",
}

/// How a block shares out its work. The kernels' sources explain the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub threads: usize,
    pub tile: usize,
    pub depth: usize,
    pub resident: usize,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::model) struct Product {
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

impl Product {
    pub fn blocks(&self) -> usize {
        self.outputs / self.tiling.tile
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let on_unit = |unit: Unit| {
            let files = vec![hip!("units/instructions"), hip!("units/direct")];
            (
                files,
                vec![("UNIT", unit as usize), ("UNIT_TYPE", self.input as usize)],
            )
        };
        let (kind, file, mut files, mut defines) = match self.tiling.method {
            Method::Gemv { lanes, loads } => {
                let defines = vec![("LANES", lanes), ("LOADS", loads)];
                ("gemv", hip!("gemv"), Vec::new(), defines)
            }
            Method::Gemm { unit, pass_rows } => {
                let (files, mut defines) = on_unit(unit);
                defines.push(("PASS_ROWS", pass_rows));
                ("gemm", hip!("gemm"), files, defines)
            }
            Method::Packed { unit, teams } => {
                let (files, mut defines) = unit.map_or((vec![hip!("units/dot")], vec![]), on_unit);
                let strips = self.tiling.tile / teams / STRIP;
                defines.extend([("TEAMS", teams), ("STRIPS", strips)]);
                ("packed", hip!("packed_product"), files, defines)
            }
        };
        files.extend([hip!("epilogue"), file]);
        defines.extend([
            ("EPILOGUE", self.epilogue as usize),
            ("ROWS", self.rows),
            ("OUTPUTS", self.outputs),
            ("COLUMNS", self.columns),
            ("BIAS", self.bias.into()),
            ("PARTS", self.parts),
            ("TILE", self.tiling.tile),
            ("DEPTH", self.tiling.depth),
        ]);
        let (epilogue, targets) = (self.epilogue, self.epilogue.parameters());
        let shape = format!("{}x{}x{}", self.rows, self.outputs, self.columns);
        let mut recipe = Recipe {
            entry: "product",
            name: format!("{kind}-{epilogue:?}-{shape}").to_lowercase(),
            files,
            parameters: PARAMETERS,
            macros: vec![
                ("TARGETS", targets.declared()),
                ("TARGET_NAMES", targets.names()),
            ],
            threads: self.tiling.threads,
            resident: self.tiling.resident,
            input: self.input,
            defines,
            overlap: true,
        };
        if let Some(packing) = self.packing {
            packing.apply(&mut recipe);
        }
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
                super::optional(call, AT.bias, outputs),
                Row::live(call.slice(AT.rows, self.rows)),
                call.slice::<I>(AT.input, self.rows * columns),
                super::optional(call, AT.squares, self.rows * parts),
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
            unsafe { epilogue::store::<I>(self, sizes, call, index, row, &y) };
        }
    }
}
