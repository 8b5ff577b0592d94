//! Finds and checks the scales of matrices that safetensors hold in block-scaled FP8.

use serde_json::{Value, json};

use super::Checkpoint;
use crate::model::error::Result;
use crate::model::formats::files;
use crate::model::quant::blocks::BlockType;
use crate::model::quant::fp8::{SIDE, is_usable};
use crate::model::quant::{Arrangement, Format, Rows, Tensor};

pub(super) const KEY: &str = "quantization_config";
const SUFFIX: &str = "_scale_inv";

/// Whether these settings of quantisation are the ones that are implemented.
pub(super) fn is_block_scaled(settings: &Value) -> bool {
    let is_usual = |key: &str, usual: &str| settings[key].is_null() || settings[key] == usual;
    settings["quant_method"] == "fp8"
        && settings["weight_block_size"] == json!([SIDE, SIDE])
        && is_usual("fmt", "e4m3")
        && is_usual("activation_scheme", "dynamic")
}

impl Checkpoint {
    /// The name of the scales of a tensor, if it is a matrix in FP8.
    fn scales_of(&self, name: &str) -> Option<String> {
        let (_, entry) = self.tensors.get(name)?;
        let is_fp8 = entry.format.as_ref().is_err_and(|it| it == "F8_E4M3");
        let is_declared = || self.config.settings().get(KEY).is_some_and(is_block_scaled);
        (is_fp8 && entry.shape.len() == 2 && is_declared()).then(|| format!("{name}{SUFFIX}"))
    }

    /// The name and the shape of the scales that a tensor of this shape calls for, if any.
    pub(super) fn expected_scales(
        &self,
        name: &str,
        shape: &[usize],
    ) -> Option<(String, Vec<usize>)> {
        let squares = shape.iter().map(|it| it.div_ceil(SIDE));
        Some((self.scales_of(name)?, squares.collect()))
    }

    /// The rows of one stored tensor, with their scales if they have any.
    pub(super) fn own_rows(&self, name: &str) -> Result<Rows<'_>> {
        let Some(scales) = self.scales_of(name) else {
            return self.tensor(name).map(Rows::from);
        };
        let (format, bytes) = (Format::Blocks(BlockType::FP8), self.bytes(name)?);
        Ok(Rows {
            arrangement: Arrangement::ScaledSquares(self.tensor(&scales)?),
            ..Tensor { format, bytes }.into()
        })
    }

    pub(super) fn check_scales(&self) -> Result<()> {
        for name in self.tensors.keys().filter_map(|it| self.scales_of(it)) {
            let scales = self.tensor(&name)?.to_f32();
            if let Some(scale) = scales.into_iter().find(|it| !is_usable(*it)) {
                let problem =
                    format!("has {scale} in `{name}`, but a scale must be a number below 256");
                return Err(files::damaged(self.find(&name)?.0.path(), problem));
            }
        }
        Ok(())
    }
}
