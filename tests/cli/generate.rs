//! What `generate` prints, and how it ends.

use std::fs;
use std::io::Read;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::{MODEL, generate, hipgraph, notices, objects, text};

fn reference(name: &str) -> Value {
    let file: Value =
        serde_json::from_slice(&fs::read(format!("{MODEL}/reference.json")).unwrap()).unwrap();
    let mut cases = file["cases"].as_array().unwrap().iter();
    cases.find(|case| case["name"] == name).unwrap().clone()
}

#[test]
fn json_has_the_tokens_of_transformers_in_both_modes() {
    let expected = reference("short");
    let prompt = expected["prompt"].as_str().unwrap();
    let [graph, eager] = ["graph", "eager"].map(|mode| {
        let flags = ["--raw", "--max-tokens", "8", "--logprobs", "--mode", mode];
        objects(generate(
            &[&flags[..], &["--speculate", "off", prompt]].concat(),
        ))
        .remove(0)
    });
    for field in ["prompt_tokens", "tokens", "text"] {
        assert_eq!([&graph[field], &eager[field]], [&expected[field]; 2]);
    }
    assert_eq!(graph["logprobs"].as_array().unwrap().len(), 8);
    assert_eq!(graph["logprobs"], eager["logprobs"]);
    assert_eq!(graph["backend"], "cpu");
    assert!(graph["captures"].as_u64() > Some(0) && graph["replays"].as_u64() >= Some(8));
    assert_eq!([&eager["captures"], &eager["replays"]], [0, 0]);
}

#[test]
fn a_chat_streams_its_text_and_closes_with_the_speed_and_device() {
    let expected = reference("chat");
    let args = ["--max-tokens", "12", expected["prompt"].as_str().unwrap()];
    let whole = objects(generate(&args)).remove(0);
    assert_eq!(whole["prompt_tokens"], expected["prompt_tokens"]);

    let output = generate(&args).output().unwrap();
    let closing = notices(&output);
    assert!(closing.contains("tokens/s on") && closing.contains("cpu"));
    let streamed = String::from_utf8(output.stdout).unwrap();
    assert_eq!(streamed.strip_suffix('\n'), whole["text"].as_str());
}

#[test]
fn a_raw_answer_keeps_the_space_before_its_first_word() {
    let command = || {
        let mut command = hipgraph(&["generate", "--model", "tests/fixtures/mistral"]);
        command.args(["--backend", "cpu", "--raw", "--max-tokens", "1", "came to"]);
        command
    };
    assert_eq!(text(command()), " so\n");
    assert_eq!(objects(command())[0]["text"], " so");
}

#[test]
fn token_ids_need_no_tokenizer() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(format!("{MODEL}/{file}"), folder.path().join(file)).unwrap();
    }
    let args = ["--prompt-tokens", "5,6,7", "--max-tokens", "4"];
    let mut bare = hipgraph(&["generate", "--backend", "cpu", "--model"]);
    bare.arg(folder.path()).args(args);
    let expected = objects(generate(&args)).remove(0);
    assert_eq!(expected["prompt_tokens"], json!([5, 6, 7]));
    assert_eq!(
        format!("[{}]", text(bare).trim()),
        expected["tokens"].to_string()
    );
}

#[test]
fn a_prompts_file_gives_each_line_its_own_answer_however_it_was_saved() {
    let (prompts, flags) = (["The lighthou", "café"], ["--raw", "--max-tokens", "3"]);
    let answer = |object: Value| json!([object["prompt_tokens"], object["tokens"]]);
    let alone = prompts.map(|prompt| {
        let mut command = generate(&flags);
        command.arg(prompt);
        answer(objects(command).remove(0))
    });
    let windows = format!("\u{feff}{}\r\n\r\n \r\n{}\r\n", prompts[0], prompts[1]);
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [prompts.join("\n").into_bytes(), windows.into_bytes(), utf16] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        let mut command = generate(&flags);
        command.arg("--prompts").arg(file.path());
        assert_eq!(
            Vec::from_iter(objects(command).into_iter().map(answer)),
            alone
        );
    }
}

#[test]
fn a_seed_fixes_the_text_in_both_modes() {
    let sample = |seed, mode| {
        let mut command = generate(&["Hi", "--raw", "--max-tokens", "16", "--temperature", "1.5"]);
        command.args([
            "--top-k", "50", "--top-p", "0.95", "--seed", seed, "--mode", mode,
        ]);
        text(command)
    };
    assert_eq!(sample("1", "graph"), sample("1", "eager"));
    assert_ne!(sample("1", "graph"), sample("2", "graph"));
}

#[test]
fn a_system_message_comes_before_the_prompt() {
    let prompt = |args: &[&str]| {
        let mut command = generate(args);
        command.args(["--max-tokens", "1"]);
        objects(command).remove(0)["prompt_tokens"].take()
    };
    let spelt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(
        prompt(&["--system", "Be brief.", "Hi"]),
        prompt(&["--raw", spelt])
    );
}

#[test]
fn a_stop_string_ends_its_own_answer_and_is_not_printed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "café\nThe lighthouse\n").unwrap();
    let run = |flags: &[&str]| {
        let mut command = generate(&["--raw", "--max-tokens", "12", "--prompts"]);
        command.arg(file.path()).args(flags);
        command
    };
    let full = objects(run(&[]));
    let [other, own] = [0, 1].map(|at| full[at]["text"].as_str().unwrap());
    let stop = String::from_iter(own.chars().skip(4).take(5));
    let (flags, kept) = (
        ["--stop", "never said", "--stop", &stop],
        &own[..own.find(&stop).unwrap()],
    );

    let stopped = objects(run(&flags));

    assert_eq!(
        json!([stopped[0]["text"], stopped[0]["finish"]]),
        json!([other, "max_tokens"])
    );
    assert_eq!(
        json!([stopped[1]["text"], stopped[1]["finish"]]),
        json!([kept, "stop"])
    );
    assert!(stopped[1]["tokens"].as_array().unwrap().len() < 12);
    assert_eq!(text(run(&flags)), format!("{other}\n\n{kept}\n"));
}

#[test]
fn min_p_and_each_penalty_have_their_effect() {
    let with = |flags: &[&str]| {
        text(generate(
            &[&["Hi", "--raw", "--max-tokens", "30"], flags].concat(),
        ))
    };
    let greedy = with(&[]);
    assert_eq!(with(&["--temperature", "3", "--min-p", "1"]), greedy);
    assert_ne!(with(&["--repetition-penalty", "0.5"]), greedy);
    assert_ne!(with(&["--presence-penalty", "-2"]), greedy);
    assert_ne!(with(&["--frequency-penalty", "-2"]), greedy);
}

/// A command with far more to print than a pipe holds, once its first byte has come.
fn busy_child() -> Child {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "The lighthouse\n".repeat(2000)).unwrap();
    let mut command = generate(&["--raw", "--logprobs", "--batch", "1", "--prompts"]);
    command.arg(file.path());
    let piped = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let mut child = busy_child();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*notices(&output)), (Some(0), ""));
}

#[test]
#[cfg(unix)]
fn ctrl_c_ends_it_after_a_whole_line() {
    let child = busy_child();
    crate::signal::send(child.id(), "INT");
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(130));
    assert!(output.stdout.ends_with(b"\n") && notices(&output).contains("tokens"));
}
