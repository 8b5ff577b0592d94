//! `logit_bias`: OpenAI's map from token ids to biases, or llama.cpp's list of pairs. In llama.cpp a
//! text stands for each of its tokens, and `false` bans a token.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::serve::failure::Failure;
use crate::serve::state::Model;

const FIELD: &str = "logit_bias";
const MAX_ENTRIES: usize = 1024;
const MAX_TEXT_BYTES: usize = 256;

/// A token that is named twice gets the later bias.
pub fn read(given: Value, model: &Model) -> Result<Vec<(u32, f32)>, Failure> {
    let malformed = || {
        let expected =
            format!("a map or a list of pairs, with up to {MAX_ENTRIES} tokens and biases");
        Failure::invalid(FIELD, &expected)
    };
    let entries: Vec<(Value, Value)> = match given {
        Value::Object(map) => {
            let token = |key: String| key.parse::<i64>().map_or(key.into(), Value::from);
            map.into_iter()
                .map(|(key, bias)| (token(key), bias))
                .collect()
        }
        pairs => serde_json::from_value(pairs).map_err(|_| malformed())?,
    };
    if entries.len() > MAX_ENTRIES {
        return Err(malformed());
    }
    let mut biases = BTreeMap::new();
    for (token, bias) in entries {
        let bias = match bias.as_f64() {
            Some(bias @ -100.0..=100.0) => bias as f32,
            _ if bias == false => f32::NEG_INFINITY,
            _ => {
                return Err(Failure::invalid(
                    FIELD,
                    "from -100 to 100, or false, for each token",
                ));
            }
        };
        biases.extend(tokens(&token, model)?.into_iter().map(|id| (id, bias)));
    }
    Ok(Vec::from_iter(biases))
}

fn tokens(given: &Value, model: &Model) -> Result<Vec<u32>, Failure> {
    let vocab_size = model.config.vocab_size as u64;
    match (given.as_u64(), given.as_str()) {
        (Some(id), _) if id < vocab_size => Ok(vec![id as u32]),
        (_, Some(text)) if text.len() <= MAX_TEXT_BYTES => {
            let tokens = model.tokenizer.encode_bare(text);
            tokens.map_err(|error| Failure::of_request(error, FIELD))
        }
        _ => {
            let expected = format!(
                "for token ids below {vocab_size}, or texts of up to {MAX_TEXT_BYTES} bytes"
            );
            Err(Failure::invalid(FIELD, &expected))
        }
    }
}
