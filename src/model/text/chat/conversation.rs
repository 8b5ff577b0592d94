//! All that a caller gives to a chat template: messages, tools, and perhaps more variables.

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::jinja::pairs;
use super::message::{Message, Role, ToolCall};
use crate::model::text::syntax::{Format, Reasoning};
use crate::model::text::tool::Tool;

/// Where a text of the caller's stands.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Text {
    Message,
    /// The template may choose a branch by it.
    Variable,
}

/// A piece of what follows the template's own output.
#[derive(Clone)]
pub(crate) enum Tail {
    /// It may spell control tokens.
    Ours(&'static str),
    Callers(String),
}

/// How a template takes a message's calls.
#[derive(Clone, Copy, Default)]
pub(super) enum CallForm {
    /// In `tool_calls`, with the arguments as a dictionary.
    #[default]
    Object,
    /// In `tool_calls`, with the arguments as a string of JSON.
    String,
    /// It does not, so they are written into the content.
    Content(&'static Format),
}

/// How a template takes a message's reasoning.
#[derive(Clone, Copy)]
pub(super) enum ReasoningForm {
    Key(&'static str),
    /// The content is a list, in which a block of the type `thinking` comes first.
    Block,
    /// It does not, so it is written into the content.
    Content(&'static Reasoning),
}

#[derive(Clone, Default)]
pub(crate) struct Conversation {
    pub(super) messages: Vec<Message>,
    /// Their definitions.
    pub(super) tools: Vec<Json>,
    /// A map, or nothing.
    extra: Value,
    pub(crate) tail: Vec<Tail>,
    pub(super) call_form: CallForm,
    /// With none, the reasoning is left out.
    pub(super) reasoning_form: Option<ReasoningForm>,
}

impl Conversation {
    pub(crate) fn new(
        messages: &[Message],
        tools: &[Tool],
        variables: &impl Serialize,
    ) -> Result<Self, &'static str> {
        if messages.is_empty() {
            return Err("there are no messages");
        }
        let extra = Value::from(Serde(variables));
        let has = |name| extra.get_attr(name).is_ok_and(|it| !it.is_undefined());
        if has("messages") || !matches!(extra.kind(), ValueKind::Map | ValueKind::None) {
            return Err("its variables must be a map without `messages`");
        }
        if has("tools") && !tools.is_empty() {
            return Err("its variable `tools` would hide the chat's tools");
        }
        Ok(Self {
            extra,
            ..Self::of(messages, tools)
        })
    }

    /// With no more variables.
    pub(super) fn of(messages: &[Message], tools: &[Tool]) -> Self {
        Self {
            messages: messages.into(),
            tools: tools.iter().map(Tool::definition).collect(),
            ..Self::default()
        }
    }

    /// Messages with no reply to follow.
    pub(crate) fn history(messages: &[Message]) -> Self {
        Self {
            extra: Value::from_pairs([("add_generation_prompt", false)]),
            ..Self::of(messages, &[])
        }
    }

    pub(super) fn has_calls(&self) -> bool {
        (self.messages.iter()).any(|it| it.role == Role::Tool || !it.calls.is_empty())
    }

    /// Whether it has tools, calls or results.
    pub(crate) fn uses_tools(&self) -> bool {
        !self.tools.is_empty() || self.has_calls()
    }

    /// What any template writes at the least: a word for each turn, and the texts apart from earlier
    /// replies, whose reasoning it may drop.
    pub(crate) fn outline(&self) -> String {
        let mut outline = String::new();
        for message in &self.messages {
            outline += " turn ";
            if message.role != Role::Assistant {
                outline += &message.text;
            }
        }
        outline
    }

    /// A copy in which `change` has replaced every text of the caller's, the keys of maps too.
    pub(crate) fn map_text(&self, change: &mut dyn FnMut(Text, &str) -> String) -> Self {
        let mut copy = self.clone();
        for message in &mut copy.messages {
            for text in [&mut message.text, &mut message.reasoning]
                .into_iter()
                .chain(&mut message.name)
            {
                *text = change(Text::Message, text);
            }
            message.call_id = change(kind_of(&message.call_id), &message.call_id);
            for call in &mut message.calls {
                call.id = change(kind_of(&call.id), &call.id);
                call.name = change(kind_of(&call.name), &call.name);
                call.arguments = map_json(&arguments(call), change).to_string();
            }
        }
        for tool in &mut copy.tools {
            *tool = map_json(tool, change);
        }
        for piece in &mut copy.tail {
            if let Tail::Callers(text) = piece {
                *text = change(Text::Message, text);
            }
        }
        copy.extra = map_strings(&self.extra, &mut |text| change(Text::Variable, text));
        copy
    }

    /// The template's variables, as transformers sets them. A later one replaces an earlier one.
    pub(super) fn variables(&self) -> impl Iterator<Item = (Value, Value)> {
        let messages = self
            .messages
            .iter()
            .map(|it| Value::from(Serde(self.message(it))));
        let tools = Some(&self.tools).filter(|it| !it.is_empty());
        let own = [
            ("messages", messages.collect()),
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from(Serde(tools))),
            ("documents", Value::from(())),
        ];
        let own = own.map(|(name, value)| (name.into(), value));
        own.into_iter().chain(pairs(&self.extra))
    }

