//! SentencePiece's BPE, with a token for each byte of a character that it does not know.
//!
//! Gemma 4's files list their merges. In the others, any two tokens that spell a third merge, and the
//! best score goes first.

use std::cmp::Reverse;

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::Replace;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, Tokenizer, pre_tokenizers};

use super::{Splitter, ids, listed_merges, malformed, with_role};
use crate::model::error::Result;
use crate::model::formats::gguf::Metadata;
use crate::model::formats::gguf::vocabulary::{Kind, Piece};

/// How the vocabulary spells a space.
const SPACE: char = '▁';

/// Every way to halve a token is tried, so the work is the sum of the squares of their lengths in
/// bytes. For Llama 2 that is 2 million.
const MAX_WORK: usize = 1 << 26;

pub(super) fn build(metadata: &Metadata, pieces: &[Piece]) -> Result<Splitter> {
    let failed = |cause| malformed(metadata, cause);
    let ids = ids(pieces);
    let merges = match metadata.settings.get("tokenizer.ggml.model") {
        Some(model) if model == "gemma4" => listed_merges(metadata, &ids)?,
        _ => merges(metadata, pieces, &ids)?,
    };
    let mut model = BPE::builder()
        .vocab_and_merges(ids, merges)
        .byte_fallback(true)
        .fuse_unk(true);
    if let Some((_, spelling)) = with_role(metadata, pieces, "unknown") {
        model = model.unk_token(spelling);
    }
    let scheme = prepend_scheme(metadata)?;
    let mut steps: Vec<DecoderWrapper> = vec![
        Replace::new(SPACE.to_string(), " ").map_err(failed)?.into(),
        ByteFallback::new().into(),
        Fuse::new().into(),
    ];
    if scheme != PrependScheme::Never {
        steps.push(Strip::new(' ', 1, 0).into());
    }
    let mut inner = Tokenizer::new(model.build().map_err(failed)?);
    inner
        .with_pre_tokenizer(Some(pre_tokenizer(scheme)))
        .with_decoder(Some(Sequence::new(steps)));
    Ok(Splitter {
        inner,
        adds_begin_token: true,
    })
}

/// Spells spaces as [`SPACE`], and puts one before the text.
///
/// SentencePiece adds that one even if the text starts with a space. `Metaspace` adds its character
/// only where the text does not start with it, so the first steps hide the text's own spaces and
/// then add a plain one.
fn pre_tokenizer(scheme: PrependScheme) -> pre_tokenizers::sequence::Sequence {
    let step = |space, scheme| Metaspace::new(space, scheme, false).into();
    let mut steps = vec![step(SPACE, PrependScheme::Never)];
    if scheme != PrependScheme::Never {
        steps.extend([step(' ', PrependScheme::First), step(SPACE, scheme)]);
    }
    pre_tokenizers::sequence::Sequence::new(steps)
}

/// Where a space is put before text. Unless the file says otherwise it is only at the start, as in
/// transformers, and not after each special token too.
fn prepend_scheme(metadata: &Metadata) -> Result<PrependScheme> {
    let settings = &metadata.settings;
    if settings.parse_key("tokenizer.ggml.add_space_prefix")? == Some(false) {
        return Ok(PrependScheme::Never);
    }
    let scheme = settings.parse_key("tokenizer.ggml.metaspace.prepend_scheme")?;
    Ok(scheme.unwrap_or(PrependScheme::First))
}

fn merges(metadata: &Metadata, pieces: &[Piece], ids: &Vocab) -> Result<Merges> {
    let key = "tokenizer.ggml.scores";
    let mut scores = match metadata.settings.has(key) {
        true => metadata.numbers(key, pieces.len())?,
        false => usual_scores(pieces),
    };
    // A model that came without its `tokenizer.model` has one score for all. Its tokens are in the
    // order in which they were merged.
    if scores.iter().all(|score| *score == scores[0]) {
        scores = (0..scores.len()).map(|id| -(id as f64)).collect();
    }
    let merged = (pieces.iter().zip(scores)).filter(|(piece, _)| piece.kind == Kind::Normal);
    let work = (merged.clone()).map(|(piece, _)| (piece.text.len() as u64).pow(2));
    if work.sum::<u64>() > MAX_WORK as u64 {
        return Err(malformed(metadata, "its tokens are absurdly long"));
    }
    let mut merges = Vec::new();
    for (piece, score) in merged {
        for (middle, _) in piece.text.char_indices().skip(1) {
            let (left, right) = piece.text.split_at(middle);
            if ids.contains_key(left) && ids.contains_key(right) {
                merges.push((score, left, right));
            }
        }
    }
    // Equal scores are ordered as transformers orders them.
    merges.sort_by_key(|(_, left, right)| Reverse((left.chars().count(), right.chars().count())));
    merges.sort_by(|(a, ..), (b, ..)| b.total_cmp(a));
    let owned = |(_, left, right): (f64, &str, &str)| (left.into(), right.into());
    Ok(merges.into_iter().map(owned).collect())
}

/// Scores that rank tokens as Llama 2's do: by their ids, but with runs of spaces last.
fn usual_scores(pieces: &[Piece]) -> Vec<f64> {
    let score = |(id, piece): (usize, &Piece)| match piece.text.chars().all(|it| it == SPACE) {
        true => f64::NEG_INFINITY,
        false => -(id as f64),
    };
    pieces.iter().enumerate().map(score).collect()
}
