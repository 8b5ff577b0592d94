//! Compares ways of doing one thing. They take turns, so that drift in the machine hits all alike.
//!
//! Unlike a `Benchmark`, this times parts of calls on the host, and keeps each round's times paired.

use std::time::{Duration, Instant};

use hipgraph::Result;
use hipgraph::benchmark::Samples;

const FEWEST_ROUNDS: usize = 7;
const MOST_ROUNDS: usize = 5000;

/// Does something once, and returns the time of the part that counts.
pub type Contender<'a> = &'a dyn Fn() -> Result<Duration>;

pub fn time(body: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    body().map(|()| start.elapsed())
}

/// Each contender's median in nanoseconds, over [`rounds`].
pub fn medians<const N: usize>(budget: Duration, contenders: [Contender; N]) -> Result<[f64; N]> {
    Ok(rounds(budget, contenders)?.map(|times| median(&times)))
}

pub fn median(values: &[f64]) -> f64 {
    Samples::from_iter(values.iter().copied()).median()
}

/// Each contender's nanoseconds in each of the rounds that fit in `budget`, after one that warms up.
pub fn rounds<const N: usize>(
    budget: Duration,
    contenders: [Contender; N],
) -> Result<[Vec<f64>; N]> {
    for contender in contenders {
        contender()?;
    }
    let mut times = [const { Vec::new() }; N];
    let start = Instant::now();
    for round in 0..MOST_ROUNDS {
        if round >= FEWEST_ROUNDS && start.elapsed() > budget {
            break;
        }
        // Alternate rounds go backwards, so that none always comes after the same other.
        for turn in 0..N {
            let index = if round % 2 == 0 { turn } else { (N - turn) % N };
            times[index].push(contenders[index]()?.as_nanos() as f64);
        }
    }
    Ok(times)
}
