//! A ready-made bucket: batch size and context length, each rounded up a ladder.

use crate::{Error, Result};

/// The shape that one graph serves. [`Ladders`] rounds a real shape up to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Bucket {
    /// The rows that the graph computes, padding included.
    pub batch: u32,
    /// The longest context that it covers, in tokens.
    pub context: u32,
}

/// The sizes that one dimension is rounded up to. The top is always one of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ladder {
    rungs: Rungs,
    top: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Rungs {
    Multiples(u32),
    List(Vec<u32>),
}

impl Ladder {
    /// Every size from 1 to `top`.
    pub fn exact(top: u32) -> Self {
        Self::steps(1, top)
    }

    /// The powers of two from `bottom` up, and `top`.
    pub fn powers_of_two(bottom: u32, top: u32) -> Self {
        let powers = (0..u32::BITS).map(|shift| 1 << shift);
        Self::list(
            powers
                .filter(|size| (bottom..top).contains(size))
                .chain([top]),
        )
    }

    /// The multiples of `step`, and `top`. A step of 0 counts as 1.
    pub fn steps(step: u32, top: u32) -> Self {
        let rungs = Rungs::Multiples(step.max(1));
        Self { rungs, top }
    }

    /// These sizes, in any order.
    pub fn list(sizes: impl IntoIterator<Item = u32>) -> Self {
        let mut sizes: Vec<u32> = sizes.into_iter().filter(|size| *size > 0).collect();
        sizes.sort_unstable();
        sizes.dedup();
        Self {
            top: sizes.last().copied().unwrap_or(0),
            rungs: Rungs::List(sizes),
        }
    }

    /// The lowest rung that is at least `size`.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] past the top.
    pub fn round_up(&self, size: u32) -> Result<u32> {
        self.rung_for(size).ok_or_else(|| Error::OutOfRange {
            what: "the size",
            value: size.to_string(),
            range: format!("the ladder, whose top is {}", self.top),
        })
    }

    /// Every rung, from the lowest.
    pub fn rungs(&self) -> impl Iterator<Item = u32> + '_ {
        std::iter::successors(self.rung_for(1), |rung| self.rung_for(rung.checked_add(1)?))
    }

    fn rung_for(&self, size: u32) -> Option<u32> {
        let size = Some(size.max(1)).filter(|size| *size <= self.top)?;
        Some(match &self.rungs {
            Rungs::Multiples(step) => size.div_ceil(*step).saturating_mul(*step).min(self.top),
            Rungs::List(sizes) => sizes[sizes.partition_point(|rung| *rung < size)],
        })
    }
}

/// The ladders of both dimensions of a [`Bucket`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ladders {
    /// For the number of rows.
    pub batch: Ladder,
    /// For the context length.
    pub context: Ladder,
}

impl Ladders {
    /// The smallest bucket that holds `shape`.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] past the top of either ladder.
    pub fn round_up(&self, shape: Bucket) -> Result<Bucket> {
        Ok(Bucket {
            batch: self.batch.round_up(shape.batch)?,
            context: self.context.round_up(shape.context)?,
        })
    }

    /// Every bucket, for capturing ahead of time.
    pub fn buckets(&self) -> impl Iterator<Item = Bucket> + '_ {
        let with_batch = |batch| {
            self.context
                .rungs()
                .map(move |context| Bucket { batch, context })
        };
        self.batch.rungs().flat_map(with_batch)
    }
}
