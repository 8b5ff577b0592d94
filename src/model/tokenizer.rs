//! Text to tokens and back, as the checkpoint's `tokenizer.json` defines it.
//!
//! No token past the model's vocabulary gets in or out.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenizers::AddedToken;

use super::chat::{ChatTemplate, Message};
use super::error::{Error, Result};
use super::files;
use super::json::Settings;

/// The tokens that a chat template may refer to by name.
const NAMED_TOKENS: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];

/// A model's tokenizer and chat template, from
/// [`Checkpoint::tokenizer`](super::Checkpoint::tokenizer).
pub struct Tokenizer {
    dir: PathBuf,
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    named_tokens: BTreeMap<&'static str, String>,
    vocab_size: usize,
}

impl Tokenizer {
    pub(super) fn read(dir: &Path, vocab_size: usize) -> Result<Self> {
        let path = dir.join(files::TOKENIZER);
        let text = files::read_text(&path, files::MAX_TOKENIZER_BYTES)?.ok_or_else(|| {
            Error::MissingFile {
                path: path.clone(),
                cure: "download it, or write it with transformers: \
                   `AutoTokenizer.from_pretrained(dir).save_pretrained(dir)`",
            }
        })?;
        let malformed = |cause| files::damaged(&path, format!("is not a valid tokenizer: {cause}"));
        let mut inner: tokenizers::Tokenizer = text.parse().map_err(malformed)?;
        // Some files keep these from training. They would silently change a prompt.
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(malformed)?;

        let settings = Settings::read_or_empty(&dir.join(files::TOKENIZER_CONFIG))?;
        let named_tokens = named_tokens(dir, &settings)?;
        let unlisted = unlisted_tokens(&inner, &settings, &named_tokens)?;
        inner.add_tokens(unlisted).map_err(malformed)?;
        Ok(Self {
            dir: dir.into(),
            inner,
            template: ChatTemplate::read(dir, &settings)?,
            named_tokens,
            vocab_size,
        })
    }

    /// The tokens of a raw prompt, with the begin token if the model uses one.
    ///
    /// # Errors
    ///
    /// If the tokenizer cannot spell the text, or gives a token past the model's vocabulary.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.checked_ids(self.inner.encode_fast(text, true))
    }

    /// The tokens of a conversation in the model's chat template, up to the start of its reply.
    ///
    /// # Errors
    ///
    /// [`Error::NoChatTemplate`] if the checkpoint has none, [`Error::ChatTemplate`] if it is
    /// malformed or refuses the messages, and the errors of [`Tokenizer::encode`].
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self
            .template
            .as_ref()
            .ok_or_else(|| Error::NoChatTemplate {
                dir: self.dir.clone(),
            })?;
        let text = template.render(messages, &self.named_tokens)?;
        // The template writes the begin token itself.
        self.checked_ids(self.inner.encode_fast(text, false))
    }

    /// The text of `tokens`, without special tokens. Bytes that form no character become U+FFFD.
    ///
    /// # Errors
    ///
    /// If a token is past the model's vocabulary, or the tokenizer's decoder fails.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.check(tokens)?;
        self.inner
            .decode(tokens, true)
            .map_err(|cause| self.failed(cause))
    }

    /// A token's spelling in the vocabulary, or `None` if [`Tokenizer::decode`] skips it.
    pub(super) fn visible_piece(&self, token: u32) -> Result<Option<String>> {
        self.check(&[token])?;
        let added = self.inner.get_added_vocabulary();
        Ok(self
            .inner
            .id_to_token(token)
            .filter(|piece| !added.is_special_token(piece)))
    }

    fn checked_ids(&self, encoded: tokenizers::Result<tokenizers::Encoding>) -> Result<Vec<u32>> {
        let encoded = encoded.map_err(|cause| self.failed(cause))?;
        self.check(encoded.get_ids())?;
        Ok(encoded.get_ids().into())
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let vocab_size = self.vocab_size;
        match tokens.iter().find(|&&token| token as usize >= vocab_size) {
            Some(&token) => Err(Error::TokenPastVocabulary { token, vocab_size }),
            None => Ok(()),
        }
    }

    fn failed(&self, cause: tokenizers::Error) -> Error {
        Error::Tokenize {
            path: self.dir.join(files::TOKENIZER),
            cause: cause.to_string(),
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("dir", &self.dir)
            .finish_non_exhaustive()
    }
}

fn named_tokens(dir: &Path, settings: &Settings) -> Result<BTreeMap<&'static str, String>> {
    let mut sources = vec![settings];
    // The older file wins, but transformers reads it only beside an old tokenizer_config.json.
    let older;
    if !settings.has("added_tokens_decoder") {
        older = Settings::read_or_empty(&dir.join(files::SPECIAL_TOKENS))?;
        sources.push(&older);
    }
    let mut tokens = BTreeMap::new();
    for source in sources {
        for name in NAMED_TOKENS {
            let text = source.typed(name, "a string, or an object with `content`", |value| {
                value.get("content").unwrap_or(value).as_str()
            })?;
            tokens.extend(text.map(|text| (name, text.to_owned())));
        }
    }
    Ok(tokens)
}

/// The tokens that transformers adds because the settings have them and `tokenizer.json` does not.
fn unlisted_tokens(
    tokenizer: &tokenizers::Tokenizer,
    settings: &Settings,
    named_tokens: &BTreeMap<&str, String>,
) -> Result<Vec<AddedToken>> {
    let by_id = settings.typed(
        "added_tokens_decoder",
        "an object of tokens by id",
        |value| {
            let entries = value.as_object()?.iter();
            entries
                .map(|(id, token)| Some((id.parse().ok()?, added_token(token)?)))
                .collect::<Option<BTreeMap<u32, _>>>()
        },
    )?;
    let named = named_tokens
        .values()
        .map(|text| AddedToken::from(text, true));
    let listed = tokenizer.get_added_vocabulary().get_vocab();
    let mut unlisted: Vec<AddedToken> = by_id.unwrap_or_default().into_values().collect();
    unlisted.retain(|token| !listed.contains_key(&token.content));
    unlisted.extend(named.filter(|token| !listed.contains_key(&token.content)));
    Ok(unlisted)
}

fn added_token(json: &Value) -> Option<AddedToken> {
    let is_set = |key: &str| json[key] == true;
    let token = AddedToken::from(json["content"].as_str()?, is_set("special"))
        .lstrip(is_set("lstrip"))
        .rstrip(is_set("rstrip"))
        .single_word(is_set("single_word"))
        .normalized(is_set("normalized"));
    Some(token)
}
