//! GGUF files: the ways to name them, their configuration, and what is refused.

mod damage;
#[path = "../common/gguf_edit.rs"]
pub mod edit;
mod markers;
mod optional;
mod public_vocabularies;
mod tokenizer;

use std::fs;

use hipgraph::model::{Checkpoint, Result};
use serde_json::json;

use self::edit::{Edited, LLAMA, QWEN2, VERSION, float, list, number, string, truth};
use crate::fixture::{self, Scratch, assert_refused, read_json};

const FOLDERS: [&str; 18] = [
    "gguf/qwen35",
    "gguf/qwen35moe-merged",
    "gguf/gemma4",
    "gguf/gemma4-dense",
    "gguf/gpt-oss",
    "gguf/granitemoe",
    "gguf/qwen3moe",
    "gguf/gemma3",
    "gguf/granite",
    "gguf/smollm3",
    "gguf/yarn",
    "gguf/llama",
    "gguf/llama3",
    "gguf/mistral",
    "gguf/mistral-pieces",
    "gguf/mixed",
    "gguf/qwen2",
    "gguf/qwen3",
];

/// The name of a part of the split fixture, `gguf/llama3`.
pub fn part(number: usize) -> String {
    format!("llama3-Q4_K_M-{number:05}-of-00003.gguf")
}

fn open(file: &Edited) -> Result<Checkpoint> {
    Checkpoint::open(file.save_as(".gguf"))
}

#[test]
fn the_sizes_are_those_of_the_original_model() {
    let checkpoint = Checkpoint::open(fixture::path("gguf/qwen3")).unwrap();
    let it = checkpoint.config();
    assert_eq!(
        [it.vocab_size, it.hidden_size, it.intermediate_size],
        [408, 256, 96]
    );
    assert_eq!(
        [it.layers, it.heads, it.kv_heads, it.head_size],
        [2, 2, 1, 128]
    );
    assert_eq!(it.max_context_tokens, 1024);
}

#[test]
fn the_end_tokens_are_those_named_and_those_known_by_their_spelling() {
    for folder in FOLDERS.map(fixture::path) {
        let expected = &read_json(&folder.join("reference.json"))["end_tokens"];
        let checkpoint = Checkpoint::open(&folder).unwrap();
        assert_eq!(
            json!(checkpoint.config().end_tokens),
            *expected,
            "{folder:?}"
        );
    }
    let more = Edited::of(QWEN2)
        .set("tokenizer.ggml.eot_token_id", number(9))
        .set("tokenizer.ggml.eom_token_id", number(7))
        .set("tokenizer.ggml.eos_token_id", number(u32::MAX));
    assert_eq!(open(&more).unwrap().config().end_tokens, [0, 2, 7, 9]);
}

#[test]
fn a_file_opens_by_any_name_and_in_either_version() {
    let file = Edited::of(LLAMA);
    for saved in [
        file.save(),
        file.save_as(".GGUF"),
        file.save_as("-00001-of-00002.gguf"),
        file.write(VERSION, &[2]).save(),
    ] {
        assert_eq!(Checkpoint::open(saved).unwrap().config().hidden_size, 96);
    }
}

#[test]
fn a_split_model_opens_by_any_part_and_needs_them_all() {
    for name in [part(1), part(2), part(3)] {
        let checkpoint = Checkpoint::open(fixture::path("gguf/llama3").join(name)).unwrap();
        assert!(checkpoint.tokenizer().is_ok());
    }
    let split = || Scratch::of("gguf/llama3");
    for name in [part(1), part(3)] {
        assert_refused(split().remove(&name).open(), &[&name, "is missing"]);
    }
    let second = Edited::of(&format!("llama3/{}", part(2)));
    assert_refused(
        split().write(&part(3), &second.0).open(),
        &[&part(3), "not part 3 of 3"],
    );
    assert_refused(open(&second), &["3 parts", "name the parts"]);
}

#[test]
fn a_folder_with_several_models_lists_them() {
    let folder = Scratch::of("gguf/llama3")
        .write("mmproj-F16.gguf", "")
        .write("mtp-model-Q4_0.gguf", "")
        .write("llama3.imatrix.gguf", "")
        .write("._llama3.gguf", "");
    assert_eq!(folder.open().unwrap().config().hidden_size, 256);

    let listed = format!("one:\n  {}\n  other.gguf", part(1));
    assert_refused(folder.write("other.gguf", "").open(), &[&listed]);
}

