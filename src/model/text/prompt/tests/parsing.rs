//! What replies are taken apart into.

use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

use super::*;
use crate::model::{Constraint, ToolChoice};

fn text(text: &str) -> Part {
    Part::Text(text.into())
}

#[test]
fn reasoning_calls_and_answers_come_apart_in_every_format() {
    for model in every_model() {
        let (reasoning, call) = usual_reply(&model.name);
        let thought =
            Vec::from_iter((!reasoning.is_empty()).then(|| Part::Reasoning("Hm.".into())));

        let parts = model.parse(&asking(), &[reasoning, call].concat());
        assert_eq!(parts[..parts.len() - 2], thought, "{}", model.name);
        assert_eq!(calls(&parts), [oslo()], "{}", model.name);

        let answer = [reasoning, before_answer(&model.name), "It <pad>rains. \n"].concat();
        let expected = [thought, vec![text("It rains. \n")]].concat();
        assert_eq!(model.parse(&asking(), &answer), expected, "{}", model.name);
    }
}

#[test]
fn arguments_stream_as_they_come() {
    for model in every_model() {
        let (reasoning, call) = usual_reply(&model.name);
        let start = [reasoning, call.split_once("lo").unwrap().0].concat();
        let mut parser = model.prompt(&asking()).parser();
        let mut parts = Vec::new();
        for token in model.tokens(&start) {
            parser
                .push(token)
                .unwrap()
                .into_iter()
                .for_each(|it| it.add_to(&mut parts));
        }
        assert!(
            matches!(parts.last(), Some(Part::Arguments(it)) if it.ends_with("\"Os")),
            "{}: {parts:?}",
            model.name
        );
    }
}

#[test]
fn a_call_that_is_cut_off_anywhere_comes_back_whole() {
    for model in every_model() {
        let (reasoning, call) = usual_reply(&model.name);
        let (prompt, call) = (model.prompt(&asking()), model.tokens(call));
        for end in 1..call.len() {
            let written = model.spell(&call[..end]);
            let parts = parse(&prompt, &[&model.tokens(reasoning), &call[..end]].concat());
            let given = String::from_iter(parts.iter().map(|part| match part {
                Part::Text(text) | Part::Malformed(text) => text,
                _ => "",
            }));
            // Until its recipient, a header of Harmony's is not known to be a call's.
            let is_header = model.name.starts_with("harmony") && !written.contains(" t");
            assert!(
                given == written || calls(&parts) == [oslo()] || is_header,
                "{}: {written:?} gave {parts:?}",
                model.name
            );
        }
    }
}

#[test]
fn a_broken_call_is_withdrawn_and_the_next_is_read() {
    let model = Model::of("hermes", Markers::Special, &[]);
    let good = usual_reply("hermes").1;
    for arguments in ["{\"a\": 1,}}", "{\"a\": \"b}}", "{\"a\": [1}", "{}}}"] {
        let broken = format!(
            "\n<tool_call>\n{{\"name\": \"time\", \"arguments\": {arguments}\n</tool_call>"
        );
        let parts = model.parse(&asking(), &format!("Well.{broken}\n{good}\n"));
        assert_eq!(parts[..2], [text("Well."), Part::Malformed(broken)]);
        assert_eq!((calls(&parts), parts.len()), (vec![oslo()], 4));
    }
    let prose = "Write <tool_call> and then JSON.";
    assert_eq!(model.parse(&asking(), prose), [text(prose)]);
}

