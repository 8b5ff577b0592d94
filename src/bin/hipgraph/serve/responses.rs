//! OpenAI's Responses API, with nothing stored. This file writes the answer, and [`request`] reads
//! the request.
//!
//! A whole answer is written by the code that writes a stream, so the two cannot differ.

mod input;
mod item;
mod request;
mod tools;

use serde_json::{Value, json};

use self::item::{Item, Kind, Update};
use self::tools::Namespaces;
use super::api::{Api, Frame};
use super::event::{Block, Choice, Ending, Event, Usage};
use super::failure::Failure;
use super::state::Model;
use super::task::Task;

pub struct Responses {
    /// The response object, with the items that are done.
    response: Value,
    namespaces: Namespaces,
    is_streamed: bool,
    open: Option<Item>,
    started_items: usize,
    sent_events: usize,
}

impl Api for Responses {
    fn read(body: &[u8], model: &'static Model) -> Result<(Task, Self), Failure> {
        let body: request::Body = super::body::parse(body)?;
        let is_streamed = body.stream == Some(true);
        let request = body.read(model)?;
        let api = Self {
            response: request.response,
            namespaces: request.namespaces,
            is_streamed,
            open: None,
            started_items: 0,
            sent_events: 0,
        };
        Ok((request.task, api))
    }

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn whole(mut self, mut choices: Vec<Choice>, usage: &Usage) -> Value {
        let Choice { blocks, ending, .. } = choices.remove(0);
        let events = blocks.into_iter().flat_map(|block| match block {
            Block::Reasoning(text) => vec![Event::Reasoning(text)],
            Block::Text(text) => vec![Event::Text(text)],
            Block::Call(call) => {
                let (id, name) = (call.id, call.name);
                vec![Event::Call { id, name }, Event::Arguments(call.arguments)]
            }
        });
        for event in events.chain(ending.map(Event::End)) {
            self.push(event, usage);
        }
        self.response
    }

    fn begin(&mut self, _usage: &Usage) -> Vec<Frame> {
        let updates = ["response.created", "response.in_progress"].map(|it| self.snapshot(it));
        self.frames(updates)
    }

    fn event(&mut self, _choice: usize, event: Event, usage: &Usage) -> Vec<Frame> {
        let updates = self.push(event, usage);
        self.frames(updates)
    }

    fn end(&mut self, _usage: &Usage) -> Vec<Frame> {
        let last = match self.response["status"] == "completed" {
            true => "response.completed",
            false => "response.incomplete",
        };
        self.frames([self.snapshot(last)])
    }

    /// OpenAI's client raises an exception for the first event. Codex reads the second.
    fn fail(&mut self, failure: &Failure) -> Vec<Frame> {
        let mut error = failure.body();
        error["code"] = failure.code.into();
        error["message"] = failure.message.as_str().into();
        self.response["status"] = "failed".into();
        self.response["error"] = json!({"code": "server_error", "message": failure.message});
        self.frames([("error", error), self.snapshot("response.failed")])
    }
}

impl Responses {
    /// Adds `event` to the response, and says what changed.
    fn push(&mut self, event: Event, usage: &Usage) -> Vec<Update> {
        match event {
            Event::Reasoning(text) => self.append(Kind::Reasoning, &text),
            Event::Text(text) => self.append(Kind::Message, &text),
            Event::Call { id, name } => {
                let (namespace, name) = self.namespaces.split(name);
                self.start_item(Kind::Call {
                    call_id: id,
                    namespace,
                    name,
                })
            }
            Event::Arguments(json) => Vec::from_iter(self.open.as_mut().map(|it| it.append(&json))),
            // Clients run a call when its item is done, so this one is left unfinished.
            Event::Malformed(text) => {
                self.open = None;
                self.append(Kind::Message, &text)
            }
            Event::Logprobs(_) => Vec::new(),
            Event::End(ending) => self.finish(&ending, usage),
        }
    }

    fn append(&mut self, kind: Kind, text: &str) -> Vec<Update> {
        let mut updates = match &self.open {
            Some(item) if item.kind == kind => Vec::new(),
            _ => self.start_item(kind),
        };
        updates.extend(self.open.as_mut().map(|item| item.append(text)));
        updates
    }

    fn start_item(&mut self, kind: Kind) -> Vec<Update> {
        let mut updates = self.finish_item("completed");
        let item = self.open.insert(Item::new(kind, self.started_items));
        self.started_items += 1;
        updates.extend(item.start());
        updates
    }

    fn finish_item(&mut self, status: &str) -> Vec<Update> {
        let Some(item) = self.open.take() else {
            return Vec::new();
        };
        if let Value::Array(output) = &mut self.response["output"] {
            output.push(item.object(status));
        }
        item.finish(status)
    }

    fn finish(&mut self, ending: &Ending, usage: &Usage) -> Vec<Update> {
        let mut status = "completed";
        if *ending == Ending::Length {
            status = "incomplete";
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        self.response["status"] = status.into();
        self.response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        self.finish_item(status)
    }

    fn snapshot(&self, kind: &'static str) -> Update {
        (kind, json!({"response": self.response}))
    }

    fn frames(&mut self, updates: impl IntoIterator<Item = Update>) -> Vec<Frame> {
        let frame = |(kind, mut data): Update| {
            data["type"] = kind.into();
            data["sequence_number"] = self.sent_events.into();
            self.sent_events += 1;
            Frame::default().event(kind).data(data.to_string())
        };
        updates.into_iter().map(frame).collect()
    }
}
