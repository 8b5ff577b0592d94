//! Constrained output through the public API, on the CPU and the tiny checkpoints.

#[path = "../common/scratch.rs"]
mod scratch;

mod refusals;
mod sampled;
