//! What llama.cpp lets a file leave out, or write in another form.

use hipgraph::model::{Checkpoint, Message, Result};

use super::edit::{
    Edited, F32, LLAMA, MISTRAL, MISTRAL_PIECES, Q8_0, QWEN2, TYPES, Tensor, float, list, number,
    string,
};
use super::open;
use super::tokenizer::{built, encoded};
use crate::fixture::assert_refused;

const BEGIN: &str = "tokenizer.ggml.bos_token_id";
const END: &str = "tokenizer.ggml.eos_token_id";
const SCORES: &str = "tokenizer.ggml.scores";
const TEXT: &str = "In 1234567 years, SHE'S here and I'LL/we'll go!";

fn config(opened: Result<Checkpoint>) -> String {
    format!("{:?}", opened.unwrap().config())
}

#[test]
fn a_size_may_be_listed_for_each_layer_if_all_are_equal() {
    let expected = config(open(&Edited::of(LLAMA)));
    for (key, size) in [
        ("llama.feed_forward_length", 160),
        ("llama.attention.head_count", 6),
        ("llama.attention.head_count_kv", 2),
    ] {
        let listed = |sizes: [u32; 2]| open(&Edited::of(LLAMA).set(key, list(sizes.map(number))));
        assert_eq!(config(listed([size, size])), expected);
        assert_refused(listed([size, 2 * size]), &[key, "layers that differ"]);
    }
}

#[test]
fn a_shape_may_end_in_dimensions_of_one() {
    let with_shape = |name: &str, shape: &[usize]| {
        open(&Edited::of(LLAMA).change_tensors(|tensors| {
            tensors.get_mut(name).unwrap().shape = shape.into();
        }))
    };
    let expected = config(open(&Edited::of(LLAMA)));
    let norm = "output_norm.weight";
    for (name, shape) in [
        (norm, &[96, 1][..]),
        ("token_embd.weight", &[96, 400, 1, 1]),
    ] {
        assert_eq!(config(with_shape(name, shape)), expected);
    }
    assert_refused(with_shape(norm, &[48, 2]), &[norm, "calls for [96]"]);
    assert_refused(with_shape(norm, &[1, 96]), &[norm, "calls for [96]"]);
}

#[test]
fn fused_queries_keys_and_values_must_have_their_size_and_stand_alone() {
    let name = "blk.0.attn_qkv.bias";
    let with_fused = |len: usize, type_number| {
        open(&Edited::of(LLAMA).change_tensors(|tensors| {
            let zeros = Tensor {
                shape: vec![len],
                bytes: vec![0; 4 * len],
                type_number,
            };
            tensors.insert(name.into(), zeros);
        }))
    };
    assert_refused(with_fused(96, F32), &[name, "calls for [160]"]);
    assert_refused(with_fused(160, Q8_0), &[name, "quantised"]);
    assert_refused(with_fused(160, F32), &["a second `blk.0.attn_q.bias`"]);
}

#[test]
fn without_scores_tokens_merge_in_the_order_of_their_ids() {
    for file in [LLAMA, MISTRAL_PIECES].map(Edited::of) {
        let expected = encoded(&file, TEXT);
        assert_eq!(encoded(&file.unset(SCORES), TEXT), expected);
    }
    // 266 is `▁▁`, which would take the space of the later `▁and`.
    let file = Edited::of(LLAMA).unset(SCORES);
    assert_eq!(encoded(&file, " and"), [1, 354, 268]);
}

#[test]
fn scores_may_be_infinite_and_lists_may_outlast_the_tokens() {
    let expected = encoded(&Edited::of(LLAMA), TEXT);
    let falling = |len| (0..len).map(|id| -(id as f32));
    for scores in [
        list(falling(401).map(float)),
        list(falling(399).chain([f32::NEG_INFINITY]).map(float)),
    ] {
        let file = Edited::of(LLAMA).set(SCORES, scores);
        assert_eq!(encoded(&file, TEXT), expected);
    }
    let types = list((0..500).map(|_| number(1)));
    let file = Edited::of(LLAMA).set(TYPES, types);
    assert_eq!(encoded(&file, TEXT), expected);
}

#[test]
fn without_a_pre_tokenizer_text_is_split_the_default_way() {
    let key = "tokenizer.ggml.pre";
    let named = |name| encoded(&Edited::of(QWEN2).set(key, string(name)), TEXT);
    assert_ne!(named("default"), named("qwen2"));
    assert_eq!(
        encoded(&Edited::of(QWEN2).unset(key), TEXT),
        named("default")
    );
    assert_eq!(named(""), named("default"));
}

#[test]
fn sentencepiece_begins_with_1_and_ends_with_2_unless_the_file_names_others() {
    let file = || Edited::of(MISTRAL_PIECES).respell(&[(0, "<a>"), (1, "<b>"), (2, "<c>")]);
    let chat = [Message::user("a"), Message::assistant("b")];
    let expected = built(&file()).unwrap().encode_chat(&chat).unwrap();
    for file in [
        file().unset(BEGIN).unset(END),
        file().set(BEGIN, number(400)).set(END, number(u32::MAX)),
    ] {
        assert_eq!(encoded(&file, ""), [1]);
        assert_eq!(open(&file).unwrap().config().end_tokens, [2]);
        assert_eq!(built(&file).unwrap().encode_chat(&chat).unwrap(), expected);
    }
}

#[test]
fn byte_level_bpe_without_ids_takes_its_usual_markers_or_else_token_11() {
    let unnamed = || Edited::of(MISTRAL).unset(BEGIN).unset(END);
    let usual = unnamed().respell(&[(1, "<|begin_of_text|>"), (2, "</s>")]);
    assert_eq!(encoded(&usual, ""), [1]);

    // Token 11 is `)`, which would cut replies short.
    let unusual = |eleventh| unnamed().respell(&[(0, "<a>"), (2, "<c>"), (11, eleventh)]);
    assert_eq!(encoded(&unusual(")"), ""), [11]);
    assert!(open(&unusual(")")).unwrap().config().end_tokens.is_empty());
    assert_eq!(open(&unusual("<d>")).unwrap().config().end_tokens, [11]);
}
