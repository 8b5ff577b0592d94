//! `kernels/experts/choose.hip`.

use super::cpu::sigmoid;

pub(crate) const MOST_EXPERTS: usize = 1 << 10;
/// The number of a choice is a `u16`.
pub(crate) const MOST_CHOSEN: usize = 16;

/// How a row's experts follow from its router logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Router {
    pub experts: usize,
    pub chosen: usize,
    pub weighing: Weighing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Weighing {
    SoftmaxOfChosen,
    SoftmaxOfAll,
    /// For a shared expert.
    Sigmoid,
}

impl Router {
    /// A shared expert is the only one of a mixture of its own.
    pub const SHARED: Self = Self {
        experts: 1,
        chosen: 1,
        weighing: Weighing::Sigmoid,
    };

    pub fn is_shared(self) -> bool {
        self == Self::SHARED
    }

    /// How many tiles of `tile_rows` the choices of so many `rows` can make.
    pub fn most_tiles(self, rows: usize, tile_rows: usize) -> usize {
        let choices = rows * self.chosen;
        // Each expert can leave one tile short.
        let tiles = (choices + self.experts.min(choices) * (tile_rows - 1)) / tile_rows;
        tiles.min(self.experts * rows.div_ceil(tile_rows))
    }

    fn mask(self) -> usize {
        self.experts.next_power_of_two() - 1
    }

    pub(super) fn defines(self) -> Vec<(&'static str, usize)> {
        vec![
            ("EXPERTS", self.experts),
            ("CHOSEN", self.chosen),
            (
                "RENORMALISES",
                (self.weighing == Weighing::SoftmaxOfChosen).into(),
            ),
            ("IS_SHARED", self.is_shared().into()),
            ("EXPERT_MASK", self.mask()),
        ]
    }

    /// Each choice's expert and weight.
    pub(super) fn choose(self, logits: &[f32], scales: Option<&[f32]>) -> Vec<(usize, f32)> {
        if self.is_shared() {
            return vec![(0, sigmoid(logits[0]))];
        }
        let rounded = |logit: &f32| match logit.is_nan() {
            true => f32::NAN.abs(),
            false => f32::from_bits(logit.max(-1e30).to_bits() & !(self.mask() as u32)),
        };
        let mut ranked = Vec::from_iter(logits[..self.experts].iter().map(rounded).enumerate());
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        if self.weighing == Weighing::SoftmaxOfChosen {
            ranked.truncate(self.chosen);
        }
        let share = |logit: f32| (logit - ranked[0].1).exp();
        let total: f32 = ranked.iter().map(|it| share(it.1)).sum();
        let weigh = |&(at, logit): &(usize, f32)| {
            (at, share(logit) / total * scales.map_or(1.0, |it| it[at]))
        };
        ranked[..self.chosen].iter().map(weigh).collect()
    }
}
