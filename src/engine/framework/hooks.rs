//! What a framework with a caching pool of its own tells the engine, and is told.

use std::fmt;
use std::ops::Range;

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

    /// The allocations that the step made, in the order in which `words` first point into them.
    /// Those are the words of the step's arguments that may be addresses. It is called after `end`.
    ///
    /// It serves a framework that cannot list its operations. Checks then compare every byte of the
    /// arguments, but let these allocations lie elsewhere in each capture. They are not watched.
    ///
    /// # Errors
    /// An error fails the capture, and none of the step runs.
    fn made_in_step(&mut self, _words: &[usize]) -> Result<Vec<Range<usize>>> {
        Ok(Vec::new())
    }

    /// The device memory that dropping this gives back, which counts towards
    /// [`max_bytes`](crate::EngineOptions::max_bytes). It is asked for last.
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
