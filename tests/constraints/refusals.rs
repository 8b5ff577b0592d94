//! Constraints that are malformed, cannot be enforced, or are near or past a limit.

use hipgraph::model::{Checkpoint, Constraint, Error, Result};
use serde_json::{Map, Value, json};

use crate::scratch::{self, Scratch};

fn compile(constraint: Constraint) -> Result<()> {
    let tokenizer = Checkpoint::open(scratch::path("llama"))?.tokenizer()?;
    tokenizer.grammar(&constraint).map(drop)
}

#[track_caller]
fn assert_refused(constraint: Constraint, part: &str) {
    let outcome = compile(constraint);
    let Err(Error::InvalidConstraint { cause, .. }) = outcome else {
        panic!("expected {part:?}, got {outcome:?}");
    };
    assert!(cause.contains(part), "{part:?} is not in {cause:?}");
    assert!(
        !cause.contains(char::is_control) && !cause.contains("panic"),
        "{cause:?}"
    );
}

/// An object with `count` members, which `member` makes from their numbers.
fn members(count: usize, member: impl Fn(usize) -> Value) -> Value {
    Map::from_iter((0..count).map(|it| (format!("n{it}"), member(it)))).into()
}

/// Definitions that each lead to the next, as `link` says, and end in `null`.
fn chain(length: usize, link: impl Fn(String) -> Value) -> Constraint {
    let mut definitions = members(length, |it| link(format!("#/$defs/n{}", it + 1)));
    definitions[format!("n{length}")] = json!({"type": "null"});
    Constraint::JsonSchema(json!({"$ref": "#/$defs/n0", "$defs": definitions}))
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_named_with_its_place() {
    for (keyword, value) in [
        ("uniqueItems", json!(true)),
        ("not", json!({"type": "null"})),
        ("if", json!({})),
        ("contains", json!({})),
        ("dependentRequired", json!({"a": ["b"]})),
        ("unevaluatedProperties", json!(false)),
        ("propertyNames", json!({"maxLength": 1})),
        ("maxlength", json!(1)),
        ("oneOf", json!([{"type": "integer"}, {"type": "number"}])),
        ("oneOf", json!([{"const": 1}, {"const": 1.0}])),
        ("minProperties", json!(2)),
        ("multipleOf", json!(0)),
        ("const", json!(9007199254740993u64)),
        ("enum", json!(["a", "\u{1}"])),
        ("minimum", json!(1e30)),
        ("$ref", json!("other.json")),
        ("$ref", json!("#/missing")),
    ] {
        let schema = json!({"properties": {"a": {"items": {keyword: value}}}});
        let place = format!("`{keyword}` at #/properties/a/items ");
        assert_refused(Constraint::Lark(format!("start: %json {schema}")), &place);
        assert_refused(Constraint::JsonSchema(schema), &place);
    }
}

#[test]
fn a_malformed_or_empty_constraint_is_refused_in_one_line() {
    for (schema, part) in [
        (
            json!({"format": "colour\u{1b}"}),
            r"`format` `colour\u{1b}`",
        ),
        (json!({"type": "text"}), "text"),
        (json!({"pattern": "(?=a)"}), "look-around"),
        (json!({"maxLength": -1}), "maxLength"),
        (json!({"type": "é".repeat(999)}), "éé"),
        (json!({"minimum": "é".repeat(99)}), "minimum"),
        (
            json!({"type": "integer", "minimum": 2, "maximum": 1}),
            "Unsatisfiable",
        ),
        (json!({"items": {"$id": "a"}, "$ref": "#/items"}), "`$id`"),
        (json!({"$ref": "#"}), "no token"),
        (json!(false), "Unsatisfiable"),
        (json!([]), "must be an object"),
    ] {
        assert_refused(Constraint::JsonSchema(schema), part);
    }
    for (regex, part) in [
        ("(a", "unclosed group"),
        ("a\\", "backslash"),
        (r"(a)\1", "backreferences"),
    ] {
        assert_refused(Constraint::Regex(regex.into()), part);
    }
    for (lark, part) in [
        ("", "no start rule"),
        ("start: other", "other"),
        ("start: <|nothing|>", "no token `<|nothing|>`"),
        ("start: <[320]>", "320"),
        ("start: %json {", "`%json`"),
        ("start[stop=\"x\"]: /.*/", "`stop=`"),
        ("start[temperature=2]: /.*/", "`temperature=`"),
    ] {
        assert_refused(Constraint::Lark(lark.into()), part);
    }
    for (gbnf, part) in [
        ("", "no rule `root`"),
        ("root ::= other", "no rule `other`"),
        ("root ::= \"a\"\nb ::= (\"b\"", "line 2"),
        ("root ::= [a", "the end of a string or class"),
        ("root ::= \"\\xé\"", "hexadecimal"),
        ("root = \"a\"", "::="),
    ] {
        assert_refused(Constraint::Gbnf(gbnf.into()), part);
    }
}

#[test]
fn a_model_that_cannot_end_its_reply_gets_no_grammar() {
    let scratch = Scratch::of("llama").set("eos_token_id", Value::Null);
    let scratch = scratch.write("generation_config.json", "{}");
    let tokenizer = scratch.write("tokenizer_config.json", "{}").tokenizer();

    let outcome = tokenizer.unwrap().grammar(&Constraint::Regex("a".into()));

    assert!(outcome.unwrap_err().to_string().contains("no end token"));
}

#[test]
fn a_constraint_past_a_limit_is_refused() {
    let long = "a".repeat((1 << 20) + 1);
    let deep = (0..101).fold(json!(true), |inner, _| json!({"items": inner}));
    let any = |count| members(count, |_| json!(true));
    let schema = Constraint::JsonSchema;
    let wide = json!({"properties": any(10_000)});
    let either = json!([{"required": ["a"]}, {"required": ["b"]}]);
    let doubling = (0..40).fold(
        json!({}),
        |it, _| json!({"properties": {"a": it}, "anyOf": either}),
    );
    let twice = |next| {
        let next = json!({"$ref": next, "type": "object"});
        json!({"properties": {"a": next, "b": next}})
    };
    for (constraint, part) in [
        (schema(json!({"const": long})), "1048576"),
        (Constraint::Regex(long.clone()), "1048576"),
        (Constraint::Lark(long.clone()), "1048576"),
        (Constraint::Gbnf(long), "1048576"),
        (schema(deep), "100 deep"),
        (schema(wide), "10000 subschemas"),
        (schema(doubling), "multiplied out"),
        (chain(40, twice), "multiplied out"),
        (schema(json!({"properties": any(1001)})), "1000 properties"),
        (
            schema(json!({"properties": any(101), "minProperties": 1})),
            "100 properties",
        ),
        (
            schema(json!({"patternProperties": any(33)})),
            "32 `patternProperties`",
        ),
        (schema(json!({"multipleOf": 1e-9})), "`multipleOf`"),
        (
            schema(json!({"multipleOf": 65537, "allOf": [{"multipleOf": 65539}]})),
            "`multipleOf`",
        ),
        (
            Constraint::Lark(format!("start: {}", "a ".repeat(50_000))),
            "50000 names",
        ),
        (
            Constraint::Regex("(".repeat(9999) + &")".repeat(9999)),
            "nested",
        ),
        (
            Constraint::Lark(format!("start: {}\"a\"", "~".repeat(20_000))),
            "20000 rules",
        ),
        (
            Constraint::Gbnf(format!("root ::= {}", "(".repeat(9999))),
            "64 groups",
        ),
        (
            Constraint::Gbnf(format!("root ::= \"a\"{}", "?".repeat(99_999))),
            "20000 rules",
        ),
    ] {
        assert_refused(constraint, part);
    }
}

#[test]
fn the_deepest_constraints_within_the_limits_do_not_overflow_the_stack() {
    let links = |name: &str| {
        let links = (0..16_000).map(|it| format!("{name}{it}: \"a\" {name}{}\n", it + 1));
        let links = String::from_iter(links);
        Constraint::Lark(format!("start: {name}0\n{links}{name}16000: \"a\""))
    };
    let required = Vec::from_iter((0..1_000).map(|it| format!("n{it}")));
    for constraint in [
        links("r"),
        links("T"),
        chain(
            4_990,
            |next| json!({"type": "array", "items": {"$ref": next}}),
        ),
        Constraint::JsonSchema(
            json!({"properties": members(1_000, |_| json!(true)), "required": required}),
        ),
    ] {
        compile(constraint).unwrap();
    }
}
