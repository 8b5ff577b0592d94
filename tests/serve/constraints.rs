//! Replies that must fit a schema, a regex or a grammar.

use serde_json::{Value, json};

use crate::refusals::assert_names;
use crate::script::saying;
use crate::server::{CHAT, Server, TEXT, text_of};
use crate::{ask, chunks, command, error_of, start, text, whole, with};

fn schema() -> Value {
    let properties = json!({"lit": {"type": "boolean"}, "colour": {"enum": ["red", "white"]}});
    json!({"type": "object", "properties": properties, "required": ["lit", "colour"], "additionalProperties": false})
}

/// Eight replies of random weights, each of which must have ended by itself.
fn sampled(server: &Server, path: &str, keys: Value) -> Vec<String> {
    let settings = json!({"temperature": 3, "seed": 1, "n": 8, "max_tokens": 300});
    let reply = whole(server, path, &with(ask(settings), keys));
    let text = |choice: &Value| {
        assert_eq!(choice["finish_reason"], "stop", "{choice}");
        text_of(&json!({"choices": [choice]})).into()
    };
    reply["choices"]
        .as_array()
        .unwrap()
        .iter()
        .map(text)
        .collect()
}

#[test]
fn every_form_of_a_schema_is_obeyed() {
    let (server, schema) = (start(&[]), schema());
    let named = json!({"name": "lamp", "strict": true, "schema": schema});
    for keys in [
        json!({"response_format": {"type": "json_schema", "json_schema": named}}),
        json!({"response_format": {"type": "json_schema", "schema": schema}}),
        json!({"response_format": {"type": "json_object", "schema": schema}}),
        json!({"json_schema": schema}),
        json!({"structured_outputs": {"json": schema}}),
        json!({"structured_outputs": {"json": schema.to_string()}}),
    ] {
        for reply in [CHAT, TEXT]
            .into_iter()
            .flat_map(|path| sampled(&server, path, keys.clone()))
        {
            let lamp: Value = serde_json::from_str(&reply).unwrap();
            assert!(lamp["lit"].is_boolean(), "{reply}");
            assert!(
                lamp["colour"] == "red" || lamp["colour"] == "white",
                "{reply}"
            );
        }
    }
    let any = text(
        &server,
        CHAT,
        json!({"response_format": {"type": "json_object"}}),
    );
    assert!(any.starts_with('{'), "{any}");
}

#[test]
fn regexes_choices_and_grammars_are_obeyed_with_either_kind_of_vocabulary() {
    for model in [crate::LLAMA, "tests/fixtures/mistral"] {
        let server = Server::start(command(model, &[]));
        let (gbnf, lark) = (
            r#"root ::= "a." | "(b|é)""#,
            r#"start: "a." | "(b|é)" // not ::= "#,
        );
        for keys in [
            json!({"grammar": gbnf}),
            json!({"grammar": lark}),
            json!({"structured_outputs": {"grammar": gbnf}}),
            json!({"structured_outputs": {"regex": r"a\.|\(b\|é\)"}}),
            json!({"structured_outputs": {"choice": ["a.", "(b|é)"]}}),
        ] {
            for reply in [CHAT, TEXT]
                .into_iter()
                .flat_map(|path| sampled(&server, path, keys.clone()))
            {
                assert!(
                    reply == "a." || reply == "(b|é)",
                    "{model}, {keys}: {reply:?}"
                );
            }
        }
    }
}

#[test]
fn a_constrained_reply_is_the_same_streamed() {
    let server = start(&[]);
    let body = ask(json!({"json_schema": schema(), "max_tokens": 300}));
    let streamed = String::from_iter(chunks(&server, CHAT, &body).iter().map(text_of));
    assert_eq!(streamed, text_of(&whole(&server, CHAT, &body)));
}

#[test]
fn a_schema_holds_for_the_answer_and_not_for_the_reasoning() {
    let (server, _model) = saying(&["<think>\n", "Hm.", "\n</think>\n\n", "Perhaps."], &[]);
    let body = ask(json!({"json_schema": {"const": 7}, "max_tokens": 100}));
    let message = whole(&server, CHAT, &body)["choices"][0]["message"].take();
    assert_eq!(
        [&message["reasoning_content"], &message["content"]],
        ["Hm.", "7"]
    );
}

#[test]
fn a_grammar_with_a_dead_end_is_the_clients_error() {
    let body = ask(json!({"grammar": r#"start: "a" /[^\s\S]/"#}));
    error_of(start(&[]).post(TEXT, &body), 400);
}

#[test]
fn a_bad_constraint_or_a_second_one_is_named() {
    let server = start(&[]);
    let unique = json!({"type": "array", "uniqueItems": true});
    let format = |keys| json!({"response_format": keys});
    let outputs = |keys| json!({"structured_outputs": keys});
    for (keys, param, word) in [
        (
            format(json!({"type": "json_object", "schema": unique})),
            "response_format",
            "uniqueItems",
        ),
        (json!({"json_schema": unique}), "json_schema", "uniqueItems"),
        (
            outputs(json!({"json": unique})),
            "structured_outputs.json",
            "uniqueItems",
        ),
        (
            format(json!({"type": "sound"})),
            "response_format.type",
            "json_schema",
        ),
        (
            format(json!({"type": "text", "schema": {}})),
            "response_format.type",
            "no schema",
        ),
        (
            format(json!({"type": "json_schema"})),
            "response_format.json_schema.schema",
            "schema",
        ),
        (
            format(json!({"type": "json_object", "schema": 5})),
            "response_format.schema",
            "object",
        ),
        (json!({"grammar": "root ::= (a"}), "grammar", "constrain"),
        (
            outputs(json!({"regex": "("})),
            "structured_outputs.regex",
            "constrain",
        ),
        (
            outputs(json!({"choice": vec!["a"; 1025]})),
            "structured_outputs.choice",
            "1024",
        ),
        (
            outputs(json!({"whitespace_pattern": " "})),
            "structured_outputs.whitespace_pattern",
            "implement",
        ),
        (
            json!({"json_schema": {}, "grammar": "root ::= \"a\""}),
            "grammar",
            "json_schema",
        ),
        (
            outputs(json!({"regex": "a", "choice": ["a"]})),
            "structured_outputs.choice",
            "regex",
        ),
    ] {
        for path in [CHAT, TEXT] {
            assert_names(&server, path, keys.clone(), param, &[word, param]);
        }
    }
}
