//! Stop strings that are spelt by unusual tokens, with models that recite those.

use serde_json::{Value, json};

use crate::scratch::Scratch;
use crate::server::{Server, TEXT, text_of};
use crate::{ask, chunks, command, whole};

/// The text, why it ended and its length in tokens, which must be the same whole and streamed.
fn outcome(server: &Server, keys: Value) -> Value {
    let body = ask(keys);
    let reply = whole(server, TEXT, &body);
    let streamed: String = chunks(server, TEXT, &body).iter().map(text_of).collect();
    assert_eq!(streamed, text_of(&reply));
    json!([
        streamed,
        reply["choices"][0]["finish_reason"],
        reply["usage"]["completion_tokens"]
    ])
}

#[test]
fn a_line_feed_in_a_byte_token_stops_the_reply_at_that_token() {
    let model = Scratch::of("mistral");
    let script = model.ids(["<0xC3>", "<0xA9>", "<0x0A>", "<0xE6>", "<0x9D>", "<0xB1>"]);
    let model = model.reciting(&script);
    let server = Server::start(command(model.path(), &[]));

    assert_eq!(
        outcome(&server, json!({"stop": "\n"})),
        json!(["é", "stop", 3])
    );
    let cut = outcome(&server, json!({"max_tokens": 5}));
    assert_eq!(cut, json!(["é\n\u{fffd}", "length", 5]));
}

#[test]
fn a_stop_string_may_spell_a_special_token() {
    let model = Scratch::of("llama");
    let script = model.ids(["1", "2", "<|im_start|>", "3"]);
    let model = model.reciting(&script);
    let server = Server::start(command(model.path(), &[]));

    for (stop, expected) in [
        ("<|im_start|>", json!(["12", "stop", 3])),
        ("2<|im_start|>3", json!(["1", "stop", 4])),
        ("<|im_start|>4", json!(["12312", "length", 6])),
        // Other stop strings see only the text.
        ("start", json!(["12312", "length", 6])),
        ("23", json!(["1", "stop", 4])),
    ] {
        assert_eq!(
            outcome(&server, json!({"stop": stop, "max_tokens": 6})),
            expected,
            "{stop}"
        );
    }
    let reply = whole(
        &server,
        TEXT,
        &ask(json!({"stop": "<|im_start|>", "logprobs": 0})),
    );
    assert_eq!(reply["choices"][0]["logprobs"]["tokens"], json!(["1", "2"]));
}
