//! Tokens to bytes, and bytes to text.

use hipgraph::model::{Checkpoint, Tokenizer};
use proptest::prelude::*;
use serde_json::json;

use crate::fixture::{self, Scratch, assert_refused};
use crate::tokenizer::{streamed, tokenizer};

#[test]
fn a_stream_gives_whole_characters_as_they_complete() {
    for name in ["llama", "mistral"] {
        let tokenizer = tokenizer(&fixture::path(name));
        let text = "東京 and  🌊 the café sea";

        let pieces = streamed(&tokenizer, &tokenizer.encode(text).unwrap());

        assert_eq!(pieces.concat(), text);
        assert_eq!(
            pieces.last().unwrap(),
            "",
            "{name} held text back to the end"
        );
    }
}

#[test]
fn any_tokens_cut_anywhere_stream_as_their_whole_text_and_lose_no_finished_character() {
    for name in [
        "llama",
        "mistral",
        "qwen2",
        "gguf/llama",
        "gguf/mistral-pieces",
    ] {
        let checkpoint = Checkpoint::open(fixture::path(name)).unwrap();
        let tokenizer = checkpoint.tokenizer().unwrap();
        let any_token = (0..checkpoint.config().vocab_size as u32).prop_map(|token| vec![token]);
        let spelled = "[ \né東🌊a\u{fffd}]{1,2}".prop_map(|text| tokenizer.encode(&text).unwrap());
        let runs = prop::collection::vec(prop_oneof![2 => any_token, 1 => spelled], 0..12);
        // A word comes first, since some vocabularies drop a text's first space.
        let word = tokenizer.encode("a").unwrap();
        proptest!(|(runs in runs)| {
            let tokens = [word.clone(), runs.concat()].concat();
            let pieces = streamed(&tokenizer, &tokens);
            let mut bytes = b"a".to_vec();
            for cut in word.len()..tokens.len() {
                let added = tokenizer.token_bytes(tokens[cut]).unwrap();
                if tokenizer.special_name(tokens[cut]).is_none() {
                    bytes.extend(added);
                }
                let whole = String::from_utf8_lossy(&bytes);
                prop_assert_eq!(&tokenizer.decode(&tokens[..=cut]).unwrap(), &whole);
                prop_assert_eq!(&streamed(&tokenizer, &tokens[..=cut]).concat(), &whole);
                // Only an unfinished character waits.
                let so_far = pieces[..=cut].concat();
                let waiting = whole.strip_prefix(&so_far);
                prop_assert!([Some(""), Some("\u{fffd}")].contains(&waiting), "{:?}", waiting);
            }
        });
    }
}

#[test]
fn a_byte_token_gives_its_character_at_once_and_a_cut_spoils_only_the_last() {
    let scratch = Scratch::of("mistral");
    let tokens = scratch.ids(["<0x0A>", "<0xC3>", "<0xA9>", "<0xE6>", "<0x9D>"]);

    let pieces = streamed(&scratch.tokenizer().unwrap(), &tokens);

    assert_eq!(pieces, ["\n", "", "é", "", "", "\u{fffd}"]);
}

#[test]
fn an_added_token_is_decoded_as_it_is_spelt() {
    let spellings = ["café", "<año>", "Ġé", "naïve 灯"];
    let scratch = Scratch::of("qwen3").edit("tokenizer_config.json", |json| {
        for (id, content) in (321..).zip(spellings) {
            json["added_tokens_decoder"][id.to_string()] = json!({"content": content});
        }
    });
    let tokenizer = scratch.tokenizer().unwrap();

    for text in spellings {
        let tokens = tokenizer.encode(text).unwrap();
        assert_eq!(tokens.len(), 1);
        assert_eq!(tokenizer.decode(&tokens).unwrap(), text);
        assert_eq!(tokenizer.token_bytes(tokens[0]).unwrap(), text.as_bytes());
    }
}

/// The text that a stream gives for `tokens` when they follow `prompt`.
fn continued(tokenizer: &Tokenizer, prompt: &[u32], tokens: &[u32]) -> String {
    let mut stream = tokenizer.stream_after(prompt).unwrap();
    let text: String = tokens.iter().map(|&it| stream.push(it).unwrap()).collect();
    text + &stream.finish().unwrap()
}

#[test]
fn a_prompt_and_what_follows_it_read_as_one_text() {
    for name in ["llama", "mistral"] {
        let tokenizer = tokenizer(&fixture::path(name));
        let text = "the sea and 東京 the  café 🌊 a";
        let tokens = tokenizer.encode(text).unwrap();

        for length in 0..=tokens.len() {
            let (prompt, rest) = tokens.split_at(length);
            let start = tokenizer.decode(prompt).unwrap();
            if !start.contains(char::REPLACEMENT_CHARACTER) {
                assert_eq!(start + &continued(&tokenizer, prompt, rest), text, "{name}");
            }
        }
        assert_refused(tokenizer.stream_after(&[999]), &["token id 999"]);
    }
}

#[test]
fn the_bytes_of_a_prompt_stay_out_of_what_follows_it() {
    let tokenizer = tokenizer(&fixture::path("mistral"));
    let wave = tokenizer.encode("🌊").unwrap();
    let bytes = &wave[wave.len() - 4..];
    let word = tokenizer.encode("the").unwrap();

    assert_eq!(continued(&tokenizer, bytes, &word), " the");
    assert_eq!(continued(&tokenizer, &wave, &bytes[..1]), "\u{fffd}");
}

#[test]
fn the_bytes_of_tokens_join_to_their_text_even_inside_a_character() {
    let text = "The café\n\t\u{7f}\u{ad} 灯台 🌊";
    for name in fixture::NAMES {
        let tokenizer = tokenizer(&fixture::path(name));
        let bytes = |token| tokenizer.token_bytes(token).unwrap();
        let joined = tokenizer.encode(text).unwrap().into_iter().flat_map(bytes);
        let joined = String::from_utf8(joined.collect()).unwrap();
        assert!(joined.ends_with(text), "{name}: {joined:?}");
        assert_eq!(
            bytes(*tokenizer.encode("<|im_end|>").unwrap().last().unwrap()),
            b"<|im_end|>"
        );
        assert_refused(tokenizer.token_bytes(1 << 20), &["vocabulary"]);
    }
}
