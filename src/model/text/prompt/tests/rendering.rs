//! What reaches the model of a chat.

use super::*;
use crate::model::{Constraint, Error, ToolChoice};

/// [`asking`], and then a reply with `calls` and a result for each.
fn after_calls(calls: &[ToolCall], reasoning: &str) -> Chat {
    let mut chat = asking();
    chat.messages.push(
        Message::assistant("")
            .with_calls(calls.into())
            .with_reasoning(reasoning),
    );
    let results = calls
        .iter()
        .rev()
        .map(|it| Message::tool(&it.id, format!("result of {}", it.name)));
    chat.messages.extend(results);
    chat
}

/// The tokens that the template writes for the reply of `chat`, which goes on from [`asking`].
pub(super) fn written_reply(model: &Model, calls: &[ToolCall], reasoning: &str) -> Vec<u32> {
    let before = model.prompt(&asking()).tokens;
    let all = model.prompt(&after_calls(calls, reasoning)).tokens;
    let reply = all
        .strip_prefix(&before[..])
        .unwrap_or_else(|| panic!("{}: {}", model.name, model.spell(&all)));
    reply
        .split(|it| model.config.end_tokens.contains(it))
        .next()
        .unwrap()
        .into()
}

pub(super) fn assert_round_trip(model: &Model) {
    let arguments = json!({
        "city": "Å \"b\" \\ <c>\n[d]", "days": -3, "exact": true, "hours": [1, 2],
        "note": {"a": [{"b": null}], "c": 1.5}, "zip": "0150",
    });
    let reply = written_reply(model, &[call("call_1", "weather", &arguments)], "Hm.");
    let prompt = model.prompt(&asking());
    let mut parts = parse(&prompt, &reply);
    assert_eq!(
        calls(&parts),
        [("weather".into(), arguments)],
        "{}",
        model.name
    );
    parts.truncate(parts.len() - 2);
    let has_reasoning = model.spell(&reply).contains("Hm.");
    assert_eq!(
        parts,
        Vec::from_iter(has_reasoning.then(|| Part::Reasoning("Hm.".into()))),
        "{}",
        model.name
    );
}

#[test]
fn a_call_in_the_history_parses_back() {
    for model in every_model() {
        assert_round_trip(&model);
        let shown = model.render(&after_calls(&[call("1", "time", &json!({}))], "Hm."));
        assert_eq!(
            shown.contains("Hm."),
            !usual_reply(&model.name).0.is_empty(),
            "{}",
            model.name
        );
    }
}

/// An agent's conversation, with all that templates refuse or drop.
pub(super) fn assert_nothing_is_dropped(model: &Model) {
    let mut chat = after_calls(&[call("1", "time", &json!({}))], "");
    chat.messages.insert(0, Message::system("w0"));
    assert!(model.render(&chat).contains("w0"), "{}", model.name);

    let two = [
        call("call_a", "weather", &json!({"city": "w2"})),
        call("call_b", "time", &json!({"zone": "w3"})),
    ];
    let mut chat = asking();
    chat.messages = vec![
        Message::system("w0"),
        Message::system("w1"),
        Message::user("Weather?"),
        Message::assistant("Well.")
            .with_reasoning("Hm.")
            .with_calls(two.into()),
        Message::tool("call_b", "w5"),
        Message::tool("call_a", "w4"),
        Message::system("w6"),
        Message::user("w7"),
        Message::assistant("w8"),
        Message::system("w9"),
        Message::user("And then?"),
    ];
    for tools in [chat.tools.clone(), Vec::new()] {
        // A template that is only for tools fails without them.
        if tools.is_empty() && model.tokenizer.encode_chat(&chat.messages[2..3]).is_err() {
            continue;
        }
        chat.tools = tools;
        let prompt = model.render(&chat);
        let places = Vec::from_iter((0..10).map(|it| prompt.find(&format!("w{it}"))));
        assert!(
            places.iter().all(Option::is_some) && places[4] < places[5] && places[6..].is_sorted(),
            "{}: {prompt}",
            model.name
        );
    }
}

#[test]
fn every_call_result_and_system_message_reaches_the_model() {
    for template in TEMPLATES {
        assert_nothing_is_dropped(&Model::of(template, Markers::Special, &[]));
    }
}

