//! What a caller asks of a chat model.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::model::text::chat::{Message, Tool, ToolChoice};
use crate::model::text::grammar::Constraint;

/// A conversation and what its next reply may be, for
/// [`Tokenizer::prompt`](crate::model::Tokenizer::prompt).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// What the model may call.
    pub tools: Vec<Tool>,
    /// Whether it must.
    pub tool_choice: ToolChoice,
    /// Whether a reply may have more than one call. It may by default.
    pub parallel_tool_calls: bool,
    /// How much the model reasons. With none, its template decides.
    pub effort: Option<Effort>,
    /// What the answer must fit. Reasoning and calls are not held to it.
    pub output: Option<Constraint>,
    /// If the last message is the assistant's, the reply goes on with it and is not a new turn.
    pub continues_last: bool,
    /// More variables for the template. They win over those that `effort` sets.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// A chat with no tools and a free answer.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self {
            messages: messages.into(),
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            effort: None,
            output: None,
            continues_last: false,
            variables: Map::new(),
        }
    }
}

/// How much a model reasons before it answers. Most tell only `None` from the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// It answers at once.
    None,
    /// Templates know no such level, and get `low`.
    Minimal,
    /// `low`.
    Low,
    /// `medium`.
    Medium,
    /// `high`. It is also what `xhigh` and `max` parse to.
    High,
}

impl FromStr for Effort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "none" => Ok(Self::None),
            "minimal" => Ok(Self::Minimal),
            "low" => Ok(Self::Low),
            "medium" => Ok(Self::Medium),
            "high" | "xhigh" | "max" => Ok(Self::High),
            _ => Err("give none, minimal, low, medium or high"),
        }
    }
}
