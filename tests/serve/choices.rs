//! Several choices, several prompts, and biases.

use serde_json::{Value, json};

use crate::refusals::assert_names;
use crate::script::saying;
use crate::server::{CHAT, Server, TEXT, text_of};
use crate::{
    ask, chunks, endless, error_of, send_unread, start, start_with_long_context, text, whole, with,
};

/// The text of each choice, which must be the same whole and streamed.
fn texts(server: &Server, path: &str, body: &Value) -> Vec<String> {
    let gather = |objects: &[Value]| {
        let (mut texts, mut ends) = (Vec::<String>::new(), 0);
        for choice in objects
            .iter()
            .flat_map(|it| it["choices"].as_array().unwrap())
        {
            let index = choice["index"].as_u64().unwrap() as usize;
            texts.resize(texts.len().max(index + 1), String::new());
            texts[index] += text_of(&json!({"choices": [choice]}));
            ends += usize::from(choice["finish_reason"].is_string());
        }
        assert_eq!(ends, texts.len());
        texts
    };
    let texts = gather(&[whole(server, path, body)]);
    assert_eq!(gather(&chunks(server, path, body)), texts);
    texts
}

#[test]
fn each_choice_has_its_own_seed_and_the_prompt_is_read_once() {
    let server = start(&["--speculate", "off"]);
    let sampled = json!({"temperature": 2, "seed": 5, "ignore_eos": true});
    let body = with(ask(sampled.clone()), json!({"n": 3}));

    let usage = whole(
        &server,
        TEXT,
        &with(body.clone(), json!({"prompt": vec![5; 70]})),
    )["usage"]
        .take();
    assert_eq!(
        [&usage["prompt_tokens"], &usage["completion_tokens"]],
        [70, 36]
    );
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 0);
    assert_eq!(server.metric("read_tokens_total"), 70.0 + 2.0 * 6.0);
    assert_eq!(server.metric("requests_total{outcome=\"answered\"}"), 1.0);
    for path in [CHAT, TEXT] {
        let [first, second, third] = &texts(&server, path, &body)[..] else {
            panic!("not three choices");
        };
        assert_eq!(*first, text(&server, path, sampled.clone()));
        assert!(first != second && second != third && first != third);
    }
}

#[test]
fn a_list_of_prompts_gets_what_each_would_alone() {
    let server = start(&[]);
    for prompts in [json!(["The sea", "A lamp was lit"]), json!([[5, 6], [7]])] {
        let alone = |at: usize| text(&server, TEXT, json!({"prompt": prompts[at]}));
        let body = ask(json!({"prompt": prompts, "n": 2}));
        assert_eq!(texts(&server, TEXT, &body), [0, 0, 1, 1].map(alone));
    }
}

#[test]
fn a_stop_string_ends_only_its_own_choice() {
    let (server, _model) = saying(&["one", " two", " three"], &[]);
    // The second prompt is the script's second token, so its reply is the third.
    let body = ask(json!({"prompt": [[5], [321]], "stop": " two"}));
    assert_eq!(texts(&server, TEXT, &body), ["one", " three"]);
}

#[test]
fn each_choice_takes_a_place_in_the_queue() {
    let (server, _model) = start_with_long_context(&["--batch", "1", "--queue", "3"]);
    assert_names(&server, CHAT, json!({"n": 5}), "n", &["5", "4", "--queue"]);
    assert_names(
        &server,
        TEXT,
        json!({"prompt": ["a", "b", "c"], "n": 2}),
        "prompt",
        &["6"],
    );
    let running = send_unread(&server, &with(endless(true), json!({"n": 3})));
    server.wait_for_metric("waiting_requests", 2.0);

    error_of(server.post(TEXT, &ask(json!({"n": 2}))), 429);

    drop(running);
    server.wait_for_metric("waiting_requests", 0.0);
    server.wait_for_metric("kv_held_pages", 0.0);
    assert_eq!(texts(&server, TEXT, &ask(json!({"n": 4}))).len(), 4);
}

#[test]
fn a_bias_forces_or_bans_a_token_in_each_of_its_forms() {
    let server = start(&[]);
    let id = whole(&server, "/tokenize", &json!({"content": "q"}))["tokens"][0].take();
    for bias in [
        json!({id.to_string(): 100}),
        json!([[id, 100]]),
        json!([["q", 100]]),
        json!({"q": 100}),
    ] {
        for path in [CHAT, TEXT] {
            assert_eq!(
                text(&server, path, json!({"logit_bias": bias})),
                "q".repeat(12)
            );
        }
    }
    let others = Vec::from_iter((0..320).filter(|it| id != *it).map(|it| json!([it, false])));
    assert_eq!(
        text(&server, TEXT, json!({"logit_bias": others})),
        "q".repeat(12)
    );
}
