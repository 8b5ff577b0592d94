//! `--speculate` and its flags in `generate` and `bench`. A model that drafts for itself is always right.

use std::process::Command;

use serde_json::{Value, json};

use crate::refusals::assert_refused;
use crate::scratch::Scratch;
use crate::{MODEL, hipgraph, notices, objects, text};

/// It has recurrent state and an MTP head.
const HYBRID: &str = "tests/fixtures/qwen3_5";

/// The command with these words, none of which has a space.
fn on(model: &str, words: &str) -> Command {
    let mut command = hipgraph(&Vec::from_iter(words.split_whitespace()));
    command.args(["--backend", "cpu", "--model", model]);
    command
}

fn count(object: &Value, field: &str) -> u64 {
    object[field].as_u64().expect(field)
}

#[track_caller]
fn assert_same_answer(found: &Value, plain: &Value) {
    for field in ["tokens", "text", "finish"] {
        assert_eq!(found[field], plain[field], "{field}");
    }
    let [found, plain] = [found, plain].map(|it| it["logprobs"].as_array().unwrap());
    assert_eq!(found.len(), plain.len());
    for (found, plain) in found.iter().zip(plain) {
        assert!((found.as_f64().unwrap() - plain.as_f64().unwrap()).abs() < 1e-3);
    }
}

#[test]
fn every_method_gives_the_answers_of_plain_decoding() {
    let folder = Scratch::of("llama").write("prompts", "The sea, the sea, the\nA keeper\nShips\n");
    let other = "--speculate draft --draft-model tests/fixtures/sliding --draft-tokens 2";
    let own = format!("--draft-model {MODEL}");
    for (model, methods) in [
        (MODEL, &["--speculate ngram", other, &own][..]),
        (HYBRID, &["--speculate ngram", "--speculate mtp", ""]),
    ] {
        for sampling in ["", "--temperature 0.8 --seed 7 --presence-penalty 0.5"] {
            let answers = |method: &str| {
                let words = "generate --raw --logprobs --max-tokens 40 --batch 2";
                let mut command = on(model, &format!("{words} {sampling} {method}"));
                command.arg("--prompts").arg(folder.file("prompts"));
                objects(command)
            };
            let plain = answers("--speculate off");
            assert!(plain.iter().all(|it| it["drafted"] == 0));
            for method in methods {
                let found = answers(method);
                assert_eq!(found.len(), 3);
                for (found, plain) in found.iter().zip(&plain) {
                    assert_same_answer(found, plain);
                    assert!(count(found, "accepted") <= count(found, "drafted"));
                }
                let is_forced = method.contains("--speculate");
                assert!(!is_forced || count(&found[0], "drafted") > 0, "{method}");
            }
        }
    }
}

#[test]
fn drafts_are_counted_in_json_and_in_the_summary() {
    let words = "generate --prompt-tokens 5,6,7 --max-tokens 21 --speculate";
    let drafting = |mode| {
        let flags = format!("draft --draft-model {MODEL} --draft-tokens 4 --mode {mode}");
        on(MODEL, &format!("{words} {flags}"))
    };
    // The prompt's step gives one token, and four rounds give five each.
    for mode in ["graph", "eager"] {
        let answer = objects(drafting(mode)).remove(0);
        assert_eq!([&answer["drafted"], &answer["accepted"]], [16, 16]);
    }
    let summary = notices(&drafting("graph").output().unwrap());
    assert!(summary.contains("21 tokens") && summary.contains("16 of 16 drafts"));
    let plain = notices(&on(MODEL, &format!("{words} off")).output().unwrap());
    assert!(plain.contains("21 tokens") && !plain.contains("drafts"));
}

#[test]
fn an_answer_can_end_in_the_middle_of_a_round() {
    let model = Scratch::of("llama");
    let script = model.ids(["1", "2", "3", "4", "5", "6", "7"]);
    let model = model.reciting(&script);
    let model = model.set("eos_token_id", script[5].into());
    let path = model.path().to_str().unwrap();
    for (flags, expected) in [
        ("--stop 34", json!(["12", "stop", 3])),
        ("--max-tokens 3", json!(["123", "max_tokens", 2])),
        ("", json!(["12345", "end_token", 5])),
    ] {
        let command = || {
            let words = format!("generate Hi --speculate draft --draft-tokens 7 {flags}");
            let mut command = on(path, &words);
            command.args(["--draft-model", path]);
            command
        };
        let it = objects(command()).remove(0);
        assert_eq!(json!([it["text"], it["finish"], it["accepted"]]), expected);
        assert_eq!(it["drafted"], 7);
        assert_eq!(text(command()).trim_end(), expected[0]);
    }
}

#[test]
fn quantize_reaches_a_draft_model_unless_that_is_quantised() {
    let answer = |model: &str, flags: &str| {
        let words = "generate --prompt-tokens 5,6,7 --max-tokens 21 --logprobs --quantize q4_0";
        objects(on(model, &format!("{words} {flags}"))).remove(0)
    };
    // It is always right only if it is quantised as its target is.
    let own = answer(MODEL, &format!("--speculate draft --draft-model {MODEL}"));
    assert_eq!([&own["drafted"], &own["accepted"]], [15, 15]);

    let model = "tests/fixtures/qwen3";
    let packed = answer(
        model,
        &format!("--speculate draft --draft-model {model}_fp8"),
    );
    assert_same_answer(&packed, &answer(model, "--speculate off"));
    assert!(count(&packed, "drafted") > 0);
}

