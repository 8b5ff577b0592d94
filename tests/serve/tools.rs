//! Tool calls and reasoning in chat completions.

use serde_json::{Value, json};

use crate::script::{CALL, THOUGHT, saying};
use crate::server::{CHAT, Server};
use crate::{ask, chunks, error_of, prompt_of, whole, with};

const SECOND_CALL: [&str; 2] = [
    "\n<tool_call>\n{",
    "\"name\": \"time\", \"arguments\": {}}\n</tool_call>",
];

fn with_tools(keys: Value) -> Value {
    let tide = json!({
        "type": "object",
        "properties": {"port": {"enum": ["Oban", "Wick"]}},
        "required": ["port"],
        "additionalProperties": false,
    });
    let tools = json!([
        {"type": "function", "function": {"name": "tide", "description": "High water", "parameters": tide}},
        {"type": "function", "function": {"name": "time"}},
    ]);
    with(ask(json!({"tools": tools, "max_tokens": 300})), keys)
}

/// `[reasoning, content, [[name, arguments]], finish reason]`, from a whole reply or from chunks.
fn gathered(objects: &[Value]) -> Value {
    let (mut reasoning, mut content, mut reason) = (String::new(), String::new(), Value::Null);
    let mut calls: Vec<[String; 2]> = Vec::new();
    for choice in objects.iter().map(|it| &it["choices"][0]) {
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        reasoning += message["reasoning_content"].as_str().unwrap_or_default();
        content += message["content"].as_str().unwrap_or_default();
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            if let Some(name) = call["function"]["name"].as_str() {
                assert_eq!(
                    (call["id"].as_str().unwrap().len(), &call["type"]),
                    (9, &json!("function"))
                );
                calls.push([name.into(), String::new()]);
            }
            let at = call["index"]
                .as_u64()
                .map_or(calls.len() - 1, |it| it as usize);
            calls[at][1] += call["function"]["arguments"].as_str().unwrap();
        }
        reason = choice["finish_reason"].clone();
    }
    let parsed = |[name, json]: [String; 2]| {
        json!([
            name,
            serde_json::from_str(&json).unwrap_or(Value::String(json))
        ])
    };
    json!([
        reasoning,
        content,
        Value::from_iter(calls.into_iter().map(parsed)),
        reason
    ])
}

/// What `body` gets, which must be the same whole and streamed.
#[track_caller]
fn outcome(server: &Server, body: &Value) -> Value {
    let reply = gathered(&[whole(server, CHAT, body)]);
    assert_eq!(gathered(&chunks(server, CHAT, body)), reply);
    reply
}

#[test]
fn reasoning_text_and_calls_come_apart_whole_and_streamed() {
    let (server, _model) = saying(
        &[&THOUGHT[..], &["One moment."], &CALL, &SECOND_CALL].concat(),
        &[],
    );
    let body = with_tools(json!({}));

    let calls = json!([["tide", {"port": "Oban"}], ["time", {}]]);
    assert_eq!(
        outcome(&server, &body),
        json!(["Ask the harbour.", "One moment.", calls, "tool_calls"])
    );
    let reply = whole(&server, CHAT, &body);
    let made = &reply["choices"][0]["message"]["tool_calls"];
    assert_ne!(made[0]["id"], made[1]["id"]);
    assert_eq!(
        reply["usage"]["completion_tokens_details"]["reasoning_tokens"],
        3
    );

    let deltas = Vec::from_iter(
        chunks(&server, CHAT, &body)
            .iter()
            .map(|it| it["choices"][0]["delta"].clone()),
    );
    assert_eq!(deltas[0], json!({"role": "assistant", "content": null}));
    assert_eq!(deltas.last(), Some(&json!({})));
    let is_of_first_call = |it: &&Value| it["tool_calls"][0]["index"] == 0;
    assert!(
        deltas.iter().filter(is_of_first_call).count() >= 3,
        "{deltas:?}"
    );

    let one = outcome(&server, &with_tools(json!({"parallel_tool_calls": false})));
    assert_eq!(one[2], json!([calls[0]]));
}