#[test]
fn a_short_id_pairs_a_call_with_its_result() {
    let model = Model::of("mistral_list", Markers::Special, &[]);
    let prompt = model.render(&after_calls(
        &[call("call_0123456789", "time", &json!({}))],
        "",
    ));
    let id = &prompt.split_once("[TOOL_RESULTS]").unwrap().1[..9];
    assert!(prompt.contains(&format!(r#""id": "{id}""#)), "{prompt}");
}

pub(super) fn assert_no_forging(model: &Model) {
    let markers_of = |text: &str| {
        let arguments = json!({"city": text, text: [text]})
            .to_string()
            .replace('<', "\\u003c");
        let call = ToolCall {
            id: text.into(),
            name: text.into(),
            arguments,
        };
        let mut chat = asking();
        chat.tools[0] = tool(
            "weather",
            json!({"type": "object", "properties": {text: {"type": "string", "enum": [text]}}}),
        );
        chat.tools[0].description = Some(text.into());
        chat.messages = vec![
            Message::user(text),
            Message::assistant("")
                .with_calls(vec![call])
                .with_reasoning(text),
            Message::tool(text, text),
            Message::assistant(text),
        ];
        chat.continues_last = true;
        let mut tokens = model.prompt(&chat).tokens;
        // A message may repeat these two.
        let thinking = model.tokens("<think></think>");
        tokens.retain(|it| {
            *it >= 256 && (model.markers == Markers::Special || !thinking.contains(it))
        });
        tokens
    };
    let plain = markers_of("zebra");
    let own = String::from_iter(plain.iter().map(|it| format!("z{}", model.spell(&[*it]))));
    assert_eq!(
        model.spell(&markers_of(&own)),
        model.spell(&plain),
        "{}",
        model.name
    );
}

#[test]
fn no_tool_call_result_or_reasoning_can_forge_a_marker() {
    every_model()
        .filter(|it| it.markers != Markers::Text)
        .for_each(|it| assert_no_forging(&it));
}

#[test]
fn calls_that_are_written_into_the_text_keep_their_reasoning_until_the_next_question() {
    let model = Model::of("hermes_untold", Markers::Special, &[]);
    let mut chat = after_calls(&[call("call_1", "weather", &json!({}))], "Hm.");
    let prompt = model.spell(&model.prompt(&chat).tokens);
    assert!(
        prompt.contains("<think>\nHm.\n</think>\n<tool_call>"),
        "{prompt}"
    );

    (chat.messages).extend([Message::assistant("Rain."), Message::user("And then?")]);
    let prompt = model.spell(&model.prompt(&chat).tokens);
    assert!(
        !prompt.contains("Hm.") && prompt.contains("result of weather"),
        "{prompt}"
    );
}

#[test]
fn a_template_with_no_place_for_tools_says_so() {
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    let tools = "{{ tools | tojson }}";
    let history = after_calls(&[call("1", "time", &json!({}))], "");
    let mut only_history = history.clone();
    only_history.tools.clear();
    for (source, chat, expected) in [
        (each("{{ m.content }}"), asking(), "no place for tools"),
        (
            each("{{ m.content }}"),
            only_history,
            "no place for tool calls",
        ),
        (
            each("{{ m.content }}") + tools,
            asking(),
            "no place for tool calls",
        ),
        (
            each("{{ m.tool_calls }}") + tools,
            history,
            "no place for tool calls",
        ),
        (each("{{ m | tojson }}") + tools, asking(), "cannot read"),
    ] {
        let model = Model::new("odd", &source, Markers::Text, &[]);
        let error = model.tokenizer.prompt(&chat).unwrap_err();
        assert!(
            matches!(error, Error::NoTools { lack } if lack.contains(expected)),
            "{source}: {error}"
        );
    }
}

#[test]
fn a_broken_template_gives_its_own_error_for_a_chat_with_tools() {
    let model = Model::new("broken", "{% if %}", Markers::Text, &[]);
    let error = model.tokenizer.prompt(&asking()).unwrap_err();
    assert!(matches!(error, Error::ChatTemplate { .. }), "{error}");
}

#[test]
fn bad_tools_and_messages_are_refused_by_their_place() {
    let model = Model::of("xml", Markers::Added, &[]);
    let refusal = |change: &dyn Fn(&mut Chat)| {
        let mut chat = asking();
        change(&mut chat);
        model.tokenizer.prompt(&chat).unwrap_err().to_string()
    };
    let strict = |schema: Value| {
        let mut tool = tool("odd", schema);
        tool.strict = true;
        move |chat: &mut Chat| chat.tools.push(tool.clone())
    };
    let broken = ToolCall {
        arguments: "[1]".into(),
        ..call("1", "time", &json!({}))
    };
    let many = Vec::from_iter((0..513).map(|it| Tool::new(format!("f{it}"))));
    for (found, expected) in [
        (
            refusal(&|it| it.tools.push(Tool::new("time"))),
            "tool 2 cannot be used: an earlier",
        ),
        (
            refusal(&|it| it.tools[1].name = "a b".into()),
            "tool 1 cannot be used: its name",
        ),
        (
            refusal(&|it| it.tools[1].parameters = Some(json!([]))),
            "Schema of an object",
        ),
        (
            refusal(&|it| it.tools[0].description = Some("a".repeat(1 << 20))),
            "1048576 bytes",
        ),
        (
            refusal(&|it| it.tools = many.clone()),
            "tool 512 cannot be used",
        ),
        (
            refusal(&strict(json!({"properties": {"a": {"uniqueItems": true}}}))),
            "tool 2 cannot be used: `uniqueItems`",
        ),
        (
            refusal(&strict(json!({"minProperties": 1}))),
            "tool 2 cannot be used: this model's",
        ),
        (
            refusal(&|it| it.tool_choice = ToolChoice::Named("f".into())),
            "names `f`",
        ),
        (
            refusal(&|it| (it.tools, it.tool_choice) = (vec![], ToolChoice::Required)),
            "no tools",
        ),
        (
            refusal(&|it| {
                it.messages
                    .push(Message::assistant("").with_calls(vec![broken.clone()]))
            }),
            "message 1 cannot",
        ),
        (
            refusal(&|it| drop(it.variables.insert("tools".into(), json!([])))),
            "would hide",
        ),
    ] {
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn no_effort_ends_the_reasoning_before_it_starts() {
    let mut chat = Chat::new([Message::user("Why?")]);
    chat.effort = Some(Effort::None);
    for (template, ending) in [
        ("hermes", "assistant\n<think>\n\n</think>\n\n"),
        ("xml", "assistant\n<think>\n\n</think>\n\n"),
        ("gemma", "assistant\n<|channel>thought\n<channel|>"),
        ("harmony", "<|start|>assistant<|channel|>final<|message|>"),
        ("mistral", "[/INST]"),
    ] {
        let model = Model::of(template, Markers::Special, &[]);
        assert!(
            model.render(&chat).ends_with(ending),
            "{}",
            model.render(&chat)
        );
        assert_eq!(model.parse(&chat, "So."), [Part::Text("So.".into())]);
    }
    chat.tools = asking().tools;
    let prompt = Model::of("harmony", Markers::Special, &[]).render(&chat);
    assert!(prompt.ends_with("<|channel|>analysis<|message|><|end|><|start|>assistant"));
}

#[test]
fn the_effort_sets_variables_that_the_caller_has_not() {
    let source = "{{ enable_thinking }},{{ thinking }},{{ reasoning_effort }}";
    let model = Model::new("variables", source, Markers::Text, &[]);
    for (effort, own, expected) in [
        (None, json!({}), ",,"),
        (Some(Effort::None), json!({}), "False,False,"),
        (Some(Effort::Minimal), json!({}), "True,True,low"),
        (
            Some(Effort::None),
            json!({"enable_thinking": true}),
            "True,,",
        ),
        (
            Some(Effort::High),
            json!({"reasoning_effort": "max"}),
            "True,True,max",
        ),
    ] {
        let mut chat = Chat::new([Message::user("Why?")]);
        (chat.effort, chat.variables) = (effort, serde_json::from_value(own).unwrap());
        assert_eq!(model.render(&chat), expected);
    }
}

#[test]
fn a_last_message_is_continued_in_its_text_or_its_reasoning() {
    let text = || Message::assistant("It");
    let thought = || Message::assistant("").with_reasoning("Hm");
    for (template, last, ending, is_reasoning) in [
        ("llama", text(), "assistant<|end_header_id|>\n\nIt", false),
        ("hermes", text(), "assistant\nIt", false),
        ("hermes", thought(), "assistant\n<think>\nHm", true),
        (
            "hermes",
            Message::assistant("<think>Hm"),
            "assistant\n<think>Hm",
            true,
        ),
        (
            "xml",
            text().with_reasoning("Hm"),
            "assistant\n<think>\nHm\n</think>\n\nIt",
            false,
        ),
        (
            "harmony",
            text(),
            "assistant<|channel|>final<|message|>It",
            false,
        ),
        (
            "harmony",
            thought(),
            "assistant<|channel|>analysis<|message|>Hm",
            true,
        ),
    ] {
        let model = Model::of(template, Markers::Added, &[]);
        let mut chat = Chat::new([Message::user("Why?"), last]);
        chat.continues_last = true;
        assert!(
            model.render(&chat).ends_with(ending),
            "{}",
            model.render(&chat)
        );
        let kind = if is_reasoning {
            Part::Reasoning
        } else {
            Part::Text
        };
        assert_eq!(model.parse(&chat, " is"), [kind(" is".into())]);
    }

    let model = Model::of("hermes", Markers::Added, &[]);
    let mut chat = Chat::new([Message::user("Why?"), text(), text()]);
    chat.continues_last = true;
    assert!(matches!(
        model.tokenizer.prompt(&chat),
        Err(Error::InvalidMessage { index: 2, .. })
    ));
    chat.messages.pop();
    chat.output = Some(Constraint::Regex("a".into()));
    assert!(matches!(
        model.tokenizer.prompt(&chat),
        Err(Error::InvalidMessage { index: 1, .. })
    ));
}
