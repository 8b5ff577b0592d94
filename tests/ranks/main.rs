//! Collectives in a user's own step, and the commands with `--tensor-parallel`, on every back end.
//! `tests/decoder` checks a split model's results.

#[path = "../common/harness.rs"]
mod harness;
#[path = "../common/ranks.rs"]
mod ranks;
#[path = "../common/scratch.rs"]
mod scratch;
#[path = "../common/server.rs"]
mod server;

mod collectives;
mod commands;
mod endings;
mod meeting;

fn main() -> std::process::ExitCode {
    harness::run(&[
        collectives::CASES,
        commands::CASES,
        endings::CASES,
        meeting::CASES,
    ])
}
