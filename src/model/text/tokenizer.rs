//! Text to tokens and back, as the checkpoint's `tokenizer.json` or GGUF file defines it.
//!
//! No token past the model's vocabulary gets in or out.

mod control;
mod gguf;
mod named_tokens;
mod token_bytes;
mod trie;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use self::control::ControlTokens;
pub(crate) use self::named_tokens::end_tokens;
use self::token_bytes::Spelling;
pub(crate) use self::trie::TokenTrie;
use super::chat::{ChatTemplate, Conversation, Message, NamedTokens};
use super::tool::Tool;
use crate::model::config::Config;
use crate::model::error::{Error, Result};
use crate::model::formats::files;
use crate::model::formats::json::Settings;

/// About a million tokens of English. Splitting takes hundreds of bytes of memory for each byte.
const MAX_PROMPT_BYTES: usize = 4 << 20;
/// A text that may be far too long is counted in parts of this size, a few milliseconds each.
const PART_BYTES: usize = 8 << 10;

/// A model's tokenizer and chat template, from
/// [`Checkpoint::tokenizer`](crate::model::Checkpoint::tokenizer).
pub struct Tokenizer {
    /// The checkpoint's folder or GGUF file.
    origin: PathBuf,
    /// The file that holds the vocabulary.
    file: PathBuf,
    inner: tokenizers::Tokenizer,
    spelling: Spelling,
    named_tokens: NamedTokens,
    template: Option<ChatTemplate>,
    /// Of chats without tools, and with them. Each is found at the first, since that runs the template.
    control: [OnceLock<ControlTokens>; 2],
    /// Built for the first grammar.
    trie: OnceLock<Result<Arc<TokenTrie>, String>>,
    end_tokens: Vec<u32>,
    vocab_size: usize,
    context_tokens: usize,
}

impl Tokenizer {
    fn new(
        origin: &Path,
        file: PathBuf,
        inner: tokenizers::Tokenizer,
        named_tokens: NamedTokens,
        template: Option<ChatTemplate>,
        config: &Config,
    ) -> Self {
        Self {
            origin: origin.into(),
            file,
            spelling: Spelling::of(&inner),
            inner,
            named_tokens,
            template,
            control: Default::default(),
            trie: OnceLock::new(),
            end_tokens: config.end_tokens.clone(),
            vocab_size: config.vocab_size,
            context_tokens: usize::MAX,
        }
    }

    pub(crate) fn read(dir: &Path, config: &Config) -> Result<Self> {
        let settings = Settings::read_or_empty(&dir.join(files::TOKENIZER_CONFIG))?;
        let named_tokens = named_tokens::read(dir, &settings)?;
        let inner = read_vocabulary(dir, &settings, &named_tokens)?;
        let template = ChatTemplate::read(dir, &settings, named_tokens.clone())?;
        let file = dir.join(files::TOKENIZER);
        Ok(Self::new(dir, file, inner, named_tokens, template, config))
    }

    /// Makes encoding give up early on a text that is far longer than `context_tokens`, so that its
    /// time and memory follow the context and not the text. A text that is only a little too long
    /// still gets its tokens.
    pub fn limit_to_context(&mut self, context_tokens: usize) {
        self.context_tokens = context_tokens;
    }

    /// Uses the Jinja template in `file` in place of the checkpoint's.
    ///
    /// # Errors
    ///
    /// If the file cannot be read. A malformed template fails when it is first used.
    pub fn set_chat_template(&mut self, file: &Path) -> Result<()> {
        self.template = Some(ChatTemplate::of_file(file, self.named_tokens.clone())?);
        self.control = Default::default();
        Ok(())
    }

