//! Markers such as `<|im_end|>` that a file's converter did not type as control tokens.

use hipgraph::model::Message;

use super::edit::{
    Edited, LLAMA, MISTRAL_PIECES, NORMAL, QWEN2, TYPES, UNUSED, USER_DEFINED, list, number, string,
};
use super::open;
use super::tokenizer::{built, encoded};

/// A token that is in no merge of either vocabulary that is used here.
const SPARE: usize = 399;

#[derive(Debug, PartialEq)]
struct Treatment {
    is_one_token: bool,
    is_printed: bool,
    ends_reply: bool,
}

const END: Treatment = Treatment {
    is_one_token: true,
    is_printed: false,
    ends_reply: true,
};
const CONTROL: Treatment = Treatment {
    ends_reply: false,
    ..END
};
const SHOWN: Treatment = Treatment {
    is_printed: true,
    ..CONTROL
};
const TEXT: Treatment = Treatment {
    is_one_token: false,
    ..SHOWN
};

/// What becomes of a token with this spelling and type.
fn treatment(file: &Edited, spelling: &str, token_type: u8) -> Treatment {
    let file = file.clone().respell(&[(SPARE, spelling)]);
    let checkpoint = open(&file.retype(SPARE, token_type)).unwrap();
    let tokenizer = checkpoint.tokenizer().unwrap();
    let id = SPARE as u32;
    let tokens = tokenizer.encode(&format!("a{spelling}b")).unwrap();
    Treatment {
        is_one_token: tokens.contains(&id),
        is_printed: !tokenizer.decode(&[id]).unwrap().is_empty(),
        ends_reply: checkpoint.config().end_tokens.contains(&id),
    }
}

#[test]
fn a_marker_is_known_by_its_spelling_whatever_its_type() {
    for file in [LLAMA, QWEN2].map(Edited::of) {
        for (spelling, expected) in [
            ("<|eot_id|>", END),
            ("<end_of_turn>", END),
            ("</s>", END),
            ("[EOS]", END),
            ("<｜end▁of▁sentence｜>", END),
            ("<|fim_pad|>", END),
            ("<|start_header_id|>", CONTROL),
            ("<｜User｜>", CONTROL),
            ("<start_of_turn>", CONTROL),
            ("[INST]", CONTROL),
            ("<fim_prefix>", CONTROL),
        ] {
            for token_type in [NORMAL, USER_DEFINED, UNUSED] {
                let found = treatment(&file, spelling, token_type);
                assert_eq!(found, expected, "{spelling} of type {token_type}");
            }
        }
        assert_eq!(treatment(&file, "<tool_call>", USER_DEFINED), SHOWN);
        assert_eq!(treatment(&file, "<table>", NORMAL), TEXT);
    }
}

#[test]
fn a_marker_is_known_by_its_role_whatever_its_type() {
    for name in [LLAMA, QWEN2] {
        for (role, expected) in [
            ("eos", END),
            ("eot", END),
            ("eom", END),
            ("fim_sep", END),
            ("bos", CONTROL),
            ("fim_pre", CONTROL),
        ] {
            let key = format!("tokenizer.ggml.{role}_token_id");
            let file = Edited::of(name).set(&key, number(SPARE as u32));
            for token_type in [NORMAL, USER_DEFINED, UNUSED] {
                let found = treatment(&file, "END_OF_TURN", token_type);
                assert_eq!(found, expected, "{role} of type {token_type}");
            }
        }
    }
}

#[test]
fn a_tag_that_the_chat_template_writes_is_one_token_and_still_printed() {
    for name in [LLAMA, QWEN2] {
        let template = string("{{ messages[0].content }}<plan>");
        let file = Edited::of(name).set("tokenizer.chat_template", template);
        assert_eq!(treatment(&file, "<plan>", NORMAL), SHOWN);
    }
}

#[test]
fn a_chat_has_the_same_tokens_with_wrong_types_or_none() {
    let chat = |file: &Edited| {
        let checkpoint = open(file).unwrap();
        let tokenizer = checkpoint.tokenizer().unwrap();
        let tokens = tokenizer.encode_chat(&[Message::user("the 🌊\n")]).unwrap();
        let text = tokenizer.decode(&tokens).unwrap();
        (tokens, text, checkpoint.config().end_tokens.clone())
    };
    for file in [LLAMA, MISTRAL_PIECES, QWEN2].map(Edited::of) {
        let expected = chat(&file);
        for token_type in [NORMAL, USER_DEFINED, UNUSED] {
            let retyped = (0..3).fold(file.clone(), |file, id| file.retype(id, token_type));
            assert_eq!(chat(&retyped), expected, "type {token_type}");
        }
        assert_eq!(chat(&file.unset(TYPES)), expected);
    }
}

#[test]
fn a_word_stays_text_though_it_is_spelt_or_named_as_a_marker() {
    // Qwen learnt `</s>` from HTML.
    let html = Edited::of(QWEN2)
        .respell(&[(397, "</"), (398, "s>"), (SPARE, "</s>")])
        .retype(398, NORMAL)
        .retype(SPARE, NORMAL)
        .set("tokenizer.ggml.merges", list([string("</ s>")]));
    assert_eq!(open(&html).unwrap().config().end_tokens, [0, 2]);
    assert_eq!(built(&html).unwrap().decode(&[399]).unwrap(), "</s>");

    // Files that llama.cpp has written may hold its default id, which is a punctuation mark.
    let named = Edited::of(QWEN2).set("tokenizer.ggml.bos_token_id", number(11));
    assert_eq!(encoded(&named, ")"), [11]);
    assert_eq!(built(&named).unwrap().decode(&[11]).unwrap(), ")");
}

#[test]
fn the_end_of_a_message_does_not_end_a_reply_of_several() {
    let end_tokens = |second, third| {
        let file = Edited::of(QWEN2).respell(&[(400, "<|end|>"), (401, second), (402, third)]);
        open(&file).unwrap().config().end_tokens.clone()
    };
    assert_eq!(end_tokens("<|user|>", "<|system|>"), [0, 2, 400]);
    assert_eq!(end_tokens("<|call|>", "<|return|>"), [0, 2, 401, 402]);
    assert_eq!(end_tokens("<|calls|>", "<|flush|>"), [0, 2, 401, 402]);
}

#[test]
fn gemma_4_writes_the_html_tag_that_ends_other_models() {
    for (spelling, is_end) in [("</s>", false), ("<|tool_response>", true)] {
        let file = Edited::of("gemma4/gemma4-Q4_0.gguf").respell(&[(SPARE, spelling)]);
        let checkpoint = open(&file.retype(SPARE, USER_DEFINED)).unwrap();
        assert_eq!(
            checkpoint.config().end_tokens.contains(&(SPARE as u32)),
            is_end
        );
    }
}
