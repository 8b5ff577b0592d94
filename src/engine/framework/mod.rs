//! A step that is written in another framework.
//!
//! Its kernels' arguments are bytes with no types, so which of them are addresses is a guess. The
//! rule: **a guess may cost a new capture or an eager step, but never changes a step's bytes.** So
//! nothing that a framework has seen ever moves.
//!
//! | File | Job |
//! |---|---|
//! | [`calls`], [`allocator`], [`hooks`] | what users call and implement |
//! | [`stepping`] | when `step_framework` warms up, captures, checks, replays or goes eager |
//! | [`capture`] | runs the closure inside the driver's capture |
//! | [`adopted`] | makes the result fit to run, and keeps what its graph needs |
//! | [`nodes`] | turns the driver's nodes into operations |
//! | [`step_memory`], [`memory_nodes`] | what the step allocates, from the pool and from the driver |
//! | [`older_memory`] | what it uses that was there before, and whether that still is |
//! | [`compare`] | whether two captures do the same |
#![allow(unsafe_code)]

mod adopted;
mod allocator;
mod calls;
mod capture;
mod compare;
mod hooks;
mod memory_nodes;
mod nodes;
mod older_memory;
mod ranges;
mod step_memory;
mod stepping;

use std::any::Any;
use std::collections::HashSet;
use std::sync::Arc;

use hooks::BeginCapture;
pub use hooks::{CaptureHooks, Operand, Operation};
pub(super) use stepping::Schedule;

use super::EngineOptions;
use crate::Result;
use crate::memory::SharedPages;
use crate::queue::Queue;

/// What a framework's step returned.
type Outputs = Arc<dyn Any + Send + Sync>;
type Step<'a> = &'a mut dyn FnMut() -> Result<Outputs>;

/// What an engine keeps from one framework's step to the next.
pub(super) struct Wrapping {
    queue: Arc<Queue>,
    checks_steps: bool,
    hooks: Option<BeginCapture>,
    pages: Arc<SharedPages>,
    /// The allocations, by their numbers in the step, that outlived the latest capture.
    lasted: HashSet<usize>,
}

impl Wrapping {
    pub fn new(queue: &Arc<Queue>, options: &EngineOptions) -> Self {
        Self {
            queue: queue.clone(),
            checks_steps: options.check_framework_steps,
            hooks: None,
            pages: SharedPages::new(queue.context()),
            lasted: HashSet::new(),
        }
    }
}

/// An argument of an operation.
#[derive(Clone, Copy)]
struct Site {
    op: usize,
    argument: usize,
}
