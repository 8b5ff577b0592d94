//! The tokens that a GGUF file lists.

mod markers;

use std::borrow::Cow;

pub(crate) use self::markers::{end_tokens, id_of};
use super::Metadata;
use crate::model::error::Result;
use crate::model::formats::files;

pub(crate) const MERGES: &str = "tokenizer.ggml.merges";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const MAX_TOKENS: usize = 1 << 20;

/// One token. Its id is its place in the list.
pub(crate) struct Piece<'a> {
    pub(crate) text: Cow<'a, str>,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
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

/// The tokens, each of the kind that it should have, which is not always the one in the file.
pub(crate) fn read(metadata: &Metadata) -> Result<Vec<Piece<'_>>> {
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
    let mut pieces = Vec::from_iter(texts.zip(kinds).map(|(text, kind)| Piece { text, kind }));
    markers::correct_kinds(metadata, &mut pieces);
    Ok(pieces)
}
