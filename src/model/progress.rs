//! How far a long job has come.

/// How far the download, the loading or the capturing of a model has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes that have arrived.
    pub done_bytes: u64,
    /// The bytes of all the weights.
    pub total_bytes: u64,
    /// The kernels that are ready.
    pub done_kernels: usize,
    /// The kernels that a decoder compiles, or takes from the cache, as it loads. 0 in a download.
    pub total_kernels: usize,
    /// The graphs that are captured.
    pub done_graphs: usize,
    /// Those that [`Decoder::capture_all`](super::Decoder::capture_all) captures. 0 in other jobs.
    pub total_graphs: usize,
}

impl Progress {
    pub(super) fn of_bytes(done_bytes: u64, total_bytes: u64) -> Self {
        Self {
            done_bytes,
            total_bytes,
            done_kernels: 0,
            total_kernels: 0,
            done_graphs: 0,
            total_graphs: 0,
        }
    }
}
