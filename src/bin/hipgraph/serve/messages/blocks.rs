//! Reads the messages of a Messages request, and their content blocks.

use std::collections::HashSet;

use hipgraph::model::ToolCall;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::serve::failure::Failure;
use crate::serve::fields::{TextOr, required, unsupported_type, with_paths};
use crate::serve::history::History;
use crate::serve::other_fields::{Harmless, OtherFields};

/// Clients send back what they were given, with marks of their own.
const IN_BLOCK: Harmless = Harmless {
    always: &[
        "cache_control",
        "caller",
        "citations",
        "parsed_output",
        "provider_specific_fields",
        "signature",
    ],
    when: &[("status", &["\"completed\""])],
};

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Message {
    role: Option<String>,
    content: Option<TextOr<Block>>,
    #[serde(flatten)]
    others: OtherFields,
}

/// The fields of every type of block.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Block {
    #[serde(rename = "type")]
    kind: Option<String>,
    text: Option<String>,
    thinking: Option<String>,

    id: Option<String>,
    name: Option<String>,
    input: Option<Map<String, Value>>,

    tool_use_id: Option<String>,
    content: Option<TextOr<Block>>,
    is_error: Option<bool>,

    tool_name: Option<String>,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Default)]
pub struct Conversation {
    pub history: History,
    /// The deferred tools that a `tool_reference` has named.
    pub loaded_tools: HashSet<String>,
}

impl Conversation {
    pub fn read(system: Option<TextOr<Block>>, messages: Vec<Message>) -> Result<Self, Failure> {
        let mut conversation = Self::default();
        let system = system.map(|it| it.join("system", Block::into_text));
        if let Some(text) = system.transpose()?.filter(|text| !text.is_empty()) {
            conversation.history.push_system(text);
        }
        for (path, message) in with_paths("messages", messages) {
            conversation.push_message(message, &path)?;
        }
        Ok(conversation)
    }

    fn push_message(&mut self, message: Message, path: &str) -> Result<(), Failure> {
        IN_BLOCK.check(path, &message.others)?;
        let content = required(message.content, path, "content")?;
        let content_path = format!("{path}content");
        match (message.role.as_deref(), content) {
            (Some("system"), content) => {
                let text = content.join(&content_path, Block::into_text)?;
                self.history.push_system(text);
            }
            (Some("user" | "assistant"), TextOr::List(blocks)) if blocks.is_empty() => {
                return Err(Failure::invalid(&content_path, "at least one block"));
            }
            (Some("user"), TextOr::Text(text)) => self.history.push_user(text),
            (Some("user"), TextOr::List(blocks)) => {
                // Templates want a result straight after its call.
                let (results, texts): (Vec<_>, Vec<_>) = with_paths(&content_path, blocks)
                    .partition(|(_, block)| block.kind.as_deref() == Some("tool_result"));
                for (path, block) in results {
                    self.push_result(block, &path)?;
                }
                for (path, block) in texts {
                    self.history.push_user(block.into_text(&path)?);
                }
            }
            (Some("assistant"), TextOr::Text(text)) => self.history.push_assistant(text),
            (Some("assistant"), TextOr::List(blocks)) => {
                for (path, block) in with_paths(&content_path, blocks) {
                    self.push_assistant_block(block, &path)?;
                }
            }
            _ => {
                let roles = "user, assistant or system";
                return Err(Failure::invalid(&format!("{path}role"), roles));
            }
        }
        Ok(())
    }

    fn push_assistant_block(&mut self, block: Block, path: &str) -> Result<(), Failure> {
        match block.kind.as_deref() {
            Some("thinking") => {
                IN_BLOCK.check(path, &block.others)?;
                let text = required(block.thinking, path, "thinking")?;
                self.history.push_reasoning(text);
            }
            // Another model's thoughts, which only its own server can decrypt.
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                IN_BLOCK.check(path, &block.others)?;
                self.history.push_call(ToolCall {
                    id: required(block.id, path, "id")?,
                    name: required(block.name, path, "name")?,
                    arguments: Value::Object(required(block.input, path, "input")?).to_string(),
                });
            }
            _ => self.history.push_assistant(block.into_text(path)?),
        }
        Ok(())
    }

    fn push_result(&mut self, block: Block, path: &str) -> Result<(), Failure> {
        IN_BLOCK.check(path, &block.others)?;
        let call_id = required(block.tool_use_id, path, "tool_use_id")?;
        let content = block.content.unwrap_or(TextOr::List(Vec::new()));
        let mut text = content.join(&format!("{path}content"), |part, path| {
            if part.kind.as_deref() != Some("tool_reference") {
                return part.into_text(path);
            }
            let name = required(part.tool_name, path, "tool_name")?;
            let text = format!("The tool {name} can now be called.");
            self.loaded_tools.insert(name);
            Ok(text)
        })?;
        // Templates have no field for this.
        if block.is_error == Some(true) {
            text.insert_str(0, "Error: ");
        }
        self.history.push_result(call_id, text);
        Ok(())
    }
}

impl Block {
    fn into_text(self, path: &str) -> Result<String, Failure> {
        match self.kind.as_deref() {
            Some("text") => {
                IN_BLOCK.check(path, &self.others)?;
                required(self.text, path, "text")
            }
            Some("thinking" | "tool_use" | "tool_result") => {
                let expected = "a type that this message's role can have";
                Err(Failure::invalid(&format!("{path}type"), expected))
            }
            kind => Err(unsupported_type(path, "a content block", kind)),
        }
    }
}
