//! What the grammar of a reply allows.

use proptest::prelude::{Rng, RngExt as _};
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;
use crate::model::{Constraint, Grammar, ToolChoice};

fn has(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

impl Model {
    /// Whether the grammar of `chat` allows all of `reply`, and then the end.
    #[track_caller]
    pub(super) fn allows(&self, chat: &Chat, reply: &str) -> bool {
        let mut matcher = self.prompt(chat).grammar.unwrap().start();
        let mut tokens = self
            .tokens(reply)
            .into_iter()
            .chain([self.config.end_tokens[0]]);
        tokens.all(|it| has(&matcher.mask().unwrap(), it) && matcher.push(it).is_ok())
    }

    /// A random reply, or `None` if it grows too long. It favours the tokens that end things.
    fn walk(&self, grammar: &Grammar, random: &mut impl Rng) -> Option<Vec<u32>> {
        let mut matcher = grammar.start();
        let mut tokens = Vec::new();
        while tokens.len() < 1000 {
            let mask = matcher.mask().unwrap();
            let mut allowed =
                Vec::from_iter((0..self.config.vocab_size as u32).filter(|it| has(&mask, *it)));
            let is_favoured = |it: &u32| *it >= 256 || b"\"]},\n".contains(&(*it as u8));
            if random.random_bool(0.6) && allowed.iter().any(is_favoured) {
                allowed.retain(is_favoured);
            }
            let token = allowed[random.random_range(0..allowed.len())];
            if self.config.end_tokens.contains(&token) {
                return Some(tokens);
            }
            matcher.push(token).unwrap();
            tokens.push(token);
        }
        None
    }
}

/// Tokens with which a walk soon spells the markers that are text.
pub(super) fn closing_words(markers: Markers) -> Vec<Vec<u8>> {
    let spelt = MARKERS.split(' ').filter(|_| markers == Markers::Text);
    spelt
        .chain(["\n</parameter>", "</parameter>", "null", "None"])
        .map(Vec::from)
        .collect()
}

fn schemas() -> Vec<Value> {
    let [text, nothing] = ["string", "null"].map(|it| json!({"type": it}));
    let small = json!({"type": "integer", "minimum": 5, "maximum": 40});
    let all_required = |properties: Value| {
        let names = Vec::from_iter(properties.as_object().unwrap().keys().cloned());
        json!({"type": "object", "properties": properties, "required": names})
    };
    vec![
        json!({"type": "object", "properties": {"b": text, "a": small, "C d": {"type": "boolean"}}, "required": ["a"]}),
        all_required(json!({
            "unit": {"enum": ["12", "null", "a\nb", "\"c\""]},
            "code": {"type": "string", "minLength": 3, "maxLength": 20},
            "maybe": {"anyOf": [{"type": "string", "minLength": 5}, nothing]},
            "a:b": {"type": ["string", "null"], "enum": ["x", null]},
        })),
        all_required(json!({
            "day": {"type": "string", "format": "date"},
            "digits": {"type": "string", "pattern": "^[0-9]{2}$"},
            "either": {"anyOf": [text, small]},
            "list": {"type": "array", "items": text, "minItems": 2, "maxItems": 3},
            "one": {"type": "array", "items": small, "maxItems": 1},
        })),
        json!({"type": "object", "required": ["tree", "same"], "$defs": {"node": {
            "type": "object", "additionalProperties": false, "properties": {"size": small, "next": {"$ref": "#/$defs/node"}},
        }}, "properties": {"tree": {"$ref": "#/$defs/node"}, "size": small, "same": {"$ref": "#/properties/size"}}}),
    ]
}

fn assert_fits(schema: &Value, value: &Value, context: &str) {
    let (mut compiler, mut compiled) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.enable_format_assertions();
    compiler.add_resource("urn:schema", schema.clone()).unwrap();
    let index = compiler.compile("urn:schema", &mut compiled).unwrap();
    assert!(
        compiled.validate(value, index).is_ok(),
        "{value} does not fit {schema}: {context}"
    );
}

/// Walks the grammars of a required call, of strict tools, and of those beside an output.
pub(super) fn assert_walks_fit(model: &Model, walks: usize) {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut chat = asking();
    let tools = schemas().into_iter().enumerate();
    chat.tools = tools
        .map(|(index, it)| tool(&"f".repeat(index + 1), it))
        .collect();
    chat.tools.iter_mut().for_each(|it| it.strict = true);
    let output = json!({"type": "object", "properties": {"name": {"const": 1}}, "required": ["name"], "additionalProperties": false});
    let named = chat
        .tools
        .iter()
        .map(|it| (ToolChoice::Named(it.name.clone()), None));
    let others = [
        (ToolChoice::Required, None),
        (ToolChoice::Auto, None),
        (ToolChoice::Auto, Some(&output)),
    ];
    for (choice, output) in Vec::from_iter(named.chain(others)) {
        (chat.tool_choice, chat.output) = (choice, output.cloned().map(Constraint::JsonSchema));
        let prompt = model.prompt(&chat);
        let grammar = prompt.grammar.as_ref().unwrap();
        let replies = Vec::from_iter((0..walks).filter_map(|_| model.walk(grammar, &mut random)));
        assert!(replies.len() * 2 > walks, "{}: few walks end", model.name);
        for reply in replies {
            let parts = parse(&prompt, &reply);
            let context = format!("{}: {:?} gave {parts:?}", model.name, model.spell(&reply));
            let calls = calls(&parts);
            for (name, arguments) in &calls {
                assert_fits(
                    chat.tools[name.len() - 1].parameters.as_ref().unwrap(),
                    arguments,
                    &context,
                );
            }
            assert!(
                !parts.iter().any(|it| matches!(it, Part::Malformed(_))),
                "{context}"
            );
            let text = parts.iter().find_map(|it| {
                if let Part::Text(text) = it {
                    Some(text)
                } else {
                    None
                }
            });
            match (&chat.tool_choice, output, text) {
                (ToolChoice::Named(name), ..) => assert!(
                    text.is_none() && calls.len() == 1 && calls[0].0 == *name,
                    "{context}"
                ),
                (ToolChoice::Auto, None, _) => {}
                (_, Some(output), Some(text)) => assert_fits(
                    output,
                    &serde_json::from_str(text).expect(&context),
                    &context,
                ),
                _ => assert!(text.is_none() && !calls.is_empty(), "{context}"),
            }
        }
    }
}

#[test]
fn random_walks_give_calls_that_parse_and_fit() {
    for template in TEMPLATES {
        for markers in [Markers::Special, Markers::Added, Markers::Text] {
            assert_walks_fit(&Model::of(template, markers, &closing_words(markers)), 8);
        }
    }
}

#[test]
fn each_choice_allows_what_a_model_usually_writes_and_no_more() {
    for model in every_model() {
        let (reasoning, call) = usual_reply(&model.name);
        let answer = |text| [reasoning, before_answer(&model.name), text].concat();
        let replies = [
            [reasoning, call].concat(),
            [
                reasoning,
                &call.replace("2}", "true}").replace("2\n", "true\n"),
            ]
            .concat(),
            answer("It rains."),
            answer(r#"{"name": "Oslo"}"#),
        ];
        let output = || {
            Some(Constraint::JsonSchema(
                json!({"type": "object", "required": ["name"], "maxProperties": 1}),
            ))
        };
        // In Llama's format, free text cannot start as a call does.
        let is_json_text = !model.name.starts_with("llama");
        for (choice, strict, output, expected) in [
            (
                ToolChoice::Required,
                false,
                None,
                [true, false, false, false],
            ),
            (
                ToolChoice::Named("weather".into()),
                false,
                output(),
                [true, false, false, false],
            ),
            (ToolChoice::Named("time".into()), false, None, [false; 4]),
            (
                ToolChoice::Auto,
                true,
                None,
                [true, false, true, is_json_text],
            ),
            (ToolChoice::Auto, false, output(), [true, true, false, true]),
            (
                ToolChoice::None,
                true,
                output(),
                [false, false, false, true],
            ),
        ] {
            let mut chat = asking();
            (chat.tool_choice, chat.tools[0].strict, chat.output) = (choice, strict, output);
            let found = replies.each_ref().map(|it| model.allows(&chat, it));
            assert_eq!(
                found, expected,
                "{}: {:?}, {:?}",
                model.name, chat.tool_choice, chat.output
            );
        }
    }
}

#[test]
fn a_second_call_needs_parallel_calls() {
    let two = [
        call("1", "weather", &oslo().1),
        call("2", "time", &json!({})),
    ];
    for model in
        every_model().filter(|it| !it.name.starts_with("llama") && !it.name.starts_with("harmony"))
    {
        let written = |calls| model.spell(&rendering::written_reply(&model, calls, ""));
        let (one, two) = (written(&two[..1]), written(&two));
        let mut chat = asking();
        assert_eq!(calls(&model.parse(&chat, &two)).len(), 2, "{}", model.name);
        chat.tool_choice = ToolChoice::Required;
        assert!(model.allows(&chat, &two), "{}: {two}", model.name);
        chat.parallel_tool_calls = false;
        for choice in [ToolChoice::Required, ToolChoice::Auto] {
            chat.tool_choice = choice;
            assert!(
                model.allows(&chat, &one) && !model.allows(&chat, &two),
                "{}",
                model.name
            );
        }
    }
}

#[test]
fn tools_that_are_not_strict_are_free_whatever_their_schemas() {
    let mut chat = asking();
    chat.tools[1].parameters = Some(json!({"properties": {"a": {"if": {}, "$ref": "#/nowhere"}}}));
    for template in TEMPLATES {
        let model = Model::of(template, Markers::Special, &[]);
        chat.parallel_tool_calls = true;
        assert!(model.prompt(&chat).grammar.is_none());
        chat.parallel_tool_calls = false;
        let has_one_at_most = ["llama", "harmony"].contains(&template);
        assert_eq!(model.prompt(&chat).grammar.is_none(), has_one_at_most);
    }
}

#[test]
fn references_cannot_multiply_a_grammar_past_its_limit() {
    let words = Vec::from_iter((0..20_000).map(|it| format!("word{it}")));
    let properties = (0..10_000).map(|it| (format!("p{it}"), json!({"$ref": "#/$defs/word"})));
    let mut chat = asking();
    let schema =
        json!({"properties": Value::from_iter(properties), "$defs": {"word": {"enum": words}}});
    (chat.tools, chat.tool_choice) = (vec![tool("f", schema)], ToolChoice::Required);
    let model = Model::of("xml", Markers::Added, &[]);
    let error = model.tokenizer.prompt(&chat).unwrap_err().to_string();
    assert!(error.contains("grammar past the limit"), "{error}");
}

#[test]
fn hundreds_of_tools_have_a_grammar() {
    let mut chat = asking();
    let first = chat.tools[0].clone();
    chat.tools.extend((2..512).map(|it| Tool {
        name: format!("f{it}"),
        ..first.clone()
    }));
    chat.tool_choice = ToolChoice::Required;
    // Gemma's grammar spells out each object, and meets the limit on any grammar sooner.
    for (template, count) in [("hermes", 512), ("xml", 512), ("gemma", 256)] {
        chat.tools.truncate(count);
        let (reasoning, call) = usual_reply(template);
        assert!(
            Model::of(template, Markers::Added, &[]).allows(&chat, &[reasoning, call].concat())
        );
    }
}
