//! OpenAI's Responses API. `clients/test_responses.py` drives it with OpenAI's own client.

use serde_json::{Value, json};

use crate::script::{CALL, THOUGHT, saying};
use crate::server::{CHAT, Server, named_events};
use crate::{endless, error_of, send_unread, start_with_long_context, whole, with};

const RESPONSES: &str = "/v1/responses";

fn ask(keys: Value) -> Value {
    let body = json!({"input": "The lighthouse", "max_output_tokens": 300, "temperature": 0});
    with(body, keys)
}

fn with_tools(keys: Value) -> Value {
    with(ask(json!({"tools": [function("tide")]})), keys)
}

fn function(name: &str) -> Value {
    json!({"type": "function", "name": name})
}

fn streamed(server: &Server, body: &Value) -> Vec<Value> {
    let events = named_events(server.post(RESPONSES, &with(body.clone(), json!({"stream": true}))));
    for (at, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], at);
    }
    events
}

/// A response's items, less their random ids.
fn output(response: &Value) -> Value {
    let items = response["output"].as_array().unwrap().iter().cloned();
    Value::from_iter(items.map(|mut item| {
        (item.as_object_mut().unwrap()).retain(|key, _| !key.ends_with("id"));
        item
    }))
}

#[test]
fn reasoning_text_and_a_call_are_items_whole_and_streamed() {
    let (server, _model) = saying(&[&THOUGHT[..], &["One moment."], &CALL].concat(), &[]);
    let body = with_tools(json!({}));

    let expected = json!([
        {"type": "reasoning", "status": "completed", "summary": [],
         "content": [{"type": "reasoning_text", "text": "Ask the harbour."}]},
        {"type": "message", "status": "completed", "role": "assistant",
         "content": [{"type": "output_text", "text": "One moment.", "annotations": []}]},
        {"type": "function_call", "status": "completed", "name": "tide", "arguments": r#"{"port": "Oban"}"#},
    ]);
    let reply = whole(&server, RESPONSES, &body);
    assert_eq!(output(&reply), expected);
    assert_eq!(reply["usage"]["output_tokens"], 11);

    let events = streamed(&server, &body);
    assert_eq!(output(&events.last().unwrap()["response"]), expected);
    let mut outline = Vec::from_iter(events.iter().map(|it| {
        let kind = it["type"].as_str().unwrap().trim_start_matches("response.");
        (it["output_index"].as_u64()).map_or(kind.into(), |index| format!("{index} {kind}"))
    }));
    outline.dedup();
    assert_eq!(
        outline.join(", "),
        "created, in_progress, \
         0 output_item.added, 0 content_part.added, 0 reasoning_text.delta, \
         0 reasoning_text.done, 0 content_part.done, 0 output_item.done, \
         1 output_item.added, 1 content_part.added, 1 output_text.delta, \
         1 output_text.done, 1 content_part.done, 1 output_item.done, \
         2 output_item.added, 2 function_call_arguments.delta, \
         2 function_call_arguments.done, 2 output_item.done, completed"
    );
}

#[test]
fn a_call_that_is_cut_off_is_never_done_and_comes_back_as_text() {
    let (server, _model) = saying(&CALL, &[]);
    let body = with_tools(json!({"max_output_tokens": 3}));

    let items = output(&whole(&server, RESPONSES, &body));
    assert_eq!(items[0]["content"][0]["text"], CALL[..3].concat());
    let events = streamed(&server, &body);
    let last = events.last().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(output(&last["response"]), items);
    let done = events
        .iter()
        .filter(|it| it["type"] == "response.output_item.done");
    assert_eq!(
        Vec::from_iter(done.map(|it| &it["item"]["type"])),
        ["message"]
    );
}

#[test]
fn a_function_in_a_namespace_is_called_by_both_names() {
    let (server, _model) = saying(&["No."], &[]);
    let body = ask(json!({
        "tools": [function("tide"), {"type": "namespace", "name": "sea", "tools": [function("tide")]}],
        "tool_choice": {"type": "function", "namespace": "sea", "name": "tide"},
        "reasoning": {"effort": "none"},
    }));

    let call = &whole(&server, RESPONSES, &body)["output"][0];

    assert_eq!([&call["namespace"], &call["name"]], ["sea", "tide"]);
}

#[test]
fn what_codex_sends_makes_the_prompt_that_a_chat_would() {
    let (server, _model) = saying(&["Yes."], &[]);
    let said = |role, text| json!({"type": "message", "id": "m", "role": role, "content": [{"type": "input_text", "text": text}]});
    let last = "Go on, and take all the time that you need for it.";
    let body = ask(json!({
        "instructions": "Be brief.",
        "input": [
            said("developer", "Be kind."),
            said("user", "It is May."),
            {"role": "user", "content": "High water?"},
            {"type": "reasoning", "summary": [], "encrypted_content": null,
             "content": [{"type": "reasoning_text", "text": "Use both."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Looking.", "annotations": []}]},
            {"type": "function_call", "call_id": "a", "namespace": "sea", "name": "tide", "arguments": "{}"},
            {"type": "function_call", "call_id": "b", "name": "time", "arguments": r#"{"zone": 0}"#},
            {"type": "function_call_output", "call_id": "a", "output": "06:10"},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "noon"}]},
            said("user", last),
        ],
        "tools": [
            {"type": "function", "name": "time", "strict": false},
            {"type": "namespace", "name": "sea", "description": "Of the sea.",
             "tools": [{"type": "function", "name": "tide", "description": "High water"}]},
            {"type": "web_search", "external_web_access": false},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": true,
        "reasoning": {"summary": "auto"},
        "store": false,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"turn_id": "t"},
    }));
    let call = |id, name, json| json!({"id": id, "type": "function", "function": {"name": name, "arguments": json}});
    let chat = json!({
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "It is May.\nHigh water?"},
            {"role": "assistant", "reasoning_content": "Use both.", "content": "Looking.",
             "tool_calls": [call("a", "sea__tide", "{}"), call("b", "time", r#"{"zone": 0}"#)]},
            {"role": "tool", "tool_call_id": "a", "content": "06:10"},
            {"role": "tool", "tool_call_id": "b", "content": "noon"},
            {"role": "user", "content": last},
        ],
        "tools": [
            {"type": "function", "function": {"name": "time"}},
            {"type": "function", "function": {"name": "sea__tide", "description": "Of the sea.\nHigh water"}},
        ],
    });

    let tokens = whole(&server, CHAT, &chat)["usage"]["prompt_tokens"].take();
    let usage = whole(&server, RESPONSES, &body)["usage"].take();

    assert_eq!(usage["input_tokens"], tokens);
    // The prefix cache shows that the prompts are the same, up to their last page.
    let cached = (tokens.as_u64().unwrap() - 1) / 32 * 32;
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], cached);
}

#[test]
fn what_is_malformed_stored_or_not_implemented_is_named() {
    let (server, _model) = saying(&["Yes."], &[]);
    let item = |item| json!({"input": [item]});
    let tool = |tool| json!({"tools": [tool]});
    let namespace = |description: String, count| json!({"type": "namespace", "name": "n", "description": description, "tools": vec![function("f"); count]});
    let unique = json!({"type": "json_schema", "name": "n", "schema": {"uniqueItems": true}});
    for (keys, param) in [
        (json!({"input": null}), "input"),
        (json!({"input": [], "instructions": "Hello"}), "input"),
        (
            json!({"previous_response_id": "resp_1"}),
            "previous_response_id",
        ),
        (json!({"conversation": {"id": "c"}}), "conversation"),
        (json!({"background": true}), "background"),
        (json!({"truncation": "auto"}), "truncation"),
        (
            json!({"include": ["message.output_text.logprobs"]}),
            "include",
        ),
        (
            item(json!({"type": "item_reference", "id": "m"})),
            "input[0].id",
        ),
        (item(json!({"type": "web_search_call"})), "input[0].type"),
        (
            item(json!({"role": "tool", "content": ""})),
            "input[0].role",
        ),
        (
            item(json!({"role": "user", "content": 5})),
            "input[0].content",
        ),
        (
            item(json!({"role": "user", "content": [{"type": "input_image"}]})),
            "input[0].content[0].type",
        ),
        (
            item(json!({"type": "function_call_output", "output": ""})),
            "input[0].call_id",
        ),
        (tool(json!({"type": "web_search"})), "tools[0].type"),
        (
            tool(json!({"type": "custom", "name": "patch"})),
            "tools[0].type",
        ),
        (tool(namespace("a".repeat(5000), 1)), "tools[0].description"),
        (tool(namespace(String::new(), 513)), "tools"),
        (
            json!({"tools": [function("f"), namespace(String::new(), 2)]}),
            "tools[1].tools[1]",
        ),
        (json!({"tool_choice": function("other")}), "tool_choice"),
        (
            json!({"tool_choice": {"type": "allowed_tools"}}),
            "tool_choice.type",
        ),
        (json!({"reasoning": {"effort": "much"}}), "reasoning.effort"),
        (json!({"text": {"verbosity": "low"}}), "text.verbosity"),
        (json!({"text": {"format": unique}}), "text.format"),
    ] {
        let error = error_of(server.post(RESPONSES, &with_tools(keys)), 400);
        assert_eq!(error["param"], param, "{error}");
    }
}

#[test]
fn a_stream_that_fails_ends_with_an_error_and_a_failed_response() {
    let (server, _model) = start_with_long_context(&["--batch", "1", "--shutdown-timeout", "1"]);
    let _running = send_unread(&server, &endless(true));
    server.wait_for_metric("running_requests", 1.0);
    let waiting = server.post(RESPONSES, &ask(json!({"stream": true})));

    server.signal("TERM");

    let events = named_events(waiting);
    let [.., error, failed] = &events[..] else {
        panic!("{events:?}");
    };
    assert_eq!([&error["type"], &error["code"]], ["error", "stopping"]);
    assert_eq!(failed["type"], "response.failed");
    assert_eq!(failed["response"]["error"]["message"], error["message"]);
}
