//! The decoder's kernels. Each module pairs a source in `kernels/` with its parameters and its Rust
//! twin, which is the CPU back end's kernel and the reference that the GPU's is tested against.
#![allow(unsafe_code)]

pub(super) mod accept;
pub(super) mod add_norm;
mod arguments;
pub(super) mod attention;
pub(super) mod cap;
mod catalog;
pub(super) mod checks;
pub(super) mod choose;
mod cpu;
pub(super) mod delta;
pub(super) mod draw;
pub(super) mod embed;
pub(super) mod epilogue;
pub(super) mod fold;
pub(super) mod fused_linear;
pub(super) mod gate;
pub(super) mod gather;
pub(super) mod join;
pub(super) mod ngram;
pub(super) mod random;
pub(super) mod rotate;
pub(super) mod route;
pub(super) mod sample;
mod sizes;
mod source;
mod structs;
pub(super) mod tiled_linear;
pub(super) mod top_logprobs;
mod tuning;
pub(super) mod work;

pub(super) use self::arguments::Arguments;
pub(super) use self::catalog::{Catalog, Kernels, Planned, Spec};
pub(super) use self::sizes::{Heads, Sizes};
pub(super) use self::structs::{
    Choice, Cutoff, ExpertReads, GROUP_ROWS, MOST_DRAFTS, MOST_GROUPS, NONE, PAGE_TOKENS, Picking,
    Row, RowRequest, Sequence, Tile,
};
pub(super) use self::tuning::{Family, Target};

#[cfg(test)]
mod tests;
#[cfg(test)]
pub(super) use self::tests::gpu;