#[test]
fn a_json_call_may_have_its_keys_in_any_order_and_its_arguments_as_a_string() {
    let model = Model::of("hermes", Markers::Added, &[]);
    for (json, arguments) in [
        (
            r#"{"arguments":{"a":"</tool_call>"},"name":"time"}"#,
            json!({"a": "</tool_call>"}),
        ),
        (
            r#"{"name":"time","arguments":"{\"a\": 1}"}"#,
            json!({"a": 1}),
        ),
        (r#"{"name":"time"}"#, json!({})),
    ] {
        let parts = model.parse(&asking(), &format!("<tool_call>{json}</tool_call>"));
        assert_eq!(calls(&parts), [("time".into(), arguments)]);
    }
}

#[test]
fn the_schema_types_the_bare_values_of_xml() {
    let model = Model::of("xml", Markers::Added, &[]);
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, written, value) in [
        (json!({"type": "string"}), " 12\n", json!(" 12\n")),
        (json!({"type": "string"}), "null", json!("null")),
        (json!({"type": "string", "pattern": "."}), "12", json!("12")),
        (json!({"$ref": "#/$defs/count"}), "12", json!(12)),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": "integer"}), "many", json!("many")),
        (nullable.clone(), "None", json!(null)),
        (nullable, "[1]", json!("[1]")),
        (json!({}), "[1]", json!([1])),
        (json!({"$ref": "#/properties/a"}), "b", json!("b")),
    ] {
        let mut chat = asking();
        chat.tools = vec![tool(
            "f",
            json!({"properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}}),
        )];
        let reply = format!(
            "</think><tool_call><function=f><parameter=a>\n{written}\n</parameter></function></tool_call>"
        );
        assert_eq!(
            calls(&model.parse(&chat, &reply)),
            [("f".into(), json!({"a": value}))]
        );
    }
}

#[test]
fn llama_s_json_is_a_call_only_if_it_names_a_tool_and_has_arguments() {
    let model = Model::of("llama", Markers::Special, &[]);
    for answer in [
        r#" {"name": "Ada", "parameters": {}}"#,
        r#"{"name": "time"}"#,
        "{1}",
        "<|python_tag|>print(1)",
    ] {
        assert_eq!(model.parse(&asking(), answer), [text(answer)]);
    }
    let tagged = ["<|python_tag|>", usual_reply("llama").1].concat();
    assert_eq!(calls(&model.parse(&asking(), &tagged)), [oslo()]);
}

#[test]
fn granite_s_tags_around_an_answer_are_left_out() {
    let model = Model::new(
        "granite",
        "Use <think> and then <response>.",
        Markers::Text,
        &[],
    );
    let chat = Chat::new([Message::user("Why?")]);
    let parts = model.parse(&chat, "<think>Hm.</think><response>So.</response>");
    assert_eq!(parts, [Part::Reasoning("Hm.".into()), text("So.")]);
}

#[test]
fn a_special_marker_counts_only_as_its_token() {
    let model = Model::of("hermes", Markers::Special, &[]);
    let reply = ["<think>a</think>", usual_reply("hermes").1].concat();
    let letters = Vec::from_iter(reply.bytes().map(u32::from));
    assert_eq!(parse(&model.prompt(&asking()), &letters), [text(&reply)]);
}

#[test]
fn nothing_is_a_call_when_the_choice_is_none() {
    let mut chat = asking();
    chat.tool_choice = ToolChoice::None;
    for model in every_model() {
        let (reasoning, call) = usual_reply(&model.name);
        let parts = model.parse(&chat, &[reasoning, call].concat());
        assert!(
            matches!(parts.last(), Some(Part::Text(it)) if it.contains("Oslo")),
            "{}",
            model.name
        );
        assert!(!model.render(&chat).contains("Does a thing"));
    }
}

#[test]
fn a_constrained_answer_is_text_whatever_it_spells() {
    let mut chat = asking();
    chat.output = Some(Constraint::Regex("(?s:.*)".into()));
    let answer = [" a", usual_reply("hermes").1].concat();
    let parts = Model::of("hermes", Markers::Added, &[])
        .parse(&chat, &format!("<think></think>\n\n{answer}"));
    assert_eq!(parts, [text(&answer)]);
}

/// Pieces of this template's usual reply, and what could confuse its reader.
fn any_reply(template: &str) -> impl Strategy<Value = String> + use<> {
    let (reasoning, call) = usual_reply(template);
    let whole = [reasoning, call].concat();
    let mut pieces = Vec::from_iter(
        whole
            .split_inclusive(['>', ']', ' ', '{'])
            .map(String::from),
    );
    let odd = [" ", "\n", "\"", "\\", "}", "<", "é", "灯", "§", "<|call|>"];
    pieces.extend(
        odd.into_iter()
            .chain([before_answer(template)])
            .map(String::from),
    );
    let piece = prop_oneof![
        6 => prop::sample::select(pieces),
        1 => Just(reasoning.to_string()),
        2 => Just(call.replace("Oslo", "O§")),
        2 => (0..call.len()).prop_map(move |end| call[..end].into()),
        1 => (0..call.len()).prop_map(move |at| [&call[..at], "§", &call[at..]].concat()),
    ];
    prop::collection::vec(piece, 0..7).prop_map(|it| it.concat())
}

#[test]
fn any_reply_in_any_pieces_parses_as_it_does_whole_and_loses_nothing() {
    for template in TEMPLATES {
        for markers in [Markers::Special, Markers::Added, Markers::Text] {
            // A reply and its pieces become tokens of a vocabulary, which serves many replies.
            let cuts = prop::collection::vec(1..12_usize, 1..8);
            let replies = prop::collection::vec((any_reply(template), cuts), 60);
            let config = Config {
                cases: 2,
                max_shrink_iters: 0,
                failure_persistence: None,
                ..Config::default()
            };
            let check = |replies: Vec<_>| {
                assert_pieces_agree(template, markers, &replies);
                Ok(())
            };
            TestRunner::new(config).run(&replies, check).unwrap();
        }
    }
}

fn assert_pieces_agree(template: &str, markers: Markers, replies: &[(String, Vec<usize>)]) {
    let plain = Model::of(template, markers, &[]);
    let mut words: Vec<Vec<u8>> = Vec::new();
    // A special token is named, since its id depends on the number of words.
    let mut cut = |reply: &str, lengths: &[usize]| {
        let is_special = |it: &u32| plain.tokenizer.special_name(*it).is_some();
        let mut pieces = Vec::new();
        let mut lengths = lengths.iter().cycle();
        for run in plain
            .tokens(reply)
            .chunk_by(|a, b| !is_special(a) && !is_special(b))
        {
            let text = plain.spell(run);
            let mut rest = if is_special(&run[0]) {
                &[]
            } else {
                text.as_bytes()
            };
            pieces.extend(is_special(&run[0]).then(|| Err(text.clone())));
            while !rest.is_empty() {
                let word = rest
                    .split_off(..rest.len().min(*lengths.next().unwrap()))
                    .unwrap();
                let is_marker = MARKERS.split(' ').any(|it| it.as_bytes() == word);
                if is_marker && markers == Markers::Added {
                    pieces.push(Err(String::from_utf8_lossy(word).into()));
                } else if let [byte] = word {
                    pieces.push(Ok(u32::from(*byte)));
                } else {
                    words.extend((!words.iter().any(|it| it == word)).then(|| word.into()));
                    pieces.push(Ok(
                        256 + words.iter().position(|it| it == word).unwrap() as u32
                    ));
                }
            }
        }
        pieces
    };
    let ways = |(reply, lengths): &(String, Vec<usize>)| {
        [&[usize::MAX][..], &[1], lengths].map(|it| cut(reply, it))
    };
    let ways = Vec::from_iter(replies.iter().map(ways));

    let model = Model::of(template, markers, &words);
    let prompt = model.prompt(&asking());
    for ((reply, _), ways) in replies.iter().zip(ways) {
        let [whole, bytes, pieces] = ways.map(|pieces| {
            let tokens = pieces
                .into_iter()
                .map(|it| it.unwrap_or_else(|name| model.tokens(&name)[0]));
            parse(&prompt, &Vec::from_iter(tokens))
        });
        assert_eq!(bytes, whole, "{}: {reply:?}", model.name);
        assert_eq!(pieces, whole, "{}: {reply:?}", model.name);
        // A call's id and type are not kept, and are the only place where it could go missing.
        let kept = format!("{whole:?}").matches('§').count();
        let in_ids = reply
            .split("\"id\"")
            .skip(1)
            .filter(|it| it.split('}').next().unwrap().contains('§'));
        let written = reply.matches('§').count();
        assert!(
            kept == written || in_ids.count() > 0,
            "{}: {reply:?} gave {whole:?}",
            model.name
        );
        calls(&whole);
    }
}

#[test]
fn time_grows_with_the_reply_and_no_faster() {
    for template in ["hermes", "xml", "gemma", "harmony"] {
        let model = Model::of(template, Markers::Text, &[]);
        let prompt = model.prompt(&asking());
        let (reasoning, call) = usual_reply(template);
        let seconds = |times: usize| {
            let long_call = call.replace("Oslo", &"<a ".repeat(times));
            let reply = [
                &" ".repeat(times),
                reasoning,
                &"\n".repeat(times),
                &long_call,
            ]
            .concat();
            let tokens = Vec::from_iter(reply.bytes().map(u32::from));
            let start = Instant::now();
            assert_eq!(calls(&parse(&prompt, &tokens)).len(), 1, "{template}");
            start.elapsed().as_secs_f64()
        };
        let (short, long) = (seconds(400), seconds(12_800));
        assert!(
            long < short * 32.0 * 8.0,
            "{template}: {short} s, then {long} s"
        );
    }
}
