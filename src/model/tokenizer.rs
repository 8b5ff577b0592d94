//! Text to tokens and back, as the checkpoint's `tokenizer.json` or GGUF file defines it.
//!
//! No token past the model's vocabulary gets in or out.

mod gguf;
mod named_tokens;
mod token_bytes;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

pub(super) use self::named_tokens::end_tokens;
use super::chat::{ChatTemplate, Message};
use super::error::{Error, Result};
use super::files;
use super::json::Settings;

/// About a million tokens of English. Splitting takes hundreds of bytes of memory for each byte.
const MAX_PROMPT_BYTES: usize = 4 << 20;

/// A model's tokenizer and chat template, from
/// [`Checkpoint::tokenizer`](super::Checkpoint::tokenizer).
pub struct Tokenizer {
    /// The checkpoint's folder or GGUF file.
    origin: PathBuf,
    /// The file that holds the vocabulary.
    file: PathBuf,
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
        let named_tokens = named_tokens::read(dir, &settings)?;
        let unlisted = named_tokens::unlisted(&inner, &settings, &named_tokens)?;
        inner.add_tokens(unlisted).map_err(malformed)?;
        Ok(Self {
            origin: dir.into(),
            file: path,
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
    /// [`Error::PromptTooLong`] if the text is over 4 MiB. Also if the tokenizer cannot spell the
    /// text, or gives a token past the model's vocabulary.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        check_length(text.len())?;
        self.checked_ids(self.inner.encode_fast(text, true))
    }

    /// The tokens of a conversation in the model's chat template, up to the start of its reply.
    ///
    /// # Errors
    ///
    /// [`Error::NoChatTemplate`] if the checkpoint has none, [`Error::ChatTemplate`] if it is
    /// malformed or refuses the messages, and the errors of [`Tokenizer::encode`].
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, &())
    }

    /// As [`encode_chat`](Self::encode_chat), with more variables for the template, such as Qwen3's
    /// `enable_thinking`. They are a map or a struct.
    ///
    /// # Errors
    ///
    /// As for that function. It is an [`Error::ChatTemplate`] if a variable is named `messages`.
    pub fn encode_chat_with(
        &self,
        messages: &[Message],
        variables: &impl serde::Serialize,
    ) -> Result<Vec<u32>> {
        let template = self
            .template
            .as_ref()
            .ok_or_else(|| Error::NoChatTemplate {
                dir: self.origin.clone(),
            })?;
        check_length(messages.iter().map(Message::bytes).sum())?;
        let text = template.render(messages, &self.named_tokens, variables)?;
        check_length(text.len())?;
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
    pub(super) fn visible_piece(&self, token: u32) -> Option<String> {
        let added = self.inner.get_added_vocabulary();
        let piece = self.inner.id_to_token(token);
        piece.filter(|piece| !added.is_special_token(piece))
    }

    pub(super) fn inner(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }

    pub(super) fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    fn checked_ids(&self, encoded: tokenizers::Result<tokenizers::Encoding>) -> Result<Vec<u32>> {
        let encoded = encoded.map_err(|cause| self.failed(cause))?;
        self.check(encoded.get_ids())?;
        Ok(encoded.get_ids().into())
    }

    /// Refuses a token past the model's vocabulary.
    pub(super) fn check(&self, tokens: &[u32]) -> Result<()> {
        let vocab_size = self.vocab_size;
        match tokens.iter().find(|&&token| token as usize >= vocab_size) {
            Some(&token) => Err(Error::TokenPastVocabulary { token, vocab_size }),
            None => Ok(()),
        }
    }

    pub(super) fn failed(&self, cause: tokenizers::Error) -> Error {
        Error::Tokenize {
            path: self.file.clone(),
            cause: cause.to_string(),
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("origin", &self.origin)
            .finish_non_exhaustive()
    }
}

fn check_length(bytes: usize) -> Result<()> {
    if bytes > MAX_PROMPT_BYTES {
        return Err(Error::PromptTooLong {
            bytes,
            limit_bytes: MAX_PROMPT_BYTES,
        });
    }
    Ok(())
}
