//! What the engine's public API promises, checked on every back end.

mod benchmark;
mod borrowing;
mod buffers;
mod capture;
#[path = "../common/mod.rs"]
mod common;
mod compiling;
mod failures;
mod launching;
mod observing;
mod parameters;
mod policy;
mod pool;
mod run;
mod steps;
mod waiting;

use common::{harness, heap};

#[global_allocator]
static HEAP: heap::Counting = heap::Counting;

fn main() -> std::process::ExitCode {
    observing::listen();
    harness::run(&[
        buffers::CASES,
        pool::CASES,
        waiting::CASES,
        compiling::CASES,
        launching::CASES,
        borrowing::CASES,
        capture::CASES,
        parameters::CASES,
        run::CASES,
        policy::CASES,
        steps::CASES,
        benchmark::CASES,
        observing::CASES,
        failures::CASES,
    ])
}
