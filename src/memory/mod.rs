//! Memory and its lifetime. The rule: nothing is reused or freed until every stream that used it
//! has passed the point at which its last owner let go.

mod block;
mod buffer;
mod context;
mod pool;
mod timeline;
mod users;

pub(crate) use block::{Block, Origin};
pub use buffer::Buffer;
pub(crate) use buffer::{Handle, LocalId, Span};
pub(crate) use context::Context;
pub use context::MemoryInfo;
pub(crate) use pool::{ALIGNMENT, size_class};
pub use timeline::WaitMode;
pub(crate) use timeline::{Mark, OwnedEvent, Timeline};
pub(crate) use users::{Marks, Users};

/// Whatever keeps a borrowed resource valid.
pub(crate) type Owner = Box<dyn Send + Sync>;
