//! How much of the cache's budget goes to recurrent state, and how that is shared between the batch
//! and snapshots. The pages get the rest.

/// How many snapshots there are when no budget is given.
const FEW_SNAPSHOTS: usize = 4;

/// How many sequences, and how many snapshots, have a slot of recurrent state.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub batch: usize,
    pub snapshots: usize,
}

/// What a model with recurrent state has to fit in `bytes`.
pub(super) struct Budget {
    pub bytes: usize,
    pub slot_bytes: usize,
    /// A page of each group.
    pub page_bytes: usize,
    /// The pages of one long sequence.
    pub long_bytes: usize,
}

impl Slots {
    pub fn without_budget(batch: usize, slot_bytes: usize) -> Self {
        let snapshots = if slot_bytes > 0 { FEW_SNAPSHOTS } else { 0 };
        Self { batch, snapshots }
    }

    /// The most of `batch` that fits, and at least 1. `whole_bytes` gives the pages of so many whole
    /// contexts.
    pub fn within(budget: &Budget, batch: usize, whole_bytes: impl Fn(usize) -> usize) -> Self {
        let beside = |pages: usize| budget.bytes.saturating_sub(pages) / budget.slot_bytes;
        // When pages are short, they get half or more. A long sequence comes before all but one
        // snapshot, without which every turn of a chat would be read from its start.
        let half = beside(budget.page_bytes.max(budget.bytes / 2));
        let short = half.min(beside(budget.long_bytes).max(2));
        let fits = |&batch: &usize| {
            2 * batch <= short || batch + FEW_SNAPSHOTS.min(batch) <= beside(whole_bytes(batch))
        };
        let batch = (1..=batch).rfind(fits).unwrap_or(1);
        let left = short.max(beside(whole_bytes(batch))).saturating_sub(batch);
        Self {
            batch,
            // Each sequence's prompt and reply, a shared prefix, and one that is being written.
            snapshots: left.min(2 * batch + 2),
        }
    }

    pub fn bytes(self, slot_bytes: usize) -> usize {
        (self.batch + self.snapshots).saturating_mul(slot_bytes)
    }
}
