//! Record a decode step as a hipGraph, cache it by shape bucket and replay it per token.
//!
//! Open a [`Device`], make an [`Engine`], and write your step as calls on its [`Stream`]. The same
//! step runs eagerly, by [`Engine::capture`] and [`Engine::replay`], or by [`Engine::run`], which
//! notices what changed. A graph pins all that it recorded, so it cannot replay freed memory.
//!
//! ```
//! use hipgraph::{Device, Engine};
//!
//! let engine = Engine::new(&Device::best()?)?; // HIP, else CUDA, else the CPU.
//! let stream = engine.stream();
//! let (input, output) = (stream.zeros::<u32>(2)?, stream.zeros::<u32>(2)?);
//!
//! engine.capture("step", || stream.copy(&output, &input))?;
//! stream.write(&input, &[1, 2])?;
//! engine.replay("step")?;
//! assert_eq!(stream.read(&output)?.wait()?, [1, 2]);
//! # Ok::<(), hipgraph::Error>(())
//! ```
//!
//! Kernels come from a [`Program`]. Values that change between replays are a [`Param`], a
//! [`ParamArray`] or a [`Patched`]. A model that is written in another framework is wrapped with
//! [`Engine::step_framework`], and one that spans several GPUs has a [`Communicator`]. The manual is
//! in the crate's `docs` folder.
//!
//! | Feature | Adds |
//! |---|---|
//! | `model` | a decoder for language models |
//! | `hub` | `model`, and downloads from the Hugging Face hub |
//! | `serve` | `model`, and what `hipgraph serve` is built on |
//! | `cli` (default) | `hub`, `serve`, and the `hipgraph` command |
//! | `link-hip` | linking to the HIP runtime at build time, which needs the ROCm SDK |
#![deny(unsafe_code)]

mod backend;
pub mod benchmark;
mod collective;
mod device;
mod engine;
mod error;
mod graph;
mod kernel;
mod kinds;
mod memory;
#[cfg(feature = "model")]
pub mod model;
mod param;
mod queue;
mod record;
mod self_test;
mod stream;
mod sync;

pub use backend::{Backend, DeviceInfo, Dim3, Probe, cpu};
pub use collective::{Communicator, Float};
pub use device::{Device, DeviceOptions};
pub use engine::{
    Bucket, BucketStats, CaptureHooks, Counters, EagerReason, Engine, EngineOptions, Ladder,
    Ladders, Operand, Operation, Plan, Stats, StepTime,
};
pub use error::{Difference, Error, Result, StepError};
pub use kernel::{CodeObject, Compiler, Kernel, Memo, Module, Program};
pub use memory::{Buffer, MemoryInfo, WaitMode};
pub use param::{Param, ParamArray, Patched};
pub use record::{Arg, ArgView, ByValue, Foreign, ForeignCall};
pub use self_test::{SelfTest, SelfTestCheck};
pub use stream::{Event, Fork, Launch, PinnedBuffer, Rect, Stream, Ticket};

/// The Rust blocks of the manual run as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/guide.md")]
    mod guide {}
    #[doc = include_str!("../docs/frameworks.md")]
    mod frameworks {}
    #[doc = include_str!("../docs/kernels.md")]
    mod kernels {}
    #[doc = include_str!("../docs/buckets.md")]
    mod buckets {}
    #[doc = include_str!("../docs/benchmarking.md")]
    mod benchmarking {}
    #[doc = include_str!("../docs/migrating.md")]
    mod migrating {}
    #[cfg(feature = "model")]
    #[doc = include_str!("../docs/decoder.md")]
    mod decoder {}
    #[cfg(feature = "model")]
    #[doc = include_str!("../docs/constraints.md")]
    mod constraints {}
    #[cfg(feature = "model")]
    #[doc = include_str!("../docs/tools.md")]
    mod tools {}
    #[cfg(feature = "model")]
    #[doc = include_str!("../docs/speculation.md")]
    mod speculation {}
    #[cfg(feature = "model")]
    #[doc = include_str!("../docs/ranks.md")]
    mod ranks {}
}
