//! `kernels/experts/route.hip`, and the twin of `kernels/experts/choose.hip`.

use bytemuck::Zeroable;

use super::arguments::{arguments, optional};
use super::source::{KernelSource, Recipe};
use super::structs::{ExpertReads, ExpertTile, Member};
use super::tiled_linear::add_splits;
use super::{Row, Sizes};
use crate::cpu::Call;

pub(crate) const MOST_EXPERTS: usize = 1 << 10;
/// The number of a choice is a `u16`.
pub(crate) const MOST_CHOSEN: usize = 16;
const THREADS: usize = 256;

arguments! {
    rows: "const Row*",
    count: "u32",
    sums: "const float*",
    splits: "u32",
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

/// How a row's experts follow from its router logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Router {
    pub experts: usize,
    pub chosen: usize,
    /// Whether the softmax is over the chosen experts alone.
    pub renormalises: bool,
}

impl Router {
    /// How many tiles of `tile_rows` the choices of so many `rows` can make.
    pub fn most_tiles(self, rows: usize, tile_rows: usize) -> usize {
        let choices = rows * self.chosen;
        // Each expert can leave one tile short.
        let tiles = (choices + self.experts.min(choices) * (tile_rows - 1)) / tile_rows;
        tiles.min(self.experts * rows.div_ceil(tile_rows))
    }

    pub fn grid(rows: usize, wave: usize) -> [usize; 3] {
        [rows.div_ceil(THREADS / wave), 1, 1]
    }

    fn mask(self) -> usize {
        self.experts.next_power_of_two() - 1
    }

    pub(super) fn defines(self) -> Vec<(&'static str, usize)> {
        vec![
            ("EXPERTS", self.experts),
            ("CHOSEN", self.chosen),
            ("RENORMALISES", self.renormalises.into()),
            ("EXPERT_MASK", self.mask()),
        ]
    }

    /// Each choice's expert and weight.
    pub(super) fn choose(self, logits: &[f32], scales: Option<&[f32]>) -> Vec<(usize, f32)> {
        let rounded = |logit: &f32| match logit.is_nan() {
            true => f32::NAN.abs(),
            false => f32::from_bits(logit.max(-1e30).to_bits() & !(self.mask() as u32)),
        };
        let mut ranked = Vec::from_iter(logits[..self.experts].iter().map(rounded).enumerate());
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        if self.renormalises {
            ranked.truncate(self.chosen);
        }
        let share = |logit: f32| (logit - ranked[0].1).exp();
        let total: f32 = ranked.iter().map(|it| share(it.1)).sum();
        let weigh = |&(at, logit): &(usize, f32)| {
            (at, share(logit) / total * scales.map_or(1.0, |it| it[at]))
        };
        ranked[..self.chosen].iter().map(weigh).collect()
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let pitch = sizes.pitch(self.experts);
        let recipe = Recipe {
            threads: THREADS,
            defines: [self.defines(), vec![("EXPERTS_PITCH", pitch)]].concat(),
            ..Recipe::new("route", "experts/route.hip", PARAMETERS)
        };
        recipe.build(sizes, move |call| self.twin(pitch, call))
    }

    fn twin(self, pitch: usize, call: &Call) {
        let [count, splits, tile_rows, most_tiles] =
            [AT.count, AT.splits, AT.tile_rows, AT.most_tiles]
                .map(|at| call.value::<u32>(at) as usize);
        // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
        let (rows, sums, bias, scales, members, tiles, reads) = unsafe {
            (
                Row::live(call.slice(AT.rows, count)),
                call.slice::<f32>(AT.sums, splits * count * pitch),
                optional(call, AT.bias, pitch),
                optional(call, AT.expert_scales, self.experts),
                call.slice_mut::<Member>(AT.members, self.experts * count),
                call.slice_mut::<ExpertTile>(AT.tiles, most_tiles),
                call.pointer::<ExpertReads>(AT.reads).as_mut(),
            )
        };
        let mut sizes = vec![0; self.experts];
        for index in 0..rows.len() {
            let mut logits = vec![0.0; pitch];
            add_splits(&mut logits, bias, sums, index, count);
            for (k, (expert, weight)) in self.choose(&logits, scales).into_iter().enumerate() {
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
}
