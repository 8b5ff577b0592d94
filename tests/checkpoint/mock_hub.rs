//! A hub on 127.0.0.1 that serves the fixtures as `tiny/<name>`, and fails on demand.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use crate::fixture;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "made-up-token";

#[derive(Clone, Default)]
pub enum Fault {
    #[default]
    None,
    /// Asks for [`TOKEN`].
    Gated,
    HangsUp,
    Silent,
    /// Serves this folder under every id.
    Serves(PathBuf),
    /// Sends half of the named file, after announcing all of it.
    CutsOff(String),
    /// Sends half of the named file, with no length that would give it away.
    EndsEarly(String),
    /// Describes the named file, then answers its download with an error page.
    ErrorPage(String),
}

#[derive(Default)]
struct State {
    fault: Fault,
    requests: Vec<String>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let state = Arc::clone(&hub.state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = Arc::clone(&state);
                thread::spawn(move || serve(&stream, &state));
            }
        });
        hub
    }

    pub fn set(&self, fault: Fault) {
        self.state.lock().unwrap().fault = fault;
    }

    /// The requests since the last call, each as a method and a file's name.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let head: Vec<String> = BufReader::new(stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let parts: Vec<&str> = head
        .iter()
        .take(1)
        .flat_map(|line| line.split([' ', '/']))
        .collect();
    let [method, "", _owner, name, "resolve", _revision, file, ..] = parts[..] else {
        return refuse(stream, 400, "BadRequest");
    };
    let fault = {
        let mut state = state.lock().unwrap();
        state.requests.push(format!("{method} {file}"));
        state.fault.clone()
    };
    let dir = match &fault {
        Fault::HangsUp => return Ok(()),
        Fault::Silent => return io::copy(&mut stream, &mut io::sink()).map(drop),
        Fault::Gated
            if !head
                .iter()
                .any(|line| line.ends_with(&format!("Bearer {TOKEN}"))) =>
        {
            return refuse(stream, 401, "GatedRepo");
        }
        Fault::Serves(dir) => dir.clone(),
        _ => fixture::path(name),
    };
    if !dir.is_dir() {
        return refuse(stream, 401, "RepoNotFound");
    }
    let Ok(body) = fs::read(dir.join(file)) else {
        return refuse(stream, 404, "EntryNotFound");
    };

    let length = format!("Content-Length: {}\r\n", body.len());
    let (length, body) = match fault {
        _ if method == "HEAD" => (&*length, &[][..]),
        Fault::CutsOff(broken) if broken == file => (&*length, &body[..body.len() / 2]),
        Fault::EndsEarly(broken) if broken == file => ("", &body[..body.len() / 2]),
        Fault::ErrorPage(broken) if broken == file => return refuse(stream, 403, "Expired"),
        _ => (&*length, &body[..]),
    };
    write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n{length}")?;
    write!(
        stream,
        "ETag: \"{name}-{file}\"\r\nX-Repo-Commit: {COMMIT}\r\n\r\n"
    )?;
    stream.write_all(body)
}

fn refuse(mut stream: &TcpStream, status: u16, code: &str) -> io::Result<()> {
    write!(
        stream,
        "HTTP/1.1 {status} No\r\nConnection: close\r\nX-Error-Code: {code}\r\n\r\n{code}"
    )
}
