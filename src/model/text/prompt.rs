//! Turns a [`Chat`] into the tokens, the grammar and the parser of its next reply.

mod constraint;
mod ending;
mod request;

use std::sync::Arc;

use self::ending::{Wishes, ending};
pub use self::request::{Chat, Effort};
use super::grammar::Grammar;
use super::reply::ReplyParser;
use super::syntax::{Format, Layout, Reasoning, Start};
use super::tokenizer::Tokenizer;
use super::tool::ToolChoice;
use crate::model::error::Result;

/// All that is needed to get a chat's next reply, and to read it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatPrompt<'a> {
    /// The prompt.
    pub tokens: Vec<u32>,
    /// What the reply must fit, if anything.
    pub grammar: Option<Grammar>,
    tokenizer: &'a Tokenizer,
    layout: Arc<Layout>,
    /// It is `None` if the reply can have no calls.
    format: Option<&'static Format>,
    /// Whether the reply goes on with a text of the caller's.
    is_continued: bool,
}

impl<'a> ChatPrompt<'a> {
    /// A parser for one reply to this prompt.
    pub fn parser(&self) -> ReplyParser<'a> {
        let mut stream = self.tokenizer.stream();
        if self.is_continued {
            stream.keep_first_space();
        }
        ReplyParser::new(stream, self.layout.clone(), self.format)
    }
}

impl Tokenizer {
    /// The prompt of a chat's next reply, in the model's chat template. All of the chat's texts
    /// stay text, as for [`encode_chat`](Self::encode_chat).
    ///
    /// # Errors
    ///
    /// Those of that function. [`NoTools`] if the template cannot carry the chat's tools, calls or
    /// results. [`InvalidTool`], [`InvalidToolChoice`], [`InvalidMessage`] or [`InvalidConstraint`]
    /// for a part of the chat that is malformed, is past a limit, or cannot be enforced.
    ///
    /// [`NoTools`]: crate::model::Error::NoTools
    /// [`InvalidTool`]: crate::model::Error::InvalidTool
    /// [`InvalidToolChoice`]: crate::model::Error::InvalidToolChoice
    /// [`InvalidMessage`]: crate::model::Error::InvalidMessage
    /// [`InvalidConstraint`]: crate::model::Error::InvalidConstraint
    pub fn prompt(&self, chat: &Chat) -> Result<ChatPrompt<'_>> {
        chat.check_tools()?;
        let (messages, begun) = chat.split_begun()?;
        let template = self.template()?;
        let reasoning = template.reasoning;
        let is_harmony = reasoning.is_some_and(Reasoning::is_harmony);
        let tools = match chat.tool_choice {
            ToolChoice::None => &[],
            _ => &chat.tools[..],
        };
        let variables = chat.all_variables(is_harmony);
        let (mut conversation, mut text) = self.render(messages, tools, &variables)?;

        let wishes = Wishes {
            begun,
            skips_reasoning: request::turns_reasoning_off(&variables),
            may_call: !tools.is_empty(),
        };
        let start;
        (conversation.tail, start) = ending(&text, reasoning, &wishes);
        text.extend(conversation.tail.iter().map(|it| it.text()));
        let tokens = self.encode_conversation(template, &conversation, text)?;

        // In Harmony no call can follow the answer.
        let may_call = wishes.may_call && !(is_harmony && start == Start::Answer);
        let format = may_call.then(|| template.tool_support().format).flatten();
        let layout = Arc::new(Layout {
            reasoning,
            start,
            tools: if may_call { tools.into() } else { Vec::new() },
            has_output: chat.output.is_some() && !chat.must_call(),
            special_markers: self.special_markers(reasoning, format),
        });
        let is_continued = begun.is_some_and(|it| it.bytes() > 0);
        let before = if is_continued { &tokens[..] } else { &[] };
        Ok(ChatPrompt {
            grammar: constraint::grammar(self, chat, &layout, format, before)?,
            tokens,
            tokenizer: self,
            layout,
            format,
            is_continued,
        })
    }

    fn special_markers(
        &self,
        reasoning: Option<&Reasoning>,
        format: Option<&Format>,
    ) -> Vec<(u32, &'static str)> {
        let of_reasoning = (reasoning.into_iter()).flat_map(|it| {
            [it.opener, it.closer]
                .into_iter()
                .chain(it.control.iter().copied())
        });
        let markers = of_reasoning.chain(format.into_iter().flat_map(Format::markers));
        markers
            .filter_map(|it| Some((self.special_token(it)?, it)))
            .collect()
    }
}

#[cfg(test)]
mod tests;
