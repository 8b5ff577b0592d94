//! Random sequences of engine calls leave the same bits as plain eager execution, on one thread and
//! on several.

#[path = "../common/mod.rs"]
mod common;
mod compare;
mod framework;
mod script;
mod threads;
mod world;

use std::cell::RefCell;

use common::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

const SEED: u64 = 0x6869_7067_7261_7068;

fn main() -> std::process::ExitCode {
    harness::run(&[
        cases![Everywhere: any_sequence_of_calls_equals_eager_execution],
        threads::CASES,
        framework::CASES,
    ])
}

fn any_sequence_of_calls_equals_eager_execution(device: &Device) -> Outcome {
    let cases = if is_cpu(device) { 400 } else { 100 };
    let mut runner = TestRunner::new(Config {
        cases: scaled(cases),
        rng_seed: RngSeed::Fixed(SEED),
        max_shrink_iters: 500,
        failure_persistence: None,
        ..Config::default()
    });
    let (kernels, seen) = (Ops::new(device)?, RefCell::default());
    let outcome = runner.run(&script::any(is_cpu(device)), |script| {
        compare::compare(&kernels, &script, &mut seen.borrow_mut())
            .map_err(|error| TestCaseError::fail(error.to_string()))
    });
    outcome.map_err(|error| error.to_string())?;

    let seen = seen.into_inner();
    println!("{seen:?}");
    if is_cpu(device) && scaled(cases) == cases {
        let reasons = [
            "Disabled",
            "Frozen",
            "HostAction",
            "LowMemory",
            "Overflow",
            "Timing",
            "WarmUp",
        ];
        for event in reasons
            .into_iter()
            .chain(["hit", "patch", "eviction", "panic"])
        {
            assert!(seen.contains_key(event), "no sequence led to {event}");
        }
    }
    Ok(())
}
