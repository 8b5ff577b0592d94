//! `kernels/rowwise/add_norm.hip`.

use super::arguments::{arguments, optional};
use super::source::{KernelSource, Recipe};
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
    gain: "const float*",
    residual: "float*",
    normed: "Input::Stored*",
}

pub(super) fn source(sizes: Sizes, input: DType) -> KernelSource {
    let recipe = Recipe {
        threads: (sizes.hidden_pitch / 4).next_multiple_of(64).min(512),
        input,
        ..Recipe::new("add_norm", "rowwise/add_norm.hip", PARAMETERS)
    };
    recipe.build(
        sizes,
        move |call| with_number!(input, I => twin::<I>(sizes, call)),
    )
}

fn twin<I: Number>(sizes: Sizes, call: &Call) {
    let (count, pitch) = (call.grid().x as usize, sizes.hidden_pitch);
    let splits = call.value::<u32>(AT.splits) as usize;
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, sums, bias, gain, residual, normed) = unsafe {
        (
            Row::live(call.slice(AT.rows, count)),
            call.slice::<f32>(AT.sums, splits * count * pitch),
            optional(call, AT.bias, pitch),
            call.slice::<f32>(AT.gain, pitch),
            call.slice_mut::<f32>(AT.residual, count * pitch),
            call.slice_mut::<I>(AT.normed, count * pitch),
        )
    };
    let each = residual.chunks_mut(pitch).zip(normed.chunks_mut(pitch));
    for (index, (residual, normed)) in each.take(rows.len()).enumerate() {
        add_splits(residual, bias, sums, index, count);
        let scale = sizes.norm_scale(residual.iter().map(|x| x * x).sum());
        for ((to, x), gain) in normed.iter_mut().zip(&*residual).zip(gain) {
            *to = I::narrow(x * scale * gain);
        }
    }
}
