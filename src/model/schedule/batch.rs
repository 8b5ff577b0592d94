//! What the batcher asks of a step.

use serde::{Deserialize, Serialize};

use super::speculation::Round;
use crate::model::kernels::{MOST_GROUPS, RowRequest, Sequence};

/// The work of one step. A sequence's rows are adjacent, with consecutive positions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub admitted: Vec<Admission>,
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
    /// If it has penalties or gets drafts: its prompt, and what it had chosen before it was preempted.
    pub history: Option<(Vec<u32>, Vec<u32>)>,
}
