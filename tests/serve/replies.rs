//! What a good request gets.

use std::fs;

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, json_of, text_of};
use crate::{LLAMA, ask, chunks, command, llama_with, start, text, whole, with};

pub fn reference(model: &str, name: &str) -> Value {
    let file: Value =
        serde_json::from_slice(&fs::read(format!("{model}/reference.json")).unwrap()).unwrap();
    let mut cases = file["cases"].as_array().unwrap().iter();
    cases.find(|case| case["name"] == name).unwrap().clone()
}

fn joined(chunks: &[Value]) -> String {
    chunks.iter().map(text_of).collect()
}

/// The `logprobs` of a chat's chunks, or of its whole reply.
fn entries(objects: &[Value]) -> Vec<Value> {
    let of = |object: &Value| {
        object["choices"][0]["logprobs"]["content"]
            .as_array()
            .cloned()
    };
    objects
        .iter()
        .flat_map(|object| of(object).unwrap())
        .collect()
}

fn spelt(entries: &[Value]) -> String {
    let bytes = entries
        .iter()
        .flat_map(|it| it["bytes"].as_array().unwrap());
    String::from_utf8_lossy(&Vec::from_iter(bytes.map(|it| it.as_u64().unwrap() as u8))).into()
}

#[test]
fn both_apis_give_the_text_of_transformers_whole_and_streamed() {
    let server = start(&[]);
    for (path, name, kinds) in [
        (CHAT, "chat", ["chat.completion", "chat.completion.chunk"]),
        (TEXT, "short", ["text_completion"; 2]),
    ] {
        let case = reference(LLAMA, name);
        let [read, written] =
            ["prompt_tokens", "tokens"].map(|key| case[key].as_array().unwrap().len());
        let body = ask(json!({
            "prompt": case["prompt"],
            "messages": [{"role": "user", "content": case["prompt"]}],
            "max_tokens": written,
            "ignore_eos": true,
            "stream_options": {"include_usage": true},
        }));
        let (reply, mut chunks) = (whole(&server, path, &body), chunks(&server, path, &body));

        let counts = chunks.pop().unwrap();
        assert_eq!(
            [text_of(&reply), &joined(&chunks)],
            [case["text"].as_str().unwrap(); 2]
        );
        assert_eq!([&reply["object"], &counts["object"]], kinds);
        assert_eq!(counts["choices"], json!([]));
        for usage in [&reply["usage"], &counts["usage"]] {
            let found =
                ["prompt_tokens", "completion_tokens", "total_tokens"].map(|key| &usage[key]);
            assert_eq!(json!(found), json!([read, written, read + written]));
        }
        let finish = |object: &Value| object["choices"][0]["finish_reason"].clone();
        let reasons = chunks.iter().map(finish).filter(|it| !it.is_null());
        assert_eq!(
            Value::from_iter(reasons.chain([finish(&reply)])),
            json!(["length", "length"])
        );
        assert!(
            chunks
                .iter()
                .all(|it| it["id"] == counts["id"] && it["id"] != reply["id"])
        );
    }
    assert_eq!(
        chunks(&server, CHAT, &ask(json!({})))[0]["choices"][0]["delta"]["role"],
        "assistant"
    );
}

