//! `generate`, `bench` and `serve` on several ranks, when all goes well or is refused at the start.

use std::io::Write;
use std::process::{Child, Command, Output, Stdio};
use std::thread;

use hipgraph::Device;
use serde_json::{Value, json};

use crate::endings::{assert_all_end, children_of};
use crate::harness::{Case, Outcome, cases};
use crate::ranks::Launch;
use crate::server::{Server, TEXT, events, json_of, signal, text_of};

pub const CASES: &[Case] = cases![
    Everywhere:
        generate_starts_its_ranks_and_answers_as_one_device_does,
        under_a_launcher_only_rank_0_reads_and_writes,
        bench_compares_graph_and_eager_on_all_ranks,
        serve_answers_a_batch_that_joins_and_cancels;
    Cpu:
        speculation_is_off_with_a_notice_if_it_was_asked_for,
        sizes_that_do_not_divide_are_refused_by_name,
        a_launch_that_makes_no_sense_is_refused;
    Gpus:
        more_ranks_than_cards_are_refused;
];

pub const LLAMA: &str = "tests/fixtures/llama";
pub const GENERATE: [&str; 6] = ["generate", "--raw", "--max-tokens", "8", "--prompts", "-"];
const PROMPTS: &str = "The lighthouse\nThe sea was\n";

/// The command with no ranks, and with its three streams piped.
fn whole(launch: &Launch, model: &str, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipgraph"));
    command.args(args).args(["--model", model]);
    command.args(["--backend", &launch.backend.to_string()]);
    command
        .env("HF_HUB_OFFLINE", "1")
        .env_remove("HIPGRAPH_API_KEY");
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// It starts its ranks itself, unless it is then prepared as one.
pub fn split(launch: &Launch, model: &str, args: &[&str]) -> Command {
    let mut command = whole(launch, model, args);
    command.args(["--tensor-parallel", &launch.ranks.to_string()]);
    if let Some(card) = launch.shared_card {
        command.args(["--device", &card.to_string()]);
    }
    launch.prepare(&mut command);
    command
}

pub fn start_rank(launch: &Launch, rank: usize, model: &str, args: &[&str]) -> Child {
    let mut command = split(launch, model, args);
    launch.prepare_rank(&mut command, rank);
    command.spawn().unwrap()
}

pub fn answer(mut child: Child) -> Output {
    (child.stdin.take().unwrap().write_all(PROMPTS.as_bytes())).unwrap();
    child.wait_with_output().unwrap()
}

#[track_caller]
pub fn text(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The one error that a command must end with.
#[track_caller]
pub fn refusal(output: Output) -> String {
    let notices = String::from_utf8(output.stderr).unwrap();
    let errors = Vec::from_iter(notices.lines().filter(|it| it.starts_with("error: ")));
    assert!(
        output.status.code() == Some(1) && errors.len() == 1,
        "{}: {notices}",
        output.status
    );
    errors[0].into()
}

fn generate_starts_its_ranks_and_answers_as_one_device_does(device: &Device) -> Outcome {
    let launch = Launch::new(device, 4);
    let output = answer(split(&launch, LLAMA, &GENERATE).spawn()?);
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("on 4 ranks of "),
        "{output:?}"
    );
    assert_eq!(
        text(output),
        text(answer(whole(&launch, LLAMA, &GENERATE).spawn()?))
    );
    Ok(())
}

fn under_a_launcher_only_rank_0_reads_and_writes(device: &Device) -> Outcome {
    let launch = Launch::new(device, 2);
    let expected = text(answer(whole(&launch, LLAMA, &GENERATE).spawn()?));
    let mut follower = start_rank(&launch, 1, LLAMA, &GENERATE);
    let _never_closed = follower.stdin.take();
    let output = answer(start_rank(&launch, 0, LLAMA, &GENERATE));
    assert_eq!(text(output), expected);
    assert_eq!(text(follower.wait_with_output()?), "");
    Ok(())
}

fn bench_compares_graph_and_eager_on_all_ranks(device: &Device) -> Outcome {
    let args = [
        "bench",
        "--json",
        "--batch",
        "1,3",
        "--context",
        "4",
        "--tokens",
        "4",
        "--runs",
        "1",
    ];
    let lines = text(split(&Launch::new(device, 2), LLAMA, &args).output()?);
    assert_eq!(lines.lines().count(), 4);
    for line in lines.lines() {
        let line: Value = serde_json::from_str(line)?;
        assert!(line["tensor_parallel"] == 2 && line["tokens_per_second"].as_f64() > Some(0.0));
    }
    Ok(())
}

pub const SERVE: [&str; 7] = ["serve", "--port", "0", "--batch", "4", "--kv-cache", "8"];

pub fn ask(prompt: &str, max_tokens: usize, stream: bool) -> Value {
    json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "stream": stream})
}

