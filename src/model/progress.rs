//! How far a long job has come.

/// How far the download or the loading of a model's weights has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes that have arrived.
    pub done_bytes: u64,
    /// The bytes of all the weights. In a download of shards, it is an estimate until the last starts.
    pub total_bytes: u64,
}
