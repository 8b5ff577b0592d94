//! The rules that every thread keeps: the order of locks, what may happen inside a step, and where
//! users' `Drop` code runs.

mod lock;
mod section;
pub(crate) mod thread;

pub(crate) use lock::{Guard, Held, Mutex, Rank};
pub(crate) use section::{Section, UserValue, drop_later};
