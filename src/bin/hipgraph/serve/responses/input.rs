//! Reads the `input` of a Responses request: a text, or a list of items.

use hipgraph::model::{Message, ToolCall};
use serde::Deserialize;

use super::tools::full_name;
use crate::serve::failure::Failure;
use crate::serve::fields::{TextOr, required, unsupported_type, with_paths};
use crate::serve::history::History;
use crate::serve::other_fields::{Harmless, OtherFields};

/// Clients send back what they were given, with marks of their own.
const IN_ITEM: Harmless = Harmless {
    always: &[
        "annotations",
        "cache_control",
        "caller",
        // Another model's thoughts, which only its own server can decrypt.
        "encrypted_content",
        "id",
        "logprobs",
        "parsed",
        "parsed_arguments",
        "phase",
        "prompt_cache_breakpoint",
        "status",
    ],
    when: &[("async", &["false"])],
};

/// The fields of every type of item.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Item {
    #[serde(rename = "type")]
    kind: Option<String>,
    role: Option<String>,
    content: Option<TextOr<Part>>,
    summary: Option<TextOr<Part>>,

    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    output: Option<TextOr<Part>>,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Part {
    #[serde(rename = "type")]
    kind: Option<String>,
    text: Option<String>,
    #[serde(flatten)]
    others: OtherFields,
}

pub fn read(instructions: Option<&str>, input: TextOr<Item>) -> Result<Vec<Message>, Failure> {
    let mut history = History::default();
    if let Some(text) = instructions.filter(|text| !text.is_empty()) {
        history.push_system(text.into());
    }
    match input {
        TextOr::Text(text) => history.push_user(text),
        TextOr::List(items) if items.is_empty() => {
            return Err(Failure::invalid("input", "a string, or at least one item"));
        }
        TextOr::List(items) => {
            with_paths("input", items).try_for_each(|(path, it)| it.add_to(&mut history, &path))?
        }
    }
    Ok(history.into_messages())
}

impl Item {
    fn add_to(self, history: &mut History, path: &str) -> Result<(), Failure> {
        let text = |content: Option<TextOr<Part>>, key| {
            required(content, path, key)?.join(&format!("{path}{key}"), Part::into_text)
        };
        let optional_text = |content: Option<_>, key| match content {
            None => Ok(String::new()),
            content => text(content, key),
        };
        match self.kind.as_deref() {
            None | Some("message") => {
                let push = match self.role.as_deref() {
                    Some("system" | "developer") => History::push_system,
                    Some("user") => History::push_user,
                    Some("assistant") => History::push_assistant,
                    _ => {
                        let roles = "system, developer, user or assistant";
                        return Err(Failure::invalid(&format!("{path}role"), roles));
                    }
                };
                push(history, text(self.content, "content")?);
            }
            Some("reasoning") => {
                let thoughts = optional_text(self.content, "content")?;
                let summary = optional_text(self.summary, "summary")?;
                if let Some(text) = [thoughts, summary].into_iter().find(|it| !it.is_empty()) {
                    history.push_reasoning(text);
                }
            }
            Some("function_call") => {
                let name = required(self.name, path, "name")?;
                history.push_call(ToolCall {
                    id: required(self.call_id, path, "call_id")?,
                    name: full_name(self.namespace.as_deref(), &name),
                    arguments: required(self.arguments, path, "arguments")?,
                });
            }
            Some("function_call_output") => {
                let call_id = required(self.call_id, path, "call_id")?;
                history.push_result(call_id, text(self.output, "output")?);
            }
            Some("item_reference") => return Err(not_stored(&format!("{path}id"))),
            kind => return Err(unsupported_type(path, "an item", kind)),
        }
        IN_ITEM.check(path, &self.others)
    }
}

impl Part {
    fn into_text(self, path: &str) -> Result<String, Failure> {
        match self.kind.as_deref() {
            Some("input_text" | "output_text" | "reasoning_text" | "summary_text" | "text") => {
                IN_ITEM.check(path, &self.others)?;
                required(self.text, path, "text")
            }
            kind => Err(unsupported_type(path, "a content part", kind)),
        }
    }
}

/// Refuses a field that refers to something kept on the server.
pub fn not_stored(param: &str) -> Failure {
    let message = format!(
        "`{param}` needs stored responses, and hipgraph keeps none; send the whole conversation in \
         `input`"
    );
    Failure::of_field("unsupported_parameter", param, message)
}
