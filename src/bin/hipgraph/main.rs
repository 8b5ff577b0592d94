//! The `hipgraph` command. Results go to standard output, and everything else to standard error.

mod args;
mod bandwidth;
mod bench;
mod chat;
mod compile;
mod console;
mod doctor;
mod generate;
mod open;
mod prompts;
mod reply;
mod serve;
mod transcript;

use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command};
use crate::console::notice;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// For seeds and ids, and not for secrets.
fn random() -> u64 {
    RandomState::new().hash_one(())
}

fn main() -> ExitCode {
    let command = Args::parse().command;
    // The server has its own way to stop.
    if !matches!(command, Command::Serve(_)) {
        console::catch_interrupts();
    }
    let outcome = match &command {
        Command::Generate(args) => generate::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Compile(args) => compile::run(args),
    };
    let is_closed_pipe = |error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe;
    match outcome {
        Ok(()) if console::interrupted() => console::INTERRUPTED.into(),
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants.
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            notice!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
