//! A hub on 127.0.0.1 that serves the fixtures as `tiny/<name>`, and fails on demand.

mod xet;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use serde_json::json;
use walkdir::WalkDir;

pub use self::xet::XetService;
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
    /// Sends half of the named file, and then nothing.
    Stalls(String),
}

#[derive(Default)]
struct Shared {
    fault: Fault,
    /// Present if the weights are in Xet storage.
    xet: Option<XetService>,
    requests: Vec<String>,
}

pub struct MockHub {
    pub endpoint: String,
    shared: Arc<Mutex<Shared>>,
}

impl MockHub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            shared: Arc::default(),
        };
        let shared = Arc::clone(&hub.shared);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = Arc::clone(&shared);
                thread::spawn(move || serve(&stream, &shared));
            }
        });
        hub
    }

    pub fn set(&self, fault: Fault) {
        self.shared.lock().unwrap().fault = fault;
    }

    /// Moves every model's weights to Xet storage.
    pub fn use_xet(&self, service: XetService) {
        self.shared.lock().unwrap().xet = Some(service);
    }

    /// The requests since the last call, each as a method and a file's name. The method of a
    /// transfer from the Xet service is `XET`, and that of a request for all names is `LIST`.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.lock().unwrap().requests)
    }
}

fn serve(mut stream: &TcpStream, shared: &Mutex<Shared>) -> io::Result<()> {
    let head: Vec<String> = BufReader::new(stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let request = head
        .first()
        .map_or("", |line| line.trim_end_matches(" HTTP/1.1"));
    let parts: Vec<&str> = request.split([' ', '/', '?']).collect();
    let (method, name, route, file) = match parts[..] {
        [
            method,
            "",
            _,
            name,
            route @ ("resolve" | "cdn"),
            _,
            ref file @ ..,
        ] => (method, name, route, &*file.join("/")),
        [_, "", "api", "models", _, name, "expand=siblings"] => ("LIST", name, "list", ""),
        _ => return xet::serve(stream, &parts, &head, shared),
    };
    let (fault, in_xet) = {
        let mut shared = shared.lock().unwrap();
        let in_xet = shared.xet.is_some() && file.ends_with(".safetensors");
        // A download from the CDN starts with a redirect, and counts once.
        if route != "cdn" {
            shared.requests.push(format!("{method} {file}"));
        }
        (shared.fault.clone(), in_xet)
    };
    let dir = match &fault {
        Fault::HangsUp => return Ok(()),
        Fault::Silent => return fall_silent(stream),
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
    if route == "list" {
        return list(stream, name, &dir);
    }
    let Ok(body) = fs::read(dir.join(file)) else {
        return refuse(stream, 404, "EntryNotFound");
    };
    if in_xet && route == "resolve" {
        return xet::redirect(stream, name, file, body.len());
    }

    let stalls = method == "GET" && matches!(&fault, Fault::Stalls(broken) if broken == file);
    let length = format!("Content-Length: {}\r\n", body.len());
    let (length, body) = match fault {
        _ if method == "HEAD" => (&*length, &[][..]),
        Fault::CutsOff(broken) | Fault::Stalls(broken) if broken == file => {
            (&*length, &body[..body.len() / 2])
        }
        Fault::EndsEarly(broken) if broken == file => ("", &body[..body.len() / 2]),
        Fault::ErrorPage(broken) if broken == file => return refuse(stream, 403, "Expired"),
        _ => (&*length, &body[..]),
    };
    write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n{length}")?;
    let file = file.replace('/', "-");
    write!(
        stream,
        "ETag: \"{name}-{file}\"\r\nX-Repo-Commit: {COMMIT}\r\n\r\n"
    )?;
    stream.write_all(body)?;
    if stalls { fall_silent(stream) } else { Ok(()) }
}

/// Answers with the names of all files under `dir`.
fn list(mut stream: &TcpStream, name: &str, dir: &Path) -> io::Result<()> {
    let entries = WalkDir::new(dir).into_iter().flatten();
    let files = entries.filter(|it| it.path().is_file()).map(|entry| {
        let file = entry.path().strip_prefix(dir).unwrap().to_str().unwrap();
        json!({"rfilename": file.replace('\\', "/")})
    });
    let info = json!({"id": format!("tiny/{name}"), "siblings": Vec::from_iter(files)});
    write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{info}")
}

/// Keeps the connection open until the client closes it.
fn fall_silent(mut stream: &TcpStream) -> io::Result<()> {
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

fn refuse(mut stream: &TcpStream, status: u16, code: &str) -> io::Result<()> {
    write!(
        stream,
        "HTTP/1.1 {status} No\r\nConnection: close\r\nX-Error-Code: {code}\r\n\r\n{code}"
    )
}
