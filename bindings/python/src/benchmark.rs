//! The rounds of a benchmark, and their report.

use std::time::Duration;

use hipgraph::benchmark::{Benchmark, Mode, Samples};
use pyo3::prelude::*;

use crate::error::raise_step;

/// The median, the slowest and the fastest, in tokens per second.
type Rates = (f64, f64, f64);

/// `run_pass` is told whether to replay. It returns a digest of its result, and its seconds. The
/// answer is the eager rates, the rates by replay, and their table.
#[pyfunction]
pub fn run_passes(
    run_pass: &Bound<'_, PyAny>,
    steps: usize,
    tokens_per_step: usize,
    rounds: usize,
    warm_up_rounds: usize,
) -> PyResult<(Rates, Rates, String)> {
    let mut benchmark = Benchmark::new(steps);
    benchmark.tokens_per_step = tokens_per_step;
    benchmark.rounds = rounds;
    benchmark.warm_up_rounds = warm_up_rounds;
    let report = benchmark.run_passes(|mode| {
        let (digest, seconds): (Vec<u8>, f64) =
            run_pass.call1((mode == Mode::Replay,))?.extract()?;
        Ok((digest, Duration::from_secs_f64(seconds)))
    });
    let report = report.map_err(raise_step)?;
    let rates = |it: &Samples| (it.median(), it.min(), it.max());
    let table = report.to_string();
    Ok((rates(&report.eager), rates(&report.replay), table))
}
