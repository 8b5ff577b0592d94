//! Bad input gets a message that names it, the right exit code, and nothing on standard output.

use std::fs;
use std::process::Command;

use crate::{MODEL, generate, hipgraph, notices};

#[track_caller]
pub fn assert_refused(mut command: Command, code: i32, words: &[&str]) {
    let output = command.output().unwrap();
    let message = notices(&output);
    assert_eq!(output.status.code(), Some(code), "{message}");
    assert!(output.stdout.is_empty());
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
}

#[test]
fn a_bad_flag_is_a_usage_error() {
    for (flag, value) in [
        ("--max-tokens", "0"),
        ("--temperature", "-1"),
        ("--temperature", "nan"),
        ("--top-p", "0"),
        ("--top-p", "1.5"),
        ("--min-p", "2"),
        ("--repetition-penalty", "0"),
        ("--presence-penalty", "-3"),
        ("--frequency-penalty", "inf"),
        ("--stop", ""),
        ("--batch", "257"),
        ("--kv-cache", "0"),
        ("--mode", "fast"),
        ("--prompt-tokens", "1,2"),
    ] {
        assert_refused(generate(&["Hi", flag, value]), 2, &[flag]);
    }
    assert_refused(
        generate(&["Hi", "--raw", "--system", "a"]),
        2,
        &["--system"],
    );
    assert_refused(generate(&[]), 2, &["PROMPT"]);
    assert_refused(hipgraph(&["bench", "--batch", "1,0"]), 2, &["--batch"]);
    assert_refused(hipgraph(&["bench", "--shape", "x"]), 2, &["llama-3.2-1b"]);
}

#[test]
fn a_bad_prompt_is_named() {
    assert_refused(generate(&[""]), 1, &["prompt is empty"]);
    let past = generate(&["--prompt-tokens", "1,320"]);
    assert_refused(past, 1, &["--prompt-tokens", "320", "vocabulary"]);
    let long = generate(&["--prompt-tokens", &["5"; 1025].join(",")]);
    assert_refused(long, 1, &["1025", "max_position_embeddings", "1024"]);
}

#[test]
fn a_bad_prompts_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("list.txt");
    let from_file = || generate(&["--prompts", path.to_str().unwrap()]);
    assert_refused(from_file(), 1, &["--prompts", "list.txt"]);
    for (contents, word) in [
        (b"\n \r\n".to_vec(), "no prompts"),
        (b"caf\xe9".to_vec(), "UTF-8"),
        (
            format!("Hi\n\n{}", "x ".repeat(2000)).into_bytes(),
            "line 3",
        ),
    ] {
        fs::write(&path, contents).unwrap();
        assert_refused(from_file(), 1, &["list.txt", word]);
    }
}

#[test]
fn a_model_that_is_missing_or_cut_off_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let with_model = |model: &str| {
        let mut command = hipgraph(&["generate", "Hi", "--backend", "cpu", "--model", model]);
        command.env("HF_HUB_CACHE", folder.path());
        command
    };
    let path = folder.path().to_str().unwrap();
    assert_refused(
        with_model("owner/name"),
        1,
        &["owner/name", "HF_HUB_OFFLINE"],
    );
    assert_refused(with_model(path), 1, &["config.json", "missing"]);
    fs::copy(
        format!("{MODEL}/config.json"),
        folder.path().join("config.json"),
    )
    .unwrap();
    let weights = fs::read(format!("{MODEL}/model.safetensors")).unwrap();
    fs::write(
        folder.path().join("model.safetensors"),
        &weights[..weights.len() / 2],
    )
    .unwrap();
    assert_refused(with_model(path), 1, &["model.safetensors", "again"]);
}

#[test]
fn a_model_too_large_for_the_device_gives_both_sizes() {
    let mut command = hipgraph(&["bench", "--backend", "cpu", "--shape", "llama-3.1-8b"]);
    command.args(["--batch", "64", "--context", "130000"]);
    assert_refused(command, 1, &["the model needs", "MiB free"]);
}

#[test]
fn a_device_that_was_named_and_is_missing_is_never_replaced() {
    for backend in ["hip", "cuda", "cpu"] {
        let mut command = hipgraph(&["generate", "Hi", "--model", MODEL, "--device", "99"]);
        command.args(["--backend", backend]);
        assert_refused(command, 1, &[backend]);
    }
    assert_refused(
        hipgraph(&["compile", "--arch", "x86"]),
        1,
        &["--arch", "gfx942"],
    );
}
