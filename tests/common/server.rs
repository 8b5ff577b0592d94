//! Starts `hipgraph serve` on a free port of the loopback interface, and talks to it.
#![allow(dead_code, reason = "each target uses a part of this")]

#[path = "signal.rs"]
pub mod signal;

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
/// Nothing is waited for longer than this.
pub const PATIENCE: Duration = Duration::from_secs(300);

pub type Response = ureq::http::Response<ureq::Body>;

/// Dropping it kills the process.
pub struct Server {
    pub address: SocketAddr,
    pub child: Child,
    agent: ureq::Agent,
    /// The lines of standard error: those to come, and those read so far.
    log: Mutex<(Receiver<String>, String)>,
}

pub fn command(model: impl AsRef<Path>, flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipgraph"));
    command
        .args(["serve", "--port", "0", "--model"])
        .arg(model.as_ref());
    command
        .args(flags)
        .env("HF_HUB_OFFLINE", "1")
        .env_remove("HIPGRAPH_API_KEY");
    command
}

pub fn agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder().proxy(None);
    config
        .http_status_as_error(false)
        .timeout_global(Some(PATIENCE))
        .build()
        .into()
}

impl Server {
    /// Returns once the server listens, which is before it is ready.
    pub fn spawn(mut command: Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (log, (sender, lines)) = (
            BufReader::new(child.stderr.take().unwrap()),
            mpsc::channel(),
        );
        thread::spawn(move || log.lines().try_for_each(|line| sender.send(line.unwrap())));
        let mut server = Self {
            address: ([127, 0, 0, 1], 0).into(),
            child,
            agent: agent(),
            log: Mutex::new((lines, String::new())),
        };
        let line = server.wait_for_notice("Listening on");
        let port = line.split(',').next().unwrap().rsplit(':').next().unwrap();
        server.address.set_port(port.parse().unwrap());
        server
    }

    pub fn start(command: Command) -> Self {
        let server = Self::spawn(command);
        server.wait_for_notice("Ready");
        server
    }

    pub fn wait_for_notice(&self, start: &str) -> String {
        let (lines, so_far) = &mut *self.log.lock().unwrap();
        while let Ok(line) = lines.recv_timeout(PATIENCE) {
            *so_far += &format!("{line}\n");
            if line.starts_with(start) {
                return line;
            }
        }
        panic!("no line starts with {start:?} in:\n{so_far}");
    }

    pub fn signal(&self, name: &str) {
        signal::send(self.child.id(), name);
    }

    /// Waits for the process to end, and returns all that it wrote to standard error.
    pub fn wait(&mut self) -> (ExitStatus, String) {
        let status = eventually(|| self.child.try_wait().unwrap());
        let (lines, so_far) = &mut *self.log.lock().unwrap();
        so_far.extend(lines.iter().map(|line| line + "\n"));
        (status, so_far.clone())
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn get(&self, path: &str) -> Response {
        self.agent.get(self.url(path)).call().unwrap()
    }

    pub fn post_bytes(&self, path: &str, body: &[u8]) -> Response {
        self.agent.post(self.url(path)).send(body).unwrap()
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.post_bytes(path, body.to_string().as_bytes())
    }

    /// The value of a line of `/metrics`, named without its `hipgraph_`.
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").body_mut().read_to_string().unwrap();
        let value = (text.lines()).find_map(|line| line.strip_prefix(&format!("hipgraph_{name} ")));
        value
            .unwrap_or_else(|| panic!("no {name} in:\n{text}"))
            .parse()
            .unwrap()
    }

    pub fn wait_for_metric(&self, name: &str, value: f64) {
        eventually(|| (self.metric(name) == value).then_some(()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn json_of(mut response: Response) -> Value {
    serde_json::from_reader(BufReader::new(response.body_mut().as_reader())).unwrap()
}

/// The data of each server-sent event, as it comes. `[DONE]` becomes that string.
#[track_caller]
pub fn events(response: Response) -> impl Iterator<Item = Value> {
    assert_eq!(response.status(), 200, "{}", json_of(response));
    let lines = BufReader::new(response.into_body().into_reader()).lines();
    let parse = |line: String| match line.strip_prefix("data: ").unwrap() {
        "[DONE]" => "[DONE]".into(),
        data => serde_json::from_str(data).unwrap(),
    };
    lines
        .map(Result::unwrap)
        // A line that starts with a colon only keeps the connection alive.
        .filter(|line| !line.is_empty() && !line.starts_with(':'))
        .map(parse)
}

/// The data of all events of a stream in which each is named for its `type`.
#[track_caller]
pub fn named_events(mut response: Response) -> Vec<Value> {
    assert_eq!(response.status(), 200, "{}", json_of(response));
    let text = response.body_mut().read_to_string().unwrap();
    let parse = |event: &str| {
        let (name, data) = event.strip_prefix("event: ")?.split_once("\ndata: ")?;
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"], name);
        Some(data)
    };
    text.split("\n\n").filter_map(parse).collect()
}

/// The text that a choice of either API has, whole or streamed.
pub fn text_of(object: &Value) -> &str {
    let choice = &object["choices"][0];
    let places = [
        &choice["text"],
        &choice["delta"]["content"],
        &choice["message"]["content"],
    ];
    places
        .into_iter()
        .find_map(Value::as_str)
        .unwrap_or_default()
}
