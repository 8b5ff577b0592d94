//! What the engine's public API promises, checked on every back end.

mod allocator;
mod arguments;
mod benchmark;
mod borrowing;
mod buffers;
mod capture;
#[path = "../common/mod.rs"]
mod common;
mod compiling;
mod failures;
mod framework;
mod headers;
mod launching;
mod observing;
mod parameters;
mod policy;
mod pool;
mod reading;
mod run;
mod steps;
mod symbols;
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
        headers::CASES,
        symbols::CASES,
        launching::CASES,
        arguments::CASES,
        borrowing::CASES,
        capture::CASES,
        parameters::CASES,
        run::CASES,
        policy::CASES,
        framework::CASES,
        allocator::CASES,
        reading::CASES,
        steps::CASES,
        benchmark::CASES,
        observing::CASES,
        failures::CASES,
    ])
}
