//! A small difference between two noisy times, and how well it is known.

use crate::timing::median;

/// A median and its 95% confidence interval, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// How much longer `ours` took than `theirs` in the same round. With no `theirs`, all of it.
    pub fn of_excess(ours: &[f64], theirs: Option<&[f64]>) -> Self {
        let excess = |(round, ns)| ns - theirs.map_or(0.0, |theirs| theirs[round]);
        let mut excess: Vec<f64> = ours.iter().enumerate().map(excess).collect();
        excess.sort_by(f64::total_cmp);
        // The number of rounds below the true median is binomial, with a deviation of √n / 2.
        let rounds = excess.len() as f64;
        let rank = ((rounds - 1.96 * rounds.sqrt()) / 2.0 - 1.0).max(0.0) as usize;
        Self {
            median: median(&excess),
            low: excess[rank],
            high: excess[excess.len() - 1 - rank],
        }
    }

    pub fn per(self, count: u32) -> Self {
        let [median, low, high] =
            [self.median, self.low, self.high].map(|ns| ns / f64::from(count));
        Self { median, low, high }
    }
}
