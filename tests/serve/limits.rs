//! Clients that are too large, too many or too slow, or that hang up.

use std::io::Write;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::server::{CHAT, TEXT, events};
use crate::{
    ask, endless, error_of, head, read_to_end, send_raw, send_unread, start,
    start_with_long_context, text, with,
};

const MAX_BODY_BYTES: usize = 4 << 20;
const CANCELLED: &str = "requests_total{outcome=\"cancelled\"}";

#[test]
fn a_body_past_the_limit_is_a_413_before_it_is_sent() {
    let server = start(&[]);
    let padded = |bytes: usize| {
        let body = ask(json!({})).to_string();
        (" ".repeat(bytes - body.len()) + &body).into_bytes()
    };
    assert_eq!(
        server.post_bytes(TEXT, &padded(MAX_BODY_BYTES)).status(),
        200
    );
    let error = error_of(server.post_bytes(TEXT, &padded(4 * MAX_BODY_BYTES)), 413);
    assert!(error["message"].as_str().unwrap().contains("4 MiB"));

    let chunk = " ".repeat(MAX_BODY_BYTES + 1);
    let chunked = format!(
        "POST {TEXT} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{chunk}\r\n",
        chunk.len()
    );
    for request in [head(MAX_BODY_BYTES + 1), chunked] {
        let reply = read_to_end(send_raw(&server, &request));
        assert!(reply.starts_with("HTTP/1.1 413"), "{reply}");
    }
}

#[test]
fn headers_past_64_kib_are_a_431() {
    let server = start(&[]);
    for (count, bytes, status) in [
        (1, 65_000, 200),
        (1, 66_000, 431),
        (1, 100_000, 431),
        (1, 200_000, 431),
        (50, 2000, 431),
    ] {
        let headers = format!("x: {}\r\n", "a".repeat(bytes)).repeat(count);
        let request = format!("GET /health HTTP/1.1\r\nconnection: close\r\n{headers}\r\n");
        let reply = read_to_end(send_raw(&server, &request));
        assert!(
            reply.starts_with(&format!("HTTP/1.1 {status}")),
            "{count} of {bytes}: {reply}"
        );
    }
}

#[test]
fn a_huge_prompt_is_refused_with_little_memory() {
    let server = start(&[]);
    let text = "1234567890".repeat(400_000);
    for (path, body) in [
        (TEXT, json!({"prompt": text})),
        (TEXT, json!({"prompt": vec![5; 2_000_000]})),
        (
            CHAT,
            json!({"messages": vec![json!({"role": "user", "content": ""}); 100_000]}),
        ),
        (
            CHAT,
            json!({"messages": [{"role": "user", "content": text}]}),
        ),
    ] {
        let error = error_of(server.post(path, &body), 400);
        assert_eq!(error["code"], "context_length_exceeded");
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let peak = status
        .split("VmHWM:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next();
    let peak_mib = peak.unwrap().parse::<usize>().unwrap() >> 10;
    assert!(peak_mib < 200, "{peak_mib} MiB");
}

#[test]
fn late_headers_or_a_late_body_are_a_408_and_an_idle_connection_just_closes() {
    let server = start(&["--client-timeout", "1"]);
    let begun = Instant::now();
    let [idle, headers, body] =
        ["", "POST /v1/comp", &(head(100) + "{")].map(|it| send_raw(&server, it));
    // A byte now and then buys no more time.
    let mut trickle = send_raw(&server, &head(1000));
    trickle
        .set_read_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    while trickle.peek(&mut [0]).is_err() {
        trickle.write_all(b" ").unwrap();
    }

    assert_eq!(read_to_end(idle), "");
    for late in [headers, body, trickle].map(read_to_end) {
        assert!(
            late.starts_with("HTTP/1.1 408") && late.contains("within 1 s"),
            "{late}"
        );
    }
    assert!(begun.elapsed() < Duration::from_secs(20));
    assert_eq!(server.metric("http_errors_total{status=\"408\"}"), 3.0);
}

#[test]
fn a_full_queue_is_a_429_until_a_place_is_free() {
    let (server, _model) = start_with_long_context(&["--batch", "1", "--queue", "2"]);
    let running = send_unread(&server, &endless(false));
    server.wait_for_metric("running_requests", 1.0);
    let mut waiting = Vec::from_iter((0..2).map(|_| send_unread(&server, &endless(true))));
    server.wait_for_metric("waiting_requests", 2.0);

    let response = server.post(TEXT, &ask(json!({})));
    assert_eq!(response.headers()["retry-after"], "1");
    assert_eq!(error_of(response, 429)["code"], "queue_full");
    assert_eq!(server.get("/health").status(), 200);

    waiting.clear();
    server.wait_for_metric("waiting_requests", 0.0);
    drop(running);
    assert!(!text(&server, TEXT, json!({})).is_empty());
}

#[test]
fn a_client_that_hangs_up_frees_its_pages() {
    let (server, _model) = start_with_long_context(&[]);
    let long_prompt = json!({"prompt": vec![5; 500_000]});
    let bodies = [
        endless(true),
        endless(false),
        with(endless(true), long_prompt),
    ];
    for (count, body) in (1..).zip(bodies) {
        let client = send_unread(&server, &body);
        server.wait_for_metric("running_requests", 1.0);
        assert!(server.metric("kv_held_pages") > 0.0);

        drop(client);

        server.wait_for_metric("kv_held_pages", 0.0);
        server.wait_for_metric(CANCELLED, count.into());
    }
}

/// About two kilobytes a token, so that socket buffers fill soon.
fn wordy(keys: serde_json::Value) -> serde_json::Value {
    with(
        ask(json!({"stream": true, "ignore_eos": true, "logprobs": 20})),
        keys,
    )
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody_and_loses_nothing() {
    let server = start(&["--batch", "1", "--client-timeout", "300"]);
    let usage = json!({"include_usage": true});
    let paused = server.post(
        TEXT,
        &wordy(json!({"max_tokens": 400, "stream_options": usage})),
    );

    // With a batch of one, this cannot start until all of that reply has been made.
    assert!(!text(&server, TEXT, json!({})).is_empty());
    assert_eq!(server.metric("generated_tokens_total"), 412.0);

    let count = |chunk: serde_json::Value| {
        Some(chunk["choices"][0]["logprobs"]["tokens"].as_array()?.len())
    };
    assert_eq!(events(paused).filter_map(count).sum::<usize>(), 400);
}

#[test]
fn a_client_that_never_reads_is_dropped() {
    let (server, _model) = start_with_long_context(&["--client-timeout", "1"]);
    let client = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    client.set_recv_buffer_size(1024).unwrap();
    client.connect(&server.address.into()).unwrap();
    let body = wordy(json!({"max_tokens": -1})).to_string();

    (&client)
        .write_all((head(body.len()) + &body).as_bytes())
        .unwrap();

    server.wait_for_metric(CANCELLED, 1.0);
    server.wait_for_metric("kv_held_pages", 0.0);
}
