//! The tokenizer in a GGUF file, against what transformers gives with the original model.

use hipgraph::model::{Message, Result, Tokenizer};

use super::edit::{
    Edited, LLAMA, MISTRAL_PIECES, QWEN2, TOKENS, TYPES, float, list, number, string, truth,
};
use super::{FOLDERS, open};
use crate::fixture::{self, assert_refused, read_json};
use crate::tokenizer::{assert_matches_reference, ids, streamed, tokenizer};

const SPLITTING: &str = "tokenizer.ggml.pre";

/// The file itself must open, whatever its tokenizer.
pub fn built(file: &Edited) -> Result<Tokenizer> {
    open(file).unwrap().tokenizer()
}

pub fn encoded(file: &Edited, text: &str) -> Vec<u32> {
    built(file).unwrap().encode(text).unwrap()
}

#[test]
fn each_file_gives_the_tokens_and_text_that_transformers_gives() {
    for folder in FOLDERS.map(fixture::path) {
        let (tokenizer, path) = (tokenizer(&folder), folder.join("reference.json"));
        assert_matches_reference(&tokenizer, &path);
        let is_sentencepiece = folder.ends_with("llama") || folder.ends_with("mistral-pieces");
        for case in read_json(&path)["texts"].as_array().unwrap() {
            let (mut text, tokens) = (case["text"].as_str().unwrap(), ids(&case["tokens"]));
            if is_sentencepiece {
                // transformers takes a text's own first space for the one that is put before it.
                text = text.strip_prefix(' ').unwrap_or(text);
            }
            assert_eq!(tokenizer.encode(text).unwrap(), tokens, "{path:?} {text}");
            assert_eq!(streamed(&tokenizer, &tokens).concat(), case["decoded"]);
        }
    }
}

#[test]
fn sentencepiece_puts_a_space_before_a_text_that_starts_with_one() {
    let scheme = "tokenizer.ggml.metaspace.prepend_scheme";
    // The ids of `▁` and `▁the`.
    for (file, space, the) in [
        (Edited::of(LLAMA), 354, 262),
        (Edited::of(LLAMA).set(scheme, string("always")), 354, 262),
        (Edited::of(MISTRAL_PIECES), 307, 311),
    ] {
        let tokenizer = built(&file).unwrap();
        assert_eq!(tokenizer.encode("the").unwrap(), [1, the]);
        assert_eq!(tokenizer.encode(" the").unwrap(), [1, space, the]);
        assert_eq!(tokenizer.encode("▁the").unwrap(), [1, space, the]);
        assert_eq!(tokenizer.encode("<|im_end|> the").unwrap(), [1, 2, the]);
        for text in ["", " ", "  ", " the", "   the ", " \n", "\n the", " 🌊"] {
            let tokens = tokenizer.encode(text).unwrap();
            assert_eq!(tokenizer.decode(&tokens).unwrap(), text);
            assert_eq!(streamed(&tokenizer, &tokens).concat(), text);
        }
    }
}

/// Without this, the references could not tell one family's splitting from another's.
#[test]
fn each_way_to_split_text_gives_other_tokens() {
    let reference = read_json(&fixture::path("gguf/qwen2/reference.json"));
    let cases = reference["texts"].as_array().unwrap();
    let text: String = cases
        .iter()
        .map(|it| it["text"].as_str().unwrap())
        .collect();
    let file = Edited::of(QWEN2).set("tokenizer.ggml.add_bos_token", truth(false));
    let names = ["llama-bpe", "tekken", "qwen2", "smollm", "gpt-2", "default"];
    let all = names.map(|name| encoded(&file.clone().set(SPLITTING, string(name)), &text));
    for (index, tokens) in all.iter().enumerate() {
        assert!(!all[..index].contains(tokens), "{}", names[index]);
    }
}

#[test]
fn only_llama3_and_tekken_take_a_known_word_whole_when_no_merge_makes_it() {
    let file = Edited::of(QWEN2)
        .set("tokenizer.ggml.merges", list([string("Ġ t")]))
        .set("tokenizer.ggml.add_bos_token", truth(false));
    for (name, count) in [("llama-bpe", 1), ("tekken", 1), ("qwen2", 2), ("smollm", 2)] {
        let tokens = encoded(&file.clone().set(SPLITTING, string(name)), " th");
        assert_eq!(tokens.len(), count, "{name}");
    }
}

#[test]
fn padding_past_the_last_token_decodes_to_nothing() {
    let tokenizer = built(&Edited::of(QWEN2)).unwrap();
    assert_eq!(tokenizer.decode(&[405, 407]).unwrap(), "");
}

#[test]
fn the_file_says_what_goes_around_a_raw_prompt() {
    let with = |key, is_on| Edited::of(LLAMA).set(&format!("tokenizer.ggml.{key}"), truth(is_on));
    let usual = encoded(&Edited::of(LLAMA), "the");
    assert_eq!(encoded(&with("add_bos_token", false), "the"), usual[1..]);
    assert_eq!(
        encoded(&with("add_eos_token", true), "the"),
        [&usual[..], &[2]].concat()
    );
    let no_space = built(&with("add_space_prefix", false)).unwrap();
    assert_eq!(no_space.encode(" the").unwrap(), usual);
    assert_eq!(no_space.decode(&usual).unwrap(), " the");

    let key = "tokenizer.ggml.metaspace.prepend_scheme";
    let always = Edited::of(LLAMA).set(key, string("always"));
    assert_eq!(encoded(&always, "<|im_end|>the")[2..], usual[1..]);
}

#[test]
fn a_file_without_a_template_takes_raw_prompts_only() {
    let tokenizer = built(&Edited::of(LLAMA).unset("tokenizer.chat_template")).unwrap();
    assert_refused(
        tokenizer.encode_chat(&[Message::user("Hi")]),
        &[".gguf", "no default chat template"],
    );
    assert!(tokenizer.encode("Hi").is_ok());
}

#[test]
fn a_vocabulary_that_is_absent_or_not_implemented_is_refused_by_name() {
    let (file, model) = (|| Edited::of(QWEN2), "tokenizer.ggml.model");
    for (file, named) in [
        (file().set(model, string("none")), "no vocabulary"),
        (file().unset(model), "no vocabulary"),
        (file().set(model, string("bert")), "\"bert\""),
        (file().set(SPLITTING, string("falcon3")), "\"falcon3\""),
    ] {
        assert_refused(built(&file), &[named, "token ids"]);
    }
}

#[test]
fn a_damaged_or_absurd_vocabulary_is_refused() {
    let (merges, scores) = ("tokenizer.ggml.merges", "tokenizer.ggml.scores");
    let one_long_token = |kind| {
        Edited::of(LLAMA)
            .set(TOKENS, list([string(&"a".repeat(2 << 20))]))
            .set(TYPES, list([number(kind)]))
            .set(scores, list([float(0.0)]))
    };
    let file = || Edited::of(QWEN2);
    let too_long = string("<|endoftext|> <|endoftext|>");
    for (file, named) in [
        (file().unset(TOKENS), TOKENS),
        (file().set(TOKENS, list([number(1)])), "list of strings"),
        (file().set(TYPES, list([number(1)])), "list of 408 numbers"),
        (file().set(merges, list([string("a")])), "merge 0"),
        (file().set(merges, list([too_long])), "merge 0"),
        (Edited::of(LLAMA).set(scores, list([float(0.0)])), scores),
        (one_long_token(1), "absurdly long"),
        (one_long_token(3), "limit of 1 MiB"),
    ] {
        assert_refused(built(&file), &[".gguf", named]);
    }
}
