//! Web pages get in only if they are allowed. The requests are those that a browser sends.

use serde_json::json;

use crate::server::{CHAT, Response, Server, agent};
use crate::{LLAMA, ask, command, error_of, start};

const PAGE: &str = "https://page.example";

fn send(server: &Server, method: &str, path: &str, headers: &[(&str, &str)]) -> Response {
    let request = ureq::http::Request::builder().method(method);
    let request = (headers.iter()).fold(request, |request, it| request.header(it.0, it.1));
    let request = request.uri(server.url(path));
    match method {
        "POST" => agent().run(request.body(ask(json!({})).to_string()).unwrap()),
        _ => agent().run(request.body(()).unwrap()),
    }
    .unwrap()
}

#[test]
fn a_page_of_another_origin_is_refused() {
    let server = start(&[]);
    for origin in [PAGE, "null", "http://localhost:3000", "http://127.0.0.1"] {
        let headers = [("origin", origin), ("content-type", "text/plain")];
        for (method, path) in [("POST", CHAT), ("OPTIONS", CHAT), ("GET", "/health")] {
            let response = send(&server, method, path, &headers);
            assert!(
                !response
                    .headers()
                    .contains_key("access-control-allow-origin")
            );
            let error = error_of(response, 403);
            assert!(error["message"].to_string().contains("--allow-origin"));
        }
    }
    let from_page = |mode| {
        let headers = [("sec-fetch-site", "cross-site"), ("sec-fetch-mode", mode)];
        send(&server, "GET", "/v1/models", &headers).status()
    };
    assert_eq!([from_page("no-cors"), from_page("navigate")], [403, 200]);
    assert_eq!(
        send(&server, "POST", CHAT, &[("origin", &server.url(""))]).status(),
        200
    );
}

#[test]
fn a_name_that_was_rebound_to_loopback_is_refused() {
    let server = start(&[]);
    for host in [
        "page.example:8080",
        "localhost.page.example",
        "127.0.0.1.page.example",
    ] {
        let origin = format!("http://{host}");
        for path in ["/v1/models", "/metrics", "/health"] {
            error_of(send(&server, "GET", path, &[("host", host)]), 403);
        }
        let response = send(
            &server,
            "POST",
            CHAT,
            &[("host", host), ("origin", &origin)],
        );
        assert!(
            error_of(response, 403)["message"]
                .to_string()
                .contains("--allow-host")
        );
    }
    for host in ["localhost:8080", "LOCALHOST.", "[::1]:8080", "192.0.2.7"] {
        assert_eq!(send(&server, "POST", CHAT, &[("host", host)]).status(), 200);
    }
}

#[test]
fn a_name_is_let_in_by_the_flag_or_by_the_key() {
    let status = |server: &Server, host| {
        let headers = [("host", host), ("authorization", "Bearer key")];
        send(server, "POST", CHAT, &headers).status()
    };
    let named = start(&["--allow-host", "GPU.example:8080,other.example"]);
    assert_eq!(status(&named, "gpu.example:1"), 200);
    assert_eq!(status(&named, "page.example"), 403);
    assert_eq!(status(&start(&["--api-key", "key"]), "gpu.example"), 200);
}

#[test]
fn an_allowed_origin_gets_cors_headers_and_still_needs_the_key() {
    let server = start(&[
        "--allow-origin",
        "https://Page.example:443/",
        "--api-key",
        "key",
    ]);
    let asking = [
        ("origin", PAGE),
        ("access-control-request-headers", "authorization,x-a"),
    ];
    let keyed = |origin| [("origin", origin), ("authorization", "Bearer key")];

    let preflight = send(&server, "OPTIONS", CHAT, &asking);

    assert_eq!(
        preflight.headers()["access-control-allow-headers"],
        "authorization,x-a"
    );
    for (response, status) in [
        (preflight, 204),
        (send(&server, "POST", CHAT, &keyed(PAGE)), 200),
        (send(&server, "POST", CHAT, &[("origin", PAGE)]), 401),
    ] {
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["access-control-allow-origin"], PAGE);
    }
    for other in ["http://page.example", "https://page.example.org"] {
        error_of(send(&server, "POST", CHAT, &keyed(other)), 403);
    }
    let any = start(&["--allow-origin", "*"]);
    assert_eq!(send(&any, "POST", CHAT, &[("origin", PAGE)]).status(), 200);
}

#[test]
fn a_flag_that_could_never_match_is_a_usage_error() {
    for flags in [
        ["--allow-origin", "page.example"],
        ["--allow-origin", "https://page.example/app"],
        ["--allow-host", "http://gpu.example"],
    ] {
        let output = command(LLAMA, &flags).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{flags:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("such as"));
    }
}
