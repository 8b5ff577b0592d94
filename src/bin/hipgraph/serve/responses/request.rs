//! Turns the body of a Responses request into a [`Task`].

use std::collections::BTreeMap;

use hipgraph::model::{Chat, Constraint, Effort};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::input::{self, Item};
use super::tools::{self, Namespaces, Tool, Tools};
use crate::serve::body::Count;
use crate::serve::failure::Failure;
use crate::serve::fields::{Format, TextOr, effort, required, unsupported_type};
use crate::serve::other_fields::{Harmless, IN_FORMAT, OtherFields};
use crate::serve::state::Model;
use crate::serve::task::Task;

const IN_BODY: Harmless = Harmless {
    always: &[
        // Any name gets the one model.
        "model",
        // Records, routing and hints for speed. The response says that it was not stored.
        "client_metadata",
        "prompt_cache_key",
        "prompt_cache_retention",
        "service_tier",
        "store",
        "stream_options",
        // It counts only the calls of hosted tools.
        "max_tool_calls",
    ],
    when: &[
        ("background", &["false"]),
        ("top_logprobs", &["0"]),
        ("truncation", &["\"disabled\""]),
    ],
};

const IN_REASONING: Harmless = Harmless {
    // The thoughts come whole, in place of a summary.
    always: &["generate_summary", "summary"],
    when: &[("context", &["\"auto\""]), ("mode", &["\"standard\""])],
};

const IN_TEXT: Harmless = Harmless {
    always: &[],
    when: &[("verbosity", &["\"medium\""])],
};

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Body {
    instructions: Option<String>,
    input: Option<TextOr<Item>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<Reasoning>,
    text: Option<Text>,
    chat_template_kwargs: Option<Map<String, Value>>,

    max_output_tokens: Option<Count>,
    include: Option<Vec<String>>,
    metadata: Option<BTreeMap<String, String>>,
    pub stream: Option<bool>,

    user: Option<String>,
    safety_identifier: Option<String>,
    cache_salt: Option<String>,

    /// With the settings of sampling, until those are taken out.
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Reasoning {
    effort: Option<String>,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Text {
    format: Option<Format>,
    #[serde(flatten)]
    others: OtherFields,
}

pub struct Request {
    pub task: Task,
    pub namespaces: Namespaces,
    /// The response object before any output. It repeats much of the request.
    pub response: Value,
}

impl Body {
    pub fn read(mut self, model: &Model) -> Result<Request, Failure> {
        self.check_supported()?;
        let input = required(self.input, "", "input")?;
        let tools = Tools::read(self.tools.unwrap_or_default())?;
        let tool_choice = self.tool_choice.unwrap_or("auto".into());

        let mut chat = Chat::new(input::read(self.instructions.as_deref(), input)?);
        chat.continues_last = true;
        chat.tools = tools.functions;
        chat.tool_choice = tools::choice(&tool_choice)?;
        chat.parallel_tool_calls = self.parallel_tool_calls != Some(false);
        chat.effort = self.reasoning.unwrap_or_default().effort()?;
        chat.output = self.text.unwrap_or_default().constraint()?;
        chat.variables = self.chat_template_kwargs.unwrap_or_default();

        let response = json!({
            "id": format!("resp_{:016x}", crate::random()),
            "object": "response",
            "created_at": jiff::Timestamp::now().as_second(),
            "model": model.name,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
            "store": false,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens.map(|Count(it)| it),
            "metadata": self.metadata.unwrap_or_default(),
            "tools": Vec::from_iter(chat.tools.iter().map(tools::describe)),
            "tool_choice": tool_choice,
            "parallel_tool_calls": chat.parallel_tool_calls,
        });

        let mut task = Task::chat(chat, "input", model);
        task.output_field = "text.format";
        task.tool_fields = tools.fields;
        task.take_sampling(&mut self.others)?;
        IN_BODY.check("", &self.others)?;
        if let Some(Count(tokens)) = self.max_output_tokens {
            task.request.max_tokens = tokens;
        }
        task.caller = json!([self.user, self.safety_identifier, self.cache_salt]);
        Ok(Request {
            task,
            namespaces: tools.namespaces,
            response,
        })
    }

    fn check_supported(&self) -> Result<(), Failure> {
        for key in ["previous_response_id", "conversation"] {
            if self.others.get(key).is_some_and(|it| !it.is_null()) {
                return Err(input::not_stored(key));
            }
        }
        // All else that can be included belongs to images, hosted tools or encrypted thoughts.
        let logprobs = "message.output_text.logprobs";
        if self.include.iter().flatten().any(|it| it == logprobs) {
            let what = format!("`{logprobs}` here, but only in /v1/chat/completions");
            return Err(Failure::unsupported("include", &what));
        }
        Ok(())
    }
}

impl Reasoning {
    fn effort(self) -> Result<Option<Effort>, Failure> {
        IN_REASONING.check("reasoning.", &self.others)?;
        (self.effort.map(|it| effort("reasoning.effort", &it))).transpose()
    }
}

impl Text {
    fn constraint(self) -> Result<Option<Constraint>, Failure> {
        IN_TEXT.check("text.", &self.others)?;
        let Some(format) = self.format else {
            return Ok(None);
        };
        let path = "text.format.";
        IN_FORMAT.check(path, &format.others)?;
        let schema = match (format.kind.as_deref(), format.schema) {
            (Some("json_schema"), schema) => Some(required(schema, path, "schema")?),
            (Some("json_object"), schema) => schema.or(Some(json!({"type": "object"}))),
            (Some("text"), None) => None,
            (Some("text"), Some(_)) => {
                let expected = "json_schema, to use `schema`";
                return Err(Failure::invalid("text.format.type", expected));
            }
            (kind, _) => return Err(unsupported_type(path, "a format", kind)),
        };
        Ok(schema.map(Constraint::JsonSchema))
    }
}