#[test]
fn other_spellings_of_a_request_get_the_same_text() {
    let server = start(&[]);
    let message = |role, content| json!({"messages": [{"role": role, "content": content}]});
    let parts = json!([{"type": "text", "text": "The"}, {"type": "text", "text": "sea"}]);
    let harmless = json!({
        "model": "gpt-4o", "user": "me", "store": false, "metadata": {"a": 1}, "never_heard_of": null,
        "n": 1.0, "tools": [], "tool_choice": "none", "response_format": {"type": "text"},
        "logit_bias": {}, "stop": [""], "logprobs": null, "top_k": -1, "seed": -1, "min_tokens": 0,
    });
    let tokens = reference(LLAMA, "short");
    for (path, one, other) in [
        (
            CHAT,
            message("user", json!("The\nsea")),
            message("user", parts),
        ),
        (
            CHAT,
            message("system", json!("Hi")),
            message("developer", json!("Hi")),
        ),
        (CHAT, json!({}), harmless),
        (
            CHAT,
            json!({"max_tokens": 3}),
            json!({"max_completion_tokens": 3.0}),
        ),
        (CHAT, json!({"max_tokens": 2}), json!({"n_predict": 2})),
        (
            CHAT,
            json!({"repetition_penalty": 50}),
            json!({"repeat_penalty": 50}),
        ),
        (CHAT, json!({}), json!({"temperature": 2, "top_p": 0})),
        (CHAT, json!({}), json!({"temperature": 2, "top_k": 1})),
        (CHAT, json!({}), json!({"temperature": 2, "min_p": 1})),
        (TEXT, json!({"max_tokens": 16}), json!({"max_tokens": null})),
        (
            TEXT,
            json!({"prompt": [tokens["prompt"]]}),
            json!({"prompt": tokens["prompt_tokens"]}),
        ),
        (
            TEXT,
            json!({"prompt": tokens["prompt"]}),
            json!({"prompt": [tokens["prompt_tokens"]]}),
        ),
    ] {
        assert_eq!(
            text(&server, path, one),
            text(&server, path, other.clone()),
            "{other}"
        );
    }

    let saved = format!("\u{feff}{:#}\n", ask(json!({}))).replace('\n', "\r\n");
    let utf16 = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
    for body in [saved.into_bytes(), utf16] {
        assert_eq!(
            text_of(&json_of(server.post_bytes(CHAT, &body))),
            text(&server, CHAT, json!({}))
        );
    }
}

#[test]
fn each_sampling_field_has_its_effect() {
    let server = start(&[]);
    let with_keys = |keys| {
        text(
            &server,
            TEXT,
            with(json!({"max_tokens": 30, "ignore_eos": true}), keys),
        )
    };
    let seeded = |seed: Value| with_keys(json!({"temperature": 2, "seed": seed}));
    assert_eq!(seeded(json!(u64::MAX - 1)), seeded(json!(-2)));
    assert_ne!(seeded(json!(1)), seeded(json!(2)));
    assert_eq!(seeded(json!(1)), seeded(json!(1.0)));
    for random in [Value::Null, json!(-1), json!(-1.0)] {
        assert_ne!(seeded(random.clone()), seeded(random));
    }
    let greedy = with_keys(json!({}));
    for (key, value) in [
        ("repetition_penalty", 0.5),
        ("presence_penalty", -2.0),
        ("frequency_penalty", -2.0),
    ] {
        assert_ne!(with_keys(json!({key: value})), greedy, "{key}");
    }
}

#[test]
fn absent_settings_are_the_checkpoints_own() {
    let own = json!({"temperature": 3.0, "top_k": 4, "repetition_penalty": 1.5});
    let model = llama_with("generation_config.json", own.clone());
    let (opinionated, plain) = (Server::start(command(model.path(), &[])), start(&[]));
    let seeded = |server, keys| {
        text(
            server,
            TEXT,
            with(json!({"temperature": null, "seed": 1}), keys),
        )
    };

    assert_eq!(seeded(&opinionated, json!({})), seeded(&plain, own));
    let neutral = json!({"temperature": 1, "top_k": 0, "repetition_penalty": 1});
    assert_eq!(seeded(&opinionated, neutral), seeded(&plain, json!({})));
    assert_ne!(seeded(&opinionated, json!({})), seeded(&plain, json!({})));
}

