//! `hipgraph._native`: the engine's calls for Python. It knows nothing of PyTorch.

mod benchmark;
mod engine;
mod error;
mod watch;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::benchmark::run_passes;
    #[pymodule_export]
    use crate::engine::{Engine, Stream};
    #[pymodule_export]
    use crate::error::{Error, Mismatch, NotCaptured, StreamStuck};
    #[pymodule_export]
    use crate::watch::Watch;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
