//! The checkpoint's template, which turns a [`Conversation`] into a prompt.
//!
//! Making the template engine behave like transformers' is the job of [`jinja`].

mod adapt;
mod conversation;
mod jinja;
mod message;
mod probe;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use minijinja::Value;
use serde::Deserialize;

pub(crate) use self::conversation::{Conversation, Tail, Text};
pub(crate) use self::message::Role;
pub use self::message::{Message, ToolCall};
use self::probe::Probes;
use super::syntax::Reasoning;
use crate::model::error::{Error, Result};
use crate::model::formats::files;
use crate::model::formats::json::Settings;

/// The spellings of `bos_token` and the like, by those names.
pub(crate) type NamedTokens = BTreeMap<&'static str, String>;

/// The forms of `chat_template` in `tokenizer_config.json`.
#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a string, or a list of objects with `name` and `template`"
)]
enum InlineTemplates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

/// It is compiled on use, so a broken one does not stop raw prompts.
pub(crate) struct ChatTemplate {
    path: PathBuf,
    template: jinja::Template,
    named_tokens: NamedTokens,
    pub(crate) reasoning: Option<&'static Reasoning>,
    probes: Probes,
}

impl ChatTemplate {
    /// Takes `chat_template.jinja`, or else the default template in the tokenizer's `settings`.
    pub(crate) fn read(
        dir: &Path,
        settings: &Settings,
        tokens: NamedTokens,
    ) -> Result<Option<Self>> {
        let path = dir.join(files::CHAT_TEMPLATE);
        if let Some(source) = files::read_text(&path, files::MAX_SETTINGS_BYTES)? {
            return Ok(Some(Self::new(&path, source, tokens)));
        }
        let source = settings
            .parse_key("chat_template")?
            .and_then(|inline| match inline {
                InlineTemplates::One(source) => Some(source),
                InlineTemplates::Named(all) => {
                    let default = all.into_iter().find(|named| named.name == "default");
                    default.map(|named| named.template)
                }
            });
        Ok(source.map(|source| Self::new(settings.path(), source, tokens)))
    }

    /// Takes the default template in a GGUF file's `settings`.
    pub(crate) fn of_gguf(settings: &Settings, tokens: NamedTokens) -> Result<Option<Self>> {
        let source = settings.parse_key("tokenizer.chat_template")?;
        Ok(source.map(|source| Self::new(settings.path(), source, tokens)))
    }

    /// Takes the template in the file at `path`.
    pub(crate) fn of_file(path: &Path, tokens: NamedTokens) -> Result<Self> {
        let source = files::read_text(path, files::MAX_SETTINGS_BYTES)?;
        let source = source.ok_or_else(|| Error::MissingFile {
            path: path.into(),
            cure: "name a file that holds a Jinja chat template",
        })?;
        Ok(Self::new(path, source, tokens))
    }

    fn new(path: &Path, source: String, named_tokens: NamedTokens) -> Self {
        Self {
            path: path.into(),
            reasoning: Reasoning::of_template(&source),
            probes: Probes::default(),
            template: jinja::Template::new(source),
            named_tokens,
        }
    }

    pub(crate) fn render(&self, conversation: &Conversation) -> Result<String> {
        let tokens = (self.named_tokens.iter()).map(|(name, text)| ((*name).into(), text.into()));
        let variables = Value::from_pairs(tokens.chain(conversation.variables()));
        let text = (self.template.render(&variables)).map_err(|cause| self.failed(cause))?;
        match text.trim() {
            "" => Err(self.failed("it is empty, or writes nothing for these messages")),
            _ => Ok((conversation.tail.iter()).fold(text, |text, it| text + it.text())),
        }
    }

    /// Refuses a message's name that would not reach the model. Most templates read none.
    /// `conversation` is not yet adapted, so its messages have the caller's numbers.
    pub(crate) fn check_names(&self, conversation: &Conversation) -> Result<()> {
        /// A character that Unicode keeps for a program's own use.
        const FENCE: char = '\u{fdd0}';
        let is_speaker = |it: &Message| it.name.is_some() && it.role != Role::Tool;
        if !conversation.messages.iter().any(is_speaker) {
            return Ok(());
        }
        let mut numbered = conversation.clone();
        let mut named = Vec::new();
        for (index, message) in numbered.messages.iter_mut().enumerate() {
            if is_speaker(message) {
                message.name = Some(format!("{FENCE}{index}{FENCE}"));
                named.push(index);
            }
        }
        let text = self.render(&self.adapt(numbered)?)?;
        let written: HashSet<usize> = text.split(FENCE).flat_map(str::parse).collect();
        match named.into_iter().find(|index| !written.contains(index)) {
            Some(index) => Err(Error::UnusedName { index }),
            None => Ok(()),
        }
    }

    pub(crate) fn failed(&self, cause: impl ToString) -> Error {
        Error::ChatTemplate {
            path: self.path.clone(),
            cause: cause.to_string(),
        }
    }
}

#[cfg(test)]
mod tests;
