//! `kernels/drafts/join.hip`.

use super::arguments::{arguments, optional};
use super::source::{KernelSource, Recipe};
use super::{Row, Sequence, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};

arguments! {
    rows: "const Row*",
    sequences: "const Sequence*",
    embedded: "const float*",
    residual: "float*",
    /// A row of the residual for each slot.
    kept: "float*",
    /// Of the last norms. The head's is null when it follows the model's rows.
    model_gain: "const float*",
    head_gain: "const float*",
    embedding_gain: "const float*",
    hidden_gain: "const float*",
    output: "Input::Stored*",
}

/// `input` is the type of its output.
pub(super) fn source(input: DType, sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: 1024,
        input,
        defines: vec![("JOINED_PITCH", sizes.pitch(2 * sizes.hidden))],
        ..Recipe::new("join", "drafts/join.hip", PARAMETERS)
    };
    recipe.build(
        sizes,
        move |call| with_number!(input, I => twin::<I>(sizes, call)),
    )
}

fn twin<I: Number>(sizes: Sizes, call: &Call) {
    let (count, hidden, pitch) = (call.grid().x as usize, sizes.hidden, sizes.hidden_pitch);
    let joined_pitch = sizes.pitch(2 * hidden);
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, embedded, residual, head_gain, [model_gain, embedding_gain, hidden_gain], output) = unsafe {
        (
            Row::live(call.slice(AT.rows, count)),
            call.slice::<f32>(AT.embedded, count * pitch),
            call.slice_mut::<f32>(AT.residual, count * pitch),
            optional(call, AT.head_gain, hidden),
            [AT.model_gain, AT.embedding_gain, AT.hidden_gain].map(|it| call.slice(it, hidden)),
            call.slice_mut::<I>(AT.output, count * joined_pitch),
        )
    };
    let norm = |row: &[f32], gain: &[f32]| {
        let scale = sizes.norm_scale(row[..hidden].iter().map(|x| x * x).sum());
        Vec::from_iter(row.iter().zip(gain).map(|(x, gain)| x * scale * gain))
    };
    for (index, row) in rows.iter().enumerate() {
        let (slot, residual) = (row.slot as usize, &mut residual[index * pitch..][..pitch]);
        // SAFETY: a live row names one of the sequences, and nothing else borrows its kept row.
        let (sequence, kept) = unsafe {
            (
                call.slice::<Sequence>(AT.sequences, slot + 1)[slot],
                &mut call.slice_mut::<f32>(AT.kept, (slot + 1) * pitch)[slot * pitch..],
            )
        };
        let state = match head_gain {
            Some(_) if sequence.drafted == 0 => norm(kept, model_gain),
            _ => norm(residual, head_gain.unwrap_or(model_gain)),
        };
        if head_gain.is_none() && row.length == sequence.position {
            kept[..hidden].copy_from_slice(&residual[..hidden]);
        }
        residual[..hidden].fill(0.0);
        let halves = [
            norm(&embedded[index * pitch..], embedding_gain),
            norm(&state, hidden_gain),
        ];
        for (to, x) in (output[index * joined_pitch..].iter_mut()).zip(halves.concat()) {
            *to = I::narrow(x);
        }
    }
}
