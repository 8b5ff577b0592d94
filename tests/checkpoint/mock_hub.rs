//! A hub on 127.0.0.1 that serves the fixtures as `tiny/<name>`, and fails on demand.
//!
//! It starts as the plainest of mirrors, with opaque ETags and no ranges. [`Setup`] adds the rest.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io, mem, thread};

use flate2::write::GzEncoder;
use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::fixture;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "made-up-token";
/// In the query of each link to the CDN.
pub const SIGNATURE: &str = "made-up-signature";

#[derive(Clone, Default)]
pub enum Fault {
    #[default]
    None,
    /// Asks for [`TOKEN`].
    Gated,
    HangsUp,
    Silent,
    /// Answers this many requests with 503.
    Busy(usize),
    /// Sends no more than the first half of the named file, after announcing all of it.
    CutsOff(String),
    /// The same, with no length that would give it away.
    EndsEarly(String),
    /// Describes the named file, then answers its download with an error page.
    ErrorPage(String),
    /// Sends half of the named file, and then nothing.
    Stalls(String),
    /// Drops each connection after this many bytes of a file.
    DropsAfter(usize),
    /// Takes two seconds to send the named file.
    Trickles(String),
    /// Changes the last byte of the named file.
    Damages(String),
    /// Follows the named file with spaces, for ever. The list of files has an empty name.
    NeverEnds(String),
}

/// What the ETag of a file is.
#[derive(Clone, Copy, Debug, Default)]
pub enum Etag {
    #[default]
    Opaque,
    /// As on the hub: the SHA-256 of weights, and git's SHA-1 of other files.
    Checksum,
    WeakChecksum,
    /// The SHA-1 of the contents alone.
    Sha1,
    Absent,
}

#[derive(Clone, Default)]
pub struct Setup {
    pub fault: Fault,
    /// Served under every id, in place of the fixtures.
    pub folder: Option<PathBuf>,
    pub etag: Etag,
    pub has_ranges: bool,
    /// Compresses every file, whatever the client accepts, and so describes none by its size.
    pub compresses: bool,
    /// The endpoint of another mock, to which requests for weights are redirected.
    pub cdn: Option<String>,
    /// Replace those of each answer about a file.
    pub headers: BTreeMap<&'static str, String>,
    /// Listed after the files that exist.
    pub more_names: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Request {
    /// `LIST` for the names of all files.
    pub method: String,
    pub file: String,
    pub authorization: Option<String>,
    /// How much of the file the answer had.
    pub sent_bytes: usize,
}

#[derive(Default)]
struct Shared {
    setup: Setup,
    requests: Vec<Request>,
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

    pub fn change(&self, change: impl FnOnce(&mut Setup)) {
        change(&mut self.shared.lock().unwrap().setup);
    }

    pub fn set(&self, fault: Fault) {
        self.change(|setup| setup.fault = fault);
    }

    pub fn serve(&self, folder: &Path) {
        self.change(|setup| setup.folder = Some(folder.into()));
    }

    pub fn set_header(&self, name: &'static str, value: &str) {
        self.change(|setup| drop(setup.headers.insert(name, value.into())));
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        mem::take(&mut self.shared.lock().unwrap().requests)
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn serve(mut stream: &TcpStream, shared: &Mutex<Shared>) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields.find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(value))
    };
    let words = Vec::from_iter(head.iter().take(1).flat_map(|it| it.split([' ', '?'])));
    let [method, target, ..] = words[..] else {
        return Ok(());
    };
    // A proxy is sent the whole URL.
    let path = target.strip_prefix("http://").unwrap_or(target);
    let (method, name, file) = match Vec::from_iter(path.split('/'))[1..] {
        [_, name, "resolve", _, ref file @ ..] => (method, name, file.join("/")),
        ["api", "models", _, name] => ("LIST", name, String::new()),
        ["moved", ref rest @ ..] => {
            let location = format!("/{}", rest.join("/"));
            return write_head(stream, 307, [("Location", location)].into());
        }
        _ => return refuse(stream, 400, "BadRequest"),
    };
    let file = file.replace("%20", " ").replace("%23", "#");
    let authorization = header("authorization").map(String::from);
    let has_token = authorization == Some(format!("Bearer {TOKEN}"));

    // Held until the request is on record, which is before the client can have its answer.
    let mut shared = shared.lock().unwrap();
    let setup = shared.setup.clone();
    if let Fault::Busy(left) = &mut shared.setup.fault {
        *left = left.saturating_sub(1);
    }
    let dir = setup.folder.clone().unwrap_or_else(|| fixture::path(name));
    let answer = fs::read(dir.join(&file))
        .map(|body| Answer::of(&setup, method, path, &file, header("range"), body));
    shared.requests.push(Request {
        method: method.into(),
        file: file.clone(),
        authorization,
        sent_bytes: answer.as_ref().map_or(0, |answer| answer.body.len()),
    });
    drop(shared);

