//! The plain enums that errors name, and that so come before everything else.

use std::fmt;

/// A family of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// AMD GPUs, through HIP 6.3 or later.
    Hip,
    /// NVIDIA GPUs, through a driver for CUDA 12.4 or later.
    Cuda,
    /// A worker thread that runs Rust functions as kernels. Always present.
    Cpu,
}

/// How a pass of a benchmark is to run its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// By calling the step itself, with no engine.
    Eager,
    /// Through the engine.
    Replay,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eager => "eager",
            Self::Replay => "replay",
        })
    }
}
