//! The families of models. Each file reads its settings, and returns what the model computes.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod shapes;

use super::config::Family;

/// Of those that have the same name in GGUF, the first reads such files.
pub(super) const FAMILIES: &[&Family] = &[
    &llama::FAMILY,
    &mistral::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
];

/// The cure for any other.
pub(super) const KNOWN: &str = "use a llama, mistral, qwen2 or qwen3 model";
