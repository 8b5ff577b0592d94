//! The tokens that the settings beside `tokenizer.json` name or add.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;
use tokenizers::AddedToken;

use crate::model::error::Result;
use crate::model::formats::files;
use crate::model::formats::json::Settings;

/// The tokens that a chat template may refer to by name.
const NAMES: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string, or an object with `content`")]
enum Spelling {
    Bare(String),
    Object { content: String },
}

impl From<Spelling> for String {
    fn from((Spelling::Bare(content) | Spelling::Object { content }): Spelling) -> Self {
        content
    }
}

/// An entry of `added_tokens_decoder`.
#[derive(Deserialize)]
#[serde(expecting = "an object with `content`")]
struct AddedTokenEntry {
    content: Option<String>,
    special: Option<bool>,
    lstrip: Option<bool>,
    rstrip: Option<bool>,
    single_word: Option<bool>,
    normalized: Option<bool>,
}

/// The spelling of each of [`NAMES`] that the checkpoint defines.
pub(super) fn read(dir: &Path, settings: &Settings) -> Result<BTreeMap<&'static str, String>> {
    let mut sources = vec![settings];
    // The older file wins, but transformers reads it only beside an old tokenizer_config.json.
    let older;
    if !settings.has("added_tokens_decoder") {
        older = Settings::read_or_empty(&dir.join(files::SPECIAL_TOKENS))?;
        sources.push(&older);
    }
    let mut tokens = BTreeMap::new();
    for source in sources {
        for name in NAMES {
            let spelling = source.parse_key::<Spelling>(name)?;
            tokens.extend(spelling.map(|spelling| (name, spelling.into())));
        }
    }
    Ok(tokens)
}

/// The tokens that transformers adds because the settings have them and `tokenizer.json` does not.
pub(super) fn unlisted(
    tokenizer: &tokenizers::Tokenizer,
    settings: &Settings,
    named_tokens: &BTreeMap<&str, String>,
) -> Result<Vec<AddedToken>> {
    let key = "added_tokens_decoder";
    let entries: Option<BTreeMap<String, AddedTokenEntry>> = settings.parse_key(key)?;
    let with_id = |(id, entry): (String, AddedTokenEntry)| {
        let token = AddedToken::from(entry.content?, entry.special == Some(true))
            .lstrip(entry.lstrip == Some(true))
            .rstrip(entry.rstrip == Some(true))
            .single_word(entry.single_word == Some(true))
            .normalized(entry.normalized == Some(true));
        Some((id.parse().ok()?, token))
    };
    let by_id: Option<BTreeMap<u32, _>> = entries.into_iter().flatten().map(with_id).collect();
    let by_id = by_id.ok_or_else(|| settings.invalid(&[key], "an object of tokens by id"))?;
    let named = named_tokens
        .values()
        .map(|text| AddedToken::from(text, true));
    let listed = tokenizer.get_added_vocabulary().get_vocab();
    let all = by_id.into_values().chain(named);
    Ok(all
        .filter(|token| !listed.contains_key(&token.content))
        .collect())
}

/// The ids of the `eos_token` of either file of settings.
///
/// A checkpoint opens without a working tokenizer, so a damaged file names no token here.
/// [`Tokenizer::read`](super::Tokenizer::read) reports it.
pub(crate) fn end_tokens(dir: &Path) -> impl Iterator<Item = u32> {
    let spelling_in = |file| {
        let settings = Settings::read(&dir.join(file)).ok()??;
        let spelling = settings.parse_key::<Spelling>("eos_token").ok()?;
        spelling.map(String::from)
    };
    let spellings: BTreeSet<String> = [files::TOKENIZER_CONFIG, files::SPECIAL_TOKENS]
        .into_iter()
        .filter_map(spelling_in)
        .collect();
    spellings.into_iter().filter_map(move |spelling| {
        added_token_id(dir, &spelling).or_else(|| {
            let settings = Settings::read_or_empty(&dir.join(files::TOKENIZER_CONFIG)).ok()?;
            let vocabulary = super::read_vocabulary(dir, &settings, &read(dir, &settings).ok()?);
            vocabulary.ok()?.token_to_id(&spelling)
        })
    })
}

/// Finds a token where nearly every end token is, without the cost of building the vocabulary.
fn added_token_id(dir: &Path, spelling: &str) -> Option<u32> {
    #[derive(Deserialize)]
    struct TokenizerFile {
        added_tokens: Vec<ListedToken>,
    }
    #[derive(Deserialize)]
    struct ListedToken {
        id: u32,
        content: String,
    }
    let text = files::read_text(&dir.join(files::TOKENIZER), files::MAX_TOKENIZER_BYTES).ok()??;
    let file: TokenizerFile = serde_json::from_str(&text).ok()?;
    let token = file.added_tokens.iter().find(|it| it.content == spelling);
    token.map(|token| token.id)
}
