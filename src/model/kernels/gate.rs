//! `kernels/rowwise/gate.hip`.

use super::arguments::arguments;
use super::source::{KernelSource, Recipe, float};
use super::{Row, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};

const PAIRS_PER_BLOCK: usize = 256 * 8;

arguments! {
    rows: "const Row*",
    pairs: "const Input::Stored*",
    output: "Input::Stored*",
}

/// What is applied to a gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    Silu,
    /// GELU's approximation by tanh.
    Gelu,
    /// gpt-oss's: `(up + 1) × gate × sigmoid(slope × gate)`, with both cut to the limit.
    Clamped {
        slope: f32,
        limit: f32,
    },
}

impl Activation {
    pub(super) fn macros(self) -> Vec<(&'static str, String)> {
        match self {
            Self::Silu => Vec::new(),
            Self::Gelu => vec![("GELU", "1".into())],
            Self::Clamped { slope, limit } => {
                vec![("GATE_SLOPE", float(slope)), ("GATE_LIMIT", float(limit))]
            }
        }
    }

    /// `glu` of `kernels/common/numbers.hip`.
    pub(super) fn glu(self, gate: f32, up: f32) -> f32 {
        let slope = (2.0 / std::f32::consts::PI).sqrt();
        match self {
            Self::Silu => up * (gate / (1.0 + (-gate).exp())),
            Self::Gelu => {
                up * (0.5 * gate * (1.0 + (slope * (gate + 0.044_715 * gate.powi(3))).tanh()))
            }
            Self::Clamped { slope, limit } => {
                let gate = gate.clamp(f32::NEG_INFINITY, limit);
                (up.clamp(-limit, limit) + 1.0) * gate / (1.0 + (-slope * gate).exp())
            }
        }
    }
}

/// Combines the pairs of gate and up that BLAS has left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gate {
    pub input: DType,
    pub activation: Activation,
    /// The pairs of a row.
    pub pitch: usize,
}

impl Gate {
    pub fn grid(self, rows: usize) -> [usize; 3] {
        [self.pitch.div_ceil(PAIRS_PER_BLOCK), rows, 1]
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let recipe = Recipe {
            input: self.input,
            macros: self.activation.macros(),
            defines: vec![("MLP_PITCH", self.pitch)],
            ..Recipe::new("gate", "rowwise/gate.hip", PARAMETERS)
        };
        recipe.build(
            sizes,
            move |call| with_number!(self.input, I => twin::<I>(self, call)),
        )
    }
}

fn twin<I: Number>(kernel: Gate, call: &Call) {
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (pairs, output) = unsafe {
        let len = Row::live(call.slice(AT.rows, call.grid().y as usize)).len() * kernel.pitch;
        (
            call.slice::<[I; 2]>(AT.pairs, len),
            call.slice_mut::<I>(AT.output, len),
        )
    };
    for (to, [gate, up]) in output.iter_mut().zip(pairs) {
        *to = I::narrow(kernel.activation.glu(gate.widen(), up.widen()));
    }
}
