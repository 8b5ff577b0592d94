//! Log-probabilities, in the forms of OpenAI's chats and completions.

use hipgraph::model::{Result, Tokenizer};
use serde_json::{Map, Value, json};

use super::worker::Scores;

#[derive(Clone)]
struct Scored {
    bytes: Vec<u8>,
    /// A prompt's first token has none.
    logprob: Option<f32>,
}

impl Scored {
    /// A token that is not whole characters is spelt as OpenAI does: `bytes:\xe2\x80`.
    fn spelling(&self) -> String {
        let escaped = || self.bytes.iter().map(|byte| format!("\\x{byte:02x}"));
        (str::from_utf8(&self.bytes).map(String::from))
            .unwrap_or_else(|_| format!("bytes:{}", String::from_iter(escaped())))
    }

    fn object(&self) -> Value {
        json!({"token": self.spelling(), "logprob": self.logprob, "bytes": self.bytes})
    }
}

/// A token of an answer, and the likeliest tokens of its position.
#[derive(Clone)]
pub struct Logprob {
    chosen: Scored,
    likeliest: Vec<Scored>,
    /// How many characters of the text start in it.
    width: usize,
}

impl Logprob {
    pub fn new(token: u32, scores: Option<Scores>, tokenizer: &Tokenizer) -> Result<Self> {
        let scored = |token, logprob| {
            let bytes = tokenizer.token_bytes(token);
            bytes.map(|bytes| Scored { bytes, logprob })
        };
        let chosen = scored(token, scores.as_ref().map(|it| it.logprob))?;
        let likeliest = scores.into_iter().flat_map(|it| it.likeliest);
        let opens_a_character = |byte: &&u8| **byte & 0xc0 != 0x80;
        Ok(Self {
            width: chosen.bytes.iter().filter(opens_a_character).count(),
            chosen,
            likeliest: likeliest
                .map(|(token, logprob)| scored(token, Some(logprob)))
                .collect::<Result<_>>()?,
        })
    }
}

/// Lines up a prompt's tokens with its `text`, which lacks what encoding put first: a begin token
/// or a space.
pub fn align_with(logprobs: &mut [Logprob], text: &str) {
    let spelt: usize = logprobs.iter().map(|it| it.width).sum();
    let mut extra = spelt.saturating_sub(text.chars().count());
    for logprob in logprobs {
        let unwritten = extra.min(logprob.width);
        logprob.width -= unwritten;
        extra -= unwritten;
    }
}

/// Takes away the tokens that spell `text`. One that has other text before it keeps that.
pub fn remove_from_end(logprobs: &mut Vec<Logprob>, mut text: &[u8]) {
    while !text.is_empty()
        && let Some(last) = logprobs.last_mut()
    {
        let bytes = &mut last.chosen.bytes;
        if bytes.len() > text.len() && bytes.ends_with(text) {
            return bytes.truncate(bytes.len() - text.len());
        }
        // A special token is not in the text.
        text = text.strip_suffix(&bytes[..]).unwrap_or(text);
        logprobs.pop();
    }
}

pub fn of_chat(logprobs: &[Logprob]) -> Value {
    let entry = |it: &Logprob| {
        let mut entry = it.chosen.object();
        entry["top_logprobs"] = it.likeliest.iter().map(Scored::object).collect();
        entry
    };
    json!({"content": Value::from_iter(logprobs.iter().map(entry)), "refusal": null})
}

/// `offset` counts the characters of the answer's earlier tokens, and is moved past these.
pub fn of_text(logprobs: &[Logprob], offset: &mut usize) -> Value {
    let likeliest = |it: &Logprob| {
        let all = it.likeliest.iter().chain([&it.chosen]);
        let entries = all.map(|token| (token.spelling(), token.logprob.into()));
        it.chosen.logprob.map(|_| Map::from_iter(entries))
    };
    let advance = |it: &Logprob| std::mem::replace(offset, *offset + it.width);
    json!({
        "tokens": Value::from_iter(logprobs.iter().map(|it| it.chosen.spelling())),
        "token_logprobs": Value::from_iter(logprobs.iter().map(|it| it.chosen.logprob)),
        "top_logprobs": Value::from_iter(logprobs.iter().map(likeliest)),
        "text_offset": Value::from_iter(logprobs.iter().map(advance)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_string_is_taken_out_of_the_tokens_that_spell_it() {
        let left = |cut: &str| {
            let entry = |token: &str| Logprob {
                chosen: Scored {
                    bytes: token.into(),
                    logprob: None,
                },
                likeliest: Vec::new(),
                width: 0,
            };
            let mut logprobs = Vec::from(["Yes", ".\n", "<s>", "User"].map(entry));
            remove_from_end(&mut logprobs, cut.as_bytes());
            of_text(&logprobs, &mut 0)["tokens"].take()
        };
        assert_eq!(left(""), json!(["Yes", ".\n", "<s>", "User"]));
        assert_eq!(left("ser"), json!(["Yes", ".\n", "<s>", "U"]));
        assert_eq!(left("\nUser"), json!(["Yes", "."]));
        assert_eq!(left(".\nUser"), json!(["Yes"]));
    }
}
