//! Takes a reply apart into reasoning, text and calls, as its tokens arrive.

use super::stream::TextStream;
use crate::model::error::Result;

/// A piece of a reply. Neighbours of one kind join up, and no text is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// The start of a call.
    Call {
        /// The tool's name.
        name: String,
    },
    /// More of the last call's arguments, which join up to a JSON object.
    Arguments(String),
    /// The last call turned out broken or cut off. It is withdrawn, and this is all of its text.
    Malformed(String),
}

/// Turns one reply's tokens into [`Part`]s. It comes from
/// [`ChatPrompt::parser`](crate::model::ChatPrompt::parser).
#[derive(Debug)]
pub struct ReplyParser<'a>(pub(super) TextStream<'a>);

impl ReplyParser<'_> {
    /// Adds a token, other than the end token, and returns the parts that it settles.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`](crate::model::Tokenizer::decode).
    pub fn push(&mut self, token: u32) -> Result<Vec<Part>> {
        self.0.push(token).map(parts)
    }

    /// Whether it has taken text that may yet come out as [`Part::Text`].
    pub fn is_holding_back(&self) -> bool {
        false
    }

    /// Ends the reply, and returns what was held back.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`](crate::model::Tokenizer::decode).
    pub fn finish(self) -> Result<Vec<Part>> {
        self.0.finish().map(parts)
    }
}

fn parts(text: String) -> Vec<Part> {
    Vec::from_iter((!text.is_empty()).then_some(Part::Text(text)))
}
