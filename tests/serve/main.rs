//! `hipgraph serve`, driven over loopback as a client would, on the tiny checkpoints.

#[path = "../common/scratch.rs"]
mod scratch;
#[path = "../common/server.rs"]
mod server;

mod access;
mod choices;
mod constraints;
mod lifecycle;
mod limits;
mod memory;
mod messages;
mod pages;
mod refusals;
mod replies;
mod responses;
mod script;
mod soak;
mod speculation;
mod stops;
mod tokens;
mod tools;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use crate::scratch::Scratch;
use crate::server::{PATIENCE, Response, Server, TEXT, events, json_of, text_of};

const LLAMA: &str = "tests/fixtures/llama";

fn command(model: impl AsRef<std::path::Path>, flags: &[&str]) -> Command {
    server::command(model, &[&["--backend", "cpu"], flags].concat())
}

fn start(flags: &[&str]) -> Server {
    Server::start(command(LLAMA, flags))
}

/// A copy of the tiny Llama in which one of its JSON files has these keys.
fn llama_with(file: &str, keys: Value) -> Scratch {
    Scratch::of("llama").edit(file, |settings| *settings = with(settings.take(), keys))
}

/// A server on which an [`endless`] request outlasts any test.
fn start_with_long_context(flags: &[&str]) -> (Server, Scratch) {
    let model = llama_with("config.json", json!({"max_position_embeddings": 1 << 20}));
    let flags = [&["--kv-cache", "256"], flags].concat();
    (Server::start(command(model.path(), &flags)), model)
}

fn with(mut object: Value, keys: Value) -> Value {
    for (key, value) in keys.as_object().unwrap() {
        object[key] = value.clone();
    }
    object
}

/// A greedy request that suits both APIs, with these keys besides.
fn ask(keys: Value) -> Value {
    let messages = json!([{"role": "user", "content": "The lighthouse"}]);
    let body = json!({"prompt": "The lighthouse", "messages": messages, "temperature": 0, "max_tokens": 12});
    with(body, keys)
}

fn endless(stream: bool) -> Value {
    ask(json!({"max_tokens": -1, "ignore_eos": true, "stream": stream}))
}

#[track_caller]
fn whole(server: &Server, path: &str, body: &Value) -> Value {
    let response = server.post(path, body);
    let (status, object) = (response.status(), json_of(response));
    assert_eq!(status, 200, "{body}: {object}");
    object
}

#[track_caller]
fn text(server: &Server, path: &str, keys: Value) -> String {
    text_of(&whole(server, path, &ask(keys))).into()
}

/// The text that the chat in `body` becomes.
#[track_caller]
fn prompt_of(server: &Server, body: &Value) -> String {
    let object = whole(server, "/apply-template", body);
    object["prompt"].as_str().unwrap().into()
}

/// The chunks of a stream, which must end as it should.
#[track_caller]
fn chunks(server: &Server, path: &str, body: &Value) -> Vec<Value> {
    let response = server.post(path, &with(body.clone(), json!({"stream": true})));
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let mut chunks = Vec::from_iter(events(response));
    assert_eq!(chunks.pop().unwrap(), "[DONE]");
    chunks
}

/// Checks that `response` is an error in OpenAI's form, and returns that.
#[track_caller]
fn error_of(response: Response, status: u16) -> Value {
    let (found, mut object) = (response.status(), json_of(response));
    assert_eq!(found, status, "{object}");
    let error = object["error"].take();
    assert!(
        ["message", "type", "code"]
            .iter()
            .all(|key| error[key].is_string()),
        "{error}"
    );
    error
}

/// A connection on which these bytes have been sent.
fn send_raw(server: &Server, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes.as_bytes()).unwrap();
    stream
}

fn head(body_bytes: usize) -> String {
    format!("POST {TEXT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {body_bytes}\r\n\r\n")
}

/// Sends a completion request, and reads none of the reply.
fn send_unread(server: &Server, body: &Value) -> TcpStream {
    let body = body.to_string();
    send_raw(server, &(head(body.len()) + &body))
}

fn read_to_end(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}
