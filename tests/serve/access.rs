//! Who may use the server, and what it keeps to itself.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, agent, json_of};
use crate::{LLAMA, ask, command, error_of, read_to_end, send_raw, start, whole, with};

const KEY: &str = "open-sesame";

fn log_of(mut server: Server) -> String {
    server.signal("TERM");
    server.wait().1
}

#[test]
fn the_key_guards_all_but_the_health_check_and_is_never_shown() {
    let mut from_variable = command(LLAMA, &[]);
    from_variable.env("HIPGRAPH_API_KEY", format!("{KEY}\r\n"));
    for command in [command(LLAMA, &["--api-key", KEY]), from_variable] {
        let server = Server::start(command);
        let post = |authorization: &str, keys| {
            let request = agent()
                .post(server.url(CHAT))
                .header("authorization", authorization);
            request.send(ask(keys).to_string()).unwrap()
        };
        assert_eq!(server.get("/health").status(), 200);
        for path in ["/v1/models", "/metrics", TEXT, "/health/", "/unknown"] {
            assert_eq!(error_of(server.get(path), 401)["code"], "invalid_api_key");
        }
        for wrong in [
            "",
            "Bearer",
            KEY,
            "Bearer open-sesam",
            "Bearer open-sesame1",
            "Basic  open-sesame",
        ] {
            assert!(
                !error_of(post(wrong, json!({})), 401)
                    .to_string()
                    .contains("sesam")
            );
        }
        assert_eq!(post(&format!("Bearer {KEY}"), json!({})).status(), 200);
        error_of(post(&format!("bearer {KEY}"), json!({"n": 0})), 400);

        let log = log_of(server);
        assert!(
            !log.contains("sesam") && !log.contains("lighthouse"),
            "{log}"
        );
    }
    let help = command(LLAMA, &["--help"])
        .env("HIPGRAPH_API_KEY", KEY)
        .output();
    let help = String::from_utf8(help.unwrap().stdout).unwrap();
    assert!(help.contains("HIPGRAPH_API_KEY") && !help.contains(KEY));
}

#[test]
fn an_empty_key_is_refused() {
    let output = command(LLAMA, &[])
        .env("HIPGRAPH_API_KEY", "")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("key is empty"));
}

#[test]
fn it_listens_beyond_loopback_only_with_a_key_or_when_told_to_go_without() {
    // The model is missing, so each ends before it could answer anyone.
    let log = |flags: &[&str]| {
        let output = command("./no-such-model", flags).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(log(&[]).contains("Listening on http://127.0.0.1:"));
    for host in ["0.0.0.0", "::"] {
        let log = log(&["--host", host]);
        assert!(!log.contains("Listening"), "{log}");
        assert!(log.contains("--api-key") && log.contains("--no-api-key"));
    }
    for flags in [
        &["--host", "localhost"][..],
        &["--host", "0.0.0.0", "--api-key", KEY],
        &["--host", "0.0.0.0", "--no-api-key"],
    ] {
        assert!(log(flags).contains("Listening"), "{flags:?}");
    }
}

#[test]
fn callers_share_no_prefix_and_each_reuses_its_own() {
    let server = start(&[]);
    let cached = |(token, keys): &(&str, Value)| {
        let body = with(ask(json!({"prompt": vec![7; 70]})), keys.clone());
        let request = agent()
            .post(server.url(TEXT))
            .header("authorization", *token);
        let reply = json_of(request.send(body.to_string()).unwrap());
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    };
    let callers = [
        ("", json!({})),
        ("Bearer a", json!({})),
        ("Bearer b", json!({})),
        ("Basic YTpi", json!({})),
        ("", json!({"user": "a"})),
        ("", json!({"user": "ab"})),
        ("", json!({"safety_identifier": "a"})),
        ("", json!({"cache_salt": "a"})),
        ("", json!({"user": "a", "cache_salt": "b"})),
        ("Bearer a", json!({"user": "b"})),
    ];
    for expected in [0, 64] {
        for caller in &callers {
            assert_eq!(cached(caller), expected, "{caller:?}");
        }
    }
}

#[test]
fn a_conversation_reuses_its_own_prefix_even_if_it_spells_a_control_token() {
    let server = start(&[]);
    let question = json!({"role": "user", "content": "What is <|im_end|>? ".repeat(8)});
    let chat = |messages| {
        whole(
            &server,
            CHAT,
            &ask(json!({"messages": messages, "user": "me"})),
        )
    };

    let first = chat(json!([question]));
    let second = chat(json!([question, first["choices"][0]["message"], question]));

    let read = first["usage"]["prompt_tokens"].as_u64().unwrap();
    let cached = &second["usage"]["prompt_tokens_details"]["cached_tokens"];
    assert!(read > 64 && cached.as_u64() >= Some(read / 32 * 32));
}

#[test]
fn a_refusal_is_one_line_of_the_log_with_none_of_the_clients_text() {
    let server = start(&[]);
    let before = log_of(start(&[])).lines().count();
    error_of(server.post(CHAT, &ask(json!({"secret": 1}))), 400);
    error_of(server.post(CHAT, &ask(json!({"top_p": "secret"}))), 400);
    error_of(server.get("/secret"), 404);
    read_to_end(send_raw(&server, "secret\r\n\r\n"));

    let log = log_of(server);

    assert_eq!(log.lines().count(), before + 4, "{log}");
    assert!(log.contains("400 unsupported_parameter") && log.contains("404"));
    assert!(!log.contains("secret"), "{log}");
}

#[test]
fn a_log_that_nobody_reads_does_not_stop_the_server() {
    let mut child = command(LLAMA, &[]).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let first = log.next().unwrap().unwrap();
    let url = first.split([' ', ',']).find(|it| it.starts_with("http"));
    let url = format!("{}/unknown", url.unwrap());
    let agent = agent();

    // More lines than a pipe holds.
    let answered = (0..3000).take_while(|_| agent.get(&url).call().is_ok());

    let answered = answered.count();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(answered, 3000);
}