    /// A message in OpenAI's form, with only the keys that it needs: templates test for them.
    fn message(&self, message: &Message) -> Json {
        let mut fields = json!({"role": message.role.name(), "content": message.text});
        if let Some(name) = &message.name {
            fields["name"] = json!(name);
        }
        if message.role == Role::Tool {
            fields["tool_call_id"] = json!(message.call_id);
        }
        let calls = message.calls.iter();
        match self.call_form {
            _ if message.calls.is_empty() => {}
            CallForm::Content(format) => {
                let calls = Vec::from_iter(calls.map(|it| (&*it.name, arguments(it))));
                let calls = format.write.map(|write| write(&calls)).unwrap_or_default();
                let between = if message.text.is_empty() { "" } else { "\n" };
                fields["content"] = json!([&message.text, between, &calls].concat());
            }
            form => {
                let each = |call: &ToolCall| {
                    let arguments = match form {
                        CallForm::String => arguments(call).to_string().into(),
                        _ => arguments(call),
                    };
                    let function = json!({"name": call.name, "arguments": arguments});
                    json!({"id": call.id, "type": "function", "function": function})
                };
                fields["tool_calls"] = calls.map(each).collect();
            }
        }
        match self
            .reasoning_form
            .filter(|_| !message.reasoning.is_empty())
        {
            Some(ReasoningForm::Key(key)) => fields[key] = json!(message.reasoning),
            Some(ReasoningForm::Block) => {
                fields["content"] = json!([
                    {"type": "thinking", "thinking": message.reasoning},
                    {"type": "text", "text": fields["content"]},
                ]);
            }
            Some(ReasoningForm::Content(Reasoning { opener, closer, .. })) => {
                let (thought, rest) = (message.reasoning.trim(), fields["content"].as_str());
                let rest = rest.unwrap_or_default();
                fields["content"] = json!(format!("{opener}\n{thought}\n{closer}\n{rest}"));
            }
            None => {}
        }
        fields
    }
}

impl Tail {
    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Ours(text) => text,
            Self::Callers(text) => text,
        }
    }
}

/// The arguments of a call that has been checked, in which only an empty text is no JSON.
fn arguments(call: &ToolCall) -> Json {
    serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!({}))
}

/// In a tool or a call, a plain word may be one that the template looks for, such as `object`.
fn kind_of(text: &str) -> Text {
    match text
        .chars()
        .all(|it| it.is_ascii_alphanumeric() || it == '_')
    {
        true => Text::Variable,
        false => Text::Message,
    }
}

fn map_json(value: &Json, change: &mut dyn FnMut(Text, &str) -> String) -> Json {
    let changed = map_strings(&Value::from(Serde(value)), &mut |text| {
        change(kind_of(text), text)
    });
    json!(changed)
}

fn map_strings(value: &Value, change: &mut dyn FnMut(&str) -> String) -> Value {
    match (value.kind(), value.as_str()) {
        (_, Some(text)) => change(text).into(),
        (ValueKind::Map, _) => Value::from_pairs(
            pairs(value).map(|(key, item)| (map_strings(&key, change), map_strings(&item, change))),
        ),
        (ValueKind::Seq, _) => {
            let items = value.try_iter().into_iter().flatten();
            items.map(|item| map_strings(&item, change)).collect()
        }
        _ => value.clone(),
    }
}
