//! Weights that cannot be run are refused from their headers.

use std::fs;

use hipgraph::model::Checkpoint;
use safetensors::Dtype;

use super::{OFFLINE, User, WEIGHTS};
use crate::fixture::{self, Scratch, assert_refused};
use crate::gguf::edit::{Edited, LLAMA, VERSION, number, string};
use crate::gguf::part;

const BODY_BYTES: usize = 8 << 20;

/// A GGUF file may go on past its last tensor.
fn lengthened(Edited(mut file): Edited) -> Vec<u8> {
    file.resize(file.len() + BODY_BYTES, 0);
    file
}

/// A matrix's type follows its name, its count of dimensions and its two sizes.
fn with_iq2_s(file: Edited, matrix: &str) -> Edited {
    file.write_after(matrix, 4 + 2 * 8, &[22])
}

#[track_caller]
fn assert_refused_early(folder: &Scratch, ending: &str, words: &[&str]) {
    let user = User::of_full_hub();
    user.hub.serve(folder.path());

    assert_refused(user.locate("tiny/m"), words);
    assert!(user.sent_bytes(ending) < BODY_BYTES / 2);
    assert!(user.kept_bytes() < 10_000);
    assert_refused(user.locate_with("tiny/m", OFFLINE), &["not wholly"]);
}

#[test]
fn a_gguf_that_cannot_be_run_is_refused_from_its_header_and_not_kept() {
    let changed = |key, value| Edited::of(LLAMA).set(key, value);
    for (file, word) in [
        (changed("general.architecture", string("gemma3")), "gemma3"),
        (changed("llama.expert_count", number(8)), "expert_count"),
        (changed("llama.rope.scaling.type", string("new")), "rope"),
        (changed("llama.block_count", number(1)), "blk.1."),
        (
            with_iq2_s(Edited::of(LLAMA), "blk.1.ffn_up.weight"),
            "IQ2_S",
        ),
        (Edited::of(LLAMA).write(VERSION, &[9]), "version 9"),
        (Edited(b"<html>".into()), "not a GGUF file"),
    ] {
        let folder = Scratch::of("gguf/llama").write("llama-Q4_0.gguf", lengthened(file));

        assert_refused_early(&folder, ".gguf", &["llama-Q4_0.gguf", word]);
    }
}

#[test]
fn the_header_of_the_last_part_is_read_before_the_body_of_the_first() {
    let [first, last] = [1, 3].map(|number| Edited::of(&format!("llama3/{}", part(number))));
    let last = with_iq2_s(last, "blk.1.ffn_up.weight");
    let folder = Scratch::of("gguf/llama3")
        .write(&part(1), lengthened(first))
        .write(&part(3), lengthened(last));

    assert_refused_early(&folder, ".gguf", &[&part(3), "IQ2_S"]);
}

#[test]
fn safetensors_that_cannot_be_run_are_refused_from_their_header() {
    let folder = Scratch::of("llama").edit_tensors(|tensors| {
        let packed = (Dtype::U8, vec![BODY_BYTES], vec![0; BODY_BYTES]);
        tensors.insert("model.layers.0.mlp.up_proj.qweight".into(), packed);
    });

    assert_refused_early(&folder, WEIGHTS, &["qweight"]);
}

#[test]
fn a_long_header_is_read_whole_and_no_byte_is_fetched_twice() {
    let long = Edited::of(LLAMA).set("general.description", string(&"x".repeat(1_500_000)));
    let file = lengthened(long);
    let folder = Scratch::of("gguf/llama").write("llama-Q4_0.gguf", &file);
    for has_ranges in [true, false] {
        let user = User::new();
        user.hub.serve(folder.path());
        user.hub.change(|setup| setup.has_ranges = has_ranges);

        let located = user.locate("tiny/long").unwrap();

        assert!(fs::read(located.dir).unwrap() == file);
        assert!(!has_ranges || user.sent_bytes(".gguf") == file.len());
    }
}

#[test]
fn every_fixture_passes_the_check_of_its_headers() {
    let ggufs =
        ["llama3", "mistral", "mixed", "qwen2", "qwen3", "qwen35"].map(|it| format!("gguf/{it}"));
    let folders = fixture::NAMES
        .into_iter()
        .chain(["qwen3_5_moe", "qwen3_fp8"]);
    for name in ggufs.iter().map(String::as_str).chain(folders) {
        let user = User::of_full_hub();
        user.hub.serve(&fixture::path(name));

        let fetched = Checkpoint::open(user.locate("tiny/m").unwrap().dir).unwrap();

        let local = Checkpoint::open(fixture::path(name)).unwrap();
        let [fetched, local] = [fetched, local].map(|it| format!("{:?}", it.config()));
        assert_eq!(fetched, local);
    }
}
