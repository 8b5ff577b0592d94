//! What `generate` has printed, and how it stops, while it still has minutes of prefill to do.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::{MODEL, hipgraph};

const PATIENCE: Duration = Duration::from_secs(20);

/// A command that answers one short prompt and then a very long one. Dropping it kills it.
struct Running {
    child: Child,
    lines: Receiver<String>,
    _model: tempfile::TempDir,
}

impl Running {
    fn start(flags: &[&str]) -> Self {
        let model = tempfile::tempdir().unwrap();
        for file in ["model.safetensors", "tokenizer.json"] {
            fs::copy(format!("{MODEL}/{file}"), model.path().join(file)).unwrap();
        }
        let config = fs::read(format!("{MODEL}/config.json")).unwrap();
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        config["max_position_embeddings"] = json!(1 << 17);
        fs::write(model.path().join("config.json"), config.to_string()).unwrap();
        let prompts = format!("The lighthouse\n{}", "x q ".repeat(15_000));
        fs::write(model.path().join("prompts.txt"), prompts).unwrap();

        let mut child = hipgraph(&["generate", "--backend", "cpu", "--model", ".", "--raw"])
            .args([
                "--prompts",
                "prompts.txt",
                "--batch",
                "1",
                "--max-tokens",
                "4",
            ])
            .args(flags)
            .current_dir(model.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output
                .lines()
                .try_for_each(|line| sender.send(line.unwrap()))
        });
        Self {
            child,
            lines,
            _model: model,
        }
    }

    /// The next line, or `None` once the command has ended.
    fn line(&self) -> Option<String> {
        let line = self.lines.recv_timeout(PATIENCE);
        assert_ne!(line, Err(RecvTimeoutError::Timeout));
        line.ok()
    }

    fn object(&self) -> Value {
        serde_json::from_str(&self.line().unwrap()).unwrap()
    }

    /// Sends Ctrl-C, once the long prompt's prefill has had time to start.
    fn interrupt(&self) {
        thread::sleep(Duration::from_millis(300));
        crate::signal::send(self.child.id(), "INT");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn a_json_line_does_not_wait_for_later_prompts() {
    let running = Running::start(&["--json", "--speculate", "off"]);

    let first = running.object();

    assert_eq!(first["finish"], "max_tokens");
    assert_eq!(first["tokens"].as_array().unwrap().len(), 4);
    assert!(first["replays"].as_u64() >= Some(4));
}

#[test]
fn ctrl_c_ends_a_long_prefill() {
    let mut running = Running::start(&["--logprobs"]);
    running.line().unwrap();

    running.interrupt();

    while running.line().is_some() {}
    assert_eq!(running.child.wait().unwrap().code(), Some(130));
}

#[test]
fn after_ctrl_c_each_prompt_has_one_json_line() {
    let running = Running::start(&["--json"]);
    running.object();

    running.interrupt();

    let second = running.object();
    assert_eq!(
        json!([second["finish"], second["tokens"]]),
        json!(["interrupted", []])
    );
    assert_eq!(running.line(), None);
}
