//! Tokens and chat templates, against what transformers gives.

use std::path::Path;
use std::time::{Duration, Instant};

use hipgraph::model::{Checkpoint, Message, Tokenizer};
use serde_json::{Value, json};

use crate::fixture::{self, Scratch, assert_refused, read_json, rendered};

const SETTINGS: &str = "tokenizer_config.json";

pub fn tokenizer(dir: &Path) -> Tokenizer {
    Checkpoint::open(dir).unwrap().tokenizer().unwrap()
}

pub fn ids(json: &Value) -> Vec<u32> {
    serde_json::from_value(json.clone()).unwrap()
}

pub fn streamed(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
    let mut stream = tokenizer.stream();
    let mut pieces: Vec<_> = tokens
        .iter()
        .map(|&token| stream.push(token).unwrap())
        .collect();
    pieces.push(stream.finish().unwrap());
    pieces
}

pub fn assert_matches_reference(tokenizer: &Tokenizer, path: &Path) {
    let reference = read_json(path);
    for case in reference["cases"].as_array().unwrap() {
        let prompt = case["prompt"].as_str().unwrap();
        let encoded = match case["kind"] == "chat" {
            true => tokenizer.encode_chat(&[Message::user(prompt)]),
            false => tokenizer.encode(prompt),
        };
        assert_eq!(
            encoded.unwrap(),
            ids(&case["prompt_tokens"]),
            "{path:?} {prompt}"
        );
        let tokens = ids(&case["tokens"]);
        assert_eq!(tokenizer.decode(&tokens).unwrap(), case["text"], "{path:?}");
        assert_eq!(
            streamed(tokenizer, &tokens).concat(),
            case["text"],
            "{path:?}"
        );
    }

    let message = |json: &Value| {
        let text = json["content"].as_str().unwrap();
        match json["role"].as_str().unwrap() {
            "system" => Message::system(text),
            "user" => Message::user(text),
            _ => Message::assistant(text),
        }
    };
    let messages: Vec<_> = reference["conversation"]
        .as_array()
        .unwrap()
        .iter()
        .map(message)
        .collect();
    assert_eq!(
        tokenizer.encode_chat(&messages).unwrap(),
        ids(&reference["conversation_tokens"]),
        "{path:?}"
    );
}

#[test]
fn each_family_gives_the_tokens_and_text_that_transformers_gives() {
    for dir in fixture::NAMES.map(fixture::path) {
        assert_matches_reference(&tokenizer(&dir), &dir.join("reference.json"));
    }
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "downloads two SmolLM2 models, 1 GB in all"]
fn smollm2_gives_the_tokens_and_text_that_transformers_gives() {
    for name in ["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"] {
        let dir = hipgraph::model::locate(&format!("HuggingFaceTB/{name}"), |_| ()).unwrap();
        let reference = fixture::path(&format!("{}.json", name.to_lowercase()));
        assert_matches_reference(&tokenizer(&dir), &reference);
    }
}

#[test]
fn a_token_past_the_vocabulary_is_refused_both_ways() {
    let scratch = Scratch::of("llama").edit(SETTINGS, |json| {
        json["added_tokens_decoder"] = json!({"320": {"content": "<new>"}})
    });
    let tokenizer = scratch.tokenizer().unwrap();

    assert_refused(tokenizer.encode("a<new>"), &["token id 320", "vocabulary"]);
    assert_refused(tokenizer.decode(&[5, 999]), &["token id 999"]);
    assert_refused(tokenizer.stream().push(u32::MAX), &["vocabulary of 320"]);
}

