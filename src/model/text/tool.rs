//! The tools that a model may call, and the limits on them.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::model::error::{Error, Result};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;
/// Of all the tools together, as JSON.
const MAX_BYTES: usize = 1 << 20;

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tool {
    /// Up to 128 ASCII letters, digits, `_`, `-` and `.`.
    pub name: String,
    /// What it does, for the model to read.
    pub description: Option<String>,
    /// The JSON Schema of its arguments, which are an object. With none, it takes no arguments.
    pub parameters: Option<Value>,
    /// Makes its calls fit `parameters` even with [`ToolChoice::Auto`].
    pub strict: bool,
}

/// Whether the model calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// It answers or calls, as it likes.
    #[default]
    Auto,
    /// It answers, and is not shown the tools.
    None,
    /// It calls one or more, with arguments that fit.
    Required,
    /// It calls this one once, with arguments that fit.
    Named(String),
}

impl Tool {
    /// A tool with no description and no arguments.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            description: None,
            parameters: None,
            strict: false,
        }
    }

    /// As templates read it. Many fail without a description or parameters.
    pub(crate) fn definition(&self) -> Value {
        let no_parameters = || json!({"type": "object", "properties": {}});
        json!({"type": "function", "function": {
            "name": self.name,
            "description": self.description.as_deref().unwrap_or_default(),
            "parameters": self.parameters.clone().unwrap_or_else(no_parameters),
        }})
    }
}

/// Whether a tool may have this name.
pub(crate) fn is_tool_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.bytes().all(is_allowed)
}

/// Refuses the first tool that is malformed or past a limit.
pub(crate) fn check_tools(tools: &[Tool]) -> Result<()> {
    let mut names = HashSet::new();
    let mut bytes = 0;
    for (index, tool) in tools.iter().enumerate() {
        bytes += tool.definition().to_string().len();
        let allows_object = |schema: &Value| match &schema["type"] {
            Value::Array(types) => types.contains(&json!("object")),
            kind => schema.is_object() && (kind.is_null() || kind == "object"),
        };
        let cause = if index == MAX_TOOLS {
            format!("it is past the limit of {MAX_TOOLS} tools")
        } else if bytes > MAX_BYTES {
            format!("it takes the tools past the limit of {MAX_BYTES} bytes of JSON")
        } else if !is_tool_name(&tool.name) {
            format!("its name must be 1 to {MAX_NAME_BYTES} ASCII letters, digits, `_`, `-` or `.`")
        } else if !names.insert(&tool.name) {
            format!("an earlier tool is also named `{}`", tool.name)
        } else if !tool.parameters.iter().all(allows_object) {
            "its parameters must be the JSON Schema of an object".into()
        } else {
            continue;
        };
        return Err(Error::InvalidTool { index, cause });
    }
    Ok(())
}
