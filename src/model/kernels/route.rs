//! `kernels/experts/route.hip`.

use bytemuck::Zeroable;

use super::arguments::{arguments, optional};
use super::choose::Router;
use super::source::{KernelSource, Recipe};
use super::structs::{ExpertReads, ExpertTile, Member};
use super::tiled_linear::add_splits;
use super::{Row, Sizes};
use crate::cpu::Call;

const THREADS: usize = 256;

arguments! {
    rows: "const Row*",
    count: "u32",
    sums: "const float*",
    splits: "u32",
    /// Of a row of the sums, and where in it this router's logits begin.
    pitch: "u32",
    first_logit: "u32",
    /// May be null, as may the scales.
    bias: "const float*",
    expert_scales: "const float*",
    /// A counter for each expert, and one for the blocks. It leaves them at zero.
    counts: "u32*",
    members: "Member*",
    tiles: "ExpertTile*",
    tile_rows: "u32",
    most_tiles: "u32",
    /// Null if this step is not counted.
    reads: "ExpertReads*",
}

pub(crate) fn grid(rows: usize, wave: usize) -> [usize; 3] {
    [rows.div_ceil(THREADS / wave), 1, 1]
}

pub(super) fn source(router: Router, sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: THREADS,
        defines: router.defines(),
        ..Recipe::new("route", "experts/route.hip", PARAMETERS)
    };
    recipe.build(sizes, move |call| twin(router, call))
}

fn twin(router: Router, call: &Call) {
    let [pitch, first] = [AT.pitch, AT.first_logit].map(|at| call.value::<u32>(at) as usize);
    let [count, splits, tile_rows, most_tiles] =
        [AT.count, AT.splits, AT.tile_rows, AT.most_tiles].map(|at| call.value::<u32>(at) as usize);
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, sums, bias, scales, members, tiles, reads) = unsafe {
        (
            Row::live(call.slice(AT.rows, count)),
            call.slice::<f32>(AT.sums, splits * count * pitch),
            optional(call, AT.bias, pitch),
            optional(call, AT.expert_scales, router.experts),
            call.slice_mut::<Member>(AT.members, router.experts * count),
            call.slice_mut::<ExpertTile>(AT.tiles, most_tiles),
            call.pointer::<ExpertReads>(AT.reads).as_mut(),
        )
    };
    let mut sizes = vec![0; router.experts];
    for index in 0..rows.len() {
        let mut logits = vec![0.0; pitch];
        add_splits(&mut logits, bias, sums, index, count);
        for (k, (expert, weight)) in router
            .choose(&logits[first..], scales)
            .into_iter()
            .enumerate()
        {
            members[expert * count + sizes[expert]] = Member {
                row: index as u16,
                choice: (k * count + index) as u16,
                weight,
            };
            sizes[expert] += 1;
        }
    }
    let listed = sizes.iter().enumerate().flat_map(|(expert, &size)| {
        (0..size).step_by(tile_rows).map(move |first| ExpertTile {
            expert: expert as u16,
            count: tile_rows.min(size - first) as u16,
            first: (expert * count + first) as u32,
        })
    });
    tiles.fill(ExpertTile::zeroed());
    (listed.enumerate()).for_each(|(at, tile)| tiles[at] = tile);
    if let Some(reads) = reads {
        reads.add_layer(sizes.iter().filter(|it| **it > 0).count());
    }
}
