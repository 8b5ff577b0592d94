//! Prompts from standard input and from files.

use std::fs::File;
use std::io::{Seek, Write};
use std::process::Command;

use serde_json::Value;

use crate::refusals::assert_refused;
use crate::{generate, objects};

fn fed(args: &[&str], input: impl AsRef<[u8]>) -> Command {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_ref()).unwrap();
    file.rewind().unwrap();
    let mut command = generate(&["--max-tokens", "1"]);
    command.args(args).stdin(file);
    command
}

fn prompt_tokens(command: Command) -> Vec<Value> {
    let prompt = |object: Value| object["prompt_tokens"].clone();
    objects(command).into_iter().map(prompt).collect()
}

#[test]
fn a_dash_takes_standard_input_as_the_one_prompt_however_it_was_saved() {
    let prompt = "The café\n\n by the sea ";
    let windows = format!("\u{feff}{}\r\n", prompt.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let expected = prompt_tokens(fed(&[prompt], ""));
    for input in [
        prompt.into(),
        format!("{prompt}\n").into_bytes(),
        windows.into(),
        utf16,
    ] {
        assert_eq!(prompt_tokens(fed(&["-"], input)), expected);
    }
}

#[test]
fn standard_input_that_is_no_prompt_is_named() {
    for (input, word) in [
        (&b""[..], "empty"),
        (b" \n", "empty"),
        (b"a\ncaf\xe9", "line 2"),
        (b"H\0i\0", "NUL"),
    ] {
        assert_refused(fed(&["-"], input), 1, &["standard input", word]);
    }
}

#[test]
fn files_joined_end_to_end_give_the_prompts_of_each() {
    assert_eq!(
        prompt_tokens(fed(&["--prompts", "-"], "\u{feff}Hi\r\n\u{feff}Bye\r\n")),
        prompt_tokens(fed(&["--prompts", "-"], "Hi\nBye"))
    );
}

#[test]
fn a_prompt_past_the_limit_is_refused_before_the_model_is_opened() {
    let mut command = crate::hipgraph(&["generate", "--model", "./absent", "--prompts"]);
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "Hi\n{}", "x ".repeat((2 << 20) + 1)).unwrap();
    command.arg(file.path());
    assert_refused(command, 1, &["line 2", "4 MiB"]);
}

#[test]
#[cfg(unix)]
fn input_with_no_end_is_refused() {
    for (args, limit) in [(&["-"][..], "4 MiB"), (&["--prompts", "-"], "256 MiB")] {
        let mut command = generate(args);
        command.stdin(File::open("/dev/zero").unwrap());
        assert_refused(command, 1, &["standard input", limit]);
    }
}

#[test]
fn a_kv_cache_that_is_too_small_for_the_batch_gives_the_same_answers() {
    // A mebibyte is 128 pages of this model, and each prompt takes one.
    let prompts = String::from_iter((0..130).map(|number| format!("{number}\n")));
    let answers = |flags: &[&str]| {
        let args = [&["--raw", "--prompts", "-", "--batch", "130"], flags].concat();
        let tokens = |object: Value| object["tokens"].clone();
        Vec::from_iter(objects(fed(&args, &prompts)).into_iter().map(tokens))
    };
    let roomy = answers(&[]);
    assert_eq!(roomy.len(), 130);
    assert_eq!(answers(&["--kv-cache", "1", "--no-blas"]), roomy);
}
