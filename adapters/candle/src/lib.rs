//! Replay a [candle](candle_core) model's decode step as a CUDA graph.
//!
//! Load the model on the device of a [`Graphs`], and pass its step to [`Graphs::step`].
//!
//! ```no_run
//! use candle_core::{DType, Tensor};
//! use hipgraph_candle::Graphs;
//!
//! let mut graphs = Graphs::new(0)?;
//! let device = graphs.device().clone();
//! let table = Tensor::randn(0f32, 1.0, (100, 8), &device)?;
//! let token = Tensor::zeros(1, DType::U32, &device)?;
//! for next in 0..100u32 {
//!     token.slice_set(&Tensor::new(&[next], &device)?, 0, 0)?; // In place.
//!     // SAFETY: the step is made of candle's operations, and keeps no tensor that it makes.
//!     let output = unsafe { graphs.step(0, || table.index_select(&token, 0)?.silu()) }?;
//!     println!("{output}");
//! }
//! # Ok::<(), hipgraph_candle::Error>(())
//! ```
//!
//! A graph repeats the same kernels on the same memory, so the step's shapes must be fixed and what
//! changes must be in a tensor. [`KvCache`] does both for attention. `docs/candle.md` in hipgraph's
//! repository shows how to port a model.

mod error;
mod graphs;
mod kv_cache;
mod runner;

pub use error::{Error, Result};
pub use graphs::Graphs;
pub use hipgraph;
pub use kv_cache::{KvCache, KvShape, KvView};

/// The Rust blocks of the manual are compiled as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
mod manual {}
