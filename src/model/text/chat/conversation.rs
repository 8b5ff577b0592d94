//! All that a caller gives to a chat template: messages, and perhaps more variables.

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};
use serde::Serialize;

use super::jinja::pairs;
use super::message::{Message, Role};

impl Message {
    fn value(&self) -> Value {
        let name = self.name.as_deref().map(|name| ("name", name));
        let fields = [("role", self.role.name()), ("content", &self.text)];
        Value::from_pairs(fields.into_iter().chain(name))
    }
}

/// Where a text of the caller's stands.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Text {
    Message,
    Variable,
}

#[derive(Clone)]
pub(crate) struct Conversation {
    pub(super) messages: Vec<Message>,
    /// A map, or none.
    extra: Value,
}

impl Conversation {
    pub(crate) fn new(
        messages: &[Message],
        variables: &impl Serialize,
    ) -> Result<Self, &'static str> {
        if messages.is_empty() {
            return Err("there are no messages");
        }
        let extra = Value::from(Serde(variables));
        let has_messages = (extra.get_attr("messages")).is_ok_and(|it| !it.is_undefined());
        if has_messages || !matches!(extra.kind(), ValueKind::Map | ValueKind::None) {
            return Err("its variables must be a map without `messages`");
        }
        let messages = messages.into();
        Ok(Self { messages, extra })
    }

    /// Messages with no reply to follow.
    pub(crate) fn history(messages: &[Message]) -> Self {
        Self {
            messages: messages.into(),
            extra: Value::from_pairs([("add_generation_prompt", false)]),
        }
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
        let messages = self.messages.iter().map(|message| Message {
            text: change(Text::Message, &message.text),
            name: (message.name.as_deref()).map(|name| change(Text::Message, name)),
            ..message.clone()
        });
        Self {
            messages: messages.collect(),
            extra: map_strings(&self.extra, &mut |text| change(Text::Variable, text)),
        }
    }

    /// The template's variables, as transformers sets them. A later one replaces an earlier one.
    pub(super) fn variables(&self) -> impl Iterator<Item = (Value, Value)> {
        let own = [
            (
                "messages",
                self.messages.iter().map(Message::value).collect(),
            ),
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
        ];
        let own = own.map(|(name, value)| (name.into(), value));
        own.into_iter().chain(pairs(&self.extra))
    }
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