fn serve_answers_a_batch_that_joins_and_cancels(device: &Device) -> Outcome {
    let launch = Launch::new(device, 2);
    let prompts = [
        "The lighthouse",
        "The sea was",
        "Every night",
        "A keeper",
        "Ships",
    ];
    let complete = |server: &Server, prompt| {
        text_of(&json_of(server.post(TEXT, &ask(prompt, 10, false)))).to_owned()
    };
    let alone = Server::start(whole(&launch, LLAMA, &SERVE));
    let expected = prompts.map(|prompt| complete(&alone, prompt));
    drop(alone);

    let mut server = Server::start(split(&launch, LLAMA, &SERVE));
    let (followers, captures) = (
        children_of(&server.child),
        server.metric("graph_captures_total"),
    );
    assert_eq!(followers.len(), 1);
    let mut long = [0, 1].map(|_| events(server.post(TEXT, &ask("The", 900, true))));
    assert!(long.iter_mut().all(|stream| stream.next().is_some()));
    let [cancelled, mut running] = long;
    let answers = thread::scope(|scope| {
        let server = &server;
        let clients = prompts.map(|prompt| scope.spawn(move || complete(server, prompt)));
        drop(cancelled);
        clients.map(|client| client.join().unwrap())
    });
    assert_eq!(answers, expected);
    assert!(running.next().is_some());
    drop(running);
    server.wait_for_metric("kv_held_pages", 0.0);
    assert_eq!(server.metric("graph_captures_total"), captures);

    // A service manager signals every process, and the last answer must still be finished.
    let mut last = events(server.post(TEXT, &ask("The", 40, true)));
    last.next();
    signal::send(followers[0], "TERM");
    server.signal("TERM");
    assert_eq!(last.last().unwrap(), "[DONE]");
    let (status, notices) = server.wait();
    assert!(status.success(), "{notices}");
    assert_all_end(&followers);
    Ok(())
}

fn speculation_is_off_with_a_notice_if_it_was_asked_for(device: &Device) -> Outcome {
    for (flags, notices) in [
        (&[][..], 0),
        (&["--speculate", "off"], 0),
        (&["--speculate", "ngram"], 1),
        (&["--draft-tokens", "2"], 1),
        // No rank looks for it.
        (&["--draft-model", "./absent"], 1),
    ] {
        let args = [&["generate", "Hello", "--json", "--max-tokens", "8"], flags].concat();
        let output = split(&Launch::new(device, 2), LLAMA, &args).output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(log.matches("Speculation is off").count(), notices, "{log}");
        assert_eq!(serde_json::from_str::<Value>(&text(output))?["drafted"], 0);
    }
    let args = [
        "bench",
        "--tokens",
        "4",
        "--json",
        "--speculate",
        "ngram",
        "--accept",
        "2",
    ];
    let lines = text(split(&Launch::new(device, 2), LLAMA, &args).output()?);
    let line: Value = serde_json::from_str(lines.lines().next().unwrap())?;
    assert_eq!(
        json!([
            line["speculate"],
            line["synthetic_acceptance"],
            line["tokens_per_round"]
        ]),
        json!(["off", null, 1.0])
    );
    Ok(())
}

fn sizes_that_do_not_divide_are_refused_by_name(device: &Device) -> Outcome {
    for (model, ranks, cause, choices) in [
        ("qwen2", 2, "7 heads (num_attention_heads)", "[1]"),
        ("llama3", 3, "2 KV heads (num_key_value_heads)", "[1, 2]"),
        ("llama3", 6, "width of 100 (intermediate_size)", "[1, 2]"),
        (
            "gguf/llama3",
            2,
            "256 columns of attn_output do not divide into whole quantised blocks of 256",
            "[1]",
        ),
    ] {
        let (launch, model) = (
            Launch::new(device, ranks),
            format!("tests/fixtures/{model}"),
        );
        let error = refusal(answer(split(&launch, &model, &GENERATE).spawn()?));
        assert!(error.contains(cause) && error.ends_with(choices), "{error}");
    }
    Ok(())
}

fn a_launch_that_makes_no_sense_is_refused(device: &Device) -> Outcome {
    let launch = Launch::new(device, 2);
    for (name, value, wanted) in [
        (
            "WORLD_SIZE",
            "3",
            "--tensor-parallel is 2, but WORLD_SIZE is 3",
        ),
        ("RANK", "2", "RANK is `2`; set it to a number below 2"),
        ("MASTER_ADDR", "", "MASTER_ADDR is not set"),
        ("MASTER_PORT", "65535", "MASTER_PORT is `65535`"),
        (
            "HIPGRAPH_NCCL_LIBRARY",
            "",
            "several ranks need RCCL or NCCL",
        ),
        (
            "HIPGRAPH_NCCL_LIBRARY",
            "/absent.so",
            "/absent.so does not load",
        ),
    ] {
        let mut command = split(&launch, LLAMA, &["generate", "Hello"]);
        launch.prepare_rank(&mut command, 0);
        let error = refusal(command.env(name, value).output()?);
        assert!(error.contains(wanted), "{error}");
    }
    // The ranks that it has started do not repeat its error.
    let mut command = split(&Launch::new(device, 4), LLAMA, &["generate", "Hello"]);
    refusal(command.env("HIPGRAPH_NCCL_LIBRARY", "").output()?);
    Ok(())
}

fn more_ranks_than_cards_are_refused(device: &Device) -> Outcome {
    let mut launch = Launch::new(device, device.info().backend.device_count()? + 1);
    launch.shared_card = None;
    let error = refusal(split(&launch, LLAMA, &["generate", "Hello"]).output()?);
    assert!(
        error.contains(&format!("needs {} GPUs", launch.ranks)),
        "{error}"
    );
    Ok(())
}