    /// The tokens of a raw prompt, with the begin token if the model uses one. The text may
    /// spell special tokens.
    ///
    /// # Errors
    ///
    /// [`Error::PromptTooLong`] if the text is over 4 MiB, and [`Error::PromptPastContext`] after
    /// [`limit_to_context`](Self::limit_to_context). Also if the tokenizer cannot spell the text,
    /// or gives a token past the model's vocabulary.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.check_size(text)?;
        self.checked_ids(self.inner.encode_fast(text, true))
    }

    /// The tokens of a piece of text, with no begin token and whatever the context. The text may
    /// spell special tokens.
    ///
    /// # Errors
    ///
    /// As for [`encode`](Self::encode), but never [`Error::PromptPastContext`].
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        check_length(text.len())?;
        self.checked_ids(self.inner.encode_fast(text, false))
    }

    /// The spelling of the token that chat templates know by `name`, such as `bos_token`.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name).map(String::as_str)
    }

    /// The tokens of a conversation in the model's chat template, up to the start of its reply.
    ///
    /// Control tokens come only from the template. A message that spells one, such as `<|im_end|>`,
    /// gets the tokens of those characters.
    ///
    /// # Errors
    ///
    /// [`Error::NoChatTemplate`] if the checkpoint has none, [`Error::ChatTemplate`] if it is
    /// malformed or refuses the messages, and the errors of [`Tokenizer::encode`].
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, &())
    }

    /// As [`encode_chat`](Self::encode_chat), with more variables for the template, such as Qwen3's
    /// `enable_thinking`. They are a map or a struct, and their text stays text too.
    ///
    /// # Errors
    ///
    /// As for that function. It is an [`Error::ChatTemplate`] if a variable is named `messages`.
    pub fn encode_chat_with(
        &self,
        messages: &[Message],
        variables: &impl serde::Serialize,
    ) -> Result<Vec<u32>> {
        let (conversation, text) = self.render(messages, &[], variables)?;
        self.encode_conversation(self.template()?, &conversation, text)
    }

    pub(super) fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or_else(|| Error::NoChatTemplate {
            dir: self.origin.clone(),
        })
    }

    /// The conversation as the template takes it, and the text that it makes of that.
    pub(super) fn render(
        &self,
        messages: &[Message],
        tools: &[Tool],
        variables: &impl serde::Serialize,
    ) -> Result<(Conversation, String)> {
        let template = self.template()?;
        check_length(messages.iter().map(Message::bytes).sum())?;
        (messages.iter().enumerate()).try_for_each(|(index, it)| it.check(index))?;
        let given =
            Conversation::new(messages, tools, variables).map_err(|it| template.failed(it))?;
        // This saves rendering a huge conversation. No ordinary text has so many bytes to a token.
        let outline = given.outline();
        if outline.len() / 16 > self.context_tokens {
            self.check_size(&outline)?;
        }
        let conversation = template.adapt(given.clone())?;
        let text = template.render(&conversation)?;
        template.check_names(&given)?;
        Ok((conversation, text))
    }

    /// Refuses a text that is past the limit in bytes, or far past the context.
    fn check_size(&self, text: &str) -> Result<()> {
        check_length(text.len())?;
        // Parts have a few more tokens than the whole, so the count must be well past the context.
        let most_tokens = self.context_tokens.saturating_mul(2);
        if text.len() <= most_tokens.max(4 * PART_BYTES) {
            return Ok(());
        }
        let mut rest = text;
        let mut tokens = 0;
        while !rest.is_empty() {
            let split = (PART_BYTES..rest.len()).find_map(|at| rest.split_at_checked(at));
            let (part, after) = split.unwrap_or((rest, ""));
            let encoded = self.inner.encode_fast(part, false);
            tokens += encoded.map_err(|cause| self.failed(cause))?.len();
            if tokens > most_tokens {
                let context_tokens = self.context_tokens;
                return Err(Error::PromptPastContext { context_tokens });
            }
            rest = after;
        }
        Ok(())
    }

    fn checked_ids(&self, encoded: tokenizers::Result<tokenizers::Encoding>) -> Result<Vec<u32>> {
        let encoded = encoded.map_err(|cause| self.failed(cause))?;
        self.check(encoded.get_ids())?;
        Ok(encoded.get_ids().into())
    }

    /// Refuses a token past the model's vocabulary.
    pub(crate) fn check(&self, tokens: &[u32]) -> Result<()> {
        let vocab_size = self.vocab_size;
        match tokens.iter().find(|&&token| token as usize >= vocab_size) {
            Some(&token) => Err(Error::TokenPastVocabulary { token, vocab_size }),
            None => Ok(()),
        }
    }

    fn failed(&self, cause: tokenizers::Error) -> Error {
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

/// `tokenizer.json`, with the tokens that `settings` add to it.
fn read_vocabulary(
    dir: &Path,
    settings: &Settings,
    named_tokens: &BTreeMap<&str, String>,
) -> Result<tokenizers::Tokenizer> {
    let path = dir.join(files::TOKENIZER);
    let text =
        files::read_text(&path, files::MAX_TOKENIZER_BYTES)?.ok_or_else(|| Error::MissingFile {
            path: path.clone(),
            cure: "download it, or write it with transformers: \
                   `AutoTokenizer.from_pretrained(dir).save_pretrained(dir)`",
        })?;
    let malformed = |cause| files::damaged(&path, format!("is not a valid tokenizer: {cause}"));
    let mut inner: tokenizers::Tokenizer = text.parse().map_err(malformed)?;
    // Some files keep these from training. They would silently change a prompt.
    inner
        .with_padding(None)
        .with_truncation(None)
        .map_err(malformed)?;
    let unlisted = named_tokens::unlisted(&inner, settings, named_tokens)?;
    inner.add_tokens(unlisted).map_err(malformed)?;
    Ok(inner)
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
