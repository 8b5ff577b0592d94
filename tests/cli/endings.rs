//! How `generate` ends an answer, and what it says about that.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::refusals::assert_refused;
use crate::scratch::Scratch;
use crate::{generate, hipgraph, notices, objects, text};

/// A model that says `1`, `2`, a special token and `3`, which is its end token.
fn counting() -> Scratch {
    let model = Scratch::of("llama");
    let script = model.ids(["1", "2", "<|im_start|>", "3"]);
    model
        .reciting(&script)
        .set("eos_token_id", script[3].into())
}

fn ask(model: &Scratch, flags: &[&str]) -> Command {
    let mut command = hipgraph(&["generate", "Hi", "--backend", "cpu", "--model"]);
    command.arg(model.path()).args(flags);
    command
}

#[test]
fn an_end_token_is_not_printed_even_if_it_is_not_special() {
    let model = counting();
    assert_eq!(text(ask(&model, &[])), "12\n");
    let object = &objects(ask(&model, &[]))[0];
    assert_eq!([&object["text"], &object["finish"]], ["12", "end_token"]);
}

#[test]
fn a_stop_string_may_spell_a_special_token() {
    let object = &objects(ask(&counting(), &["--stop", "2<|im_start|>"]))[0];
    assert_eq!([&object["text"], &object["finish"]], ["1", "stop"]);
}

#[test]
fn only_an_answer_that_max_tokens_cuts_gets_a_notice() {
    let model = counting();
    let is_noted = |flags: &[&str]| {
        notices(&ask(&model, flags).output().unwrap()).contains("cut at --max-tokens")
    };
    assert!(is_noted(&["--max-tokens", "2"]));
    assert!(is_noted(&["--max-tokens", "2", "--json"]));
    assert!(!is_noted(&["--max-tokens", "4"]));
    assert!(!is_noted(&["--max-tokens", "2", "--stop", "2"]));
}

#[test]
fn a_huge_prompt_is_refused_within_a_gigabyte() {
    let model = Scratch::of("llama").write("prompt.txt", "1234567890".repeat(400_000));
    for flags in [&["--prompts"][..], &["--raw", "--prompts"]] {
        let mut command = generate(flags);
        let limit = libc::rlimit {
            rlim_cur: 1 << 30,
            rlim_max: 1 << 30,
        };
        // SAFETY: the pointer is to an `rlimit` that outlives the call.
        let cap = move || match unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        };
        // SAFETY: `cap` makes one system call, and takes no lock.
        unsafe { command.arg(model.file("prompt.txt")).pre_exec(cap) };
        assert_refused(command, 1, &["line 1", "holds 1024"]);
    }
}
