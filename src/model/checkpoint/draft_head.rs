//! Finds a model's draft head. The model does without it, so a fault there is noted and not raised.
//!
//! Its tensors get the names of one more layer, as GGUF has them. Safetensors have them under `mtp.`.

use std::mem::take;

use super::Checkpoint;
use crate::model::config::Config;
use crate::model::error::Result;
use crate::model::layers::{Share, Stored};

/// The tensors that the model needs, and those that its draft head does, if it has one.
pub(super) fn expected_tensors(config: &Config) -> Result<(Vec<Stored>, Vec<Stored>)> {
    let prefix = format!("model.layers.{}.", config.layers);
    let all = Share::tensors(&config.architecture()?)?.into_iter();
    Ok(all.partition(|it| !it.name.starts_with(&prefix)))
}

/// The usual name of a tensor in safetensors, if it is the draft head's.
pub(super) fn tensor_name(config: &Config, stored: &str) -> Option<String> {
    let own = stored.trim_start_matches("model.").strip_prefix("mtp.")?;
    let own = own.strip_prefix("layers.0.").unwrap_or(own);
    (config.family.tensor_name)(&format!("model.layers.{}.{own}", config.layers))
}

impl Checkpoint {
    /// Adds the `expected` tensors of a draft head, or none of them. `find` fills and checks a
    /// checkpoint that has no others.
    pub(super) fn add_draft_head(
        &mut self,
        expected: Vec<Stored>,
        find: impl FnOnce(&mut Self, Vec<Stored>) -> Result<()>,
    ) {
        if expected.is_empty() {
            return;
        }
        let (mut tensors, mut stacks) = (take(&mut self.tensors), take(&mut self.stacks));
        match find(self, expected) {
            Ok(()) => {
                tensors.append(&mut self.tensors);
                stacks.append(&mut self.stacks);
            }
            Err(cause) => self.config.drop_draft_head(&cause),
        }
        (self.tensors, self.stacks) = (tensors, stacks);
    }
}

#[cfg(test)]
mod tests;
