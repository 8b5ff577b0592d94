//! The tokens that end a reply.
//!
//! A checkpoint's files often disagree on them, so every one that any file names counts. An id
//! outside the vocabulary is left out, since the model can never choose it.

use std::path::Path;

use serde::{Deserialize, Deserializer};

use crate::model::config::Config;
use crate::model::error::Result;
use crate::model::formats::files;
use crate::model::formats::json::{self, Settings};
use crate::model::text::tokenizer;

const KEY: &str = "eos_token_id";

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token id, or a list of them")]
enum TokenIds {
    One(TokenId),
    Many(Vec<TokenId>),
}

/// Any whole number: some files write -1 for no token.
struct TokenId(i64);

impl<'de> Deserialize<'de> for TokenId {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        json::number(from, |id| id.fract() == 0.0, "a token id").map(|id| Self(id as i64))
    }
}

/// The end tokens in ascending order. The family's stands in if no file speaks of any.
pub(super) fn read(dir: &Path, config: &Config) -> Result<Vec<u32>> {
    let generation = Settings::read_or_empty(&dir.join(files::GENERATION_CONFIG))?;
    let mut named: Vec<i64> = tokenizer::end_tokens(dir).map(i64::from).collect();
    for settings in [config.settings(), &generation] {
        match settings.parse_key(KEY)? {
            Some(TokenIds::One(id)) => named.push(id.0),
            Some(TokenIds::Many(ids)) => named.extend(ids.iter().map(|id| id.0)),
            None => {}
        }
    }
    if named.is_empty() && !config.settings().has(KEY) && !generation.has(KEY) {
        named.extend(config.optional::<i64>(KEY)?);
    }
    named.sort_unstable();
    named.dedup();
    let ids = named.into_iter().filter_map(|id| u32::try_from(id).ok());
    Ok(ids
        .filter(|&id| (id as usize) < config.vocab_size)
        .collect())
}