#[test]
fn auto_says_why_it_does_without_a_head() {
    let damaged = Scratch::of("qwen3_5").edit_tensors(|it| _ = it.remove("mtp.fc.weight"));
    let said = |model: &str, flags: &str| {
        let words = format!("generate --prompt-tokens 5,6,7 --max-tokens 2 {flags}");
        let output = on(model, &words).output().unwrap();
        assert!(output.status.success(), "{}", notices(&output));
        notices(&output)
    };
    let path = damaged.path().to_str().unwrap();
    let notice = said(path, "");
    assert!(
        notice.contains("MTP head") && notice.contains("fc.weight"),
        "{notice}"
    );
    assert!(!said(path, "--speculate ngram").contains("MTP head"));
    assert!(!said(HYBRID, "").contains("MTP head"));
}

#[test]
fn a_flag_that_cannot_apply_is_a_usage_error() {
    for (flags, named) in [
        ("--speculate fast", "--speculate"),
        ("--draft-tokens 0", "--draft-tokens"),
        ("--draft-tokens 16", "--draft-tokens"),
        ("--speculate off --draft-tokens 3", "--draft-tokens"),
        ("--speculate draft", "--draft-model"),
        ("--speculate off --draft-model x", "--draft-model"),
        ("--speculate ngram --draft-model x", "--draft-model"),
        ("--speculate mtp --draft-model x", "--draft-model"),
    ] {
        for command in ["generate Hi", "chat", "serve --port 0", "bench"] {
            assert_refused(on(MODEL, &format!("{command} {flags}")), 2, &[named]);
        }
    }
    for (flags, named) in [
        ("--draft-tokens 3", "--draft-tokens"),
        ("--accept 2", "--accept"),
        ("--accept 2 --speculate auto", "--accept"),
        ("--accept 2 --draft-model x", "--accept"),
        ("--accept 0.5 --speculate ngram", "--accept"),
        ("--accept nan --speculate ngram", "--accept"),
    ] {
        assert_refused(on(MODEL, &format!("bench {flags}")), 2, &[named]);
    }
}

#[test]
fn what_the_models_cannot_do_is_refused_by_flag_and_name() {
    for (model, draft, cause) in [
        (MODEL, "tests/fixtures/mistral", "vocabulary"),
        (HYBRID, HYBRID, "recurrent"),
        (MODEL, "./absent", "does not exist"),
        // Only random weights may have a shape for their draft model.
        (MODEL, "smollm2-135m", "does not exist"),
    ] {
        let command = on(model, &format!("generate Hi --raw --draft-model {draft}"));
        assert_refused(command, 1, &[&format!("--draft-model {draft}"), cause]);
    }
    let headless = on(MODEL, "generate Hi --speculate mtp");
    assert_refused(headless, 1, &["--speculate mtp", "head"]);
    let past = on(
        MODEL,
        "bench --speculate ngram --draft-tokens 2 --accept 3.5",
    );
    assert_refused(past, 1, &["--accept", "3.5"]);
}

const BENCH: &str = "bench --context 8 --tokens 41 --runs 1";

#[test]
fn bench_drafts_only_if_it_is_asked_to() {
    let case = |flags: &str| {
        let it = objects(on(MODEL, &format!("{BENCH} {flags}"))).remove(1);
        assert!(it["synthetic_acceptance"].is_null());
        let flags = json!([it["speculate"], it["draft_model"], it["draft_tokens"]]);
        (flags, it["tokens_per_round"].as_f64().unwrap())
    };
    assert_eq!(case(""), (json!(["off", null, null]), 1.0));
    let own = format!("--draft-model {MODEL}");
    assert_eq!(case(&own).0, json!(["auto", MODEL, null]));
    assert_eq!(
        case(&format!("{own} --speculate draft --draft-tokens 5")),
        (json!(["draft", MODEL, 5]), 6.0)
    );
}

#[test]
fn bench_times_rounds_of_a_synthetic_acceptance_and_says_so() {
    let own = format!("draft --draft-model {MODEL}");
    for (model, method) in [(MODEL, "ngram"), (MODEL, &own), (HYBRID, "mtp")] {
        let flags = format!("--batch 2 --draft-tokens 3 --accept 2.5 --speculate {method}");
        let lines = objects(on(model, &format!("{BENCH} {flags}")));
        assert_eq!(lines.len(), 2);
        for line in lines {
            assert_eq!(line["synthetic_acceptance"], 2.5);
            let mean = line["tokens_per_round"].as_f64().unwrap();
            assert!((mean - 2.5).abs() < 0.1, "{line}");
        }
    }
    let table = text(on(MODEL, &format!("{BENCH} --speculate ngram --accept 8")));
    assert!(table.contains("synthetic") && table.contains("no measured gain"));
    assert!(
        table.contains("tok/round") && table.ends_with(" 8.00\n"),
        "{table}"
    );
    assert!(!text(on(MODEL, &format!("{BENCH} --speculate ngram"))).contains("synthetic"));
}

#[test]
fn bench_counts_every_token_in_its_rate_and_the_weights_once_a_round() {
    // A run of one step.
    let figures = |flags: &str| {
        let line = objects(on(MODEL, &format!("bench --tokens 2 --runs 1 {flags}"))).remove(1);
        let field = |name: &str| line[name].as_f64().unwrap();
        let seconds = field("median_step_microseconds") / 1e6;
        let bytes = field("bandwidth_share") * field("read_bytes_per_second") * seconds;
        [field("tokens_per_second") * seconds, bytes]
    };
    let [plain_tokens, plain_bytes] = figures("");
    let [tokens, bytes] = figures("--speculate ngram --accept 4");
    for (found, expected) in [(plain_tokens, 1.0), (tokens, 4.0), (bytes, plain_bytes)] {
        assert!((found / expected - 1.0).abs() < 0.01, "{found}, {expected}");
    }
}
