//! Memory and its lifetime. The rule: nothing is reused or freed until every stream that used it
//! has passed the point at which its last owner let go.

mod block;
mod buffer;
mod context;
mod gaps;
mod in_flight;
mod loans;
mod pages;
mod pool;
mod retired;
mod sharing;
mod timeline;
mod users;

pub(crate) use block::{Block, Origin};
pub use buffer::Buffer;
pub(crate) use buffer::{Handle, LocalId, Span, same_length};
pub use context::MemoryInfo;
pub(crate) use context::{Context, Reclaim, Urgency};
pub(crate) use gaps::Gaps;
pub(crate) use loans::{Listener, Loan, Loans};
pub(crate) use pages::{Mapping, Reservation, SharedPages};
pub(crate) use pool::{ALIGNMENT, size_class};
pub(crate) use retired::Retiring;
pub(crate) use sharing::{Charge, Hold, Lease, Ledger, Moment};
pub use timeline::WaitMode;
pub(crate) use timeline::{Mark, OwnedEvent, Timeline};
pub(crate) use users::{Marks, Users};

/// Whatever keeps a borrowed resource valid.
pub(crate) type Owner = crate::sync::UserValue<Box<dyn Send + Sync>>;
