//! Anthropic's Messages API. `clients/test_messages.py` drives it with Anthropic's own client.

use serde_json::{Value, json};

use crate::script::{CALL, THOUGHT, saying};
use crate::server::{CHAT, Response, Server, agent, json_of, named_events};
use crate::{LLAMA, command, endless, send_unread, start, start_with_long_context, whole, with};

const MESSAGES: &str = "/v1/messages";
const COUNT: &str = "/v1/messages/count_tokens";

fn ask(keys: Value) -> Value {
    let messages = json!([{"role": "user", "content": "The lighthouse"}]);
    let body = json!({"model": "any", "messages": messages, "max_tokens": 40, "temperature": 0});
    with(body, keys)
}

fn with_tools(keys: Value) -> Value {
    let tools = json!([{"name": "tide", "input_schema": {"type": "object"}}]);
    with(ask(json!({"tools": tools})), keys)
}

fn streamed(server: &Server, body: &Value) -> Vec<Value> {
    named_events(server.post(MESSAGES, &with(body.clone(), json!({"stream": true}))))
}

/// Checks that `response` is an error in Anthropic's form, and returns its message.
#[track_caller]
fn refusal(response: Response, status: u16, kind: &str) -> String {
    let (found, object) = (response.status(), json_of(response));
    assert_eq!(found, status, "{object}");
    assert_eq!([&object["type"], &object["error"]["type"]], ["error", kind]);
    object["error"]["message"].as_str().unwrap().into()
}

/// The prefix cache shows that two prompts are the same, up to their last page.
#[track_caller]
fn assert_same_prompt(server: &Server, body: &Value, chat: Value) {
    let chat = with(chat, json!({"max_tokens": 1}));
    let tokens = whole(server, CHAT, &chat)["usage"]["prompt_tokens"].take();
    assert_eq!(whole(server, COUNT, body), json!({"input_tokens": tokens}));
    let usage = whole(server, MESSAGES, body)["usage"].take();
    let tokens = tokens.as_u64().unwrap();
    let cached = (tokens - 1) / 32 * 32;
    assert_eq!(usage["cache_read_input_tokens"], cached);
    assert_eq!(usage["input_tokens"], tokens - cached);
}

#[test]
fn thinking_text_and_a_call_are_blocks_whole_and_streamed() {
    let (server, _model) = saying(&[&THOUGHT[..], &["One moment."], &CALL].concat(), &[]);
    let body = with_tools(json!({"thinking": {"type": "adaptive"}}));

    let reply = whole(&server, MESSAGES, &body);
    let expected = json!([
        {"type": "thinking", "thinking": "Ask the harbour.", "signature": "unsigned"},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": reply["content"][2]["id"], "name": "tide", "input": {"port": "Oban"}},
    ]);
    assert_eq!(reply["content"], expected);
    assert_eq!(reply["stop_reason"], "tool_use");
    assert_eq!(reply["usage"]["output_tokens"], 11);

    let events = streamed(&server, &body);
    let mut outline = Vec::from_iter(events.iter().map(|it| {
        let kinds = [
            &it["delta"]["type"],
            &it["content_block"]["type"],
            &it["type"],
        ];
        let kind = kinds.into_iter().find_map(Value::as_str).unwrap();
        (it["index"].as_u64()).map_or(kind.into(), |index| format!("{index} {kind}"))
    }));
    outline.dedup();
    assert_eq!(
        outline.join(", "),
        "message_start, 0 thinking, 0 thinking_delta, 0 signature_delta, 0 content_block_stop, \
         1 text, 1 text_delta, 1 content_block_stop, \
         2 tool_use, 2 input_json_delta, 2 content_block_stop, message_delta, message_stop"
    );
}

#[test]
fn a_call_that_is_cut_off_comes_back_as_text() {
    let (server, _model) = saying(&CALL, &[]);
    let (body, text) = (with_tools(json!({"max_tokens": 3})), CALL[..3].concat());

    let reply = whole(&server, MESSAGES, &body);
    assert_eq!(reply["content"], json!([{"type": "text", "text": text}]));
    let events = streamed(&server, &body);
    let texts = events.iter().filter_map(|it| it["delta"]["text"].as_str());
    assert_eq!(String::from_iter(texts), text);
    assert_eq!(
        events[events.len() - 2]["delta"]["stop_reason"],
        "max_tokens"
    );
}

