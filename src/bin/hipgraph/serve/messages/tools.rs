//! Reads the `tools` and `tool_choice` of a Messages request.

use std::collections::HashSet;

use hipgraph::model::{self, Chat};
use serde::Deserialize;
use serde_json::Value;

use crate::serve::failure::Failure;
use crate::serve::fields::{required, unsupported_type, with_paths};
use crate::serve::other_fields::{Harmless, NONE, OtherFields};

const IN_TOOL: Harmless = Harmless {
    always: &["cache_control", "eager_input_streaming"],
    when: &[("allowed_callers", &[r#"["direct"]"#])],
};

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Tool {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
    defer_loading: Option<bool>,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct ToolChoice {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
    #[serde(flatten)]
    others: OtherFields,
}

/// The tools that the model is shown, each with its field. A deferred one is among them once its
/// name is in `loaded`.
pub fn read(
    given: Vec<Tool>,
    loaded: &HashSet<String>,
) -> Result<Vec<(String, model::Tool)>, Failure> {
    let mut tools = Vec::new();
    for (path, given) in with_paths("tools", given) {
        // The other types run at Anthropic, or have a schema that only its models know.
        if let kind @ Some(_) = given.kind.as_deref().filter(|it| *it != "custom") {
            return Err(unsupported_type(&path, "a tool", kind));
        }
        IN_TOOL.check(&path, &given.others)?;
        let mut tool = model::Tool::new(required(given.name, &path, "name")?);
        tool.description = given.description;
        tool.parameters = given.input_schema;
        tool.strict = given.strict == Some(true);
        if given.defer_loading != Some(true) || loaded.contains(&tool.name) {
            tools.push((path.trim_end_matches('.').into(), tool));
        }
    }
    Ok(tools)
}

impl ToolChoice {
    pub fn apply(self, chat: &mut Chat) -> Result<(), Failure> {
        NONE.check("tool_choice.", &self.others)?;
        chat.parallel_tool_calls = self.disable_parallel_tool_use != Some(true);
        chat.tool_choice = match self.kind.as_deref() {
            Some("auto") => model::ToolChoice::Auto,
            Some("none") => model::ToolChoice::None,
            Some("any") => model::ToolChoice::Required,
            Some("tool") => model::ToolChoice::Named(required(self.name, "tool_choice.", "name")?),
            _ => {
                return Err(Failure::invalid(
                    "tool_choice.type",
                    "auto, none, any or tool",
                ));
            }
        };
        Ok(())
    }
}
