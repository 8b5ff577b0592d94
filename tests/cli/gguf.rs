//! The commands on GGUF files.

#[path = "../common/gguf_edit.rs"]
mod edit;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use self::edit::{Edited, LLAMA, QWEN2, number, string};
use crate::{hipgraph, notices, objects, text};

fn on(model: impl AsRef<Path>, args: &[&str]) -> Command {
    let mut command = hipgraph(args);
    command.args(["--backend", "cpu", "--model"]);
    command.arg(model.as_ref());
    command
}

#[test]
fn a_file_or_its_folder_answers_a_chat_as_transformers_does() {
    let folder = Path::new("tests/fixtures/gguf/llama");
    let reference = std::fs::read(folder.join("reference.json")).unwrap();
    let expected = &serde_json::from_slice::<Value>(&reference).unwrap()["cases"][1];
    let prompt = expected["prompt"].as_str().unwrap();
    for model in [folder, &folder.with_file_name(LLAMA)] {
        let found = objects(on(model, &["generate", "--max-tokens", "1", prompt])).remove(0);
        assert_eq!(found["prompt_tokens"], expected["prompt_tokens"]);
        assert_eq!(found["tokens"][0], expected["tokens"][0]);
    }
}

#[test]
fn a_file_without_a_usable_vocabulary_serves_token_ids_and_bench() {
    let ids = ["generate", "--prompt-tokens", "5,6,7", "--max-tokens", "3"];
    let bench = ["bench", "--context", "2", "--tokens", "2", "--runs", "1"];
    let expected = objects(on(Edited::of(QWEN2).save().path(), &ids)).remove(0);
    for (key, value, named) in [
        ("tokenizer.ggml.model", "none", "no vocabulary"),
        ("tokenizer.ggml.pre", "falcon3", "falcon3"),
    ] {
        let file = Edited::of(QWEN2).set(key, string(value)).save();

        let found = format!("[{}]", text(on(&file, &ids)).trim());
        assert_eq!(found, expected["tokens"].to_string());
        assert_eq!(objects(on(&file, &bench))[0]["matches_eager"], true);

        let output = on(&file, &["generate", "Hi"]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(notices(&output).contains(named), "{output:?}");
    }
}

#[test]
fn quantize_takes_an_unquantised_file_and_refuses_a_quantised_one() {
    let generate = |folder: &str, flags: &[&str]| {
        let args = ["generate", "--prompt-tokens", "5,6,7", "--max-tokens", "1"];
        let mut command = on(Path::new("tests/fixtures/gguf").join(folder), &args);
        command.arg("--logprobs").args(flags);
        command
    };
    let [whole, quantised] = [&[][..], &["--quantize", "q8_0"]].map(|flags| {
        let answer = objects(generate("mistral", flags)).remove(0);
        answer["logprobs"][0].as_f64().unwrap()
    });
    assert!(whole != quantised && (whole - quantised).abs() < 0.1);

    let output = generate("llama", &["--quantize", "q8_0"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(notices(&output).contains("already quantised"));
}

#[test]
fn a_sliding_window_limits_the_context() {
    let file = Edited::of(LLAMA).set("llama.attention.sliding_window", number(2));
    let output = on(
        file.save().path(),
        &["generate", "--prompt-tokens", "5,6,7"],
    )
    .output();
    assert!(notices(&output.unwrap()).contains("`sliding_window` of 2"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_large_file_with_absurd_counts_is_refused_in_256_mib() {
    for (key, skip, count) in [
        ("general.name", 4, 3 << 30),
        ("tokenizer.ggml.tokens", 8, 1 << 28),
        ("tokenizer.ggml.scores", 8, 1 << 29),
    ] {
        let mut start = Edited::of(LLAMA).write_after(key, skip, &u64::to_le_bytes(count));
        start.0.truncate(start.after(key).unwrap() + skip + 8);
        // The rest is zeros, which read as empty strings and take no room on disk.
        let file = start.save();
        file.as_file().set_len(4 << 30).unwrap();
        let command = on(&file, &["generate", "Hi"]);

        let mut capped = Command::new("sh");
        capped.args(["-c", "ulimit -d 262144 && exec \"$@\"", "sh"]);
        capped.arg(command.get_program()).args(command.get_args());
        let output = capped.output().unwrap();

        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert!(notices(&output).contains("limit of 64 MiB"), "{output:?}");
    }
}