    match &setup.fault {
        Fault::HangsUp => return Ok(()),
        Fault::Silent => return fall_silent(stream),
        Fault::Busy(1..) => return refuse(stream, 503, "Busy"),
        Fault::Gated if !has_token => return refuse(stream, 401, "GatedRepo"),
        Fault::ErrorPage(broken) if method == "GET" && *broken == file => {
            return refuse(stream, 403, "Expired");
        }
        _ if !dir.is_dir() => return refuse(stream, 401, "RepoNotFound"),
        _ => {}
    }
    let answer = match answer {
        _ if method == "LIST" => Answer::list(&setup, name, &dir),
        Ok(answer) => answer,
        Err(_) => return refuse(stream, 404, "EntryNotFound"),
    };
    write_head(stream, answer.status, answer.headers)?;
    match setup.fault {
        _ if method == "HEAD" => Ok(()),
        Fault::Stalls(broken) if broken == file => {
            stream.write_all(&answer.body)?;
            fall_silent(stream)
        }
        Fault::Trickles(slow) if slow == file => {
            let mut pieces = answer.body.chunks(answer.body.len().div_ceil(20));
            pieces.try_for_each(|piece| {
                thread::sleep(Duration::from_millis(100));
                stream.write_all(piece)
            })
        }
        Fault::NeverEnds(endless) if endless == file => {
            stream.write_all(&answer.body)?;
            // Past every limit, and yet no danger to the disk if a limit is missed.
            (0..256).try_for_each(|_| stream.write_all(&vec![b' '; 1 << 20]))
        }
        _ => stream.write_all(&answer.body),
    }
}

struct Answer {
    status: u16,
    headers: BTreeMap<&'static str, String>,
    body: Vec<u8>,
}

impl Answer {
    fn of(
        setup: &Setup,
        method: &str,
        path: &str,
        file: &str,
        range: Option<&str>,
        mut body: Vec<u8>,
    ) -> Self {
        let size = body.len();
        let is_weights = file.ends_with(".safetensors") || file.ends_with(".gguf");
        let checksum = || match is_weights {
            true => sha256(&body),
            false => hex(&Sha1::digest(
                [format!("blob {size}\0").as_bytes(), &body].concat(),
            )),
        };
        let etag = match setup.etag {
            Etag::Opaque => Some(format!("\"tiny-{}\"", file.replace('/', "-"))),
            Etag::Checksum => Some(format!("\"{}\"", checksum())),
            Etag::WeakChecksum => Some(format!("W/\"{}\"", checksum())),
            Etag::Sha1 => Some(hex(&Sha1::digest(&body))),
            Etag::Absent => None,
        };
        let mut status = 200;
        let mut headers = BTreeMap::from([("X-Repo-Commit", COMMIT.to_string())]);
        if let Some(cdn) = setup.cdn.as_ref().filter(|_| is_weights) {
            status = 302;
            body.clear();
            headers.insert("Location", format!("{cdn}{path}?Signature={SIGNATURE}"));
            headers.insert("X-Linked-Size", size.to_string());
            headers.extend(etag.map(|etag| ("X-Linked-ETag", etag)));
        } else {
            headers.extend(etag.map(|etag| ("ETag", etag)));
        }
        if matches!(&setup.fault, Fault::Damages(broken) if broken == file) {
            body[size - 1] ^= 1;
        }
        let mut start = 0;
        if let Some(range) = range.filter(|_| setup.has_ranges && status == 200) {
            let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
            let last = last.parse().unwrap_or(size).min(size - 1);
            status = 206;
            start = first.parse().unwrap();
            headers.insert("Content-Range", format!("bytes {start}-{last}/{size}"));
            body = body[start..=last].into();
        }
        if setup.compresses {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(&body).unwrap();
            body = encoder.finish().unwrap();
            headers.insert("Content-Encoding", "gzip".into());
        }
        headers.insert("Content-Length", body.len().to_string());
        let first_half = (size / 2).saturating_sub(start);
        match &setup.fault {
            _ if method == "HEAD" => body.clear(),
            Fault::CutsOff(it) | Fault::Stalls(it) if it == file => body.truncate(first_half),
            Fault::EndsEarly(it) if it == file => {
                body.truncate(first_half);
                headers.remove("Content-Length");
            }
            Fault::NeverEnds(it) if it == file => drop(headers.remove("Content-Length")),
            Fault::DropsAfter(bytes) => body.truncate(*bytes),
            _ => {}
        }
        headers.extend(setup.headers.clone());
        Self {
            status,
            headers,
            body,
        }
    }

    /// The names of all files under `dir`.
    fn list(setup: &Setup, name: &str, dir: &Path) -> Self {
        let paths = WalkDir::new(dir).into_iter().flatten();
        let paths = paths.map(|it| it.into_path()).filter(|it| it.is_file());
        let names = paths.map(|it| it.strip_prefix(dir).unwrap().display().to_string());
        let files = (names.chain(setup.more_names.clone())).map(|it| json!({"rfilename": it}));
        let info = json!({"id": format!("tiny/{name}"), "siblings": Vec::from_iter(files)});
        Self {
            status: 200,
            headers: BTreeMap::new(),
            body: info.to_string().into(),
        }
    }
}

fn write_head(
    mut stream: &TcpStream,
    status: u16,
    headers: BTreeMap<&str, String>,
) -> io::Result<()> {
    let lines = headers.iter().map(|(name, it)| format!("{name}: {it}\r\n"));
    let lines = String::from_iter(lines);
    let head = format!("HTTP/1.1 {status} Mock\r\nConnection: close\r\n{lines}\r\n");
    stream.write_all(head.as_bytes())
}

/// Keeps the connection open until the client closes it.
fn fall_silent(mut stream: &TcpStream) -> io::Result<()> {
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

fn refuse(mut stream: &TcpStream, status: u16, code: &str) -> io::Result<()> {
    write_head(stream, status, [("X-Error-Code", code.into())].into())?;
    stream.write_all(code.as_bytes())
}
