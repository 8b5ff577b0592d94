//! Log-probabilities, in the forms of the two APIs.

use hipgraph::model::{Result, Tokenizer};
use serde_json::{Map, Value, json};

use super::worker::Step;

struct Scored {
    bytes: Vec<u8>,
    logprob: f32,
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
pub struct Logprob {
    chosen: Scored,
    likeliest: Vec<Scored>,
}

impl Logprob {
    pub fn new(step: Step, tokenizer: &Tokenizer) -> Result<Self> {
        let scored = |(token, logprob)| {
            Ok(Scored {
                bytes: tokenizer.token_bytes(token)?,
                logprob,
            })
        };
        Ok(Self {
            chosen: scored((step.token.id, step.token.logprob))?,
            likeliest: step
                .likeliest
                .into_iter()
                .map(scored)
                .collect::<Result<_>>()?,
        })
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
        Map::from_iter(all.map(|token| (token.spelling(), token.logprob.into())))
    };
    let advance = |it: &Logprob| {
        let opens_a_character = |byte: &&u8| **byte & 0xc0 != 0x80;
        let characters = it.chosen.bytes.iter().filter(opens_a_character).count();
        std::mem::replace(offset, *offset + characters)
    };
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
                    logprob: 0.0,
                },
                likeliest: Vec::new(),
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
