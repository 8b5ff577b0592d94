//! A model that says what a test wants, with a template that has tools and reasoning.

use serde_json::json;

use crate::command;
use crate::scratch::Scratch;
use crate::server::Server;

pub const THOUGHT: [&str; 4] = ["<think>\n", "Ask the", " harbour.", "\n</think>\n\n"];
pub const CALL: [&str; 5] = [
    "<tool_call>\n",
    r#"{"name": "tide", "arguments": "#,
    r#"{"port": "#,
    r#""Oban"}"#,
    "}\n</tool_call>",
];

/// Calls are JSON in `<tool_call>` tags, and reasoning is in `<think>` tags.
const TEMPLATE: &str = r#"
{%- if tools %}
    {{- '<|im_start|>system\nCall these in <tool_call></tool_call> tags: ' + tools | tojson + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"#;

/// A server whose model answers any prompt with a token for each of `pieces`, and an end token.
/// The pieces are ASCII, and all differ.
pub fn saying(pieces: &[&str], flags: &[&str]) -> (Server, Scratch) {
    let (mut script, mut vocab_size) = (Vec::new(), 0);
    let model = Scratch::of("llama").edit("tokenizer.json", |file| {
        let vocab = file["model"]["vocab"].as_object_mut().unwrap();
        for piece in pieces {
            let (spelling, next) = (piece.replace(' ', "Ġ").replace('\n', "Ċ"), vocab.len());
            script.push(
                vocab
                    .entry(spelling)
                    .or_insert(json!(next))
                    .as_u64()
                    .unwrap() as u32,
            );
        }
        vocab_size = vocab.len();
    });
    script.extend(model.ids(["<|im_end|>"]));
    let model = (model.set("vocab_size", json!(vocab_size)))
        .write("chat_template.jinja", TEMPLATE)
        .reciting(&script);
    (Server::start(command(model.path(), flags)), model)
}
