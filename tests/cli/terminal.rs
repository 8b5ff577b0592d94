//! Neither a reply nor a model's files can control the terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};

use crate::scratch::Scratch;
use crate::{hipgraph, notices, text};

fn command(model: &Scratch, args: &[&str]) -> Command {
    let mut command = hipgraph(args);
    command
        .args(["--backend", "cpu", "--max-tokens", "5", "--model"])
        .arg(model.path());
    command
}

/// What reaches a terminal that is the command's standard output.
fn on_terminal(mut command: Command) -> String {
    let mut ends = [0; 2];
    let [ours, theirs] = &mut ends;
    // SAFETY: the two pointers are valid, and the other three may be null.
    let status = unsafe { libc::openpty(ours, theirs, null_mut(), null(), null()) };
    assert_eq!(status, 0);
    // SAFETY: `openpty` has just opened each, and nothing else owns it.
    let [ours, theirs] = ends.map(|it| unsafe { OwnedFd::from_raw_fd(it) });
    command
        .stdin(Stdio::piped())
        .stdout(theirs)
        .stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    // `generate` may end without reading it.
    let _ = child.stdin.take().unwrap().write_all(b"Hi\n");
    assert!(child.wait().unwrap().success());
    drop(command);
    let mut shown = Vec::new();
    // A terminal that has been closed gives an error after its last byte.
    File::from(ours).read_to_end(&mut shown).unwrap_err();
    String::from_utf8(shown).unwrap()
}

#[test]
fn a_reply_is_escaped_on_a_terminal_and_exact_in_a_pipe() {
    let model = Scratch::of("mistral");
    let script = model.ids(["<0x1B>", "<0x07>", "<0xC2>", "<0x9B>", "<0x0D>"]);
    let model = model.reciting(&script);

    assert_eq!(
        text(command(&model, &["generate", "Hi"])),
        "\x1b\x07\u{9b}\r\n"
    );
    for (args, expected) in [
        (&["generate", "Hi"][..], r"\u001b\u0007\u009b\u000d"),
        (&["chat"], r"\u001b\u0007\u009b\u000d"),
        (&["generate", "Hi", "--json"], r"\u001b\u0007\u009b\r"),
    ] {
        let shown = on_terminal(command(&model, args));
        assert!(shown.contains(expected), "{shown:?}");
    }
}

#[test]
fn what_a_models_files_say_is_escaped_in_a_message() {
    let title = "\x1b]0;title\x07";
    let raising = format!("{{{{ raise_exception('{title}') }}}}");
    for model in [
        Scratch::of("llama").write("chat_template.jinja", raising),
        Scratch::of("llama").edit_tensors(|tensors| {
            let tensor = tensors["model.norm.weight"].clone();
            tensors.insert(format!("model.layers.0.{title}"), tensor);
        }),
    ] {
        let log = notices(&command(&model, &["generate", "Hi"]).output().unwrap());
        assert!(log.contains(r"\u001b]0;title\u0007"), "{log:?}");
    }
}
