//! The tokens that a GGUF file lists.

use std::borrow::Cow;

use super::Metadata;
use crate::model::error::Result;
use crate::model::files;
use crate::model::json::Size;

const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const MAX_TOKENS: usize = 1 << 20;

/// One token. Its id is its place in the list.
pub(in crate::model) struct Piece<'a> {
    pub(in crate::model) text: Cow<'a, str>,
    pub(in crate::model) kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::model) enum Kind {
    /// Made by merging.
    Normal,
    /// Matched whole in a prompt, and left out of decoded text.
    Control,
    /// Matched whole in a prompt, and shown.
    UserDefined,
    /// Padding, up to the size of the embedding table.
    Unused,
    /// SentencePiece's spelling of one byte.
    Byte,
}

pub(in crate::model) fn read(metadata: &Metadata) -> Result<Vec<Piece<'_>>> {
    let texts = metadata.strings(TOKENS)?;
    if texts.len() > MAX_TOKENS {
        let problem = format!("has {} tokens, past the limit of {MAX_TOKENS}", texts.len());
        return Err(files::damaged(metadata.path(), problem));
    }
    let types = match metadata.settings.has(TYPES) {
        true => metadata.numbers(TYPES, texts.len())?,
        false => vec![1.0; texts.len()],
    };
    let kinds = types.into_iter().map(|number| match number as u8 {
        // The first is the unknown token.
        2 | 3 => Kind::Control,
        4 => Kind::UserDefined,
        5 => Kind::Unused,
        6 => Kind::Byte,
        _ => Kind::Normal,
    });
    Ok((texts.zip(kinds).map(|(text, kind)| Piece { text, kind })).collect())
}

/// The id of the token that has a role such as `eos`. Some files write -1 for none.
pub(in crate::model) fn id_of(metadata: &Metadata, role: &str) -> Option<usize> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    metadata.settings.parse_key(&key).ok()?.map(|Size(id)| id)
}
