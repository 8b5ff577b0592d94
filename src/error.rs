//! The engine's one error type. Each message gives the cause and the cure.

use std::io;
use std::path::PathBuf;

use crate::kinds::{Backend, Mode};

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an engine call failed. The engine stays usable, but for [`Error::DeviceLost`] and
/// [`Error::StreamStuck`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A back end, or its compiler, cannot be used on this machine.
    #[error("the {backend} back end is unusable: {cause}; {cure}")]
    #[non_exhaustive]
    Unavailable {
        /// The back end that was asked for.
        backend: Backend,
        /// What is missing.
        cause: String,
        /// What would supply it.
        cure: String,
    },

    /// The driver refused a call.
    #[error(
        "{call} failed with status {status} ({message}); \
         if it happens again, run `hipgraph doctor` to test the driver"
    )]
    #[non_exhaustive]
    Driver {
        /// The name of the call.
        call: &'static str,
        /// The driver's status code.
        status: i32,
        /// The driver's words for that code.
        message: String,
    },

    /// A kernel faulted. Every later call on the device fails the same way.
    #[error(
        "the device is lost: {cause}; check the bounds and arguments of your kernels, \
         then restart the process"
    )]
    #[non_exhaustive]
    DeviceLost {
        /// The first sign of the fault.
        cause: String,
    },

    /// An allocation failed even after the pool and the engines gave back what they could.
    #[error(
        "cannot allocate {requested_bytes} bytes: {free_bytes} are free; \
         drop buffers, evict graphs or use a smaller shape"
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The size that was asked for.
        requested_bytes: usize,
        /// What the device had left.
        free_bytes: usize,
    },

    /// The compiler rejected a program.
    #[error("`{program}` does not compile for {arch}; fix what the compiler reports:\n{log}")]
    #[non_exhaustive]
    Compile {
        /// The program's name.
        program: String,
        /// The architecture it was compiled for.
        arch: String,
        /// The compiler's log.
        log: String,
    },

    /// A program has compiled, but is not in the cache that
    /// [`Compiler::with_required_cache`](crate::Compiler::with_required_cache) named.
    #[error(
        "cannot store `{program}` in the kernel cache at {}: {cause}; \
         mend that, or choose another folder, as with HIPGRAPH_CACHE_DIR",
        folder.display()
    )]
    #[non_exhaustive]
    NotCached {
        /// The program's name.
        program: String,
        /// The cache's folder.
        folder: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },

    /// The installed compiler cannot target an architecture.
    #[error(
        "the installed compiler does not know `{arch}`; install a release that does, or choose one of: {known}"
    )]
    #[non_exhaustive]
    UnknownArch {
        /// The name that was given.
        arch: String,
        /// The names that the compiler accepts.
        known: String,
    },

    /// A module has no kernel of that name.
    #[error("`{program}` has no kernel `{name}`; {cure}")]
    #[non_exhaustive]
    KernelNotFound {
        /// The program's name.
        program: String,
        /// The name that was asked for.
        name: String,
        /// How to provide the kernel on this back end.
        cure: &'static str,
    },

    /// A module has no global variable of that name.
    #[error("`{program}` has no global variable `{name}`; {cure}")]
    #[non_exhaustive]
    GlobalNotFound {
        /// The program's name.
        program: String,
        /// The name that was asked for.
        name: String,
        /// How to provide the variable on this back end.
        cure: &'static str,
    },

    /// A launch does not fit its kernel or the device.
    #[error("cannot launch `{kernel}`: {reason}")]
    #[non_exhaustive]
    InvalidLaunch {
        /// The kernel's name.
        kernel: String,
        /// What is wrong, and the limit that applies.
        reason: String,
    },

    /// Two lengths that must agree do not.
    #[error(
        "{operation} needs {expected} elements but got {actual}; pass a view of the right length"
    )]
    #[non_exhaustive]
    LengthMismatch {
        /// What was attempted.
        operation: &'static str,
        /// The length that fits.
        expected: usize,
        /// The length that was given.
        actual: usize,
    },

    /// A value lies outside the range of its parameter, buffer or ladder.
    #[error("{what} is {value}, outside {range}; use a value in that range or declare a wider one")]
    #[non_exhaustive]
    OutOfRange {
        /// What the value was for.
        what: &'static str,
        /// The value.
        value: String,
        /// The range.
        range: String,
    },

    /// An argument that can never work, such as a buffer of another device.
    #[error("{0}")]
    InvalidArgument(String),

    /// An action that a graph cannot repeat was attempted inside a step.
    #[error("cannot {action} inside a step; {cure}")]
    #[non_exhaustive]
    InsideStep {
        /// What was attempted.
        action: &'static str,
        /// Where it belongs.
        cure: &'static str,
    },

    /// Another thread is in the middle of a step on this stream.
    #[error(
        "another thread is running a step on this stream; \
         wait until it ends, or give this thread its own stream"
    )]
    StreamBusy,

    /// A buffer made inside a step was used before that step gave it memory.
    #[error(
        "this buffer has no memory: the step that made it is still recording, or was discarded; \
         use it inside that step or after the step succeeds"
    )]
    Unplaced,

    /// A call inside a captured step failed, and the step went on regardless.
    #[error("the step was not captured, because a call inside it failed: {cause}")]
    #[non_exhaustive]
    Spoiled {
        /// The message of the first failure.
        cause: String,
    },

    /// `replay` named a bucket that has no graph of its last step.
    #[error(
        "this bucket was never captured, was evicted, or has run a step that no graph holds; \
         capture it, or use `run`"
    )]
    NotCaptured,

    /// A bucket made by `run` reads an output that was dropped and has been reused.
    #[error(
        "this bucket reads an output of `run` that was dropped and now holds other data; \
         keep that buffer, or use `run`"
    )]
    Stale,

    /// A framework has let go of memory that its captured step uses. Nothing was launched.
    #[error(
        "this graph would use memory that the framework has freed: {0}; keep weights and the KV \
         cache alive and change them in place, or capture the bucket again"
    )]
    MemoryFreed(Box<Difference>),

    /// A framework's step does something that no replay could repeat.
    #[error("the step cannot be captured: {cause}; {cure}")]
    #[non_exhaustive]
    Uncapturable {
        /// What it does, and where.
        cause: String,
        /// What to do in its place.
        cure: &'static str,
    },

    /// The engine is frozen and captures nothing.
    #[error("the engine is frozen; capture before freezing, or call `set_frozen(false)`")]
    Frozen,

    /// One graph would pin more than the engine's byte limit.
    #[error(
        "this graph pins {bytes} bytes, more than the engine's limit of {limit_bytes}; \
         raise `max_bytes`, or use `run`, which falls back to eager"
    )]
    #[non_exhaustive]
    OverBudget {
        /// What the graph would pin.
        bytes: usize,
        /// The limit.
        limit_bytes: usize,
    },

    /// A pass of a [benchmark](crate::benchmark) did not give the result of the first, eager one.
    #[error(
        "the {mode} pass of round {round} gave another result than the first eager pass; \
         reset all the state that a step changes, compare floats by their bits, \
         and use `check` to find a value that the graph froze"
    )]
    #[non_exhaustive]
    ResultsDiffer {
        /// How that pass ran.
        mode: Mode,
        /// Its round, from 0. Warm-up rounds count.
        round: usize,
    },

    /// A failed capture left a borrowed stream, or that of a framework's step, unusable.
    #[error(
        "a failed capture left the stream unusable, and only its owner can replace it \
         ({cause}); make a new stream and a new engine"
    )]
    #[non_exhaustive]
    StreamStuck {
        /// Why the capture failed.
        cause: String,
    },

    /// A check found that the step no longer does what was captured.
    #[error(
        "the step differs from its graph: {0}; make that value a parameter or keep it in device \
         memory, or capture again"
    )]
    Mismatch(Box<Difference>),

    /// The ranks of a [`Communicator`](crate::Communicator) did not meet, or cannot go on together.
    /// Every later collective fails the same way.
    #[error("the ranks cannot go on: {cause}")]
    #[non_exhaustive]
    RanksFailed {
        /// The first sign of the failure, and what to check.
        cause: String,
    },

    /// An error of the caller's own, passed through a step or a foreign call.
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps any error or message, so that a step can return it.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::InvalidArgument(message.into())
    }

    pub(crate) fn is_status(&self, wanted: i32) -> bool {
        matches!(self, Self::Driver { status, .. } if *status == wanted)
    }
}

/// Why a call that takes a closure with an error type of its own failed.
#[derive(Debug, thiserror::Error)]
pub enum StepError<E> {
    /// The closure returned this.
    #[error("{0}")]
    Step(E),
    /// The engine refused or failed.
    #[error(transparent)]
    Engine(#[from] Error),
}

/// The first place where two recordings of a step disagree, or where a graph no longer holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The position of the launch in the step, from 0. Fills, copies and foreign calls count.
    pub launch: usize,
    /// The name of its kernel or foreign call.
    pub kernel: String,
    /// The position of the argument, from 0, if an argument is what differs.
    pub argument: Option<usize>,
    /// What it was and what it is now.
    pub detail: String,
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "launch {} (`{}`)", self.launch, self.kernel)?;
        if let Some(argument) = self.argument {
            write!(f, ", argument {argument}")?;
        }
        write!(f, ": {}", self.detail)
    }
}
