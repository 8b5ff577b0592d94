//! `hipgraph chat`, with its lines on standard input.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::process::{Child, Stdio};

use hipgraph::Device;
use hipgraph::model::{Checkpoint, Decoder, DecoderOptions, Message, Request, Speculation};

use crate::refusals::assert_refused;
use crate::{MODEL, hipgraph, notices};

fn chat(model: impl AsRef<OsStr>, flags: &[&str], lines: &str) -> Child {
    let mut command = hipgraph(&["chat", "--backend", "cpu", "--model"]);
    command
        .arg(model)
        .args(flags)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(lines.as_bytes())
        .unwrap();
    child
}

fn copy_of(files: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in files {
        fs::copy(format!("{MODEL}/{file}"), folder.path().join(file)).unwrap();
    }
    folder
}

/// The library's greedy reply of six tokens, with no drafts.
fn reply(messages: &[Message]) -> String {
    let checkpoint = Checkpoint::open(MODEL).unwrap();
    let (tokenizer, mut options) = (checkpoint.tokenizer().unwrap(), DecoderOptions::default());
    options.speculate = Speculation::Off;
    let mut decoder = Decoder::new(&Device::cpu(), &checkpoint, &options, |_| ()).unwrap();
    let request = Request::new(tokenizer.encode_chat(messages).unwrap(), 6);
    let tokens = decoder
        .generate([request])
        .unwrap()
        .map(|it| it.unwrap().id);
    tokenizer.decode(&Vec::from_iter(tokens)).unwrap()
}

#[test]
fn each_reply_follows_the_whole_conversation_until_it_is_cleared() {
    let (system, question) = (Message::system("Be brief."), Message::user("And then?"));
    let mut messages = vec![system.clone(), Message::user("The sea")];
    let first = reply(&messages);
    messages.extend([Message::assistant(&first), question.clone()]);
    let (second, afresh) = (reply(&messages), reply(&[system, question]));
    assert_ne!(second, afresh);

    let lines = "\u{feff}The sea\r\n\r\nAnd then?\r\n/clear\r\nAnd then?";
    // With those drafts, a reply ends in the middle of a round.
    for drafts in [&[][..], &["--speculate", "draft", "--draft-model", MODEL]] {
        let flags = [&["--system", "Be brief.", "--max-tokens", "6"], drafts].concat();
        let output = chat(MODEL, &flags, lines).wait_with_output().unwrap();

        assert!(output.status.success(), "{}", notices(&output));
        assert_eq!(
            String::from_utf8(output.stdout).unwrap(),
            format!("{first}\n{second}\n{afresh}\n")
        );
    }
}

#[test]
fn a_full_context_forgets_the_oldest_turns_and_a_long_message_is_refused_alone() {
    let lines = format!("The sea\n{}\nAnd then?\n", "x q ".repeat(40));
    let output = chat(MODEL, &["--context", "48", "--max-tokens", "6"], &lines)
        .wait_with_output()
        .unwrap();

    let log = notices(&output);
    assert!(
        log.contains("holds 48") && log.contains("forgotten"),
        "{log}"
    );
    let [first, last] = ["The sea", "And then?"].map(|text| reply(&[Message::user(text)]));
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        format!("{first}\n{last}\n")
    );
}

#[test]
#[cfg(unix)]
fn ctrl_c_stops_a_reply_and_the_chat_goes_on() {
    let model = copy_of(&[
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]);
    let config = fs::read_to_string(format!("{MODEL}/config.json")).unwrap();
    let longer = config.replace("embeddings\": 1024", "embeddings\": 8192");
    fs::write(model.path().join("config.json"), longer).unwrap();
    // The penalty makes it repeat one token until the context is full.
    let flags = ["--frequency-penalty", "-2", "--presence-penalty", "-2"];
    let mut child = chat(
        model.path(),
        &flags,
        &format!("The sea\n{}\n", "x q ".repeat(5000)),
    );
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

    crate::signal::send(child.id(), "INT");

    let output = child.wait_with_output().unwrap();
    let log = notices(&output);
    assert_eq!(output.status.code(), Some(0), "{log}");
    assert!(
        !log.contains("filled the context") && log.contains("holds 8192"),
        "{log}"
    );
}

#[test]
fn a_model_with_no_template_is_refused() {
    let base = copy_of(&["config.json", "model.safetensors", "tokenizer.json"]);
    let mut command = hipgraph(&["chat", "--backend", "cpu", "--model"]);
    command.arg(base.path());
    assert_refused(command, 1, &["no default chat template"]);
}

#[test]
fn commands_are_not_sent_to_the_model() {
    for last in ["/exit", "/bye", " /quit "] {
        let lines = format!("/help\n/no_think\n{last}\nThe sea\n");
        let child = chat(MODEL, &["--max-tokens", "6"], &lines);

        let output = child.wait_with_output().unwrap();

        let log = notices(&output);
        assert!(output.status.success(), "{log}");
        assert_eq!(log.matches("/clear starts").count(), 2, "{log}");
        assert_eq!(log.matches("cut at --max-tokens 6").count(), 1, "{log}");
        let expected = reply(&[Message::user("/no_think")]) + "\n";
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    }
}