#[test]
fn what_claude_code_sends_makes_the_prompt_that_a_chat_would() {
    let (server, _model) = saying(&["Yes."], &[]);
    let cached = json!({"type": "ephemeral"});
    let text = |text| json!({"type": "text", "text": text, "cache_control": cached});
    let object = json!({"type": "object"});
    let body = ask(json!({
        "system": [text("Be brief."), text("Be kind.")],
        "messages": [
            {"role": "user", "content": [text("Hello."), text("High water?")]},
            {"role": "system", "content": "It is May."},
            {"role": "assistant", "content": [
                {"type": "redacted_thinking", "data": "abc"},
                {"type": "thinking", "thinking": "Find a tool.", "signature": ""},
                text("Looking."),
                {"type": "tool_use", "id": "a", "name": "search", "input": {"for": "tide"}},
                {"type": "tool_use", "id": "b", "name": "search", "input": {}},
            ]},
            {"role": "user", "content": [
                text("Go on, and take all the time that you need for it."),
                {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "tide"}]},
                {"type": "tool_result", "tool_use_id": "b", "content": "no query", "is_error": true},
            ]},
        ],
        "tools": [
            {"name": "search", "description": "Finds tools", "input_schema": object},
            {"name": "tide", "input_schema": object, "defer_loading": true},
            {"name": "unused", "input_schema": object, "defer_loading": true},
        ],
        "metadata": {"user_id": "ann"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }));
    let call = |id, json| json!({"id": id, "type": "function", "function": {"name": "search", "arguments": json}});
    let chat = json!({
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Hello.\nHigh water?"},
            {"role": "system", "content": "It is May."},
            {"role": "assistant", "reasoning_content": "Find a tool.", "content": "Looking.",
             "tool_calls": [call("a", r#"{"for": "tide"}"#), call("b", "{}")]},
            {"role": "tool", "tool_call_id": "a", "content": "The tool tide can now be called."},
            {"role": "tool", "tool_call_id": "b", "content": "Error: no query"},
            {"role": "user", "content": "Go on, and take all the time that you need for it."},
        ],
        "tools": [
            {"type": "function", "function": {"name": "search", "description": "Finds tools", "parameters": object}},
            {"type": "function", "function": {"name": "tide", "parameters": object}},
        ],
        "user": "ann",
    });

    assert_same_prompt(&server, &body, chat);
    whole(&server, "/v1/messages?beta=true", &body);
}

#[test]
fn the_model_thinks_only_if_the_request_or_the_servers_flag_asks() {
    let effort = json!({"effort": "high"});
    for (flags, by_default) in [(&[][..], false), (&["--reasoning-effort", "low"], true)] {
        let (server, _model) = saying(&["Yes."], flags);
        let count = |keys| whole(&server, COUNT, &ask(keys));
        let without = count(json!({"thinking": {"type": "disabled"}, "output_config": effort}));
        let thinks = |keys| count(keys) != without;

        assert_eq!(thinks(json!({})), by_default);
        assert_eq!(thinks(json!({"output_config": effort})), by_default);
        assert!(thinks(json!({"thinking": {"type": "adaptive"}})));
        assert!(thinks(
            json!({"thinking": {"type": "enabled", "budget_tokens": 1024}})
        ));
    }
}

#[test]
fn a_full_context_is_told_in_anthropics_words_and_can_still_be_counted() {
    let server = start(&["--context", "64"]);
    let wordy = ask(json!({"max_tokens": 1000, "output_config": {"format": {
        "type": "json_schema", "schema": {"type": "string", "minLength": 500}}}}));
    let reply = whole(&server, MESSAGES, &wordy);
    assert_eq!(reply["stop_reason"], "model_context_window_exceeded");

    let long = ask(json!({"messages": [{"role": "user", "content": "1".repeat(80)}]}));
    let message = refusal(server.post(MESSAGES, &long), 400, "invalid_request_error");
    assert!(message.starts_with("prompt is too long"), "{message}");
    assert!(whole(&server, COUNT, &long)["input_tokens"].as_u64() > Some(80));
}

#[test]
fn what_is_malformed_or_not_implemented_is_named() {
    let (server, _model) = saying(&["Yes."], &[]);
    let said = |block| json!({"messages": [{"role": "user", "content": [block]}]});
    let result = |part| json!({"type": "tool_result", "tool_use_id": "a", "content": [part]});
    let format = |schema| json!({"format": {"type": "json_schema", "schema": schema}});
    for (keys, words) in [
        (json!({"messages": []}), "`messages` must be"),
        (
            json!({"messages": [{"role": "tool", "content": ""}]}),
            "messages[0].role",
        ),
        (
            json!({"messages": [{"role": "user"}]}),
            "messages[0].content",
        ),
        (json!({"system": 5}), "`system` must be a string or a list"),
        (
            said(json!({"type": "text", "text": 5})),
            "messages[0].content[0].text",
        ),
        (said(json!({"type": "image", "source": {}})), "`image`"),
        (
            said(json!({"type": "tool_use"})),
            "messages[0].content[0].type",
        ),
        (
            said(result(json!({"type": "document"}))),
            "content[0].content[0].type",
        ),
        (
            json!({"tools": [{"type": "web_search_20250305", "name": "s"}]}),
            "web_search",
        ),
        (
            json!({"tools": [{"name": "f", "input_examples": [{}]}]}),
            "input_examples",
        ),
        (
            json!({"tool_choice": {"type": "tool", "name": "other"}}),
            "other",
        ),
        (
            json!({"thinking": {"type": "enabled"}}),
            "thinking.budget_tokens",
        ),
        (
            json!({"output_config": {"effort": "much"}}),
            "output_config.effort",
        ),
        (
            json!({"output_config": format(json!({"uniqueItems": true}))}),
            "uniqueItems",
        ),
        (
            json!({"context_management": {"edits": [{"type": "compact"}]}}),
            "compact",
        ),
        (json!({"stop_sequences": vec!["a"; 65]}), "stop_sequences"),
        (json!({"mcp_servers": [{}]}), "mcp_servers"),
    ] {
        for path in [MESSAGES, COUNT] {
            let response = server.post(path, &with_tools(keys.clone()));
            let message = refusal(response, 400, "invalid_request_error");
            assert!(message.contains(words), "{message}");
        }
    }
}

#[test]
fn the_servers_own_errors_have_anthropics_form_even_in_a_stream() {
    let flags = ["--batch", "1", "--queue", "1", "--shutdown-timeout", "2"];
    let (server, _model) = start_with_long_context(&flags);
    let body = ask(json!({"stream": true}));
    refusal(server.get("/v1/messages/batches"), 404, "not_found_error");
    refusal(server.get("/messages"), 405, "invalid_request_error");
    let huge = vec![b' '; 5 << 20];
    refusal(server.post_bytes(MESSAGES, &huge), 413, "request_too_large");

    let _running = send_unread(&server, &endless(true));
    server.wait_for_metric("running_requests", 1.0);
    let waiting = server.post(MESSAGES, &body);
    refusal(server.post(MESSAGES, &body), 429, "rate_limit_error");
    server.signal("TERM");
    server.wait_for_notice("Finishing");
    refusal(server.post(MESSAGES, &body), 503, "overloaded_error");

    let last = named_events(waiting).pop().unwrap();
    assert_eq!(
        [&last["type"], &last["error"]["type"]],
        ["error", "overloaded_error"]
    );
}

#[test]
fn x_api_key_lets_a_caller_in_and_keeps_callers_apart() {
    let post = |server: &Server, headers: &[(&str, &str)], keys| {
        let mut request = agent().post(server.url(MESSAGES));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let body = with(
            ask(json!({"system": "1".repeat(40), "max_tokens": 1})),
            keys,
        );
        request.send(body.to_string()).unwrap()
    };
    let guarded = Server::start(command(LLAMA, &["--api-key", "right"]));
    for headers in [&[][..], &[("x-api-key", "wrong")], &[("x-api-key", "")]] {
        refusal(
            post(&guarded, headers, json!({})),
            401,
            "authentication_error",
        );
    }
    for headers in [
        &[("x-api-key", "right")][..],
        &[("x-api-key", "right"), ("authorization", "Bearer wrong")],
        &[("x-api-key", "wrong"), ("authorization", "Bearer right")],
    ] {
        assert_eq!(post(&guarded, headers, json!({})).status(), 200);
    }

    let open = start(&[]);
    let is_cached = |key, keys| {
        let reply = json_of(post(&open, &[("x-api-key", key)], keys));
        reply["usage"]["cache_read_input_tokens"].as_u64().unwrap() > 0
    };
    assert!(!is_cached("ann", json!({})));
    assert!(is_cached("ann", json!({})));
    assert!(!is_cached("bob", json!({})));
    assert!(!is_cached("ann", json!({"metadata": {"user_id": "cy"}})));
}
