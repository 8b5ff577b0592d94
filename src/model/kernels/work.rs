//! `kernels/experts/work.hip`: which matrix a product reads, and for which rows.

use super::choose::Router;
use super::structs::{ExpertTile, Member};
use crate::cpu::Call;

/// What makes a product one with experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routed {
    pub router: Router,
    /// Whether it reads choices, and not the step's rows.
    pub is_down: bool,
    /// Whether `route` has listed its tiles. If not, the step has one row.
    pub is_sorted: bool,
    /// Whether the routing may be unfinished as it starts.
    pub awaits_routing: bool,
}

impl Routed {
    /// How many matrices it takes side by side.
    pub fn joined(self) -> usize {
        match self.is_down && !self.is_sorted {
            true => self.router.chosen,
            false => 1,
        }
    }

    pub(super) fn defines(self) -> Vec<(&'static str, usize)> {
        let own = [("IS_DOWN", self.is_down), ("IS_SORTED", self.is_sorted)];
        let own = own.map(|(name, value)| (name, value.into()));
        [&self.router.defines()[..], &own].concat()
    }

    /// The work of each tile.
    ///
    /// # Safety
    /// The arguments at these positions are as `route` left them, with a tile for each y of the grid.
    pub(super) unsafe fn sorted(self, call: &Call, tiles: usize, members: usize) -> Vec<Work> {
        let work = |tile: &ExpertTile| {
            let (first, count) = (tile.first as usize, usize::from(tile.count));
            // SAFETY: a tile's members are in the list.
            let members = &unsafe { call.slice::<Member>(members, first + count) }[first..];
            let row = |it: &Member| WorkRow {
                input: if self.is_down { it.choice } else { it.row }.into(),
                output: it.choice.into(),
                weight: it.weight,
            };
            Work {
                expert: tile.expert.into(),
                rows: members.iter().map(row).collect(),
            }
        };
        // SAFETY: the caller vouches for the tiles.
        let tiles = unsafe { call.slice::<ExpertTile>(tiles, call.grid().y as usize) };
        tiles.iter().filter(|it| it.count > 0).map(work).collect()
    }

    /// The work of each choice of a step's only row.
    pub(super) fn alone(self, logits: &[f32], scales: Option<&[f32]>) -> Vec<Work> {
        let work = |(k, (expert, weight))| {
            let (input, output) = if self.is_down { (k, 0) } else { (0, k) };
            let rows = vec![WorkRow {
                input,
                output,
                weight,
            }];
            Work { expert, rows }
        };
        let choices = self.router.choose(logits, scales);
        choices.into_iter().enumerate().map(work).collect()
    }
}

/// The rows that one matrix multiplies.
pub(super) struct Work {
    pub expert: usize,
    pub rows: Vec<WorkRow>,
}

#[derive(Clone, Copy)]
pub(super) struct WorkRow {
    pub input: usize,
    pub output: usize,
    pub weight: f32,
}

impl Work {
    /// That of a product without experts.
    pub fn dense(rows: usize) -> Vec<Self> {
        let row = |index| WorkRow {
            input: index,
            output: index,
            weight: 1.0,
        };
        let rows = Vec::from_iter((0..rows).map(row));
        Vec::from_iter((!rows.is_empty()).then_some(Self { expert: 0, rows }))
    }

    /// How many rows of input it reaches.
    pub fn inputs(&self) -> usize {
        self.rows.iter().map(|it| it.input + 1).fold(0, usize::max)
    }
}
