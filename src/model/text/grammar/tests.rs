//! Which texts and tokens the masks allow. `tests/constraints` has refusals and sampled replies.

use std::time::Instant;

use serde_json::{Value, json};

use super::{Constraint, Grammar};
use crate::model::{Checkpoint, Tokenizer};

/// In every fixture.
const END: u32 = 2;

fn tokenizer(name: &str) -> Tokenizer {
    let dir = format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
    Checkpoint::open(dir).unwrap().tokenizer().unwrap()
}

fn has(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

fn allowed(mask: &[u32]) -> Vec<u32> {
    Vec::from_iter((0..mask.len() as u32 * 32).filter(|&token| has(mask, token)))
}

/// Whether `tokens` may be a whole reply.
fn fits(grammar: &Grammar, tokens: &[u32]) -> bool {
    let mut matcher = grammar.start();
    tokens.iter().chain(&[END]).all(|&token| {
        let is_allowed = has(&matcher.mask().unwrap(), token);
        is_allowed && matcher.push(token).map(|()| true).unwrap()
    })
}

#[track_caller]
fn assert_language(constraint: Constraint, inside: &[&str], outside: &[&str]) {
    let tokenizer = tokenizer("llama");
    let grammar = tokenizer.grammar(&constraint).unwrap();
    for text in inside.iter().chain(outside) {
        let mut tokens = tokenizer.encode(text).unwrap();
        tokens.retain(|&it| tokenizer.special_name(it).is_none());
        assert_eq!(fits(&grammar, &tokens), inside.contains(text), "{text:?}");
    }
}

#[track_caller]
fn assert_schema(schema: Value, inside: &[&str], outside: &[&str]) {
    assert_language(Constraint::JsonSchema(schema), inside, outside);
}

#[test]
fn json_may_be_compact_spaced_or_indented_but_its_white_space_is_bounded() {
    let indented = format!("{:#}", json!({"a": [1, {"b": "é\n"}], "c": null}));
    let too_deep = format!("{{\n{}}}", " ".repeat(65));
    assert_schema(
        json!({"type": "object"}),
        &["{}", r#"{"a":[1,2]}"#, r#"{ "a": [1, 2] }"#, &indented],
        &["[]", "{  }", "{\n\n}", "{\n \n}", "{} ", " {}", &too_deep],
    );
}

#[test]
fn an_extra_property_cannot_take_the_name_of_a_listed_one() {
    assert_schema(
        json!({"properties": {"a": {"type": "null"}}, "required": ["a"]}),
        &[r#"{"a":null,"b":1}"#],
        &[r#"{"a":null,"a":1}"#, r#"{"a":null,"\u0061":1}"#],
    );
}

#[test]
fn keywords_hold_whatever_their_draft_and_order() {
    let draft_7 = "http://json-schema.org/draft-07/schema#";
    let none = json!({"type": "null"});
    for schema in [
        json!({"$schema": draft_7, "prefixItems": [none], "items": false}),
        json!({"prefixItems": [none], "items": false, "additionalItems": true}),
        json!({"items": [none], "additionalItems": false}),
    ] {
        assert_schema(schema, &["[null]"], &["[1]", "[null,null]"]);
    }
    let schema = json!({"minimum": 1, "enum": [1, 2], "exclusiveMinimum": true});
    assert_schema(schema, &["2"], &["1"]);
    let schema = json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX});
    assert_schema(schema, &["-9007199254740991"], &["18446744073709551616"]);
}

#[test]
fn an_exclusive_bound_holds_beside_a_fraction() {
    let schema = json!({"type": "number", "exclusiveMinimum": 1, "maximum": 1.25});
    assert_schema(schema, &["1.001", "1.1", "1.25"], &["1", "1.0", "1.26"]);
    let schema = json!({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0});
    assert_schema(schema, &["-0.5", "-0.01"], &["0", "-0", "-0.0"]);
    let schema = json!({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 3});
    assert_schema(schema, &["1", "2"], &["0", "3"]);
}

#[test]
fn a_schema_cannot_switch_llguidance_to_lenient() {
    let schema = json!({"type": "array", "x-guidance": {"whitespace_pattern": "x+"}});
    let lark = Constraint::Lark(format!("start: \"%json\" %json {schema} // %json"));
    assert_language(lark, &["%json[ ]"], &["%json[x]", "%json[  ]"]);
    assert_schema(schema, &["[ ]"], &["[x]"]);
}

#[test]
fn dates_and_times_exist() {
    assert_schema(
        json!({"type": "string", "format": "date-time"}),
        &[
            r#""2024-02-29T23:59:59Z""#,
            r#""2000-02-29T00:00:00.5+01:00""#,
        ],
        &[r#""2023-02-29T00:00:00Z""#, r#""2024-01-01T00:00:60Z""#],
    );
}

#[test]
fn a_regex_matches_the_whole_reply() {
    let regex = |it: &str| Constraint::Regex(it.into());
    assert_language(regex(r"\d+/é?"), &["1/", "23/é"], &["", "1/x", "٣/"]);
    assert_language(regex("^(yes|no)$"), &["yes", "no"], &["yesno"]);
    assert_language(regex(""), &[""], &["a"]);
}

#[test]
fn gbnf_has_its_strings_classes_counts_and_recursion() {
    let gbnf = |it: &str| Constraint::Gbnf(it.into());
    let plain = r#"
        root ::= [a-c\]/-]+ "a" tail{1,2}  # A lexer that took all letters first would miss this.
        tail ::= ( "\x41\u00e9\"" |
                   [^\n0-9a-z] . ) "!"+?"#;
    assert_language(
        gbnf(plain),
        &["aaAé\"", "]/-a#\n!!#x"],
        &["aAé\"", "aa0x", "aa#x#x#x"],
    );
    let nested = r#"
        root ::= "(" ws (item ("," ws item){,2})? ")"
        item ::= [0-9]{2,} ws | root
        ws ::= | " ""#;
    assert_language(
        gbnf(nested),
        &["()", "( 12 ,(345), ())"],
        &["(1)", "(()", "(11,22,33,44)"],
    );
}

#[test]
fn each_kind_of_constraint_can_be_a_rule_of_a_larger_grammar() {
    let rules = [
        ("a", Constraint::JsonSchema(json!({"type": "array"}))),
        ("b", Constraint::Regex("b+".into())),
        ("c", Constraint::Lark("start: a\na: \"}\" # {".into())),
        ("d", Constraint::Gbnf("root ::= \"d\" root?".into())),
    ];
    let rules = String::from_iter(rules.map(|(name, it)| it.as_lark_rule(name).unwrap()));
    let lark = Constraint::Lark(format!("start: text a b c d\ntext[lazy]: /.*:/\n{rules}"));
    assert_language(lark, &["x:[1]bb}dd"], &["x:[1]bb}", ":[  ]b}d"]);

    let escape = Constraint::Lark("start: \"a\" }\nb: %lark { start: \"b\"".into());
    assert!(escape.as_lark_rule("a").is_err());
}

#[test]
fn special_and_padding_tokens_match_no_text_but_can_be_named() {
    let tokenizer = tokenizer("qwen2");
    let compile = |lark: &str| tokenizer.grammar(&Constraint::Lark(lark.into())).unwrap();
    for any_text in ["start: /(?s:.+)/", "start: ANY\nANY: ~\"\""] {
        let mask = compile(any_text).start().mask().unwrap();
        assert_eq!(mask.len(), 328usize.div_ceil(32));
        let tokens = allowed(&mask);
        assert!(tokens.len() > 200 && tokens.iter().all(|it| (3..320).contains(it)));
    }
    assert!(!fits(&compile(r#"start: "<|im_start|>""#), &[1]));
    assert!(fits(&compile("start: <|im_start|> <[0]>"), &[1, 0]));
    let gbnf = Constraint::Gbnf("root ::= <|im_start|> !<[1]>".into());
    let gbnf = tokenizer.grammar(&gbnf).unwrap();
    assert!(fits(&gbnf, &[1, 0]) && !fits(&gbnf, &[1, 1]));
}

#[test]
fn an_added_token_that_is_not_special_is_the_same_as_its_spelling() {
    let checkpoint = tempfile::tempdir().unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/qwen2");
    for entry in std::fs::read_dir(fixture).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), checkpoint.path().join(entry.file_name())).unwrap();
    }
    let write = |name, json: Value| std::fs::write(checkpoint.path().join(name), json.to_string());
    let added = json!({"320": {"content": "<think>"}, "321": {"content": "<done>"}});
    write(
        "tokenizer_config.json",
        json!({"added_tokens_decoder": added}),
    )
    .unwrap();
    write(
        "generation_config.json",
        json!({"eos_token_id": [END, 321]}),
    )
    .unwrap();
    let tokenizer = Checkpoint::open(checkpoint.path())
        .unwrap()
        .tokenizer()
        .unwrap();
    let grammar = Constraint::Regex("<think>(<done>)?".into());
    let grammar = tokenizer.grammar(&grammar).unwrap();
    let spelled = ["<thi", "nk>"].map(|it| tokenizer.encode(it).unwrap());

    assert_eq!(tokenizer.encode("<think><done>").unwrap(), [320, 321]);
    assert!(fits(&grammar, &[320]) && fits(&grammar, &spelled.concat()));

    // An end token is never text, even if it is not special.
    let grammar = tokenizer
        .grammar(&Constraint::Regex("<think>".into()))
        .unwrap();
    let mut matcher = grammar.start();
    matcher.push(320).unwrap();
    assert_eq!(allowed(&matcher.mask().unwrap()), [END, 321]);
    let grammar = tokenizer
        .grammar(&Constraint::Regex("<done>".into()))
        .unwrap();
    assert!(!has(&grammar.start().mask().unwrap(), 321));
}

#[test]
fn the_space_that_sentencepiece_drops_is_no_part_of_the_text() {
    let tokenizer = tokenizer("mistral");
    let prompt = tokenizer.encode("a").unwrap();
    let texts = (3..352).map(|token| (token, tokenizer.token_bytes(token).unwrap()));
    let texts = Vec::from_iter(
        texts.filter(|(_, bytes)| b" the".starts_with(bytes) || b"the".starts_with(bytes)),
    );
    assert!(texts.iter().any(|(_, bytes)| bytes.starts_with(b" t")));
    let tokens = Vec::from_iter(texts.iter().map(|(token, _)| *token));
    let pairs = tokens
        .iter()
        .flat_map(|&a| tokens.iter().map(move |&b| [a, b]));

    for (wanted, prompt) in [("t", &[][..]), (" t", &[]), ("t", &prompt), (" t", &prompt)] {
        let regex = Constraint::Regex(format!("{wanted}[a-z]*"));
        let grammar = tokenizer.grammar_after(&regex, prompt).unwrap();
        for pair in pairs.clone() {
            let mut stream = tokenizer.stream_after(prompt).unwrap();
            let text = String::from_iter(pair.map(|it| stream.push(it).unwrap()));
            let is_match = text
                .strip_prefix(wanted)
                .is_some_and(|it| !it.contains(' '));
            assert_eq!(fits(&grammar, &pair), is_match, "{wanted:?} and {text:?}");
        }
    }
}

#[test]
fn a_token_outside_the_mask_is_an_error() {
    let grammar = tokenizer("llama")
        .grammar(&Constraint::Regex("a".into()))
        .unwrap();
    for token in [0, END, 319, 320, u32::MAX] {
        assert!(grammar.start().push(token).is_err(), "{token}");
    }
}

/// Prints the figures of `docs/constraints.md`.
#[test]
#[ignore = "needs HIPGRAPH_TOKENIZER, the folder of a real model"]
fn masks_of_a_real_vocabulary_are_timed() {
    let checkpoint = Checkpoint::open(std::env::var("HIPGRAPH_TOKENIZER").unwrap()).unwrap();
    let tokenizer = checkpoint.tokenizer().unwrap();
    let start = Instant::now();
    tokenizer.trie().unwrap();
    println!("trie: {:?}", start.elapsed());

    let person = json!({
        "name": "Ada Lovelace", "age": 36, "born": "1815-12-10", "role": "author",
        "tags": ["mathematics", "computing"],
        "summary": "She wrote the first published program, for a machine that was never built.",
    });
    let reply = format!("{:#}", json!({"people": vec![person; 4]}));
    let mut tokens = tokenizer.encode(&reply).unwrap();
    tokens.retain(|&it| tokenizer.special_name(it).is_none());
    let person = json!({
        "properties": {
            "name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "minimum": 0},
            "born": {"type": "string", "format": "date"}, "role": {"enum": ["author", "editor"]},
            "tags": {"type": "array", "items": {"type": "string"}}, "summary": {"type": "string"},
        },
        "type": "object", "required": ["name", "age", "summary"], "additionalProperties": false,
    });
    let people =
        json!({"type": "object", "properties": {"people": {"type": "array", "items": person}}});
    for (name, schema) in [
        ("any object", json!({"type": "object"})),
        ("schema", people),
    ] {
        let start = Instant::now();
        let grammar = tokenizer.grammar(&Constraint::JsonSchema(schema)).unwrap();
        let compiled = start.elapsed();
        let mut matcher = grammar.start();
        let forked = start.elapsed() - compiled;
        let mut times = Vec::from_iter(tokens.iter().map(|&token| {
            let start = Instant::now();
            assert!(has(&matcher.mask().unwrap(), token));
            matcher.push(token).unwrap();
            start.elapsed().as_micros() as usize
        }));
        times.sort_unstable();
        let count = times.len();
        let mean = times.iter().sum::<usize>() / count;
        let [median, p99, worst] = [count / 2, count * 99 / 100, count - 1].map(|at| times[at]);
        println!(
            "{name}: compile {compiled:?}, start {forked:?}; {count} masks, in µs: mean {mean}, \
             median {median}, p99 {p99}, worst {worst}"
        );
    }
}
