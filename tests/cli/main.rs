//! The `hipgraph` command, run as a user would, on the CPU and the tiny checkpoints.

#[path = "../common/scratch.rs"]
mod scratch;

mod chat;
mod endings;
mod faulty;
mod generate;
mod gguf;
mod prompts;
mod reasoning;
mod refusals;
mod reports;
mod schema;
#[cfg(unix)]
#[path = "../common/signal.rs"]
mod signal;
mod speculation;
#[cfg(unix)]
mod streaming;
mod terminal;

use std::process::{Command, Output};

use serde_json::Value;

const MODEL: &str = "tests/fixtures/llama";

fn hipgraph(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipgraph"));
    command.args(args).env("HF_HUB_OFFLINE", "1");
    command
}

fn generate(args: &[&str]) -> Command {
    let mut command = hipgraph(&["generate", "--backend", "cpu", "--model", MODEL]);
    command.args(args);
    command
}

fn notices(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The standard output of a command that must succeed.
#[track_caller]
fn text(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", notices(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn objects(mut command: Command) -> Vec<Value> {
    command.arg("--json");
    let parse = |line| serde_json::from_str(line).unwrap();
    text(command).lines().map(parse).collect()
}
