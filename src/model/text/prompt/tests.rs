//! Tools and reasoning, on a vocabulary of bytes and the small templates of `tests/fixtures/tools`.

mod grammars;
mod parsing;
mod published;
mod rendering;

use std::fs;

use serde_json::{Value, json};

use super::{Chat, ChatPrompt, Effort};
use crate::model::{Config, Message, Part, Tokenizer, Tool, ToolCall};

const TEMPLATES: [&str; 9] = [
    "hermes",
    "hermes_untold",
    "xml",
    "llama",
    "mistral_list",
    "mistral",
    "granite",
    "gemma",
    "harmony",
];
/// Special in every vocabulary. They end a reply.
const ENDS: &str =
    "</s> <|im_end|> <|eot_id|> <|end_of_text|> <turn|> <|call|> <|return|> <|tool_response>";
const MARKERS: &str = "<|im_start|> <think> </think> <tool_call> </tool_call> <tool_response> \
    </tool_response> <|start_header_id|> <|end_header_id|> <|python_tag|> [INST] [/INST] [THINK] \
    [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] <|start_of_role|> \
    <|end_of_role|> <|tool_call|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|\"|> \
    <|start|> <|channel|> <|constrain|> <|message|> <|end|>";

/// What [`MARKERS`] are in a vocabulary.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Markers {
    Special,
    Added,
    Text,
}

struct Model {
    name: String,
    markers: Markers,
    tokenizer: Tokenizer,
    config: Config,
}

/// Each small template, with each kind of markers.
fn every_model() -> impl Iterator<Item = Model> {
    let kinds = [Markers::Special, Markers::Added, Markers::Text];
    TEMPLATES
        .into_iter()
        .flat_map(move |name| kinds.map(|it| Model::of(name, it, &[])))
}

/// How byte-level BPE spells `bytes`.
fn spelling(bytes: &[u8]) -> String {
    let unprintable = || (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    let letter = |byte: &u8| match unprintable().position(|it| it == *byte) {
        Some(place) => char::from_u32(0x100 + place as u32).unwrap(),
        None => char::from(*byte),
    };
    bytes.iter().map(letter).collect()
}

impl Model {
    fn of(name: &str, markers: Markers, words: &[Vec<u8>]) -> Self {
        let source = fs::read_to_string(format!("tests/fixtures/tools/{name}.jinja")).unwrap();
        Self::new(name, &source, markers, words)
    }

    /// A token's id is its byte, or 256 and its place in `words`, which encoding never uses.
    fn new(name: &str, source: &str, markers: Markers, words: &[Vec<u8>]) -> Self {
        let bytes = (0..=255).map(|it| vec![it]).chain(words.iter().cloned());
        let vocab = Value::from_iter(bytes.zip(0..).map(|(it, id)| (spelling(&it), id)));
        let first_added = 256 + words.len();
        let ends = ENDS.split(' ').chain(["<pad>"]).map(|it| (it, true));
        let others = MARKERS.split(' ').filter(|_| markers != Markers::Text);
        let added = ends.chain(others.map(|it| (it, markers == Markers::Special)));
        let added = Vec::from_iter(added.zip(first_added..).map(|((content, special), id)| {
            json!({"id": id, "content": content, "special": special, "single_word": false,
                   "lstrip": false, "rstrip": false, "normalized": false})
        }));
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let file = json!({"added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes,
                          "model": {"type": "BPE", "vocab": vocab, "merges": []}});

        let dir = tempfile::tempdir().unwrap();
        let write = |file, text: &str| fs::write(dir.path().join(file), text).unwrap();
        write("tokenizer.json", &file.to_string());
        write(
            "tokenizer_config.json",
            r#"{"bos_token": "<pad>", "eos_token": "</s>"}"#,
        );
        write("chat_template.jinja", source);
        let mut config = Config::shape(Config::SHAPES[0]).unwrap();
        config.vocab_size = first_added + added.len();
        config.end_tokens = (first_added as u32..)
            .take(ENDS.split(' ').count())
            .collect();
        Self {
            name: format!("{name} with {markers:?} markers"),
            markers,
            tokenizer: Tokenizer::read(dir.path(), &config).unwrap(),
            config,
        }
    }

    #[track_caller]
    fn prompt(&self, chat: &Chat) -> ChatPrompt<'_> {
        match self.tokenizer.prompt(chat) {
            Ok(prompt) => prompt,
            Err(error) => panic!("{}: {error}", self.name),
        }
    }

    fn tokens(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode_bare(text).unwrap()
    }

    /// With the special tokens.
    fn spell(&self, tokens: &[u32]) -> String {
        let bytes = tokens
            .iter()
            .flat_map(|it| self.tokenizer.token_bytes(*it).unwrap());
        String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
    }

    #[track_caller]
    fn render(&self, chat: &Chat) -> String {
        self.spell(&self.prompt(chat).tokens)
    }

    fn parse(&self, chat: &Chat, reply: &str) -> Vec<Part> {
        parse(&self.prompt(chat), &self.tokens(reply))
    }
}

