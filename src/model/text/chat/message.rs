//! The turns of a conversation.

use serde_json::{Map, Value};

use crate::model::error::{Error, Result};

/// One turn of a conversation, for a [`Chat`](crate::model::Chat).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(crate) role: Role,
    pub(crate) text: String,
    pub(crate) name: Option<String>,
    pub(crate) reasoning: String,
    pub(crate) calls: Vec<ToolCall>,
    /// Of a tool's result, the id of the call that it answers.
    pub(crate) call_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
    Tool,
}

/// A call that the model made in an earlier reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    /// Any text. The call's result repeats it.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object. An empty text counts as `{}`.
    pub arguments: String,
}

impl Message {
    /// Instructions that hold for the whole conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, text.into())
    }

    /// What the user said.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text.into())
    }

    /// An earlier reply of the model.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, text.into())
    }

    /// The result of the [`ToolCall`] whose id is `call_id`.
    pub fn tool(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self {
            call_id: call_id.into(),
            ..Self::new(Role::Tool, text.into())
        }
    }

    /// Says who speaks. Encoding fails with [`Error::UnusedName`](crate::model::Error::UnusedName)
    /// unless the model's template writes names. On a tool's result it is the tool's name, which
    /// is otherwise taken from the call.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        let name = Some(name.into());
        Self { name, ..self }
    }

    /// Gives an assistant's message the calls that followed its text.
    #[must_use]
    pub fn with_calls(self, calls: Vec<ToolCall>) -> Self {
        Self { calls, ..self }
    }

    /// Gives an assistant's message the reasoning that came before its text. The template decides
    /// how much of it the model sees again.
    #[must_use]
    pub fn with_reasoning(self, text: impl Into<String>) -> Self {
        let reasoning = text.into();
        Self { reasoning, ..self }
    }

    fn new(role: Role, text: String) -> Self {
        Self {
            role,
            text,
            name: None,
            reasoning: String::new(),
            calls: Vec::new(),
            call_id: String::new(),
        }
    }

    /// Refuses what no template could be given. `index` is the message's place.
    pub(crate) fn check(&self, index: usize) -> Result<()> {
        let refuse = |cause| Err(Error::InvalidMessage { index, cause });
        if self.role != Role::Assistant && !(self.calls.is_empty() && self.reasoning.is_empty()) {
            return refuse("only the assistant's messages have calls or reasoning".into());
        }
        for (place, call) in self.calls.iter().enumerate() {
            let parsed = serde_json::from_str::<Map<String, Value>>(&call.arguments);
            if parsed.is_err() && !call.arguments.trim().is_empty() {
                return refuse(format!(
                    "the arguments of its call {place} are not a JSON object"
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn bytes(&self) -> usize {
        let calls = (self.calls.iter()).map(|it| it.id.len() + it.name.len() + it.arguments.len());
        self.text.len() + self.reasoning.len() + self.call_id.len() + calls.sum::<usize>()
    }
}

impl Role {
    /// What templates call it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}
