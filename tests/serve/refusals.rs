//! A bad request gets an error in OpenAI's form that names the field, and the server goes on.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT};
use crate::{ask, command, error_of, llama_with, read_to_end, send_raw, start, text, whole, with};

#[track_caller]
pub fn assert_names(
    server: &Server,
    path: &str,
    keys: Value,
    param: &str,
    words: &[&str],
) -> Value {
    let [error, streamed] = [false, true].map(|stream| {
        let body = with(ask(json!({"stream": stream})), keys.clone());
        error_of(server.post(path, &body), 400)
    });
    assert_eq!(error, streamed);
    let kind = match error["code"].as_str() {
        Some("context_length_exceeded") => "exceed_context_size_error",
        _ => "invalid_request_error",
    };
    assert_eq!(
        json!([error["param"], error["type"]]),
        json!([param, kind]),
        "{error}"
    );
    let message = error["message"].as_str().unwrap();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
    assert!(!message.contains("fixtures"), "{message}");
    error
}

#[test]
fn what_is_not_implemented_is_named() {
    let server = start(&[]);
    let tool = json!([{"type": "function", "function": {"name": "f"}}]);
    for (key, value) in [
        ("functions", json!([{"name": "f"}])),
        ("best_of", json!(3)),
        ("suffix", json!("end")),
        ("modalities", json!(["text", "audio"])),
        ("web_search_options", json!({})),
        ("min_tokens", json!(5)),
        ("guided_regex", json!("a+")),
        ("regex", json!("[0-9]+")),
        ("ebnf", json!("root ::= \"a\"")),
        ("lora_path", json!("adapter")),
        ("top_n_sigma", json!(0.5)),
        ("dynatemp_range", json!(5)),
        ("temprature", json!(0)),
    ] {
        for path in [CHAT, TEXT] {
            let error = assert_names(
                &server,
                path,
                json!({key: value}),
                key,
                &[key, "not implement"],
            );
            assert_eq!(error["code"], "unsupported_parameter");
        }
    }
    let image = json!([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    for (message, param, word) in [
        (
            json!({"role": "user", "content": image}),
            "messages[0].content[1].type",
            "image_url",
        ),
        (
            json!({"role": "function", "content": "4"}),
            "messages[0].role",
            "function",
        ),
        (
            json!({"role": "user", "content": "a", "audio": {"id": "b"}}),
            "messages[0].audio",
            "audio",
        ),
    ] {
        assert_names(
            &server,
            CHAT,
            json!({"messages": [message]}),
            param,
            &[word, "not implement"],
        );
    }
    for (key, value) in [
        ("tools", tool),
        ("tool_choice", json!("required")),
        ("reasoning_effort", json!("high")),
        ("continue_final_message", json!(true)),
    ] {
        assert_names(
            &server,
            TEXT,
            json!({key: value}),
            key,
            &[key, "raw prompt"],
        );
    }
}

#[test]
fn a_bad_value_is_named() {
    let server = start(&[]);
    for (key, values) in [
        ("temperature", json!([-1, 1e300, "hot"])),
        ("top_p", json!([-0.5, 1.5])),
        ("top_k", json!([-2, 1.5])),
        ("min_p", json!([-1, 2])),
        ("repetition_penalty", json!([0, 101])),
        ("presence_penalty", json!([2.5, []])),
        ("frequency_penalty", json!([-3])),
        ("max_tokens", json!([0, -5, "many"])),
        ("max_completion_tokens", json!([0])),
        ("seed", json!([0.5, 1e30, "1"])),
        ("stop", json!([7, [1], vec!["a"; 65], "a".repeat(257)])),
        ("n", json!([0, 129, 1.5])),
        (
            "logit_bias",
            json!([7, [5], {"5": 101}, {"320": 1}, {"-1": 1}, [[5, true]], vec![[5, 1]; 1025]]),
        ),
        ("reasoning_effort", json!(["great"])),
        ("stream", json!(["yes"])),
        ("stream_options", json!([true])),
        ("ignore_eos", json!([1])),
        ("logprobs", json!([5])),
        ("top_logprobs", json!([21, -1])),
        ("chat_template_kwargs", json!([[1]])),
        ("messages", json!([null, [], "Hello"])),
    ] {
        for value in values.as_array().unwrap() {
            assert_names(&server, CHAT, json!({key: value}), key, &[key, "must be"]);
        }
    }
    for (message, param) in [
        (json!("Hello"), "messages[0]"),
        (json!({"content": "a"}), "messages[0].role"),
        (json!({"role": "robot", "content": "a"}), "messages[0].role"),
        (json!({"role": "user"}), "messages[0].content"),
        (
            json!({"role": "user", "content": [{"type": "text"}]}),
            "messages[0].content[0].text",
        ),
    ] {
        assert_names(
            &server,
            CHAT,
            json!({"messages": [message]}),
            param,
            &[param],
        );
    }
    for (path, keys, param, word) in [
        (CHAT, json!({"top_logprobs": 2}), "logprobs", "top_logprobs"),
        (
            CHAT,
            json!({"chat_template_kwargs": {"messages": []}}),
            "messages",
            "variables",
        ),
        (
            CHAT,
            json!({"repeat_penalty": 2, "repetition_penalty": 3}),
            "repeat_penalty",
            "equal",
        ),
        (
            CHAT,
            json!({"stream_options": {"other": true}}),
            "stream_options.other",
            "implement",
        ),
        (TEXT, json!({"top_logprobs": 2}), "top_logprobs", "logprobs"),
        (TEXT, json!({"logprobs": 21}), "logprobs", "20"),
        (TEXT, json!({"prompt": null}), "prompt", "string"),
        (TEXT, json!({"prompt": [-1]}), "prompt", "token ids"),
        (TEXT, json!({"prompt": []}), "prompt", "empty"),
        (TEXT, json!({"prompt": [5, 320]}), "prompt", "vocabulary"),
    ] {
        assert_names(&server, path, keys, param, &[word]);
    }
    assert!(!text(&server, CHAT, json!({})).is_empty());
}

#[test]
fn a_prompt_past_the_context_gets_both_numbers() {
    let server = start(&["--context", "40"]);
    let error = assert_names(
        &server,
        TEXT,
        json!({"prompt": vec![5; 41]}),
        "prompt",
        // LiteLLM knows the error by these words.
        &["This model's maximum context length is 40", "41"],
    );
    assert_eq!(error["code"], "context_length_exceeded");
    assert_eq!([&error["n_prompt_tokens"], &error["n_ctx"]], [41, 40]);
    let long = json!({"messages": [{"role": "user", "content": "x q ".repeat(50)}]});
    assert_names(&server, CHAT, long, "messages", &["40"]);
    assert_names(
        &server,
        TEXT,
        json!({"prompt": vec![5; 40]}),
        "prompt",
        &["40"],
    );
    let full = whole(&server, TEXT, &ask(json!({"prompt": vec![5; 39]})));
    assert_eq!(full["usage"]["total_tokens"], 40);
}

#[test]
fn a_name_reaches_the_model_or_is_refused() {
    let named = |name| json!({"messages": [{"role": "user", "content": "Hi", "name": name}]});
    assert_names(
        &start(&[]),
        CHAT,
        named("Ann"),
        "messages[0].name",
        &["template"],
    );

    // This template writes each message as JSON.
    let server = Server::start(command("tests/fixtures/qwen2", &[]));
    let size = |name| whole(&server, CHAT, &ask(named(name)))["usage"]["prompt_tokens"].as_u64();
    assert_eq!(size("123"), size("1").map(|it| it + 2));
}

#[test]
fn a_template_that_refuses_or_is_missing_is_reported() {
    let server = Server::start(command("tests/fixtures/mistral", &[]));
    let twice = json!({"messages": vec![json!({"role": "user", "content": "a"}); 2]});
    assert_names(&server, CHAT, twice, "messages", &["roles must alternate"]);
    let base = llama_with("tokenizer_config.json", json!({"chat_template": null}));
    let server = Server::start(command(base.path(), &[]));
    assert_names(
        &server,
        CHAT,
        json!({}),
        "messages",
        &["no chat template", TEXT],
    );
}

#[test]
fn a_bad_body_url_or_method_is_refused() {
    let server = start(&[]);
    let deep = "[".repeat(100_000);
    for body in [
        &b""[..],
        b"{\"prompt\":",
        b"[1]",
        br#"{"prompt": "a", "prompt": "b"}"#,
        br#"{"prompt": "a"} {}"#,
        b"{\"prompt\":\"\xff\"}",
        deep.as_bytes(),
    ] {
        assert_eq!(
            error_of(server.post_bytes(TEXT, body), 400)["code"],
            "invalid_body"
        );
    }
    error_of(server.get("/v1/embeddings"), 404);
    error_of(server.get(CHAT), 405);
    assert!(read_to_end(send_raw(&server, "not HTTP\r\n\r\n")).starts_with("HTTP/1.1 400"));
    assert_eq!(server.metric("http_errors_total{status=\"400\"}"), 7.0);
}
