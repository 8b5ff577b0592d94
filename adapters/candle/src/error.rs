//! The adapter's error, and what candle's errors mean when they come from a capture.

use hipgraph::StepError;

/// The result of a call on [`Graphs`](crate::Graphs).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on [`Graphs`](crate::Graphs) failed. `?` turns it into candle's error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The step's own error, or candle's.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),

    /// The step runs eagerly, but does something that a graph cannot repeat.
    #[error("cannot capture the step: {cause}; {cure}. {DISCARD}")]
    #[non_exhaustive]
    Uncapturable {
        /// What the step did.
        cause: &'static str,
        /// What to do in its place.
        cure: &'static str,
        /// The error that candle gave.
        source: candle_core::Error,
    },

    /// The engine's error, such as `MemoryFreed` from a replay or `Mismatch` from a check.
    #[error("{}", with_candle_cure(.0))]
    Engine(hipgraph::Error),
}

const DISCARD: &str = "Tensors that this call made have no memory: pass whatever keeps one, \
                       such as a cache, to `Graphs::discard`";

const PORT: &str = "use a cache of fixed size with a mask and a position on the device, \
                    such as `hipgraph_candle::KvCache`";

/// Words from candle's errors, each with its cause and cure. candle gives these as text alone.
const SYMPTOMS: [(&str, &str, &str); 6] = [
    (
        "CUDA_ERROR_INVALID_VALUE",
        "it freed a tensor that is older than the step, as a KV cache that grows by `Tensor::cat` does",
        PORT,
    ),
    (
        "param cache miss",
        "its shapes differ from those of the warm-up, as when a KV cache grows \
         or a tensor is cut at a host position",
        PORT,
    ),
    (
        "host/device copies are not permitted",
        "it read a tensor on the host, where no value exists until the graph runs",
        "return that tensor from the step, and read it afterwards",
    ),
    (
        "missing cached host data",
        "it uploads host data, such as a token or a position, that this thread's warm-up did not",
        "make that tensor before the step and write it in place with `slice_set`, \
         and keep a bucket's steps on one thread",
    ),
    (
        "cannot upload uncached host data",
        "it uploads more than 4 KiB of host data, such as a mask",
        "make that tensor before the step, or compute it on the device",
    ),
    (
        "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        "it waited for the device, or made another call that a graph cannot hold",
        "move that call out of the step",
    ),
];

impl Error {
    /// Explains an error that a step gave while it was being captured, if it is one of candle's.
    pub(crate) fn in_capture(source: candle_core::Error) -> Self {
        let text = source.to_string();
        match SYMPTOMS.iter().find(|(words, ..)| text.contains(words)) {
            Some(&(_, cause, cure)) => Self::Uncapturable {
                cause,
                cure,
                source,
            },
            None => Self::Candle(source),
        }
    }

    /// Picks between the engine's error and the one that the step gave, if it gave one.
    pub(crate) fn from_step(error: StepError<()>, failure: Option<Self>) -> Self {
        match (error, failure) {
            // The engine knows only that the capture broke, and candle's error says how.
            (
                StepError::Engine(hipgraph::Error::Uncapturable { .. }),
                Some(failure @ Self::Uncapturable { .. }),
            ) => failure,
            (StepError::Engine(error), _) => Self::Engine(error),
            (StepError::Step(()), failure) => failure.expect("a step that fails leaves its error"),
        }
    }
}

/// The engine's message, and what it means in candle.
fn with_candle_cure(error: &hipgraph::Error) -> String {
    let cure = match error {
        hipgraph::Error::Mismatch(_) => {
            "In candle, keep a position in a tensor that is written in place, \
             and use `index_select` where the step has `narrow`"
        }
        hipgraph::Error::MemoryFreed(_) => {
            "In candle, a tensor was dropped or replaced; `slice_set` writes one in place"
        }
        hipgraph::Error::Uncapturable { .. } => DISCARD,
        _ => return error.to_string(),
    };
    format!("{error}. {cure}")
}

impl From<hipgraph::Error> for Error {
    fn from(error: hipgraph::Error) -> Self {
        Self::Engine(error)
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::wrap(other),
        }
    }
}