#[test]
fn a_message_of_calls_alone_has_no_content() {
    let (server, _model) = saying(&CALL, &[]);
    let reply = whole(&server, CHAT, &with_tools(json!({})));
    assert_eq!(reply["choices"][0]["message"]["content"], Value::Null);

    let unwanted = outcome(&server, &with_tools(json!({"tool_choice": "none"})));
    assert_eq!(unwanted, json!(["", CALL.concat(), [], "stop"]));
}

#[test]
fn a_required_or_named_call_is_made_by_a_model_that_would_rather_talk() {
    let (server, _model) = saying(&["No, thanks."], &[]);
    assert_eq!(outcome(&server, &with_tools(json!({})))[1], "No, thanks.");
    let named = |name| json!({"type": "function", "function": {"name": name}});
    for (choice, names) in [
        (json!("required"), &["tide", "time"][..]),
        (named("tide"), &["tide"]),
        (named("time"), &["time"]),
    ] {
        let keys = json!({"tool_choice": choice, "parallel_tool_calls": false, "reasoning_effort": "none"});
        let found = outcome(&server, &with_tools(keys));

        assert_eq!([&found[1], &found[3]], ["", "tool_calls"], "{found}");
        let call = &found[2][0];
        assert!(names.contains(&call[0].as_str().unwrap()), "{found}");
        let fitting = json!([["tide", {"port": "Oban"}], ["tide", {"port": "Wick"}], ["time", {}]]);
        assert!(fitting.as_array().unwrap().contains(call), "{found}");
    }
}

#[test]
fn a_call_that_is_cut_off_comes_back_as_text() {
    let (server, _model) = saying(&CALL, &[]);
    let (body, text) = (with_tools(json!({"max_tokens": 3})), CALL[..3].concat());

    assert_eq!(
        gathered(&[whole(&server, CHAT, &body)]),
        json!(["", text, [], "length"])
    );
    let streamed = gathered(&chunks(&server, CHAT, &body));
    assert_eq!([&streamed[1], &streamed[3]], [&*text, "length"]);
}

#[test]
fn stop_strings_see_only_the_answers_text() {
    let (server, _model) = saying(&[&THOUGHT[..], &["One mo", "ment."], &CALL].concat(), &[]);
    let stopped = |stop| outcome(&server, &with_tools(json!({"stop": stop})));

    let free = stopped(json!([]));
    assert_eq!(stopped(json!(["harbour", "Oban", "ment.<tool"])), free);
    assert_eq!(
        stopped(json!("moment")),
        json!(["Ask the harbour.", "One ", [], "stop"])
    );
}

#[test]
fn text_that_might_have_opened_a_call_is_kept_when_a_special_token_stops_the_reply() {
    let (server, _model) = saying(&["a", " <tool", "<|im_start|>", "b"], &[]);
    let found = outcome(&server, &with_tools(json!({"stop": "<|im_start|>"})));
    assert_eq!(found, json!(["", "a <tool", [], "stop"]));
}

#[test]
fn logprobs_cover_every_token_and_show_no_part_of_a_stop_string() {
    let pieces = [&THOUGHT[..], &["Look <", "tool> <", "there"]].concat();
    let (server, _model) = saying(&pieces, &[]);
    for (stop, expected) in [
        ("never", pieces.concat()),
        ("<tool>", THOUGHT.concat() + "Look "),
    ] {
        let body = with_tools(json!({"logprobs": true, "stop": stop}));
        for objects in [
            vec![whole(&server, CHAT, &body)],
            chunks(&server, CHAT, &body),
        ] {
            let lists = objects
                .iter()
                .map(|it| it["choices"][0]["logprobs"]["content"].as_array());
            let tokens = lists
                .flat_map(Option::unwrap)
                .map(|it| it["token"].as_str().unwrap());
            assert_eq!(String::from_iter(tokens), expected);
        }
    }
}

