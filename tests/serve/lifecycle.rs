//! Starting and stopping. The command's own tests have a lost device.

use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::server::{Server, TEXT, events};
use crate::{
    LLAMA, ask, command, endless, error_of, llama_with, read_to_end, send_raw, send_unread,
    start_with_long_context,
};

#[test]
fn while_the_model_loads_it_is_not_ready_and_a_signal_ends_it_at_once() {
    let (silent_hub, cache) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let mut command = command("tiny/slow", &[]);
    command.env(
        "HF_ENDPOINT",
        format!("http://{}", silent_hub.local_addr().unwrap()),
    );
    command
        .env("HF_HOME", cache.path())
        .env("HF_HUB_CACHE", cache.path());
    command
        .env("NO_PROXY", "127.0.0.1")
        .env_remove("HF_HUB_OFFLINE")
        .env_remove("HF_TOKEN");
    let mut server = Server::spawn(command);

    assert_eq!(error_of(server.get("/health"), 503)["code"], "loading");
    assert_eq!(
        error_of(server.post(TEXT, &ask(json!({}))), 503)["code"],
        "loading"
    );

    server.signal("TERM");
    assert_eq!(server.wait().0.code(), Some(0));
}

#[test]
fn a_start_that_cannot_work_says_why() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let mut on_that_port = Command::new(env!("CARGO_BIN_EXE_hipgraph"));
    on_that_port.args(["serve", "--model", LLAMA, "--port", &port]);
    let model = llama_with("generation_config.json", json!({"top_p": 7}));
    for (mut command, words) in [
        (on_that_port, [&*port, "--port"]),
        (
            command(model.path(), &[]),
            ["generation_config.json", "top_p"],
        ),
    ] {
        let output = command.output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(words.iter().all(|word| log.contains(word)), "{log}");
    }
}

#[test]
fn sigterm_refuses_new_requests_and_finishes_those_that_run_or_wait() {
    let (mut server, _model) =
        start_with_long_context(&["--batch", "1", "--shutdown-timeout", "3600"]);
    let running = send_unread(&server, &endless(true));
    server.wait_for_metric("running_requests", 1.0);
    let waiting = server.post(TEXT, &ask(json!({"stream": true})));
    let _idle = send_raw(&server, "");

    server.signal("TERM");
    server.wait_for_notice("Finishing");

    assert_eq!(error_of(server.get("/health"), 503)["code"], "stopping");
    error_of(server.post(TEXT, &ask(json!({}))), 503);
    drop(running);
    assert_eq!(events(waiting).last().unwrap(), "[DONE]");
    assert_eq!(server.wait().0.code(), Some(0));
}

#[test]
fn requests_that_outlast_the_limit_get_an_error() {
    let (mut server, _model) = start_with_long_context(&["--shutdown-timeout", "1"]);
    let (whole, streamed) = (
        send_unread(&server, &endless(false)),
        server.post(TEXT, &endless(true)),
    );
    server.wait_for_metric("running_requests", 2.0);
    let begun = Instant::now();

    server.signal("TERM");

    assert_eq!(
        events(streamed).last().unwrap()["error"]["code"],
        "stopping"
    );
    assert!(read_to_end(whole).starts_with("HTTP/1.1 503"));
    assert_eq!(server.wait().0.code(), Some(0));
    assert!((Duration::from_secs(1)..Duration::from_secs(20)).contains(&begun.elapsed()));
}

#[test]
fn a_second_ctrl_c_does_not_wait() {
    let (mut server, _model) = start_with_long_context(&["--shutdown-timeout", "3600"]);
    let _running = send_unread(&server, &endless(false));
    server.wait_for_metric("running_requests", 1.0);

    server.signal("INT");
    server.wait_for_notice("Finishing");
    server.signal("INT");

    assert_eq!(server.wait().0.code(), Some(130));
}
