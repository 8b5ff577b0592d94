//! One item of a response's `output`, and the events that build it in a stream.

use serde_json::{Value, json};

/// The type of a stream's event, and its other fields.
pub type Update = (&'static str, Value);

#[derive(PartialEq)]
pub enum Kind {
    Reasoning,
    Message,
    Call {
        call_id: String,
        namespace: Option<String>,
        name: String,
    },
}

pub struct Item {
    pub kind: Kind,
    id: String,
    output_index: usize,
    /// Its one content part, or a call's arguments.
    text: String,
}

impl Item {
    pub fn new(kind: Kind, output_index: usize) -> Self {
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { .. } => "fc",
        };
        Self {
            kind,
            id: format!("{prefix}_{:016x}", crate::random()),
            output_index,
            text: String::new(),
        }
    }

    pub fn start(&self) -> Vec<Update> {
        let added = json!({"output_index": self.output_index, "item": self.object("in_progress")});
        let mut updates = vec![("response.output_item.added", added)];
        let part_added = |part| self.update("response.content_part.added", "part", part);
        updates.extend(self.part().map(part_added));
        updates
    }

    pub fn append(&mut self, text: &str) -> Update {
        self.text += text;
        let kind = match self.kind {
            Kind::Reasoning => "response.reasoning_text.delta",
            Kind::Message => "response.output_text.delta",
            Kind::Call { .. } => "response.function_call_arguments.delta",
        };
        self.update(kind, "delta", text.into())
    }

    pub fn finish(&self, status: &str) -> Vec<Update> {
        let (kind, key) = match self.kind {
            Kind::Reasoning => ("response.reasoning_text.done", "text"),
            Kind::Message => ("response.output_text.done", "text"),
            Kind::Call { .. } => ("response.function_call_arguments.done", "arguments"),
        };
        let mut updates = vec![self.update(kind, key, self.text.as_str().into())];
        let part_done = |part| self.update("response.content_part.done", "part", part);
        updates.extend(self.part().map(part_done));
        let done = json!({"output_index": self.output_index, "item": self.object(status)});
        updates.push(("response.output_item.done", done));
        updates
    }

    pub fn object(&self, status: &str) -> Value {
        let content = Vec::from_iter(self.part().filter(|_| !self.text.is_empty()));
        let mut object = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call {
                call_id,
                namespace,
                name,
            } => {
                let mut call = json!({"type": "function_call", "call_id": call_id, "name": name});
                call["arguments"] = self.text.as_str().into();
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.as_str().into();
                }
                call
            }
        };
        object["id"] = self.id.as_str().into();
        object["status"] = status.into();
        object
    }

    fn part(&self) -> Option<Value> {
        let text = &self.text;
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Kind::Message => Some(json!({"type": "output_text", "text": text, "annotations": []})),
            Kind::Call { .. } => None,
        }
    }

    fn update(&self, kind: &'static str, key: &str, value: Value) -> Update {
        let mut data = json!({"item_id": self.id, "output_index": self.output_index, key: value});
        if !matches!(self.kind, Kind::Call { .. }) {
            data["content_index"] = 0.into();
        }
        if kind.starts_with("response.output_text.") {
            data["logprobs"] = json!([]);
        }
        (kind, data)
    }
}
