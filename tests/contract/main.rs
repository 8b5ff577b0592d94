//! What the engine's public API promises, checked on every back end.

mod allocator;
mod arguments;
mod benchmark;
mod borrowing;
mod buffers;
mod capture;
mod checking;
#[path = "../common/mod.rs"]
mod common;
mod compiling;
mod cublas;
mod failures;
mod framework;
mod graph_nodes;
mod guesses;
mod headers;
mod hooks;
mod launching;
mod observing;
mod parameters;
mod policy;
mod pool;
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
        guesses::CASES,
        checking::CASES,
        hooks::CASES,
        allocator::CASES,
        graph_nodes::CASES,
        cublas::CASES,
        steps::CASES,
        benchmark::CASES,
        observing::CASES,
        failures::CASES,
    ])
}
