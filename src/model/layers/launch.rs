//! What the builder makes: launches whose buffers are named, and not yet allocated.

use std::ops::Range;

use crate::Rect;
use crate::model::kernels::Planned;
use crate::model::quant::DType;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Launch {
    Kernel(Planned, Vec<Operand>),
    /// With its weights, input and output.
    Blas(Gemm, [Operand; 3]),
    /// Sums f32 over the ranks.
    AllReduce(Operand),
    AllGather(Operand),
    /// Copies f32.
    Copy {
        to: Operand,
        from: Operand,
        rect: Rect,
    },
}

/// `[rows][outputs]` sums, from `[rows][columns]` inputs and `[outputs][columns]` weights.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(crate) struct Gemm {
    pub rows: usize,
    pub outputs: usize,
    pub columns: usize,
    pub output_type: DType,
}

/// An argument. A number in brackets is a place in the list of such things.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    Null,
    Number(u32),
    Matrix(usize),
    Vector(usize),
    Scratch(usize),
    /// One layer's KV cache.
    Cache(usize),
    /// The page tables of a group of layers. Those of the first group are the start of all.
    Tables(usize),
    TablePitch,
    /// The recurrent state of every sequence and snapshot.
    Slots,
    /// Each sequence's tokens and drafts, by position. Null if the decoder makes no drafts.
    Text,
    TextPitch,
    Frequencies,
    // The host writes or reads the rest.
    DecodeRequests,
    PrefillRequests,
    Tiles,
    Runs,
    Chunks,
    SampledRows,
    Sequences,
    Biases,
    Counts,
    Masks,
    Choices,
    Likeliest,
    ExpertReads,
}

/// Who has a scratch buffer. Steps of different sizes keep their own, since what pads a row, and
/// every counter of arrivals, must stay zero from step to step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Workspace {
    Decode { rows: usize },
    Prefill,
    Shared,
}

/// Memory that a step's kernels pass to each other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scratch {
    Buffer {
        workspace: Workspace,
        label: &'static str,
        /// Of a padded row. Buffers that differ in it are not shared.
        pitch: usize,
        bytes: usize,
    },
    /// Some bytes of an earlier entry.
    View(usize, Range<usize>),
}

impl Scratch {
    pub fn own_bytes(&self) -> usize {
        match *self {
            Self::Buffer { bytes, .. } => bytes,
            Self::View(..) => 0,
        }
    }
}
