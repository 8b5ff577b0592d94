//! A short test of a device and its driver, written against the public API alone.

mod chain;
mod kernels;
mod patches;
mod recovery;
mod transfers;

use std::time::Duration;

use crate::{Buffer, Device, Engine, Error, Result};
use chain::Chain;
use kernels::Kernels;

/// What [`Device::self_test`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SelfTest {
    /// The checks, in the order that they ran.
    pub checks: Vec<SelfTestCheck>,
    /// The time for each kernel of a long chain of tiny ones, launched eagerly. `None` if it could
    /// not be measured.
    pub launch_time: Option<Duration>,
    /// The same, replayed as a graph.
    pub node_time: Option<Duration>,
}

/// One check of a [`SelfTest`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SelfTestCheck {
    /// What was checked, in a few words.
    pub name: &'static str,
    /// What went wrong, or `None` if it passed.
    pub failure: Option<String>,
}

impl SelfTest {
    /// Whether every check passed.
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.failure.is_none())
    }

    fn note<T>(&mut self, name: &'static str, outcome: Result<T>) -> Option<T> {
        let failure = outcome.as_ref().err().map(ToString::to_string);
        self.checks.push(SelfTestCheck { name, failure });
        outcome.ok()
    }
}

impl Device {
    /// Tests graphs on this device: replay against eager with changing parameters, patches,
    /// recovery from a failed capture, fills and copies. It also times a launch against a node.
    ///
    /// It takes a few seconds at most on a GPU, and repeats less on a slower device. It uses
    /// streams of its own. A failure of any kind is reported in the result.
    pub fn self_test(&self) -> SelfTest {
        let mut test = SelfTest {
            checks: Vec::new(),
            launch_time: None,
            node_time: None,
        };
        let Some(kernels) = test.note("kernels compile and load", Kernels::load(self)) else {
            return test;
        };
        let chain = || Chain::capture(self, &kernels);
        test.note(
            "a replay of 500 nodes equals eager as parameters change",
            chain().and_then(|chain| chain.check()),
        );
        test.note("a scalar is patched", patches::scalar(self, &kernels));
        test.note("a buffer is patched", patches::buffer(self, &kernels));
        test.note("a grid is patched", patches::grid(self, &kernels));
        test.note(
            "the engine recovers from a failed capture",
            recovery::check(self, &kernels),
        );
        test.note("fills and copies are right", transfers::check(self));
        let times = chain().and_then(|chain| chain.time());
        (test.launch_time, test.node_time) =
            test.note("launches and nodes are timed", times).unzip();
        test
    }
}

/// Fails unless `buffer` holds `expected`.
fn expect_contents(
    engine: &Engine<()>,
    what: &str,
    buffer: &Buffer<u32>,
    expected: &[u32],
) -> Result<()> {
    let found = engine.stream().read(buffer)?.wait()?;
    match found.iter().zip(expected).position(|(a, b)| a != b) {
        None => Ok(()),
        Some(at) => Err(Error::other(format!(
            "{what} left {:#010x} in element {at}, where {:#010x} belongs",
            found[at], expected[at]
        ))),
    }
}

/// Fails unless `count` steps ran as graphs: a fallback to eager would give right results too.
fn expect_replays(engine: &Engine<()>, count: u64) -> Result<()> {
    let replays = engine.stats()?.counters.replays;
    if replays == count {
        return Ok(());
    }
    let cause = engine.stats_by_bucket()?.pop().and_then(|((), stats)| {
        let reason = stats.counters.eager.keys().next().map(ToString::to_string);
        stats.last_failure.or(reason)
    });
    Err(Error::other(format!(
        "{replays} steps ran as a graph, and {count} should have: {}",
        cause.as_deref().unwrap_or("no reason is recorded")
    )))
}
