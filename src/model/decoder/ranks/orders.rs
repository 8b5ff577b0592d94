//! Rank 0's decisions, and their way to the other ranks: a broadcast on the decoder's communicator.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::schedule::{Batch, Limits, below};
use crate::{Communicator, Error, Result, Stream};

/// Raise it when an order, or the sequence of collectives that it leads to, changes.
pub(super) const PROTOCOL: u32 = 7;
/// A message's first broadcast. It has room for a decode step of the largest batch.
pub(super) const HEAD_BYTES: usize = 8 << 10;
const LENGTH_BYTES: usize = size_of::<u64>();

#[derive(Serialize, Deserialize)]
pub(in crate::model::decoder) enum Order<'a> {
    Step {
        is_eager: bool,
        batch: Cow<'a, Batch>,
    },
    /// Capture the graph at this place in the model's list.
    Capture(usize),
    /// There is nothing to do, and rank 0 is alive.
    Rest,
    Stop,
    /// Finish the last step with these.
    Masks(Cow<'a, [u32]>),
}

impl Order<'_> {
    /// More than any order within `limits` takes. A `u32` takes up to 5 bytes, so 8 for each token of
    /// a sequence cover its history and its pages, 9 for each of the vocabulary its biases or its mask,
    /// and 60 a row and its score. A sequence's settings are under 256.
    pub fn most_bytes(limits: &Limits, vocab_size: usize) -> usize {
        limits.batch * (8 * limits.context + 9 * vocab_size + 256) + 60 * limits.step_tokens
    }
}

pub(super) struct Channel {
    pub communicator: Communicator,
    /// The decoder's once that is loaded, so that all collectives are in one order. Until then it is
    /// another, on which a wait does not hold up the weights.
    pub stream: Stream,
}

impl Channel {
    pub fn new(communicator: &Communicator) -> Result<Self> {
        Ok(Self {
            communicator: communicator.clone(),
            stream: communicator.device().stream()?,
        })
    }

    /// Queues a message from rank 0: its length and its start, and then the rest if there is any.
    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let body = postcard::to_allocvec(message).map_err(Error::other)?;
        let mut bytes = [&(body.len() as u64).to_le_bytes(), &body[..]].concat();
        bytes.resize(padded(body.len()), 0);
        let (head, rest) = bytes.split_at(HEAD_BYTES);
        for part in [head, rest].into_iter().filter(|part| !part.is_empty()) {
            (self.communicator).broadcast(&self.stream, &self.stream.buffer_from(part)?)?;
        }
        Ok(())
    }

    /// Waits for a message from rank 0, which must be shorter than `most_bytes`.
    pub fn receive<T: DeserializeOwned>(&self, most_bytes: usize) -> Result<T> {
        let take = |bytes: usize| {
            self.communicator.watch(|| {
                let buffer = self.stream.zeros::<u8>(bytes)?;
                self.communicator.broadcast(&self.stream, &buffer)?;
                self.stream.read(&buffer)?.wait()
            })
        };
        let mut bytes = take(HEAD_BYTES)?;
        let length = u64::from_le_bytes(bytes.as_chunks().0[0]) as usize;
        self.accept(below("its length", length, most_bytes))?;
        if let rest @ 1.. = padded(length) - HEAD_BYTES {
            bytes.extend(take(rest)?);
        }
        let message = postcard::from_bytes(&bytes[LENGTH_BYTES..][..length]);
        self.accept(message.map_err(|error| format!("it does not parse ({error})")))
    }

    /// Fails the ranks if a check of rank 0's message has found a problem.
    pub fn accept<T>(&self, checked: Result<T, String>) -> Result<T> {
        checked.map_err(|problem| {
            self.communicator.abort(format!(
                "rank 0 sent an invalid message: {problem}; run the same build on every rank, and \
                 keep other programs off their network"
            ));
            self.communicator.check().expect_err("it was just aborted")
        })
    }

    /// Waits until every rank has come this far.
    pub fn acknowledge(&self) -> Result<()> {
        self.communicator.exchange(&self.stream, 0u32).map(drop)
    }
}

/// The size of a message with its length. There are few such sizes, and each is a whole head or more.
fn padded(body_bytes: usize) -> usize {
    (LENGTH_BYTES + body_bytes)
        .next_power_of_two()
        .max(HEAD_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::kernels::PAGE_TOKENS;
    use crate::model::schedule::{Admission, Scored};

    /// Every list is full, and every number takes as many bytes as it can.
    #[test]
    fn the_longest_order_is_within_the_bound() {
        for (batch, context, step_tokens) in
            [(1, 1, 1), (256, 1, 256), (1, 4096, 4096), (3, 9999, 6)]
        {
            let admission = Admission {
                snapshot: Some(u32::MAX),
                slot: usize::MAX,
                sequence: bytemuck::cast([u32::MAX; 16]),
                reused_pages: usize::MAX,
                shared_pages: std::array::from_fn(|_| vec![u32::MAX; context / PAGE_TOKENS]),
                history: Some((vec![u32::MAX; context], Vec::new())),
                biases: vec![(u32::MAX, 1.0); 300],
            };
            let scored = Scored {
                row: u32::MAX,
                token: u32::MAX,
                request: usize::MAX,
            };
            let longest = Batch {
                admitted: vec![admission; batch],
                rows: vec![bytemuck::cast([u32::MAX; 7]); step_tokens],
                sampled_rows: vec![u32::MAX; batch],
                sampled_requests: vec![usize::MAX; batch],
                context: usize::MAX,
                scored: vec![scored; step_tokens],
                ..Batch::default()
            };
            let order = Order::Step {
                is_eager: false,
                batch: Cow::Owned(longest),
            };
            let limits = Limits {
                slot_bytes: 0,
                snapshots: 0,
                batch,
                context,
                pools: Vec::new(),
                drafting: Default::default(),
                step_tokens,
            };
            assert!(postcard::to_allocvec(&order).unwrap().len() < Order::most_bytes(&limits, 300));
        }
    }
}
