//! `kernels/rowwise/add_norm.hip`.

use super::arguments::{arguments, optional};
use super::source::{KernelSource, Recipe, float};
use super::tiled_linear::add_splits;
use super::{Row, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};

arguments! {
    rows: "const Row*",
    sums: "const float*",
    /// With 0, it only normalises.
    splits: "u32",
    /// May be null.
    bias: "const float*",
    /// Null without a norm of the product.
    post_gain: "const float*",
    gain: "const float*",
    residual: "float*",
    normed: "Input::Stored*",
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AddNorm {
    /// The type of the next product's input.
    pub input: DType,
    /// Whether the product is normalised before it is added, and what it is multiplied by.
    pub post_norm: bool,
    pub scale: f32,
}

impl AddNorm {
    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let recipe = Recipe {
            name: if self.post_norm {
                "norm_add_norm"
            } else {
                "add_norm"
            }
            .into(),
            threads: (sizes.hidden_pitch / 4).next_multiple_of(64).min(512),
            input: self.input,
            macros: vec![("OUTPUT_SCALE", float(self.scale))],
            defines: vec![("POST_NORM", self.post_norm.into())],
            ..Recipe::new("add_norm", "rowwise/add_norm.hip", PARAMETERS)
        };
        recipe.build(
            sizes,
            move |call| with_number!(self.input, I => twin::<I>(self.scale, sizes, call)),
        )
    }
}

fn twin<I: Number>(output_scale: f32, sizes: Sizes, call: &Call) {
    let (count, pitch) = (call.grid().x as usize, sizes.hidden_pitch);
    let splits = call.value::<u32>(AT.splits) as usize;
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, sums, bias, post_gain, gain, residual, normed) = unsafe {
        (
            Row::live(call.slice(AT.rows, count)),
            call.slice::<f32>(AT.sums, splits * count * pitch),
            optional(call, AT.bias, pitch),
            optional(call, AT.post_gain, pitch),
            call.slice::<f32>(AT.gain, pitch),
            call.slice_mut::<f32>(AT.residual, count * pitch),
            call.slice_mut::<I>(AT.normed, count * pitch),
        )
    };
    let norm_scale = |row: &[f32]| sizes.norm_scale(row.iter().map(|x| x * x).sum());
    let each = residual.chunks_mut(pitch).zip(normed.chunks_mut(pitch));
    for (index, (residual, normed)) in each.take(rows.len()).enumerate() {
        if post_gain.is_none() && output_scale == 1.0 {
            add_splits(residual, bias, sums, index, count);
        } else {
            let mut product = vec![0.0; pitch];
            add_splits(&mut product, bias, sums, index, count);
            let scale = output_scale * post_gain.map_or(1.0, |_| norm_scale(&product));
            for (n, to) in residual.iter_mut().enumerate() {
                *to += product[n] * scale * post_gain.map_or(1.0, |it| it[n]);
            }
        }
        let scale = norm_scale(residual);
        for ((to, x), gain) in normed.iter_mut().zip(&*residual).zip(gain) {
            *to = I::narrow(x * scale * gain);
        }
    }
}
