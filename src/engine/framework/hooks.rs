//! What a framework with a caching pool of its own tells the engine, and is told.

use std::fmt;

use crate::Result;
use crate::sync::UserValue;

pub(super) type BeginCapture = UserValue<Box<dyn FnMut() -> Result<Box<dyn CaptureHooks>> + Send>>;

/// A framework's side of one capture, for [`set_capture_hooks`](crate::Engine::set_capture_hooks).
///
/// From when this is made until [`end`](Self::end), the framework allocates from memory that it
/// sets aside. It gives none of that to other work **until this is dropped**. That happens when the
/// graph has been evicted or given up and its last replay has ended, outside any step and perhaps on
/// another thread. Tensors that the step made may live on.
pub trait CaptureHooks: Send {
    /// Called once, when the capture has ended, even if the step failed or panicked.
    ///
    /// It may list the operations that the step made. Checks then compare those in place of the
    /// addresses and structs that the framework's launches take, and only their [`Operand::Memory`]
    /// is watched for a free.
    fn end(&mut self) -> Option<Vec<Operation>>;

    /// The device memory that dropping this gives back, which counts towards
    /// [`max_bytes`](crate::EngineOptions::max_bytes). It is asked for after `end`.
    fn bytes(&self) -> usize {
        0
    }
}

/// One operation of a framework's step, in the framework's own terms.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// What messages call it, such as "model.py:212: narrow".
    pub name: String,
    /// All that decides what it does.
    pub operands: Vec<Operand>,
}

/// Something that an [`Operation`] takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operand {
    /// A host value, a shape, or which earlier operation's result it is, as text.
    Value(String),
    /// An address in device memory that is older than the step.
    Memory(usize),
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(text) => write!(f, "{text:?}"),
            Self::Memory(address) => write!(f, "the memory at {address:#x}"),
        }
    }
}
