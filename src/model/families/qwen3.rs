//! Dense Qwen3: Qwen2 with a norm on each query and key head in place of the biases.

use super::{llama, qwen2};
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::layers::Architecture;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    gguf_name: "qwen3",
    defaults: || {
        let mut defaults = qwen2::defaults();
        defaults["head_dim"] = 128.into();
        defaults
    },
    describe,
    ..qwen2::FAMILY
};

fn describe(config: &Config) -> Result<Architecture> {
    with_windows(config, &qwen2::windows(config)?)
}

pub(super) fn with_windows(config: &Config, windows: &[Option<usize>]) -> Result<Architecture> {
    let mut attention = config.attention(config.biases()?, config.rope()?);
    attention.head_norms = true;
    llama::with_windows(config, &attention, windows)
}
