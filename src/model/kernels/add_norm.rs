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
    /// Null without a second product. Its gain comes before that of the first.
    beside_sums: "const float*",
    beside_splits: "u32",
    beside_gains: "const float*",
    /// May be null.
    residual_scale: "const float*",
    /// `[norm][column]`
    gain: "const float*",
    residual: "float*",
    /// `[norm][row][column]`
    normed: "Input::Stored*",
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AddNorm {
    /// The type of the next product's input.
    pub input: DType,
    /// Whether the product is normalised before it is added, and what it is multiplied by.
    pub post_norm: bool,
    pub scale: f32,
    pub has_beside: bool,
    /// How many gains the next block has.
    pub norms: usize,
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
            defines: vec![
                ("POST_NORM", self.post_norm.into()),
                ("BESIDE", self.has_beside.into()),
                ("NORMS", self.norms),
            ],
            ..Recipe::new("add_norm", "rowwise/add_norm.hip", PARAMETERS)
        };
        recipe.build(
            sizes,
            move |call| with_number!(self.input, I => twin::<I>(self, sizes, call)),
        )
    }
}

fn twin<I: Number>(kernel: AddNorm, sizes: Sizes, call: &Call) {
    let (count, pitch) = (call.grid().x as usize, sizes.hidden_pitch);
    let len = |splits| call.value::<u32>(splits) as usize * count * pitch;
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, sums, bias, post_gain, beside, residual_scale, gains, residual, normed) = unsafe {
        (
            Row::live(call.slice(AT.rows, count)),
            call.slice::<f32>(AT.sums, len(AT.splits)),
            optional(call, AT.bias, pitch),
            optional(call, AT.post_gain, pitch),
            optional(call, AT.beside_sums, len(AT.beside_splits)).zip(optional(
                call,
                AT.beside_gains,
                2 * pitch,
            )),
            optional(call, AT.residual_scale, 1).map_or(1.0, |it| it[0]),
            call.slice::<f32>(AT.gain, kernel.norms * pitch),
            call.slice_mut::<f32>(AT.residual, count * pitch),
            call.slice_mut::<I>(AT.normed, kernel.norms * count * pitch),
        )
    };
    let normalised = |row: &[f32], gain: &[f32]| {
        let scale = sizes.norm_scale(row.iter().map(|x| x * x).sum());
        Vec::from_iter(row.iter().zip(gain).map(|(x, gain)| x * scale * gain))
    };
    for (index, residual) in residual.chunks_mut(pitch).take(rows.len()).enumerate() {
        let total = |bias, sums| {
            let mut product = vec![0.0; pitch];
            add_splits(&mut product, bias, sums, index, count);
            product
        };
        let mut product = total(bias, sums);
        if let Some((sums, gains)) = beside {
            let other = normalised(&total(None, sums), gains);
            product = normalised(&product, &gains[pitch..]);
            product.iter_mut().zip(other).for_each(|(to, x)| *to += x);
        }
        if let Some(gain) = post_gain {
            product = normalised(&product, gain);
        }
        for (to, x) in residual.iter_mut().zip(product) {
            *to = (*to + x * kernel.scale) * residual_scale;
        }
        for (norm, gain) in gains.chunks(pitch).enumerate() {
            let normed = normed[(norm * count + index) * pitch..].iter_mut();
            (normed.zip(normalised(residual, gain))).for_each(|(to, x)| *to = I::narrow(x));
        }
    }
}
