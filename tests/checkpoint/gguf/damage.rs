//! Files that are cut off, absurd or changed at random.

use proptest::prelude::*;
use proptest::sample::Index;

use super::edit::{Edited, KEY_COUNT, LLAMA, QWEN2, TENSOR_COUNT, Value, number};
use super::{open, part};
use crate::fixture::{Scratch, assert_refused};

/// A matrix's name is followed by its rank, two sizes, its type and its offset.
const MATRIX: &str = "blk.1.ffn_up.weight";
const COLUMNS: usize = 4;
const ROWS: usize = 12;
const TYPE: usize = 20;
const OFFSET: usize = 24;

/// [`MATRIX`] is the last tensor that a header lists.
fn header_len(file: &Edited) -> usize {
    file.after(MATRIX).unwrap() + OFFSET + 8
}

#[test]
fn a_file_cut_off_anywhere_is_refused() {
    let whole = Edited::of(LLAMA);
    let in_header = (0..header_len(&whole) + 64).step_by(37);
    for len in in_header.chain([whole.0.len() / 2, whole.0.len() - 1]) {
        let file = Edited(whole.0[..len].into());
        assert_refused(open(&file), &["cut off", "download it again"]);
    }
}

#[test]
fn another_kind_of_file_is_named_for_what_it_is() {
    assert_refused(open(&Edited(b"<!DOCTYPE html>".into())), &["not a GGUF"]);
    let pointer = Edited(b"version https://git-lfs.github.com/spec/v1\n".into());
    assert_refused(open(&pointer), &["git lfs pull"]);
}

#[test]
fn absurd_counts_lengths_and_offsets_are_refused() {
    let file = || Edited::of(LLAMA);
    for absurd in [1 << 40, 1 << 63, u64::MAX - 31].map(u64::to_le_bytes) {
        for (file, named) in [
            (
                file().write(TENSOR_COUNT, &absurd),
                "tensors, past the limit",
            ),
            (file().write(KEY_COUNT, &absurd), "keys, past the limit"),
            (file().write_after("general.name", 4, &absurd), "64 MiB"),
            (
                file().write_after("tokenizer.ggml.tokens", 8, &absurd),
                "header",
            ),
            (
                file().write_after("tokenizer.ggml.scores", 8, &absurd),
                "64 MiB",
            ),
            (file().write_after(MATRIX, 0, &[9]), "9 dimensions"),
            (file().write_after(MATRIX, COLUMNS, &absurd), MATRIX),
            (file().write_after(MATRIX, ROWS, &absurd), MATRIX),
            (file().write_after(MATRIX, OFFSET, &absurd), MATRIX),
        ] {
            assert_refused(open(&file), &[named, "download it again"]);
        }
    }
}

#[test]
fn a_header_at_odds_with_itself_is_refused() {
    let file = || Edited::of(LLAMA);
    let nested = Value(9, [&[9, 0, 0, 0, 1][..], &[0; 19]].concat());
    for (file, named) in [
        (file().write_after(MATRIX, OFFSET, &[0; 8]), "same bytes"),
        (file().write_after(MATRIX, TYPE, &[12]), "blocks of 256"),
        (file().write_after(MATRIX, ROWS, &[128]), "[128, 96]"),
        (file().rename(MATRIX, "blk.0.ffn_up.weight"), "a second"),
        (file().rename("general.type", "general.name"), "a second"),
        (file().unset("blk.1.attn_v.bias"), "no tensor `blk.1.attn_v"),
        (
            file().set("llama.block_count", number(3)),
            "no tensor `blk.2",
        ),
        (file().set("odd", Value(13, vec![])), "unknown type 13"),
        (file().set("odd", nested), "list of lists"),
    ] {
        assert_refused(open(&file), &[named, "download it again"]);
    }
}

#[test]
fn a_rope_divisor_of_zero_is_refused() {
    let first = Edited::of(&format!("llama3/{}", part(1)));
    // Llama 3's scaling divides the lowest frequencies by 8.
    let eights = [8f32.to_le_bytes(); 4].concat();
    let position = first.0.windows(16).position(|it| it == eights).unwrap();
    let folder = Scratch::of("gguf/llama3").write(&part(1), first.write(position, &[0; 4]).0);
    assert_refused(folder.open(), &["rope_freqs.weight", "positive"]);
}

/// Bytes to write over a header: noise, or a number that is small or at the edge of its type.
fn patch() -> impl Strategy<Value = Vec<u8>> {
    let edge =
        (0..64_u32, -1..=1_i64).prop_map(|(bit, step)| (1_u64 << bit).wrapping_add_signed(step));
    prop_oneof![
        prop::collection::vec(any::<u8>(), 1..4),
        (0..32_u8).prop_map(|small| vec![small]),
        edge.prop_map(|number| number.to_le_bytes().into()),
    ]
}

proptest! {
    /// `PROPTEST_CASES` makes it run longer.
    #[test]
    fn a_header_changed_at_random_gives_an_error_or_a_model_that_keeps_its_promises(
        name in prop::sample::select(&[LLAMA, QWEN2][..]),
        patches in prop::collection::vec((any::<Index>(), patch()), 1..4),
    ) {
        let mut file = Edited::of(name);
        let len = header_len(&file);
        for (position, bytes) in patches {
            file = file.write(position.index(len), &bytes);
        }
        match open(&file) {
            Err(error) => prop_assert!(error.to_string().contains(".gguf"), "{error}"),
            Ok(checkpoint) => {
                let config = checkpoint.config();
                let mut tokens = config.end_tokens.clone();
                if let Ok(tokenizer) = checkpoint.tokenizer() {
                    tokens.extend(tokenizer.encode("the 12 é🌊<|im_end|>").unwrap_or_default());
                    let all = Vec::from_iter(0..config.vocab_size as u32);
                    prop_assert!(tokenizer.decode(&all).is_ok());
                }
                prop_assert!(tokens.iter().all(|&it| (it as usize) < config.vocab_size));
            }
        }
    }
}