#[test]
fn no_part_of_a_stop_string_is_sent_wherever_it_falls() {
    for model in [LLAMA, "tests/fixtures/mistral"] {
        let server = Server::start(command(model, &[]));
        // These tokenizers' models give some bytes that are no characters.
        let body = ask(json!({"logprobs": true, "max_tokens": 16, "ignore_eos": true}));
        let full = text_of(&whole(&server, CHAT, &body)).to_owned();
        let characters = Vec::from_iter(full.chars());
        assert!(characters.len() > 12);
        for stop in characters.windows(4).step_by(2).map(String::from_iter) {
            let body = with(body.clone(), json!({"stop": ["never said", stop]}));
            let (reply, chunks) = (whole(&server, CHAT, &body), chunks(&server, CHAT, &body));

            let expected = &full[..full.find(&stop).unwrap()];
            assert_eq!(
                [text_of(&reply), &joined(&chunks)],
                [expected; 2],
                "{stop:?}"
            );
            for last in [&reply, chunks.last().unwrap()] {
                assert_eq!(last["choices"][0]["finish_reason"], "stop");
            }
            // A SentencePiece text drops the space before its first word.
            let spelt = spelt(&entries(&chunks));
            assert!(
                expected.trim_start().starts_with(spelt.trim_start())
                    || expected.contains('\u{fffd}'),
                "{spelt:?} {expected:?}"
            );
            assert!(!spelt.contains(&stop));
            assert_eq!(entries(&chunks), entries(&[reply]));
        }
        // The start of one that never ends is given out after all.
        let stop = String::from_iter(&characters[characters.len() - 2..]) + "never said";
        assert_eq!(
            joined(&chunks(&server, CHAT, &with(body, json!({"stop": stop})))),
            full
        );
    }
}

#[test]
fn an_end_token_ends_a_reply_unless_it_is_ignored() {
    let case = reference(LLAMA, "short");
    let tokens = case["tokens"].as_array().unwrap();
    let position = (1..)
        .find(|&at| !tokens[..at].contains(&tokens[at]))
        .unwrap();
    let model = llama_with("config.json", json!({"eos_token_id": tokens[position]}));
    let server = Server::start(command(model.path(), &[]));
    let reply = |keys| {
        whole(
            &server,
            TEXT,
            &with(ask(json!({"prompt": case["prompt"]})), keys),
        )
    };

    let ended = reply(json!({}));
    assert_eq!(ended["choices"][0]["finish_reason"], "stop");
    assert_eq!(ended["usage"]["completion_tokens"], position + 1);
    assert_eq!(
        text_of(&ended),
        text_of(&reply(json!({"max_tokens": position})))
    );
    assert_eq!(
        reply(json!({"ignore_eos": true}))["usage"]["completion_tokens"],
        12
    );
}

#[test]
fn logprobs_spell_the_text_and_list_the_likeliest_tokens() {
    let server = start(&[]);
    let body = ask(json!({"logprobs": true, "top_logprobs": 3}));
    let reply = whole(&server, CHAT, &body);
    let listed = entries(std::slice::from_ref(&reply));
    assert_eq!((listed.len(), &*spelt(&listed)), (12, text_of(&reply)));
    assert_eq!(entries(&chunks(&server, CHAT, &body)), listed);
    for entry in &listed {
        let top = entry["top_logprobs"].as_array().unwrap();
        assert_eq!((top.len(), &top[0]["bytes"]), (3, &entry["bytes"]));
        assert!(top.is_sorted_by(|a, b| a["logprob"].as_f64() >= b["logprob"].as_f64()));
    }

    let reply = whole(&server, TEXT, &ask(json!({"logprobs": 2})));
    let logprobs = &reply["choices"][0]["logprobs"];
    for (at, token) in logprobs["tokens"].as_array().unwrap().iter().enumerate() {
        let top = logprobs["top_logprobs"][at].as_object().unwrap();
        assert_eq!(
            (top.len(), &top[token.as_str().unwrap()]),
            (2, &logprobs["token_logprobs"][at])
        );
    }
    assert_eq!(logprobs["text_offset"].as_array().unwrap().len(), 12);
    assert_eq!(
        whole(&server, TEXT, &ask(json!({})))["choices"][0]["logprobs"],
        Value::Null
    );
}

