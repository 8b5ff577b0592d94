//! The commands on GGUF files.

#[path = "../common/gguf_edit.rs"]
mod edit;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use self::edit::{Edited, LLAMA, MISTRAL, NORMAL, QWEN2, number, string};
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
fn an_end_of_turn_marker_typed_as_text_ends_the_reply_unprinted() {
    let reply = |file: Edited| {
        let args = ["generate", "--prompt-tokens", "5,6,7", "--max-tokens", "6"];
        objects(on(file.save().path(), &args)).remove(0)
    };
    let usual = reply(Edited::of(LLAMA));
    let first = usual["tokens"][0].as_u64().unwrap() as usize;
    assert_eq!(usual["tokens"].as_array().unwrap().len(), 6);
    let ended = reply(
        Edited::of(LLAMA)
            .respell(&[(first, "<|eot_id|>")])
            .retype(first, NORMAL),
    );
    assert_eq!(ended["tokens"], serde_json::json!([first]));
    assert_eq!(ended["text"], "");
}

/// Joins each layer's queries, keys and values, as the converter's `--fuse-qkv` does. `part` is
/// `weight` or `bias`.
fn fused(file: Edited, part: &str) -> Edited {
    file.change_tensors(|tensors| {
        for layer in 0..2 {
            let mut take = |name| tensors.remove(&format!("blk.{layer}.attn_{name}.{part}"));
            let mut joined = take("q").unwrap();
            for next in ["k", "v"].map(|name| take(name).unwrap()) {
                *joined.shape.last_mut().unwrap() += next.shape.last().unwrap();
                joined.bytes.extend(next.bytes);
            }
            tensors.insert(format!("blk.{layer}.attn_qkv.{part}"), joined);
        }
    })
}

#[test]
fn other_ways_to_store_a_model_give_the_same_logits() {
    let logprobs = |file: &Edited| {
        let args = ["generate", "--prompt-tokens", "5,6,7", "--max-tokens", "4"];
        let saved = file.save();
        let mut command = on(&saved, &args);
        command.arg("--logprobs");
        objects(command)[0]["logprobs"].as_array().unwrap().clone()
    };
    for name in [LLAMA, MISTRAL, QWEN2] {
        let file = Edited::of(name);
        let expected = logprobs(&file);
        let padded = file.clone().change_tensors(|tensors| {
            for tensor in tensors.values_mut() {
                tensor.shape.extend([1, 1]);
            }
        });
        assert_eq!(logprobs(&padded), expected, "{name}");
        // Only these tensors have one type for all three.
        let part = if name == MISTRAL { "weight" } else { "bias" };
        assert_eq!(logprobs(&fused(file, part)), expected, "{name}");
    }
}

#[test]
fn a_sliding_window_changes_only_what_follows_a_longer_context() {
    let tokens = |window| {
        let file = Edited::of(LLAMA).set("llama.attention.sliding_window", number(window));
        let args = ["generate", "--prompt-tokens", "5,6,7", "--max-tokens", "12"];
        objects(on(file.save().path(), &args)).remove(0)["tokens"].clone()
    };
    let [slid, whole] = [3, 0].map(tokens);
    assert_eq!(slid[0], whole[0]);
    assert_ne!(slid, whole);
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
