//! The mock hub's Xet storage.
//!
//! A client asks the hub for a token, asks the service how to rebuild a file from its hash, and
//! fetches the xorbs (blocks of chunks) that the answer names. Here one xorb holds a whole file.

use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::Mutex;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::{COMMIT, Shared, fall_silent, refuse};
use crate::fixture;

const CHUNK_BYTES: usize = 64 << 10;

/// How the Xet service behaves. The hub's CDN has the same files over plain HTTP.
#[derive(Clone, Copy, PartialEq)]
pub enum XetService {
    Works,
    /// As on a mirror that passes on the hub's headers and has none of its API.
    Absent,
    /// Sends half of each xorb, and then nothing.
    Stalls,
}

/// Answers a request for a file as the hub does: with its description, and a link to the CDN.
pub(super) fn redirect(
    mut stream: &TcpStream,
    name: &str,
    file: &str,
    size: usize,
) -> io::Result<()> {
    let (address, hash) = (stream.local_addr()?, hash(name, file));
    write!(
        stream,
        "HTTP/1.1 302 Found\r\nConnection: close\r\nContent-Length: 0\r\n\
         Location: http://{address}/tiny/{name}/cdn/{COMMIT}/{file}\r\n\
         X-Repo-Commit: {COMMIT}\r\nX-Linked-ETag: \"{hash}\"\r\nX-Linked-Size: {size}\r\n\
         X-Xet-Hash: {hash}\r\n\r\n"
    )
}

/// Answers a request whose first line has these `parts`.
pub(super) fn serve(
    stream: &TcpStream,
    parts: &[&str],
    head: &[String],
    shared: &Mutex<Shared>,
) -> io::Result<()> {
    let service = shared.lock().unwrap().xet.unwrap_or(XetService::Absent);
    let endpoint = format!("http://{}", stream.local_addr()?);
    let answer = match *parts {
        _ if service == XetService::Absent => return refuse(stream, 404, "NotFound"),
        [_, "", "api", "models", _, _, "xet-read-token", ..] => {
            json!({"accessToken": "made-up", "exp": u32::MAX, "casUrl": endpoint})
        }
        [_, "", "v1", "reconstructions", hash, ..] => {
            // The client asks for one long range after another, until one is past the end.
            let is_later = |line: &String| line.starts_with("range:") && !line.contains("=0-");
            if head.iter().any(is_later) {
                return refuse(stream, 416, "PastTheEnd");
            }
            let (_, body) = find(hash);
            let chunks = json!({"start": 0, "end": body.len().div_ceil(CHUNK_BYTES)});
            json!({
                "offset_into_first_range": 0,
                "terms": [{"hash": hash, "unpacked_length": body.len(), "range": chunks}],
                "fetch_info": {hash: [{
                    "range": chunks,
                    "url": format!("{endpoint}/xorbs/{hash}"),
                    "url_range": {"start": 0, "end": xorb(&body).len() - 1},
                }]},
            })
        }
        [_, "", "xorbs", hash, ..] => {
            let (file, body) = find(hash);
            shared.lock().unwrap().requests.push(format!("XET {file}"));
            let xorb = xorb(&body);
            if service == XetService::Works {
                return send(stream, xorb.len(), &xorb);
            }
            send(stream, xorb.len(), &xorb[..xorb.len() / 2])?;
            return fall_silent(stream);
        }
        _ => return refuse(stream, 404, "NotFound"),
    };
    let answer = answer.to_string();
    send(stream, answer.len(), answer.as_bytes())
}

/// Stands for the hash of a fixture's file.
fn hash(name: &str, file: &str) -> String {
    let digest = Sha256::digest(format!("{name}/{file}"));
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The name and the contents of the file that has this hash.
fn find(wanted: &str) -> (String, Vec<u8>) {
    for name in fixture::NAMES {
        for entry in fs::read_dir(fixture::path(name)).unwrap().flatten() {
            let file = entry.file_name().into_string().unwrap();
            if hash(name, &file) == wanted {
                return (file, fs::read(entry.path()).unwrap());
            }
        }
    }
    panic!("no file has the hash {wanted}")
}

/// Each chunk follows a version, its stored length, its compression (none) and its full length.
fn xorb(body: &[u8]) -> Vec<u8> {
    let stored = |chunk: &[u8]| {
        let length = &chunk.len().to_le_bytes()[..3];
        [&[0], length, &[0], length, chunk].concat()
    };
    body.chunks(CHUNK_BYTES).flat_map(stored).collect()
}

fn send(mut stream: &TcpStream, announced_bytes: usize, body: &[u8]) -> io::Result<()> {
    write!(
        stream,
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {announced_bytes}\r\n\r\n"
    )?;
    stream.write_all(body)
}
