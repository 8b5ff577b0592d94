//! Compares our templates with Jinja2's, over the table that `scripts/template_table.py` writes.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{ChatTemplate, Message};

const TABLE: &str = include_str!("../../../tests/fixtures/templates.jsonl");

/// The rows that differ, each with our text, or `None` for an error. `docs/models.md` lists them.
const KNOWN_DIFFERENCES: [(&str, Option<&str>); 11] = [
    ("{% set x = absent %}{{ [x] }}", Some("[undefined]")),
    (
        "{% set x = absent %}{{ '<%r>' % (x,) }}",
        Some("<undefined>"),
    ),
    ("{{ 1e16 }}", Some("10000000000000000.0")),
    ("{{ 1e16 ~ '' }}", Some("10000000000000000.0")),
    ("{{ 0.00001 }}", Some("0.00001")),
    ("{{ [1e16, 1.0] }}", Some("[1e16, 1.0]")),
    (r"{{ '\/' }}", Some("/")),
    ("{{ '½'.isdigit() }}", Some("True")),
    ("{{ '12'.isdecimal() }}", None),
    ("{{ 'aB'.casefold() }}", None),
    ("{{ '{!r}'.format('a') }}", None),
];

fn message(json: &Value) -> Message {
    let text = json["content"].as_str().unwrap();
    match json["role"].as_str().unwrap() {
        "system" => Message::system(text),
        "user" => Message::user(text),
        _ => Message::assistant(text),
    }
}

#[test]
fn every_template_of_the_table_gives_what_jinja2_gives() {
    let (messages, rows) = TABLE.split_once('\n').unwrap();
    let messages: Vec<Value> = serde_json::from_str(messages).unwrap();
    let messages: Vec<Message> = messages.iter().map(message).collect();
    let named_tokens = [("bos_token", "<s>".into()), ("eos_token", "</s>".into())].into();

    let mut known = BTreeMap::from(KNOWN_DIFFERENCES);
    let mut wrong = Vec::new();
    for row in rows.lines() {
        let (source, jinja2): (String, Option<String>) = serde_json::from_str(row).unwrap();
        let expected = match known.remove(source.as_str()) {
            Some(ours) => {
                assert_ne!(ours, jinja2.as_deref(), "{source} is no difference");
                ours
            }
            None => jinja2.as_deref(),
        };
        let template = ChatTemplate {
            path: "the table".into(),
            source: source.clone(),
        };
        let found = template.render(&messages, &named_tokens, &());
        if found.as_deref().ok() != expected {
            wrong.push(format!("{source:?} gave {found:?}, not {expected:?}"));
        }
    }

    assert!(known.is_empty(), "not in the table: {known:?}");
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
