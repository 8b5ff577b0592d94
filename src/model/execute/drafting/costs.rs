//! What a model's steps cost on a device, for choosing rounds.

use crate::model::execute::source::Source;
use crate::model::kernels::Target;
use crate::model::layers::Share;
use crate::model::schedule::{Costs, Pace};

/// About how many kernels a layer launches.
const LAYER_LAUNCHES: usize = 5;

/// `models` are the model, and then any draft model.
pub(super) fn of(models: &[(Source<'_>, Share)], target: Target, is_gpu: bool) -> Costs {
    let ((source, share), (drafter, drafter_share)) = (&models[0], &models[models.len() - 1]);
    let pace = pace(target, share, is_gpu);
    let launches = |layers: usize| ((layers + 1) * LAYER_LAUNCHES) as f32 * pace.launch_bytes;
    let ([bytes, expert_bytes], (chosen, experts)) =
        (share.step_bytes(), share.routing().unwrap_or((1, 1)));
    let groups = share.needs.groups.iter();
    let draft_layers = if drafter_share.needs.is_draft {
        drafter.config().layers
    } else {
        1
    };
    Costs {
        pace,
        step: bytes as f32 + launches(source.config().layers),
        experts: (expert_bytes * experts) as f32,
        expert_share: chosen as f32 / experts as f32,
        state: share.needs.slot_bytes as f32,
        caches: groups
            .map(|it| (it.window.unwrap_or(usize::MAX), it.token_bytes as f32))
            .collect(),
        draft: drafter_share.draft_bytes() as f32 + launches(draft_layers),
    }
}

/// These are fitted to a CPU with AVX2 and to an NVIDIA H200, and rounded up. Other GPUs have not been
/// timed, so theirs are cautious.
fn pace(target: Target, share: &Share, is_gpu: bool) -> Pace {
    let sizes = share.needs.sizes;
    let (mut several, each_row) = match (is_gpu, target.has_matrix_units(sizes), sizes.is_packed) {
        (false, _, false) => (0.8, 0.25),
        (false, _, true) => (0.6, 0.5),
        (true, false, _) => (1.0, 0.15),
        (true, true, false) => (1.05, 0.015),
        (true, true, true) => (1.0, 0.04),
    };
    if is_gpu && !target.has_few_rows_tilings() {
        several += 0.2;
    }
    // Several rows must be sorted by expert, which takes more kernels.
    if is_gpu && share.routing().is_some() {
        several += 0.4;
    }
    Pace {
        several,
        each_row,
        pads: is_gpu,
        launch_bytes: if is_gpu { 6e6 } else { 0.0 },
    }
}
