//! Byte-level BPE. The file has the merges, and only a name for how text is split into words.

use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer};

use super::{Splitter, ids, listed_merges, malformed};
use crate::model::error::Result;
use crate::model::formats::gguf::Metadata;
use crate::model::formats::gguf::vocabulary::Piece;

// These are the patterns in each family's `tokenizer.json`.
const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// What the name in `tokenizer.ggml.pre` stands for.
struct Splitting {
    /// Each splits the pieces that the one before it left.
    patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary is one token, whatever the merges say.
    keeps_known_words: bool,
    /// Whether text is first put in Unicode's composed form, if the file does not say.
    composes: bool,
    adds_begin_token: bool,
}

impl Splitting {
    fn named(name: &str) -> Option<Self> {
        let plain = |patterns| Self {
            patterns,
            keeps_known_words: false,
            composes: false,
            adds_begin_token: false,
        };
        let like_llama3 = |patterns| Self {
            keeps_known_words: true,
            adds_begin_token: true,
            ..plain(patterns)
        };
        Some(match name {
            "llama-bpe" | "llama3" | "llama-v3" => like_llama3(&[LLAMA3_WORDS]),
            "tekken" | "pixtral" => like_llama3(&[TEKKEN_WORDS]),
            "gpt-4o" => Self {
                keeps_known_words: true,
                ..plain(&[O200K_WORDS])
            },
            "smaug-bpe" | "dbrx" => plain(&[LLAMA3_WORDS]),
            "qwen2" | "deepseek-r1-qwen" => Self {
                composes: true,
                ..plain(&[QWEN_WORDS])
            },
            "qwen35" => Self {
                composes: true,
                ..plain(&[QWEN35_WORDS])
            },
            "smollm" | "starcoder" | "refact" => plain(&[r"\p{N}", GPT2_WORDS]),
            "gpt-2" => plain(&[GPT2_WORDS]),
            "default" | "" => plain(&[r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}"]),
            _ => return None,
        })
    }

    fn pre_tokenizer(&self) -> tokenizers::Result<Sequence> {
        let mut steps = Vec::<PreTokenizerWrapper>::new();
        for &pattern in self.patterns {
            let pattern = SplitPattern::Regex(pattern.into());
            steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
        }
        steps.push(ByteLevel::new(false, false, false).into());
        Ok(Sequence::new(steps))
    }
}

pub(super) fn build(metadata: &Metadata, pieces: &[Piece]) -> Result<Splitter> {
    let (settings, key) = (&metadata.settings, "tokenizer.ggml.pre");
    // Files from before llama.cpp had this key lack it.
    let name: String = settings.parse_key(key)?.unwrap_or_default();
    let splitting = Splitting::named(&name).ok_or_else(|| {
        let cure = "use a model that splits text as llama-bpe, tekken, qwen2, qwen35, smollm, gpt-4o \
                    or gpt-2 do, or give token ids";
        settings.unsupported(&[key], cure)
    })?;
    let ids = ids(pieces);
    let merges = listed_merges(metadata, &ids)?;
    let failed = |cause| malformed(metadata, cause);
    let model = BPE::builder()
        .vocab_and_merges(ids, merges)
        .ignore_merges(splitting.keeps_known_words);
    let mut inner = Tokenizer::new(model.build().map_err(failed)?);
    let composes = settings.parse_key("tokenizer.ggml.normalizer.nfc")?;
    if composes.unwrap_or(splitting.composes) {
        inner.with_normalizer(Some(NFC)).map_err(failed)?;
    }
    inner
        .with_pre_tokenizer(Some(splitting.pre_tokenizer().map_err(failed)?))
        .with_decoder(Some(ByteLevel::default()));
    Ok(Splitter {
        inner,
        adds_begin_token: splitting.adds_begin_token,
    })
}
