//! Sends a signal to a child process.

use std::process::{Child, Command};

/// `name` is as `kill` takes it, such as `INT`.
pub fn send(child: &Child, name: &str) {
    let script = format!("kill -{name} {}", child.id());
    let sent = Command::new("sh").args(["-c", &script]).status();
    assert!(sent.unwrap().success());
}
