//! Checkpoints, tokenizers and the hub, through the public API. None of it needs a device.

#[path = "../common/scratch.rs"]
mod scratch;

mod config;
mod control;
mod decoding;
mod experts;
mod fixture;
mod fp8;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod hybrids;
#[cfg(feature = "hub")]
mod mock_hub;
mod sampling;
mod templates;
mod tokenizer;
mod weights;
