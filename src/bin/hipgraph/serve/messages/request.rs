//! Turns the body of a Messages request into a [`Task`].

use hipgraph::model::{Chat, Constraint, Effort};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::blocks::{Block, Conversation, Message};
use super::tools::{self, Tool, ToolChoice};
use crate::serve::body::Count;
use crate::serve::failure::Failure;
use crate::serve::fields::{Format, TextOr, required, unsupported_type, with_paths};
use crate::serve::other_fields::{Harmless, NONE, OtherFields};
use crate::serve::state::Model;
use crate::serve::task::Task;

const IN_BODY: Harmless = Harmless {
    always: &[
        // Any name gets the one model.
        "model",
        // Records, routing and hints for speed.
        "cache_control",
        "diagnostics",
        "inference_geo",
        "service_tier",
        "speed",
    ],
    when: &[],
};

const IN_THINKING: Harmless = Harmless {
    // Thoughts are always shown, since a client must send them back and the server keeps none.
    always: &["display"],
    when: &[],
};

/// A thinking budget under these numbers of tokens asks for low and for medium effort.
const LOW_BUDGET: usize = 4096;
const MEDIUM_BUDGET: usize = 16384;

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Body {
    system: Option<TextOr<Block>>,
    messages: Option<Vec<Message>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    chat_template_kwargs: Option<Map<String, Value>>,
    context_management: Option<ContextManagement>,

    max_tokens: Option<Count>,
    stop_sequences: Option<Vec<String>>,
    pub stream: Option<bool>,

    metadata: Option<Map<String, Value>>,
    cache_salt: Option<String>,

    /// With the settings of sampling, until those are taken out.
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Thinking {
    #[serde(rename = "type")]
    kind: Option<String>,
    budget_tokens: Option<Count>,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Format>,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ContextManagement {
    edits: Option<Vec<Value>>,
    #[serde(flatten)]
    others: OtherFields,
}

impl Body {
    pub fn into_task(mut self, model: &Model) -> Result<Task, Failure> {
        let messages = (self.messages.filter(|it| !it.is_empty()))
            .ok_or_else(|| Failure::invalid("messages", "a list of at least one message"))?;
        let conversation = Conversation::read(self.system, messages)?;
        let config = self.output_config.unwrap_or_default();
        NONE.check("output_config.", &config.others)?;
        if let Some(management) = self.context_management {
            management.check()?;
        }
        let tools = tools::read(self.tools.unwrap_or_default(), &conversation.loaded_tools)?;
        let (tool_fields, tools) = tools.into_iter().unzip();

        let mut chat = Chat::new(conversation.history.into_messages());
        chat.continues_last = true;
        chat.tools = tools;
        if let Some(choice) = self.tool_choice {
            choice.apply(&mut chat)?;
        }
        chat.effort = effort(self.thinking, config.effort, model)?;
        chat.output = config.format.map(constraint).transpose()?;
        chat.variables = self.chat_template_kwargs.unwrap_or_default();

        let mut task = Task::chat(chat, "messages", model);
        task.output_field = "output_config.format";
        task.tool_fields = tool_fields;
        task.take_sampling(&mut self.others)?;
        IN_BODY.check("", &self.others)?;
        task.set_stops("stop_sequences", self.stop_sequences.unwrap_or_default())?;
        if let Some(Count(tokens)) = self.max_tokens {
            task.request.max_tokens = tokens;
        }
        let user = self.metadata.and_then(|mut it| it.remove("user_id"));
        task.caller = json!([user, null, self.cache_salt]);
        Ok(task)
    }
}

/// `None` leaves it to the server's flag, and then to the template.
fn effort(
    thinking: Option<Thinking>,
    given: Option<String>,
    model: &Model,
) -> Result<Option<Effort>, Failure> {
    let invalid = |_| Failure::invalid("output_config.effort", "low, medium, high, xhigh or max");
    let given = given.map(|it| it.parse().map_err(invalid)).transpose()?;
    // In this API, a client that wants no thinking leaves the field out, and may still give an effort.
    let Some(thinking) = thinking else {
        return Ok(model.effort.or(Some(Effort::None)));
    };
    IN_THINKING.check("thinking.", &thinking.others)?;
    match thinking.kind.as_deref() {
        Some("disabled") => Ok(Some(Effort::None)),
        Some("adaptive") => Ok(given),
        Some("enabled") => {
            let by_budget = match required(thinking.budget_tokens, "thinking.", "budget_tokens")? {
                Count(..LOW_BUDGET) => Effort::Low,
                Count(..MEDIUM_BUDGET) => Effort::Medium,
                _ => Effort::High,
            };
            Ok(given.or(Some(by_budget)))
        }
        kind => Err(unsupported_type("thinking.", "thinking", kind)),
    }
}

fn constraint(format: Format) -> Result<Constraint, Failure> {
    let path = "output_config.format.";
    if format.kind.as_deref() != Some("json_schema") {
        return Err(unsupported_type(path, "a format", format.kind.as_deref()));
    }
    NONE.check(path, &format.others)?;
    required(format.schema, path, "schema").map(Constraint::JsonSchema)
}

impl ContextManagement {
    /// The server never edits a conversation, so only an edit that keeps everything passes.
    fn check(self) -> Result<(), Failure> {
        NONE.check("context_management.", &self.others)?;
        for (path, edit) in with_paths("context_management.edits", self.edits.unwrap_or_default()) {
            if edit["keep"] != "all" && edit["keep"]["type"] != "all" {
                return Err(unsupported_type(&path, "an edit", edit["type"].as_str()));
            }
        }
        Ok(())
    }
}