#[test]
fn template_variables_reach_the_template() {
    let server = Server::start(command("tests/fixtures/qwen3", &[]));
    let prompt_tokens = |variables: Value| {
        let reply = whole(
            &server,
            CHAT,
            &ask(json!({"chat_template_kwargs": variables})),
        );
        reply["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    let plain = prompt_tokens(Value::Null);
    assert_eq!(prompt_tokens(json!({"enable_thinking": true})), plain);
    assert!(prompt_tokens(json!({"enable_thinking": false})) > plain);
}

#[test]
fn usage_and_metrics_count_what_was_done_and_nothing_is_captured_after_start_up() {
    let server = start(&["--context", "128", "--speculate", "off"]);
    let captures = server.metric("graph_captures_total");
    let body =
        ask(json!({"prompt": Vec::from_iter(10..80), "max_tokens": 100, "ignore_eos": true}));

    let replies = [(); 2].map(|()| whole(&server, TEXT, &body));

    let cached = replies
        .each_ref()
        .map(|it| &it["usage"]["prompt_tokens_details"]["cached_tokens"]);
    assert_eq!(cached, [0, 64]);
    assert_eq!(replies[0]["usage"]["total_tokens"], 128);
    assert_eq!(replies[0]["choices"][0]["finish_reason"], "length");
    for (name, value) in [
        ("time_to_first_token_seconds_count", 2.0),
        ("time_between_tokens_seconds_count", 114.0),
        ("generated_tokens_total", 116.0),
        ("read_tokens_total", 76.0),
        ("cached_tokens_total", 64.0),
        ("requests_total{outcome=\"answered\"}", 2.0),
        ("kv_held_pages", 0.0),
        ("waiting_requests", 0.0),
        ("graph_captures_total", captures),
        ("graph_evictions_total", 0.0),
    ] {
        assert_eq!(server.metric(name), value, "{name}");
    }
    assert!(captures > 0.0 && server.metric("graph_replays_total") >= 116.0);
    let model = &json_of(server.get("/v1/models"))["data"][0];
    assert_eq!(
        json!([model["id"], model["max_model_len"]]),
        json!([LLAMA, 128])
    );
}

#[test]
fn the_model_is_found_by_its_id() {
    let server = start(&[]);
    let listed = json_of(server.get("/v1/models"))["data"][0].take();
    for id in [LLAMA.into(), LLAMA.replace('/', "%2F")] {
        assert_eq!(json_of(server.get(&format!("/v1/models/{id}"))), listed);
    }
}

#[test]
fn the_served_name_is_in_every_reply_with_or_without_the_prefix() {
    let server = start(&["--served-model-name", "lamp"]);
    for prefix in ["", "/v1"] {
        let listed = json_of(server.get(&format!("{prefix}/models")));
        let reply = whole(
            &server,
            &format!("{prefix}/chat/completions"),
            &ask(json!({})),
        );
        let chunks = chunks(&server, &format!("{prefix}/completions"), &ask(json!({})));
        assert_eq!(
            [
                &listed["data"][0]["id"],
                &reply["model"],
                &chunks[0]["model"]
            ],
            ["lamp"; 3]
        );
    }
}

#[test]
fn every_chunk_of_a_plain_chat_has_a_string_to_print() {
    let chunks = chunks(&start(&[]), CHAT, &ask(json!({})));
    let has_string = |it: &Value| it["choices"][0]["delta"]["content"].is_string();
    assert!(chunks.len() > 2 && chunks.iter().all(has_string));
}

#[test]
fn timings_count_the_tokens_so_far() {
    let server = start(&[]);
    let body = ask(json!({"timings_per_token": true, "ignore_eos": true}));
    let counts = chunks(&server, CHAT, &body)
        .into_iter()
        .map(|it| it["timings"]["predicted_n"].as_u64());
    let counts = Vec::from_iter(counts);
    assert!(counts.is_sorted() && counts[1] < Some(12) && counts.last() == Some(&Some(12)));

    let reply = whole(&server, CHAT, &body);
    assert_eq!(
        reply["timings"]["prompt_n"],
        reply["usage"]["prompt_tokens"]
    );
    assert!(reply["timings"]["predicted_per_second"].as_f64() > Some(0.0));
}

#[test]
fn no_reasoning_effort_turns_thinking_off() {
    let server = Server::start(command("tests/fixtures/qwen3", &[]));
    let size = |keys| whole(&server, CHAT, &ask(keys))["usage"]["prompt_tokens"].take();

    let none = size(json!({"reasoning_effort": "none"}));

    assert_eq!(
        none,
        size(json!({"chat_template_kwargs": {"enable_thinking": false}}))
    );
    assert_ne!(none, size(json!({})));
}
