//! What a benchmark found, and its table.

use std::fmt;

use super::{Mode, Samples};

/// The speeds of two modes that gave the same results. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Tokens per second in each timed eager pass.
    pub eager: Samples,
    /// Tokens per second in each timed pass by replay.
    pub replay: Samples,
}

impl Report {
    /// How many times as fast replay is as eager, by their medians.
    pub fn ratio(&self) -> f64 {
        self.replay.median() / self.eager.median()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mode      tokens/s     slowest     fastest   ratio")?;
        for (mode, rates) in [(Mode::Eager, &self.eager), (Mode::Replay, &self.replay)] {
            let (median, slowest, fastest) = (rates.median(), rates.min(), rates.max());
            let ratio = median / self.eager.median();
            write!(
                f,
                "\n{mode:<6} {median:11.1} {slowest:11.1} {fastest:11.1} {ratio:7.2}"
            )?;
        }
        Ok(())
    }
}
