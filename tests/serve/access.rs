//! Who may use the server, and what it keeps to itself.

use serde_json::json;

use crate::server::{CHAT, Server, TEXT, agent};
use crate::{LLAMA, ask, command, error_of};

const KEY: &str = "open-sesame";
const WARNING: &str = "warning: anyone";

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
        error_of(post(&format!("bearer {KEY}"), json!({"n": 2})), 400);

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
fn it_listens_on_loopback_and_warns_if_it_is_opened_wider_with_no_key() {
    // The model is missing, so each ends before it could answer anyone.
    let log = |flags: &[&str]| {
        let output = command("./no-such-model", flags).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    let usual = log(&[]);
    assert!(
        usual.contains("http://127.0.0.1:") && !usual.contains(WARNING),
        "{usual}"
    );
    assert!(log(&["--host", "0.0.0.0"]).contains(WARNING));
    assert!(!log(&["--host", "0.0.0.0", "--api-key", KEY]).contains(WARNING));
}
