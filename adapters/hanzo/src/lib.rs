//! Replay a [hanzo-ml](hanzo_ml) model's decode step as a HIP graph, on an AMD GPU.
//!
//! Give the step to [`Graphs::new`], and call [`Graphs::step`] for each token. `docs/hanzo.md` in
//! hipgraph's repository has an example, and says what a step must be like.

mod graphs;
mod hip;
mod pool;

pub use graphs::Graphs;
pub use hipgraph;

/// Why a call on [`Graphs`] failed. `?` turns it into hanzo-ml's error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The step's own error, or hanzo-ml's.
    #[error(transparent)]
    Hanzo(#[from] hanzo_ml::Error),

    /// The step queued work on another stream, where no graph would see it.
    #[error(
        "the step ran on a second hanzo-ml device, which has a stream of its own; \
         make all its tensors on the device that `Graphs` was given"
    )]
    SecondDevice,

    /// The step made a blocking call while it was being captured, and HIP has ruined the stream.
    #[error(
        "the step waited for the device or copied with the host, as `Tensor::new`, `arange`, \
         `copy`, `to_vec1` and comparisons with a number do; move that out of the step. \
         HIP has made the device unusable, so load the model on a new one"
    )]
    DeviceRuined(#[source] hipgraph::Error),

    /// The engine's error, such as `Mismatch` from a check.
    #[error(transparent)]
    Engine(hipgraph::Error),
}

impl From<hipgraph::Error> for Error {
    fn from(error: hipgraph::Error) -> Self {
        match error {
            hipgraph::Error::StreamStuck { .. } => Self::DeviceRuined(error),
            _ => Self::Engine(error),
        }
    }
}

impl From<Error> for hanzo_ml::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Hanzo(own) => own,
            _ => Self::wrap(error),
        }
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/hanzo.md")]
mod manual {}
