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
mod output;
mod prompts;
mod ranks;
mod reasoning;
mod reply;
mod serve;
mod signals;
mod speculation;
mod transcript;

use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command, Split};
use crate::output::notice;
use crate::ranks::Ranks;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// For seeds and ids, and not for secrets.
fn random() -> u64 {
    RandomState::new().hash_one(())
}

fn main() -> ExitCode {
    let command = Args::parse().command;
    if let Some(conflict) = command.conflict() {
        clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, conflict + "\n").exit();
    }
    // SAFETY: no other thread has started.
    let find = |split: Split<'_>| unsafe { Ranks::find(split.flags, split.device) };
    let ranks = command.split().map_or_else(|| Ok(Ranks::default()), find);
    match ranks.and_then(|ranks| ranks.finish(run(&command, &ranks))) {
        Ok(code) => code.into(),
        Err(error) => {
            notice!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Returns the exit code.
fn run(command: &Command, ranks: &Ranks) -> Result<u8> {
    if let Some(split) = command.split().filter(|_| ranks.is_follower()) {
        return ranks::follower::run(command, &split, ranks).map(|()| 0);
    }
    // The server has its own way to stop.
    if !matches!(command, Command::Serve(_)) {
        console::catch_interrupts();
    }
    let outcome = match command {
        Command::Generate(args) => generate::run(args, ranks),
        Command::Chat(args) => chat::run(args),
        Command::Serve(args) => serve::run(args, ranks),
        Command::Bench(args) => bench::run(args, ranks),
        Command::Doctor(args) => doctor::run(args),
        Command::Compile(args) => compile::run(args),
    };
    let is_closed_pipe = |error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe;
    match outcome {
        Ok(()) if console::interrupted() => Ok(console::INTERRUPTED),
        // The reader has all that it wants.
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => Ok(0),
        outcome => outcome.map(|()| 0),
    }
}
