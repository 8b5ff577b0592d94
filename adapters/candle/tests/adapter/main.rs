//! The adapter's tests, on the example's Llama. Those that need an NVIDIA GPU are ignored.

#[path = "../../examples/llama/decoder.rs"]
mod decoder;
#[path = "../../examples/llama/model.rs"]
mod model;
#[path = "../../examples/llama/random.rs"]
mod random;

mod cpu;
mod fixture;
mod hazards;
mod memory;
mod replay;
