//! Reasoning, `--reasoning-effort` and `--chat-template` in `generate` and `chat`.

use std::fs::File;
use std::process::Command;

use serde_json::json;

use crate::refusals::assert_refused;
use crate::scratch::Scratch;
use crate::{generate, hipgraph, objects, text};

/// It refuses an earlier reply that is not taken apart.
const TEMPLATE: &str = "\
{% for m in messages %}\
{{ raise_exception('mixed') if m.content == 'x7' or 'think' in m.content }}\
{{ m.reasoning_content }}{{ m.content }}\n{% endfor %}\
{{ '[THINK][/THINK]' if enable_thinking is false }}:";

/// A model that thinks `x` and answers `7`, with Mistral's markers as special tokens.
fn thinker() -> Scratch {
    let mut markers = [0; 2];
    let model = Scratch::of("llama").edit("tokenizer.json", |file| {
        let first = file["model"]["vocab"].as_object().unwrap().len() as u32;
        markers = [first, first + 1];
        for (id, content) in markers.into_iter().zip(["[THINK]", "[/THINK]"]) {
            let mut token = file["added_tokens"][0].clone();
            (token["id"], token["content"]) = (json!(id), json!(content));
            file["added_tokens"].as_array_mut().unwrap().push(token);
        }
    });
    let [thought, answer, end] = model.ids(["x", "7", "<|im_end|>"]);
    let script = [markers[0], thought, markers[1], answer, end];
    let model = model.set("vocab_size", json!(markers[1] + 1));
    model.write("thinker.jinja", TEMPLATE).reciting(&script)
}

fn command(name: &str, model: &Scratch, flags: &[&str]) -> Command {
    let mut command = hipgraph(&[name, "--backend", "cpu", "--model"]);
    command.arg(model.path()).args(flags);
    command
        .arg("--chat-template")
        .arg(model.file("thinker.jinja"));
    command
}

#[test]
fn reasoning_is_printed_in_think_tags_and_stays_out_of_the_history_s_text() {
    let model = thinker().write("lines.txt", "Why?\nAnd?\n");
    let reply = "<think>\nx\n</think>\n\n7\n";

    assert_eq!(text(command("generate", &model, &["Why?"])), reply);

    let mut chat = command("chat", &model, &[]);
    chat.stdin(File::open(model.file("lines.txt")).unwrap());
    assert_eq!(text(chat), reply.repeat(2));
}

#[test]
fn under_a_schema_only_the_answer_is_printed() {
    let model = thinker().write("seven.json", r#"{"const": 7}"#);
    let mut command = command("generate", &model, &["Why?", "--reasoning-effort", "high"]);
    command.arg("--json-schema").arg(model.file("seven.json"));

    let object = &objects(command)[0];

    assert_eq!(object["text"], "7");
    assert!(object["tokens"].as_array().unwrap().len() > 4);
}

#[test]
fn the_effort_reaches_the_template() {
    let model = thinker();
    let size = |flags| {
        let object = &objects(command("generate", &model, flags))[0];
        object["prompt_tokens"].as_array().unwrap().len()
    };
    assert!(
        size(&["Why?", "--reasoning-effort", "none"])
            > size(&["Why?", "--reasoning-effort", "low"])
    );
}

#[test]
fn a_missing_template_and_an_unknown_effort_are_refused() {
    assert_refused(
        generate(&["Hi", "--chat-template", "absent.jinja"]),
        1,
        &["absent.jinja"],
    );
    assert_refused(
        generate(&["Hi", "--reasoning-effort", "huge"]),
        2,
        &["minimal"],
    );
    assert_refused(
        generate(&["Hi", "--raw", "--reasoning-effort", "low"]),
        2,
        &["--raw"],
    );
}
