//! Compares our templates with Jinja2's.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::{env, thread};

use minijinja::Value;
use serde::{Serialize, Serializer};

use super::jinja::Template;

/// Written by `scripts/template_table.py`.
const TABLE: &str = include_str!("../../../../tests/fixtures/templates.jsonl");

/// The rows that differ, each with our text, or `None` for an error. `docs/templates.md` lists them.
const KNOWN_DIFFERENCES: &[(&str, Option<&str>)] = &[
    ("{{ '%s' % 'a' }}", None),
    ("{{ 'a b'.rsplit() }}", None),
    ("{{ 'a b'.split(maxsplit=1) }}", None),
    ("{{ 'a' | center }}", None),
    ("{{ '<' | escape }}", None),
    ("{{ 'a' | int }}", None),
    ("{{ [1] | tojson(true) }}", None),
    ("{{ 0.00001 ~ '' }}", Some("0.00001")),
    ("{{ [0.00001] }}", Some("[1e-5]")),
    (r"{{ ['\xa0'] }}", Some("['\u{a0}']")),
    ("{{ [absent] }}", Some("[undefined]")),
    (r"{{ '\/' }}", Some("/")),
    ("{{ '½'.isdigit() }}", Some("True")),
    ("{{ 'a' | safe + '<' }}", Some("a<")),
    ("{{ {'items': 1}.items == 1 }}", Some("True")),
    ("{{ namespace() is mapping }}", Some("True")),
    ("{{ none | list }}", Some("[]")),
];

/// The published templates that meet one of those differences, each with part of the name of the
/// conversations in which it does.
const KNOWN_PUBLISHED: &[(&str, &str)] = &[
    // A small float, or odd white space, printed in a dictionary or joined with `~`.
    ("Apriel", "tools floats"),
    ("Apriel", "tools references"),
    ("GigaChat3", "floats"),
    ("functionary-medium-v3.2", "tools floats"),
    // Jinja2 escapes the tools for HTML, since the template adds them to a `safe` string.
    ("functionary-medium-v3.1", "tools"),
    // The template reads a schema's `items`, and Jinja2 gives it the method of that name.
    ("command-r-plus-tool_use", "tools nested"),
    // Jinja2 raises an error, and we give text.
    ("llama-cpp-deepseek-r1", "tools"),
];

#[test]
fn every_template_of_the_table_gives_what_jinja2_gives() {
    let (variables, rows) = TABLE.split_once('\n').unwrap();
    let variables: Value = serde_json::from_str(variables).unwrap();

    let mut known = BTreeMap::from_iter(KNOWN_DIFFERENCES.iter().copied());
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
        let found = Template::new(source.clone()).render(&variables);
        if found.as_deref().ok() != expected {
            wrong.push(format!("{source:?} gave {found:?}, not {expected:?}"));
        }
    }

    assert!(known.is_empty(), "not in the table: {known:?}");
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs Python with jinja2, and a folder of templates in HIPGRAPH_TEMPLATES"]
fn published_templates_give_what_jinja2_gives() {
    let script = Command::new("python3")
        .arg("scripts/published_templates.py")
        .arg(env::var_os("HIPGRAPH_TEMPLATES").expect("HIPGRAPH_TEMPLATES names a folder"))
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(script.status.success());
    let table = String::from_utf8(script.stdout).unwrap();
    let (conversations, rows) = table.split_once('\n').unwrap();
    let conversations: BTreeMap<String, Value> = serde_json::from_str(conversations).unwrap();
    assert!(!rows.is_empty(), "the folder holds no *.jinja");

    let mut differences = Vec::new();
    for row in rows.lines() {
        let (file, source, texts): (String, String, BTreeMap<String, Option<String>>) =
            serde_json::from_str(row).unwrap();
        let template = Template::new(source);
        for (conversation, jinja2) in texts {
            if template.render(&conversations[&conversation]).ok() != jinja2 {
                differences.push((file.clone(), conversation));
            }
        }
    }

    let cases = rows.lines().count() * conversations.len();
    println!("{} of {cases} cases match", cases - differences.len());
    differences.retain(|(file, conversation)| {
        let covers =
            |(stem, part): &(&str, &str)| file.contains(stem) && conversation.contains(part);
        !KNOWN_PUBLISHED.iter().any(covers)
    });
    assert!(differences.is_empty(), "{differences:?}");
}

#[test]
fn variables_keep_their_order_and_the_later_of_two_wins() {
    struct Pairs<T>([(&'static str, T); 3]);
    impl<T: Serialize> Serialize for Pairs<T> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
        }
    }
    let inner = |z| Pairs([("z", z), ("a", 0), ("m", 0)]);
    let variables = Pairs([("x", inner(1)), ("y", inner(2)), ("x", inner(3))]);

    let text = Template::new("{{ x | tojson }}".into()).render(&variables);

    assert_eq!(text.unwrap(), r#"{"z": 3, "a": 0, "m": 0}"#);
}

#[test]
fn floats_reach_the_template_with_every_digit() {
    let floats = Vec::from_iter((1..1000).map(|it| 1.0 / f64::from(it)));
    let template = Template::new("{{ floats | tojson }}".into());

    let text = template.render(&BTreeMap::from([("floats", &floats)]));

    assert!(text.unwrap() == format!("{floats:?}"));
}

#[test]
fn threads_that_share_a_template_each_get_their_own_long_text() {
    let template = Template::new("<{{ text }}>".into());

    thread::scope(|scope| {
        for letter in ["é", "\"\n", "ab"] {
            let template = &template;
            scope.spawn(move || {
                let text = letter.repeat(1 << 20);
                let found = template.render(&BTreeMap::from([("text", &text)]));
                assert!(found.unwrap() == format!("<{text}>"));
            });
        }
    });
}
