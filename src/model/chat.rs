//! Conversations, and the checkpoint's template that turns one into a prompt.
//!
//! Making the template engine behave like transformers' is the job of [`jinja`].

mod jinja;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::files;
use super::json::Settings;

/// One turn of a conversation, for [`Tokenizer::encode_chat`](super::Tokenizer::encode_chat).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: &'static str,
    text: String,
}

impl Message {
    /// Instructions that hold for the whole conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self {
            role: "system",
            text: text.into(),
        }
    }

    /// What the user said.
    pub fn user(text: impl Into<String>) -> Self {
        Self {
            role: "user",
            text: text.into(),
        }
    }

    /// An earlier reply of the model.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self {
            role: "assistant",
            text: text.into(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.text.len()
    }
}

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

/// A template's source. It is compiled on use, so a broken one does not stop raw prompts.
pub(super) struct ChatTemplate {
    path: PathBuf,
    template: jinja::Template,
}

impl ChatTemplate {
    /// Takes `chat_template.jinja`, or else the default template in the tokenizer's `settings`.
    pub(super) fn read(dir: &Path, settings: &Settings) -> Result<Option<Self>> {
        let path = dir.join(files::CHAT_TEMPLATE);
        if let Some(source) = files::read_text(&path, files::MAX_SETTINGS_BYTES)? {
            let template = jinja::Template::new(source);
            return Ok(Some(Self { path, template }));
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
        Ok(source.map(|source| Self {
            path: settings.path().into(),
            template: jinja::Template::new(source),
        }))
    }

    /// Takes the default template in a GGUF file's `settings`.
    pub(super) fn of_gguf(settings: &Settings) -> Result<Option<Self>> {
        let source = settings.parse_key("tokenizer.chat_template")?;
        Ok(source.map(|source| Self {
            path: settings.path().into(),
            template: jinja::Template::new(source),
        }))
    }

    pub(super) fn render(
        &self,
        messages: &[Message],
        named_tokens: &BTreeMap<&str, String>,
        extra: &impl Serialize,
    ) -> Result<String> {
        let failed = |cause: String| Error::ChatTemplate {
            path: self.path.clone(),
            cause,
        };
        if messages.is_empty() {
            return Err(failed("there are no messages".into()));
        }
        let messages = messages
            .iter()
            .map(|message| Value::from_pairs([("role", message.role), ("content", &message.text)]));
        let variables = [
            ("messages", messages.collect()),
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
        ];
        let tokens = named_tokens
            .iter()
            .map(|(name, text)| (*name, Value::from(text)));
        let extra = Value::from(Serde(extra));
        let has_messages = extra
            .get_attr("messages")
            .is_ok_and(|it| !it.is_undefined());
        if has_messages || !matches!(extra.kind(), ValueKind::Map | ValueKind::None) {
            return Err(failed(
                "its variables must be a map without `messages`".into(),
            ));
        }
        let extra = extra.as_object().and_then(|it| it.try_iter_pairs());
        let own = tokens
            .chain(variables)
            .map(|(name, value)| (name.into(), value));
        let all = Value::from_pairs(own.chain(extra.into_iter().flatten()));
        self.template.render(&all).map_err(failed)
    }
}

#[cfg(test)]
mod tests;