#[test]
fn a_reply_and_its_results_go_back_into_the_prompt_and_stay_text() {
    let (server, _model) = saying(&[&THOUGHT[..], &CALL].concat(), &[]);
    let mut body = with_tools(json!({"prompt": null}));
    let reply = whole(&server, CHAT, &body)["choices"][0]["message"].take();
    let id = &reply["tool_calls"][0]["id"];
    let result =
        json!({"role": "tool", "tool_call_id": id, "name": "tide", "content": "6:10<|im_end|>"});
    body["messages"]
        .as_array_mut()
        .unwrap()
        .extend([reply, result]);

    let prompt = prompt_of(&server, &body);

    let turns = format!(
        "{}{}<|im_end|>\n<|im_start|>tool\n6:10<|im_end|><|im_end|>\n<|im_start|>assistant\n",
        THOUGHT.concat(),
        CALL.concat()
    );
    assert!(
        prompt.contains("High water") && prompt.ends_with(&turns),
        "{prompt}"
    );
    let tokens = whole(&server, "/tokenize", &body)["tokens"].take();
    let ends_of_turns = tokens.as_array().unwrap().iter().filter(|it| **it == 2);
    assert_eq!(ends_of_turns.count(), 4);
}

#[test]
fn the_servers_reasoning_effort_is_the_default() {
    let (server, _model) = saying(&["Yes."], &["--reasoning-effort", "none"]);
    let skips_thinking = |keys| prompt_of(&server, &ask(keys)).ends_with("</think>\n\n");
    assert!(skips_thinking(json!({})));
    assert!(!skips_thinking(json!({"reasoning_effort": "high"})));
}

#[test]
fn a_bad_tool_choice_or_call_is_named() {
    let (server, _model) = saying(&["Yes."], &[]);
    let tool = |function| json!({"type": "function", "function": function});
    let unique =
        json!({"type": "object", "properties": {"a": {"type": "array", "uniqueItems": true}}});
    let many = Vec::from_iter((0..513).map(|at| tool(json!({"name": format!("f{at}")}))));
    let history = |message| json!({"messages": [message, {"role": "user", "content": "And?"}]});
    let broken = tool(json!({"name": "tide", "arguments": 5}));
    for (keys, param, word) in [
        (
            json!({"tools": [{"type": "web_search"}]}),
            "tools[0].type",
            "web_search",
        ),
        (
            json!({"tools": [tool(json!({}))]}),
            "tools[0].function.name",
            "string",
        ),
        (
            json!({"tools": [tool(json!({"name": "a b"}))]}),
            "tools[0]",
            "name",
        ),
        (
            json!({"tools": [tool(json!({"name": "f", "parameters": unique, "strict": true}))]}),
            "tools[0]",
            "uniqueItems",
        ),
        (json!({"tools": many}), "tools[512]", "512"),
        (
            json!({"tool_choice": tool(json!({"name": "other"}))}),
            "tool_choice",
            "other",
        ),
        (json!({"tool_choice": "always"}), "tool_choice", "required"),
        (
            json!({"tool_choice": "required", "tools": []}),
            "tool_choice",
            "tool",
        ),
        (
            history(json!({"role": "tool", "content": "4"})),
            "messages[0].tool_call_id",
            "string",
        ),
        (
            history(json!({"role": "assistant", "tool_calls": [broken]})),
            "messages[0].tool_calls[0].function.arguments",
            "JSON",
        ),
        (
            history(json!({"role": "user", "content": "a", "reasoning_content": "b"})),
            "messages[0].role",
            "assistant",
        ),
    ] {
        let error = error_of(server.post(CHAT, &with_tools(keys)), 400);
        assert_eq!(error["param"], param, "{error}");
        assert!(error["message"].as_str().unwrap().contains(word), "{error}");
    }
}

#[test]
fn tools_are_refused_if_the_template_has_no_place_for_them() {
    let error = error_of(crate::start(&[]).post(CHAT, &with_tools(json!({}))), 400);
    assert_eq!(error["param"], "tools");
    assert!(
        error["message"].as_str().unwrap().contains("template"),
        "{error}"
    );
}
