//! `kernels/gemv.hip` and `kernels/gemm.hip`, which compute the same thing and share a twin.

use rayon::prelude::*;

use super::number::{Number, dot, with_number};
use super::{Epilogue, KernelSource, Row, Sizes, epilogue};
use crate::cpu::Call;
use crate::model::checkpoint::DType;

/// The twin gives a thread at least this many multiplications at a time.
const WORK_PER_TASK: usize = 1 << 16;

/// A kind of matrix unit. The numbers are those of `kernels/matrix.hip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Unit {
    Mma = 1,
    Mfma = 2,
    Wmma3 = 3,
    Wmma4 = 4,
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
    Gemv { lanes: usize, loads: usize },
    Gemm { unit: Unit, pass_rows: usize },
}

/// A weight matrix times the rows of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::model) struct Product {
    pub epilogue: Epilogue,
    pub rows: usize,
    pub outputs: usize,
    pub columns: usize,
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

    pub(super) fn name(&self) -> String {
        let kind = match self.tiling.method {
            Method::Gemv { .. } => "gemv",
            Method::Gemm { .. } => "gemm",
        };
        let epilogue = format!("{:?}", self.epilogue).to_lowercase();
        format!(
            "{kind}-{epilogue}-{}x{}x{}",
            self.rows, self.outputs, self.columns
        )
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        const EPILOGUE: &str = include_str!("../../../kernels/epilogue.hip");
        const GEMV: &[&str] = &[EPILOGUE, include_str!("../../../kernels/gemv.hip")];
        const GEMM: &[&str] = &[
            EPILOGUE,
            include_str!("../../../kernels/matrix.hip"),
            include_str!("../../../kernels/gemm.hip"),
        ];
        let (files, mut defines) = match self.tiling.method {
            Method::Gemv { lanes, loads } => (GEMV, vec![("LANES", lanes), ("LOADS", loads)]),
            Method::Gemm { unit, pass_rows } => (
                GEMM,
                vec![("UNIT", unit as usize), ("PASS_ROWS", pass_rows)],
            ),
        };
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
        KernelSource {
            entry: "product",
            files,
            threads: self.tiling.threads,
            input: self.input,
            defines,
            overlap: true,
            twin: Box::new(
                move |call| with_number!(sizes.weight_type, W => with_number!(self.input, I => self.twin::<W, I>(sizes, call))),
            ),
        }
    }

    fn twin<W: Number, I: Number>(self, sizes: Sizes, call: &Call) {
        let Self {
            outputs,
            columns,
            parts,
            ..
        } = self;
        // SAFETY: the launch passes buffers of the shapes that the kernel states, and the epilogue
        // writes none of these.
        let (weights, bias, rows, input, squares) = unsafe {
            (
                call.slice::<W>(0, outputs * columns),
                call.slice::<f32>(1, if self.bias { outputs } else { 0 }),
                call.slice::<Row>(2, self.rows),
                call.slice::<I>(3, self.rows * columns),
                call.slice::<f32>(4, self.rows * parts),
            )
        };
        let live = rows.iter().take_while(|row| row.length > 0).count();
        if live == 0 {
            return;
        }
        let input: Vec<f32> = input[..live * columns].iter().map(|x| x.widen()).collect();
        let mut sums = vec![0.0; outputs * live];
        (sums.par_chunks_mut(live).zip(weights.par_chunks(columns)))
            .with_min_len(WORK_PER_TASK.div_ceil(live * columns))
            .for_each(|(sums, weights)| {
                for (sum, x) in sums.iter_mut().zip(input.chunks(columns)) {
                    *sum = dot(weights, x);
                }
            });

        for (index, &row) in rows[..live].iter().enumerate() {
            let square =
                squares[index * parts..][..parts].iter().sum::<f32>() / sizes.hidden as f32;
            let scale = if parts > 0 {
                (square + sizes.epsilon).sqrt().recip()
            } else {
                1.0
            };
            let output = |n: usize| sums[n * live + index] * scale + bias.get(n).unwrap_or(&0.0);
            let y: Vec<f32> = (0..outputs).map(output).collect();
            // SAFETY: these are this product's arguments, and the row is one of its own.
            unsafe { epilogue::store::<I>(self, sizes, call, index, row, &y) };
        }
    }
}
