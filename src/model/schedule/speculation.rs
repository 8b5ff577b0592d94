//! How a decoder drafts.

use serde::{Deserialize, Serialize};

use super::costs::Costs;
use crate::model::layers::MOST_ROUND_ROWS;

/// Where a decoder gets *drafts*: guesses at the next tokens, which one step then checks together.
/// Such a step is a *round*. It gives the tokens of plain decoding, but for near ties.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Speculation {
    /// Every step gives one token for each sequence.
    Off,
    /// Takes whichever of the others the model has, and as many drafts as pay, down to none.
    #[default]
    Auto,
    /// Repeats what followed the longest match of the last tokens in the sequence's own text.
    Ngram,
    /// Runs the smaller model of a [`Source::WithDraft`](crate::model::Source::WithDraft).
    Draft,
    /// Runs the head for multi-token prediction that Qwen3.5's files carry.
    Mtp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Drafter {
    Ngram,
    /// A draft model or a draft head. No decoder has both.
    Model,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Round {
    pub drafter: Drafter,
    /// For each sequence.
    pub drafts: usize,
}

impl Round {
    /// The rows that each sequence has in a decode step.
    pub fn width(round: Option<Self>) -> usize {
        round.map_or(1, |it| it.drafts + 1)
    }
}

/// The rounds that a decoder may take. By default there are none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Drafting {
    /// The longest of each drafter.
    pub longest: Vec<Round>,
    /// If rounds are to be taken only when they pay.
    pub costs: Option<Costs>,
}

impl Drafting {
    pub fn is_on(&self) -> bool {
        !self.longest.is_empty()
    }

    /// Those that so many `sequences` can take, with each drafter's longest last.
    pub fn rounds(&self, sequences: usize) -> impl Iterator<Item = Round> {
        let most = (MOST_ROUND_ROWS / sequences).saturating_sub(1);
        (self.longest.iter()).flat_map(move |&it| {
            (1..=it.drafts.min(most)).map(move |drafts| Round { drafts, ..it })
        })
    }

    /// The most rows in a round of a `batch`, or 0 if there are no rounds.
    pub fn most_rows(&self, batch: usize) -> usize {
        let widest = self.longest.iter().map(|it| it.drafts + 1).max();
        (batch * widest.unwrap_or(0)).min(MOST_ROUND_ROWS)
    }
}
