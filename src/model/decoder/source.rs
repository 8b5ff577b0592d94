//! Where a decoder's weights come from.

use crate::model::checkpoint::DType;
use crate::model::kernels::Sizes;
use crate::model::{Checkpoint, Config, Result};

/// The weights of a [`Decoder`](super::Decoder). A `&Checkpoint` converts into one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Source<'a> {
    /// A model's own. They keep the type that they are stored in; a mix of types becomes f32.
    Checkpoint(&'a Checkpoint),
    /// Random bf16 weights of a model's shape, made on the device, for timing. They are the same
    /// every time.
    Random(&'a Config),
}

impl<'a> From<&'a Checkpoint> for Source<'a> {
    fn from(checkpoint: &'a Checkpoint) -> Self {
        Self::Checkpoint(checkpoint)
    }
}

impl<'a> Source<'a> {
    /// The model's sizes and settings.
    pub fn config(self) -> &'a Config {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.config(),
            Self::Random(config) => config,
        }
    }

    pub(super) fn sizes(self) -> Result<Sizes> {
        self.config().validate()?;
        let weight_type = match self {
            Self::Checkpoint(checkpoint) => checkpoint.matrix_type().unwrap_or(DType::F32),
            Self::Random(_) => DType::Bf16,
        };
        Ok(Sizes::new(self.config(), weight_type))
    }
}
