//! What the batcher asks of a step.

use serde::{Deserialize, Serialize};

use super::speculation::Round;
use crate::model::kernels::{MOST_GROUPS, RowRequest, Sequence};

/// The work of one step. A sequence's rows are adjacent, with consecutive positions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub admitted: Vec<Admission>,
    pub corrections: Vec<Correction>,
    pub rows: Vec<RowRequest>,
    /// If it is a round. Every sequence then has a row for its last token, and one for each draft.
    pub round: Option<Round>,
    /// The rows that choose a token, and the request of each of their sequences.
    pub sampled_rows: Vec<u32>,
    pub sampled_requests: Vec<usize>,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// Whether a sampled row has a top-k, a top-p or a min-p.
    pub cutoff: bool,
    /// Whether a sampled row wants its likeliest tokens listed.
    pub top_logprobs: bool,
    /// Whether a sampled row has a grammar. The step then stops at its logits, until it is given masks.
    pub is_masked: bool,
    pub scored: Vec<Scored>,
}

/// A row of a prompt that gives the log-probability of the prompt's next `token`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Scored {
    pub row: u32,
    pub token: u32,
    pub request: usize,
}

/// A sequence's prompt, and the tokens that it has chosen since.
pub(crate) type History = (Vec<u32>, Vec<u32>);

/// Replaces the last token that the device chose for a slot, which had no mask, by the host's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Correction {
    pub slot: usize,
    /// With that token and its position.
    pub sequence: Sequence,
    pub history: Option<History>,
}

/// A sequence that takes a slot with this step.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Admission {
    pub slot: usize,
    pub sequence: Sequence,
    /// How many pages' worth of its tokens were found in the cache.
    pub reused_pages: usize,
    /// For each group of layers, the last of those pages: as many as it will attend to.
    pub shared_pages: [Vec<u32>; MOST_GROUPS],
    /// The snapshot that its recurrent state starts as. Without one, that starts at zero.
    pub snapshot: Option<u32>,
    /// Only if it has penalties or gets drafts. One that was preempted has chosen tokens already.
    pub history: Option<History>,
    pub biases: Vec<(u32, f32)>,
}