/// The parts, joined. The arguments of a withdrawn call are left out.
fn parse(prompt: &ChatPrompt<'_>, tokens: &[u32]) -> Vec<Part> {
    let mut parser = prompt.parser();
    let mut pieces = Vec::from_iter(tokens.iter().flat_map(|it| parser.push(*it).unwrap()));
    pieces.extend(parser.finish().unwrap());
    let mut parts = Vec::new();
    for piece in pieces {
        if matches!(piece, Part::Malformed(_)) {
            parts.pop_if(|it| matches!(it, Part::Arguments(_)));
            assert!(matches!(parts.pop(), Some(Part::Call { .. })));
        }
        piece.add_to(&mut parts);
    }
    parts
}

/// The name and the arguments of each call.
fn calls(parts: &[Part]) -> Vec<(String, Value)> {
    let call = |(at, part): (usize, &Part)| match (part, parts.get(at + 1)) {
        (Part::Call { name }, Some(Part::Arguments(json))) => {
            Some((name.clone(), serde_json::from_str(json).expect(json)))
        }
        (Part::Call { .. }, _) => panic!("a call has no arguments: {parts:?}"),
        _ => None,
    };
    parts.iter().enumerate().filter_map(call).collect()
}

fn tool(name: &str, parameters: Value) -> Tool {
    let mut tool = Tool::new(name);
    tool.description = Some("Does a thing.".into());
    tool.parameters = Some(parameters);
    tool
}

fn call(id: &str, name: &str, arguments: &Value) -> ToolCall {
    ToolCall {
        id: id.into(),
        name: name.into(),
        arguments: arguments.to_string(),
    }
}

/// A question, with reasoning on and two tools.
fn asking() -> Chat {
    let [text, integer] = ["string", "integer"].map(|it| json!({"type": it}));
    let properties = json!({
        "city": text, "days": integer, "exact": {"type": "boolean"},
        "hours": {"type": "array", "items": integer}, "note": {"type": "object"}, "zip": text,
    });
    let mut chat = Chat::new([Message::user("Weather?")]);
    chat.effort = Some(Effort::High);
    chat.tools = vec![
        tool(
            "weather",
            json!({"type": "object", "properties": properties, "required": ["city"]}),
        ),
        Tool::new("time"),
    ];
    chat
}

/// Reasoning, and then a call of `weather` with the city `Oslo` and 2 days, as a model writes them.
fn usual_reply(template: &str) -> (&'static str, &'static str) {
    let hermes = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\", \"days\": 2}}\n</tool_call>";
    match template.split(' ').next().unwrap() {
        "hermes" | "hermes_untold" => ("<think>\nHm.\n</think>\n\n", hermes),
        "xml" => (
            "Hm.\n</think>\n\n",
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n\
             <parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        "llama" => (
            "",
            r#"{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}"#,
        ),
        "mistral_list" => (
            "",
            r#"[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo", "days": 2}, "id": "a1b2c3d4e"}]"#,
        ),
        "mistral" => (
            "[THINK]Hm.[/THINK]",
            r#"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo", "days": 2}"#,
        ),
        "granite" => (
            "",
            r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]"#,
        ),
        "gemma" => (
            "<|channel>thought\nHm.\n<channel|>",
            r#"<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>"#,
        ),
        "harmony" => (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
            r#"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo", "days": 2}"#,
        ),
        other => panic!("{other} has no reply"),
    }
}

/// What comes before the text of an answer.
fn before_answer(template: &str) -> &'static str {
    if template.starts_with("harmony") {
        "<|channel|>final<|message|>"
    } else {
        ""
    }
}

fn oslo() -> (String, Value) {
    ("weather".into(), json!({"city": "Oslo", "days": 2}))
}