#[test]
fn safetensors_win_over_a_gguf_file_beside_them() {
    let both = Scratch::of("llama").write("tiny.gguf", Edited::of(LLAMA).0);
    assert_eq!(both.open().unwrap().config().hidden_size, 64);

    fs::remove_file(both.file("model.safetensors")).unwrap();
    assert_eq!(both.open().unwrap().config().hidden_size, 96);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (key, value, named) in [
        ("general.architecture", string("mamba"), "mamba"),
        ("general.type", string("adapter"), "adapter"),
        ("general.type", string("mmproj"), "mmproj"),
        ("llama.expert_count", number(8), "a dense model"),
        ("llama.attention.causal", truth(false), "causal"),
        ("llama.attention.value_length", number(8), "8"),
        ("llama.final_logit_softcapping", float(30.0), "30"),
        ("llama.rope.dimension_count", number(8), "whole head"),
        ("llama.rope.scaling.yarn_ext_factor", float(0.5), "0.5"),
        ("llama.attention.scale", float(0.5), "0.5"),
        ("llama.rope.scaling.type", string("longrope"), "longrope"),
        ("llama.rope.scaling.attn_factor", float(1.5), "1.5"),
    ] {
        let file = Edited::of(LLAMA).set(key, value);
        assert_refused(open(&file), &[key, named, "does not implement"]);
    }
    let file = || Edited::of(LLAMA);
    let (name, type_position) = ("blk.1.ffn_up.weight", 20);
    for (file, named) in [
        (file().write(VERSION, &[1]), "version 1"),
        (file().write(VERSION, &[4]), "version 4"),
        (file().write(VERSION, &[0, 0, 0, 3]), "big-endian"),
        (file().write_after(name, type_position, &[16]), "as IQ2_XXS"),
        (file().write_after(name, type_position, &[35]), "as TQ2_0"),
        (file().write_after(name, type_position, &[99]), "as type 99"),
        (file().set("llama.block_count", number(1)), "tensor `blk.1."),
    ] {
        assert_refused(open(&file), &[named, "does not implement"]);
    }
}

#[test]
fn gemma_s_pattern_of_windows_is_a_number_or_a_list() {
    let file = || Edited::of("gemma3/gemma3-Q4_0.gguf");
    let described = |file| format!("{:?}", open(&file).unwrap().config());
    let key = "gemma3.attention.sliding_window_pattern";
    let listed = |period| list([1, 2, 3, 4, 5, 6].map(|layer| truth(layer % period != 0)));
    let by_turns = described(file().set(key, number(2)));

    assert_eq!(described(file().set(key, listed(6))), described(file()));
    assert_eq!(described(file().set(key, listed(2))), by_turns);
    assert_eq!(by_turns.matches("window: Some").count(), 3);
    let without = described(file().unset("gemma3.attention.sliding_window"));
    assert_eq!(without, described(file().set(key, number(1))));
}

#[test]
fn an_impossible_setting_is_named() {
    for (key, value) in [
        ("general.alignment", number(0)),
        ("llama.block_count", number(u32::MAX)),
        ("llama.block_count", string("two")),
        ("llama.attention.head_count", number(0)),
        ("llama.attention.head_count_kv", number(4)),
        ("llama.attention.layer_norm_rms_epsilon", float(-1.0)),
        ("llama.feed_forward_length", list([160; 3].map(number))),
        ("llama.feed_forward_length", list([1.5; 2].map(float))),
        ("llama.feed_forward_length", list(["a"; 2].map(string))),
        ("llama.rope.freq_base", float(f32::NAN)),
        ("llama.rope.scaling.factor", float(f32::INFINITY)),
    ] {
        assert_refused(
            open(&Edited::of(LLAMA).set(key, value)),
            &[key, "set it to"],
        );
    }
    let key = "llama.embedding_length";
    assert_refused(open(&Edited::of(LLAMA).unset(key)), &["has no", key]);
}
