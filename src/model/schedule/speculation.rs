//! How a decoder drafts.

use serde::{Deserialize, Serialize};

/// The most drafts that a round checks for a sequence. Two queued rounds then span a page at most.
pub(crate) const MOST_DRAFTS: usize = 15;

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
