//! The families of models. Each file reads its settings, and returns what the model computes.

mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod granitemoe;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod shapes;
mod smollm3;

use super::config::Family;

/// Of those that have the same name in GGUF, the first reads such files.
pub(super) const FAMILIES: &[&Family] = &[
    &mistral::FAMILY,
    &llama::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &smollm3::FAMILY,
    &granite::FAMILY,
    &gemma3::FAMILY,
    &qwen3_moe::FAMILY,
    &granitemoe::FAMILY,
    &gpt_oss::FAMILY,
    &gemma4::FAMILY,
    &qwen3_5::FAMILY,
    &qwen3_5_moe::FAMILY,
];

/// The cure for any other.
pub(super) const KNOWN: &str = "use a llama, mistral, qwen2, qwen3, qwen3_moe, qwen3_5, qwen3_5_moe, \
     smollm3, granite, granitemoe, gemma3, gemma4 or gpt_oss model";
