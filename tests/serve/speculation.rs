//! Replies and metrics when a step brings several tokens. A model that drafts for itself is always right.

use std::thread;

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, text_of};
use crate::{LLAMA, ask, chunks, command, start, whole};

const SMALL: [&str; 4] = ["--batch", "2", "--context", "256"];
const OWN_DRAFTS: [&str; 4] = ["--speculate", "draft", "--draft-model", LLAMA];

/// The same, but for the last digits of fractions.
fn is_close(found: &Value, plain: &Value) -> bool {
    match (found, plain) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_close(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, it)| is_close(it, &plain[key]))
        }
        _ => match found.as_f64().zip(plain.as_f64()) {
            Some((a, b)) => (a - b).abs() < 1e-3,
            None => found == plain,
        },
    }
}

/// What each of `bodies` gets, whole and streamed, when all are sent at once.
fn replies(server: &Server, bodies: &[(&str, Value)]) -> Vec<Value> {
    let reply = |(path, body): &(&str, Value)| {
        let (whole, chunks) = (whole(server, path, body), chunks(server, path, body));
        let streamed = Vec::from_iter(chunks.iter().map(|it| &it["choices"]));
        json!([
            whole["choices"],
            whole["usage"]["completion_tokens"],
            streamed
        ])
    };
    thread::scope(|scope| {
        let clients = Vec::from_iter(bodies.iter().map(|it| scope.spawn(move || reply(it))));
        clients.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

#[test]
fn every_method_gives_the_replies_of_plain_decoding() {
    for (model, methods) in [
        (LLAMA, &[&OWN_DRAFTS[..], &["--speculate", "ngram"]][..]),
        ("tests/fixtures/qwen3_5", &[&["--speculate", "mtp"][..]]),
    ] {
        let serve = |flags: &[&str]| Server::start(command(model, &[&SMALL, flags].concat()));
        let plain = serve(&["--speculate", "off"]);
        let sample = whole(&plain, TEXT, &ask(json!({})));
        let stop = String::from_iter(text_of(&sample).chars().skip(4).take(3));
        let bodies = [
            (TEXT, json!({"logprobs": 3, "max_tokens": 23})),
            (TEXT, json!({"logprobs": 0, "stop": stop})),
            (CHAT, json!({"logprobs": true, "top_logprobs": 2})),
            (
                CHAT,
                json!({"temperature": 0.9, "seed": 3, "frequency_penalty": 1}),
            ),
        ]
        .map(|(path, keys)| (path, ask(keys)));
        let expected = replies(&plain, &bodies);
        assert_eq!(expected[1][0][0]["finish_reason"], "stop");
        assert_eq!(plain.metric("drafted_tokens_total"), 0.0);

        for method in methods {
            let server = serve(method);
            for (found, plain) in replies(&server, &bodies).iter().zip(&expected) {
                assert!(is_close(found, plain), "{method:?}:\n{found}\n{plain}");
            }
            assert!(server.metric("drafted_tokens_total") > 0.0, "{method:?}");
        }
    }
}

#[test]
fn metrics_count_drafts_and_every_token_and_nothing_is_captured_after_start_up() {
    let server = start(&[&SMALL[..], &OWN_DRAFTS, &["--draft-tokens", "4"]].concat());
    let captures = server.metric("graph_captures_total");

    let body = ask(json!({"max_tokens": 51, "ignore_eos": true}));
    assert_eq!(
        whole(&server, TEXT, &body)["usage"]["completion_tokens"],
        51
    );

    // The prompt's step gives one token, and ten rounds give five each.
    for (name, value) in [
        ("drafted_tokens_total", 40.0),
        ("accepted_tokens_total", 40.0),
        ("generated_tokens_total", 51.0),
        ("time_to_first_token_seconds_count", 1.0),
        ("time_between_tokens_seconds_count", 50.0),
        ("kv_held_pages", 0.0),
        ("graph_captures_total", captures),
    ] {
        assert_eq!(server.metric(name), value, "{name}");
    }
    assert!(server.metric("graph_replays_total") < 25.0);
}

#[test]
fn a_draft_model_that_does_not_fit_ends_the_server_by_name() {
    let flags = ["--draft-model", "tests/fixtures/mistral"];
    let (status, log) = Server::spawn(command(LLAMA, &flags)).wait();
    assert_eq!(status.code(), Some(1));
    assert!(log.contains(&flags.join(" ")), "{log}");
}
