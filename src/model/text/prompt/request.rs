//! What a caller asks of a chat model.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::model::error::{Error, Result};
use crate::model::text::chat::{Message, Role};
use crate::model::text::grammar::Constraint;
use crate::model::text::tool::{Tool, ToolChoice, check_tools};

/// The variables by which templates turn reasoning on and off.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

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

    pub(super) fn must_call(&self) -> bool {
        matches!(
            self.tool_choice,
            ToolChoice::Required | ToolChoice::Named(_)
        )
    }

    pub(super) fn check_tools(&self) -> Result<()> {
        check_tools(&self.tools)?;
        let cause = match &self.tool_choice {
            ToolChoice::Required if self.tools.is_empty() => {
                "requires a call, and there are no tools".into()
            }
            ToolChoice::Named(name) if self.tools.iter().all(|it| it.name != *name) => {
                let name = String::from_iter(name.escape_debug().take(128));
                format!("names `{name}`, which is not among the tools")
            }
            _ => return Ok(()),
        };
        Err(Error::InvalidToolChoice { cause })
    }

    /// The finished messages, and the one that the reply continues.
    pub(super) fn split_begun(&self) -> Result<(&[Message], Option<&Message>)> {
        let split = self.messages.split_last();
        let Some((last, earlier)) =
            split.filter(|(it, _)| self.continues_last && it.role == Role::Assistant)
        else {
            return Ok((&self.messages, None));
        };
        let index = earlier.len();
        let cause = if last.name.is_some() {
            return Err(Error::UnusedName { index });
        } else if !last.calls.is_empty() {
            "it has tool calls, so it cannot be continued; add their results"
        } else if earlier.last().is_some_and(|it| it.role == Role::Assistant) {
            "it would be continued, and follows another message of the assistant's; join the two"
        } else if !last.text.is_empty() && (self.output.is_some() || self.must_call()) {
            "its text cannot be continued under a constraint or a required call; leave one out"
        } else {
            return Ok((earlier, Some(last)));
        };
        let cause = cause.into();
        Err(Error::InvalidMessage { index, cause })
    }

    /// The caller's variables, and those that the effort sets.
    pub(super) fn all_variables(&self, is_harmony: bool) -> Map<String, Value> {
        let mut variables = self.variables.clone();
        let Some(effort) = self.effort else {
            return variables;
        };
        let has_level = variables.contains_key("reasoning_effort");
        if SWITCHES.iter().all(|it| !variables.contains_key(*it))
            && !(has_level && effort == Effort::None)
        {
            variables.extend(SWITCHES.map(|it| (it.into(), (effort != Effort::None).into())));
        }
        let level = match effort {
            // Other templates refuse a level that they do not know, and are told by the switches.
            Effort::None if !is_harmony => return variables,
            Effort::None | Effort::Minimal | Effort::Low => "low",
            Effort::Medium => "medium",
            Effort::High => "high",
        };
        variables.entry("reasoning_effort").or_insert(level.into());
        variables
    }
}

pub(super) fn turns_reasoning_off(variables: &Map<String, Value>) -> bool {
    SWITCHES
        .iter()
        .find_map(|it| variables.get(*it))
        .is_some_and(|it| it == false)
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
