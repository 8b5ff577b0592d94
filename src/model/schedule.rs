//! Continuous batching, chunked prefill and prefix caching: what each step reads. It knows no device.

mod batch;
mod batcher;
mod checker;
mod costs;
mod echo;
mod job;
mod limits;
mod options;
mod pages;
mod policy;
mod slots;
mod snapshots;
mod speculation;
mod state;

#[cfg(test)]
pub(super) use self::batch::Admission;
pub(super) use self::batch::{Batch, History, Scored};
pub(super) use self::batcher::Batcher;
pub use self::batcher::Usage;
pub(super) use self::checker::{Checker, below};
pub(super) use self::costs::{Costs, Pace};
pub(super) use self::limits::{Limits, MOST_BATCH, STEPS_IN_FLIGHT};
pub use self::options::DecoderOptions;
pub(super) use self::options::ORIGIN;
pub use self::speculation::Speculation;
pub(super) use self::speculation::{Drafter, Drafting, Round};
