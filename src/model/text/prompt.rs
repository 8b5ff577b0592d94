//! Turns a [`Chat`] into the tokens, the grammar and the parser of its next reply.

mod request;

pub use self::request::{Chat, Effort};
use super::chat::check_tools;
use super::grammar::Grammar;
use super::reply::ReplyParser;
use super::tokenizer::Tokenizer;
use crate::model::error::{Error, Result};

/// All that is needed to get a chat's next reply, and to read it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatPrompt<'a> {
    /// The prompt.
    pub tokens: Vec<u32>,
    /// What the reply must fit, if anything.
    pub grammar: Option<Grammar>,
    tokenizer: &'a Tokenizer,
}

impl<'a> ChatPrompt<'a> {
    /// A parser for one reply to this prompt.
    pub fn parser(&self) -> ReplyParser<'a> {
        ReplyParser(self.tokenizer.stream())
    }
}

impl Tokenizer {
    /// The prompt of a chat's next reply.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::encode_chat`].
    pub fn prompt(&self, chat: &Chat) -> Result<ChatPrompt<'_>> {
        check_tools(&chat.tools)?;
        if !chat.tools.is_empty() {
            return Err(Error::NoTools {
                lack: "has no known format of calls",
            });
        }
        let mut variables = chat.variables.clone();
        if let Some(effort) = chat.effort {
            variables
                .entry("enable_thinking")
                .or_insert((effort != Effort::None).into());
        }
        Ok(ChatPrompt {
            tokens: self.encode_chat_with(&chat.messages, &variables)?,
            grammar: chat
                .output
                .as_ref()
                .map(|it| self.grammar(it))
                .transpose()?,
            tokenizer: self,
        })
    }
}