#[test]
fn truncation_left_over_from_training_is_not_applied() {
    let truncating = Scratch::of("llama").edit("tokenizer.json", |json| {
        json["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    });

    assert_eq!(
        truncating
            .tokenizer()
            .unwrap()
            .encode("12345")
            .unwrap()
            .len(),
        5
    );
}

#[test]
fn the_tokenizer_is_needed_only_when_asked_for() {
    let checkpoint = Scratch::of("llama").remove("tokenizer.json");
    assert_refused(
        checkpoint.open().unwrap().tokenizer(),
        &["tokenizer.json is missing"],
    );

    let damaged = Scratch::of("llama").write("tokenizer.json", "{\"model\": ");
    assert_refused(
        damaged.open().unwrap().tokenizer(),
        &["tokenizer.json", "not a valid"],
    );
}

#[test]
fn a_model_with_no_template_takes_raw_prompts_and_says_so() {
    let tokenizer = Scratch::of("llama").remove(SETTINGS).tokenizer().unwrap();

    assert_refused(
        tokenizer.encode_chat(&[Message::user("Hi")]),
        &["raw prompt"],
    );
    assert_eq!(
        tokenizer.decode(&tokenizer.encode("Hi").unwrap()).unwrap(),
        "Hi"
    );
}

#[test]
fn special_tokens_may_come_from_the_older_file() {
    let scratch = Scratch::of("llama")
        .write(
            "special_tokens_map.json",
            r#"{"unk_token": {"content": "<|endoftext|>"}}"#,
        )
        .write(
            "chat_template.jinja",
            "{{ bos_token + unk_token + eos_token }}",
        );

    assert_eq!(
        scratch
            .tokenizer()
            .unwrap()
            .encode_chat(&[Message::user("")])
            .unwrap(),
        [1, 0, 2]
    );
}

#[test]
fn a_template_file_wins_and_may_come_from_a_windows_editor() {
    assert_eq!(
        rendered("\u{feff}{% if true %}\r\na\r\nb\r\n{% endif %}\r\n").unwrap(),
        "a\nb\n"
    );
}

#[test]
fn tojson_writes_what_python_writes() {
    for (template, expected) in [
        (
            "{{ messages | tojson }}",
            r#"[{"role": "user", "content": "<é>"}]"#,
        ),
        (
            "{{ {'b': [1, none]} | tojson(indent=1) }}",
            "{\n \"b\": [\n  1,\n  null\n ]\n}",
        ),
        (
            "{{ 'é🌊' | tojson(ensure_ascii=true) }}",
            r#""\u00e9\ud83c\udf0a""#,
        ),
    ] {
        assert_eq!(rendered(template).unwrap(), expected);
    }
}

#[test]
fn a_template_can_ask_for_the_date() {
    let today = || jiff::Zoned::now().strftime("%d %b %Y").to_string();
    let before = today();

    let date = rendered("{{ strftime_now('%d %b %Y') }}").unwrap();

    assert!(date == before || date == today(), "{date}");
}

#[test]
fn a_template_s_own_refusal_reaches_the_caller() {
    let tokenizer = tokenizer(&fixture::path("mistral"));

    let twice = tokenizer.encode_chat(&[Message::user("a"), Message::user("b")]);

    assert_refused(twice, &[SETTINGS, "roles must alternate"]);
    assert_refused(tokenizer.encode_chat(&[]), &["no messages"]);
}

#[test]
fn a_broken_or_endless_template_is_an_error() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for template in ["{% if %}", endless] {
        assert_refused(rendered(template), &["chat_template.jinja"]);
    }
}

#[test]
fn a_prompt_past_the_limit_is_refused_before_it_is_read() {
    let tokenizer = tokenizer(&fixture::path("llama"));
    let text = "a".repeat((4 << 20) + 1);
    let halves = [
        Message::system(&text[2 << 20..]),
        Message::user(&text[2 << 20..]),
    ];

    assert_refused(
        tokenizer.encode(&text).map(drop),
        &["4194305 bytes", "4 MiB"],
    );
    assert_refused(tokenizer.encode_chat(&halves).map(drop), &["4 MiB"]);
}

#[test]
fn a_text_far_past_the_context_is_refused_without_being_read_whole() {
    let mut tokenizer = tokenizer(&fixture::path("llama"));
    let nearly = "1".repeat(40_000);
    let whole = tokenizer.encode(&nearly).unwrap();
    tokenizer.limit_to_context(39_000);
    assert_eq!(tokenizer.encode(&nearly).unwrap(), whole);

    tokenizer.limit_to_context(1024);
    let start = Instant::now();
    for text in ["1234567890", "東京 ", " ", "<|im_end|>", "<"] {
        let text = text.repeat(4_000_000 / text.len());
        let chat = tokenizer.encode_chat(&[Message::user(&text)]);
        for outcome in [tokenizer.encode(&text), chat] {
            assert_refused(outcome.map(drop), &["far more tokens", "holds 1024"]);
        }
    }
    // Reading one of them whole takes longer than this.
    assert!(start.elapsed() < Duration::from_secs(20));
}

#[test]
fn text_that_the_template_drops_does_not_count_against_the_context() {
    let mut tokenizer = tokenizer(&fixture::path("qwen3"));
    let chat = |reply: &str| {
        [
            Message::user("a"),
            Message::assistant(reply),
            Message::user("b"),
        ]
    };
    let expected = tokenizer.encode_chat(&chat("Yes.")).unwrap();
    tokenizer.limit_to_context(100);

    let long = format!("<think>{}</think>Yes.", "hm ".repeat(20_000));

    assert_eq!(tokenizer.encode_chat(&chat(&long)).unwrap(), expected);
}

#[test]
fn an_empty_template_is_named_as_the_cause() {
    for template in ["", "\u{feff}\r\n", "{# to do #}"] {
        assert_refused(rendered(template), &["chat_template.jinja", "empty"]);
    }
}
