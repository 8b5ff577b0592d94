//! The decoder's kernels. Each module pairs a source in `kernels/` with its parameters and its Rust
//! twin, which is the CPU back end's kernel and the reference that the GPU's is tested against.
#![allow(unsafe_code)]

pub(super) mod add_norm;
mod arguments;
pub(super) mod attention;
mod blocked;
mod catalog;
pub(super) mod embed;
pub(super) mod epilogue;
pub(super) mod gate;
pub(super) mod gather;
mod layout;
pub(super) mod matmul;
mod matrix;
mod number;
mod packing;
pub(super) mod product;
pub(super) mod random;
pub(super) mod rotate;
pub(super) mod sample;
mod source;
pub(super) mod top_logprobs;
mod tuning;

pub(super) use self::arguments::Arguments;
pub(super) use self::attention::Attention;
pub(super) use self::catalog::{Catalog, Kernels, Planned};
pub(super) use self::embed::Embed;
pub(super) use self::epilogue::Epilogue;
pub(super) use self::layout::{Choice, NONE, PAGE_TOKENS, Row, RowRequest, Sequence, Sizes, Tile};
pub(super) use self::matmul::Matmul;
pub(super) use self::number::{narrowed, widened};
pub(super) use self::packing::{Layout, Packing, STRIP, pack_row};
pub(super) use self::product::Product;
use self::source::KernelSource;
pub(super) use self::tuning::Target;
use super::checkpoint::DType;
use crate::cpu::Call;

/// A kind of matrix unit. The numbers are those of `kernels/units/instructions.hip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Unit {
    Mma = 1,
    Mfma = 2,
    Wmma3 = 3,
    Wmma4 = 4,
}

/// A kernel, with everything that is fixed when it is compiled but the model's [`Sizes`]. A `DType`
/// is that of the products' inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Spec {
    Embed(Embed),
    Product(Product),
    Matmul(Matmul),
    Rotate,
    Attention(Attention),
    AddNorm(DType),
    Gate(DType),
    Gather { from: DType, to: DType },
    Cutoff,
    Pick,
    TopLogprobs,
    Randomise,
}

impl Spec {
    fn source(self, sizes: Sizes) -> KernelSource {
        match self {
            Self::Embed(embed) => embed.source(sizes),
            Self::Product(product) => product.source(sizes),
            Self::Matmul(matmul) => matmul.source(sizes),
            Self::Rotate => rotate::source(sizes),
            Self::Attention(attention) => attention.source(sizes),
            Self::AddNorm(input) => add_norm::source(sizes, input),
            Self::Gate(input) => gate::source(sizes, input),
            Self::Gather { from, to } => gather::source(sizes, from, to),
            Self::Cutoff => sample::cutoff_source(sizes),
            Self::Pick => sample::pick_source(sizes),
            Self::TopLogprobs => top_logprobs::source(sizes),
            Self::Randomise => random::source(sizes),
        }
    }
}

/// The `len` floats of a twin's argument at `position`, unless that is null.
///
/// # Safety
/// As for [`Call::slice`], if it is not null.
unsafe fn optional(call: &Call, position: usize, len: usize) -> Option<&[f32]> {
    // SAFETY: the caller vouches for the buffer.
    (!call.pointer::<f32>(position).is_null()).then(|| unsafe { call.slice(position, len) })
}

#[cfg(test)]
mod tests;
