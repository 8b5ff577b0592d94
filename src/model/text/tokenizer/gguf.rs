//! Builds a tokenizer from the vocabulary in a GGUF file.
//!
//! The aim is the ids that transformers gives with the model that the file was made from, but
//! for a leading space, where they are SentencePiece's.

mod byte_level;
mod sentencepiece;

use std::collections::BTreeMap;

use tokenizers::AddedToken;
use tokenizers::models::bpe::{Merges, Vocab};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};

use super::Tokenizer;
use crate::model::config::Config;
use crate::model::error::{Error, Result};
use crate::model::formats::files;
use crate::model::formats::gguf::Metadata;
use crate::model::formats::gguf::vocabulary::{self, Kind, MERGES, Piece};
use crate::model::text::chat::ChatTemplate;

/// What a chat template calls a token, and what the file does. The misspelling is the format's.
const ROLES: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("mask_token", "mask"),
];

/// The search for tokens that are matched whole takes tens of bytes of memory for each of theirs.
const MAX_ADDED_BYTES: usize = 1 << 20;
const MAX_MERGES: usize = 1 << 21;

/// A tokenizer that lacks only the tokens that are matched whole or put around a prompt.
struct Splitter {
    inner: tokenizers::Tokenizer,
    /// Whether a prompt gets the begin token if the file does not say.
    adds_begin_token: bool,
}

impl Tokenizer {
    pub(crate) fn of_gguf(metadata: &Metadata, config: &Config) -> Result<Self> {
        let (settings, key) = (&metadata.settings, "tokenizer.ggml.model");
        let build = match settings.parse_key::<String>(key)?.as_deref() {
            Some("gpt2") => byte_level::build,
            Some("llama" | "gemma4") => sentencepiece::build,
            None | Some("none" | "no_vocab") => {
                let path = metadata.path().into();
                return Err(Error::NoVocabulary { path });
            }
            Some(_) => {
                let cure = "use a model with byte-level BPE or SentencePiece, or give token ids";
                return Err(settings.unsupported(&[key], cure));
            }
        };
        let pieces = vocabulary::read(metadata)?;
        let mut splitter = build(metadata, &pieces)?;
        add_whole_tokens(&mut splitter.inner, metadata, &pieces)?;
        surround_prompts(&mut splitter, metadata, &pieces)?;

        let spelling = |(name, role)| Some((name, with_role(metadata, &pieces, role)?.1));
        let named_tokens = BTreeMap::from_iter(ROLES.into_iter().filter_map(spelling));
        let template = ChatTemplate::of_gguf(settings, named_tokens.clone())?;
        let path = metadata.path();
        Ok(Self::new(
            path,
            path.into(),
            splitter.inner,
            named_tokens,
            template,
            config,
        ))
    }
}

/// The id of each spelling. Padding is left out, so it decodes to nothing.
fn ids(pieces: &[Piece]) -> Vocab {
    let used = (pieces.iter().zip(0..)).filter(|(piece, _)| piece.kind != Kind::Unused);
    used.map(|(piece, id)| (piece.text.to_string(), id))
        .collect()
}

/// Those that the file lists.
fn listed_merges(metadata: &Metadata, ids: &Vocab) -> Result<Merges> {
    let listed = metadata.strings(MERGES)?;
    if listed.len() > MAX_MERGES {
        let cause = format!("its merges are past the limit of {MAX_MERGES}");
        return Err(malformed(metadata, cause));
    }
    let merges = listed.enumerate().map(|(index, merge)| {
        let halves = merge.split_once(' ');
        // `tokenizers` panics on a merge that is longer than every token.
        let halves = halves.filter(|&(left, right)| ids.contains_key(&[left, right].concat()));
        let (left, right) = halves
            .ok_or_else(|| malformed(metadata, format!("merge {index} makes no known token")))?;
        Ok((left.into(), right.into()))
    });
    merges.collect()
}

/// The id and the spelling of the token that has a role such as `eos`.
fn with_role(metadata: &Metadata, pieces: &[Piece], role: &str) -> Option<(u32, String)> {
    let id = vocabulary::id_of(metadata, pieces, role)?;
    Some((id as u32, pieces.get(id)?.text.to_string()))
}

fn malformed(metadata: &Metadata, cause: impl std::fmt::Display) -> Error {
    files::damaged(metadata.path(), format!("has no valid tokenizer: {cause}"))
}

fn add_whole_tokens(
    inner: &mut tokenizers::Tokenizer,
    metadata: &Metadata,
    pieces: &[Piece],
) -> Result<()> {
    let whole = (pieces.iter()).filter(|it| matches!(it.kind, Kind::Control | Kind::UserDefined));
    if whole.clone().map(|piece| piece.text.len()).sum::<usize>() > MAX_ADDED_BYTES {
        let limit = MAX_ADDED_BYTES >> 20;
        let cause = format!("its special tokens are past the limit of {limit} MiB");
        return Err(malformed(metadata, cause));
    }
    let added = whole
        .map(|piece| AddedToken::from(&*piece.text, piece.kind == Kind::Control).normalized(false));
    (inner.add_tokens(added)).map_err(|cause| malformed(metadata, cause))?;
    Ok(())
}

/// Puts the begin and end tokens around a raw prompt, if the model asks for them.
fn surround_prompts(splitter: &mut Splitter, metadata: &Metadata, pieces: &[Piece]) -> Result<()> {
    let around = |role: &str, default| {
        let key = format!("tokenizer.ggml.add_{role}_token");
        let is_added = metadata.settings.parse_key(&key)?.unwrap_or(default);
        let token = with_role(metadata, pieces, role).filter(|_| is_added);
        let (ids, spellings) = token.into_iter().unzip();
        SpecialToken::new(role.into(), ids, spellings).map_err(|cause| malformed(metadata, cause))
    };
    let tokens = vec![
        around("bos", splitter.adds_begin_token)?,
        around("eos", false)?,
    ];
    let processor = TemplateProcessing::builder()
        .try_single("bos $A eos")
        .map_err(|cause| malformed(metadata, cause))?
        .special_tokens(tokens)
        .build()
        .map_err(|cause| malformed(metadata, cause))?;
    splitter.inner.with_post_processor(Some(processor));
    Ok(())
}
