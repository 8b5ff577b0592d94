//! Anthropic's Messages API. This file writes the answer, and [`request`] reads the request.

mod blocks;
mod request;
mod tools;

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::api::{Api, Frame};
use super::event::{Block, Choice, Ending, Event, Usage};
use super::failure::Failure;
use super::state::Model;
use super::task::Task;

pub struct Messages {
    id: String,
    model: &'static str,
    max_tokens: usize,
    is_streamed: bool,
    /// The type of the content block that the stream is in.
    open: Option<Kind>,
    closed_blocks: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Thinking,
    Text,
    ToolUse,
}

/// Anthropic signs thoughts so as to check them when they come back. Nothing is checked here, but
/// some clients drop a thinking block that has no signature.
const SIGNATURE: &str = "unsigned";

impl Api for Messages {
    fn read(body: &[u8], model: &'static Model) -> Result<(Task, Self), Failure> {
        let body: request::Body = super::body::parse(body)?;
        let is_streamed = body.stream == Some(true);
        let task = body.into_task(model)?;
        let api = Self {
            id: format!("msg_{:016x}", crate::random()),
            model: &model.name,
            max_tokens: task.request.max_tokens,
            is_streamed,
            open: None,
            closed_blocks: 0,
        };
        Ok((task, api))
    }

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn whole(self, mut choices: Vec<Choice>, usage: &Usage) -> Value {
        let Choice { blocks, ending, .. } = choices.remove(0);
        let content = blocks.into_iter().map(|block| match block {
            Block::Reasoning(text) => thinking_block(&text, SIGNATURE),
            Block::Text(text) => text_block(&text),
            Block::Call(call) => {
                // The parser has made text of any call whose arguments are not an object.
                let input = serde_json::from_str(&call.arguments).unwrap_or_default();
                tool_use_block(&call.id, &call.name, input)
            }
        });
        let mut message = self.message(content.collect(), usage);
        if let Some(ending) = ending {
            self.write_ending(ending, usage, &mut message);
        }
        message
    }

    fn begin(&mut self, usage: &Usage) -> Vec<Frame> {
        let message = self.message(Vec::new(), usage);
        vec![frame("message_start", json!({"message": message}))]
    }

    fn event(&mut self, _choice: usize, event: Event, usage: &Usage) -> Vec<Frame> {
        let mut frames = Vec::new();
        match event {
            Event::Reasoning(text) => {
                if self.open != Some(Kind::Thinking) {
                    frames = self.start_block(Kind::Thinking, thinking_block("", ""));
                }
                frames.push(self.delta("thinking_delta", "thinking", &text));
            }
            // A block cannot be taken back, so a malformed call stays, and its text follows it.
            Event::Text(text) | Event::Malformed(text) => {
                if self.open != Some(Kind::Text) {
                    frames = self.start_block(Kind::Text, text_block(""));
                }
                frames.push(self.delta("text_delta", "text", &text));
            }
            Event::Call { id, name } => {
                frames = self.start_block(Kind::ToolUse, tool_use_block(&id, &name, json!({})));
            }
            Event::Arguments(json) => {
                frames.push(self.delta("input_json_delta", "partial_json", &json));
            }
            Event::Logprobs(_) => {}
            Event::End(ending) => {
                let mut data = json!({"delta": {}, "usage": usage_of(usage)});
                self.write_ending(ending, usage, &mut data["delta"]);
                frames = self.stop_block();
                frames.push(frame("message_delta", data));
            }
        }
        frames
    }

    fn end(&mut self, _usage: &Usage) -> Vec<Frame> {
        vec![frame("message_stop", json!({}))]
    }

    fn fail(&mut self, failure: &Failure) -> Vec<Frame> {
        vec![frame("error", error_body(failure))]
    }
}

impl Messages {
    fn message(&self, content: Vec<Value>, usage: &Usage) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage_of(usage),
        })
    }

    fn write_ending(&self, ending: Ending, usage: &Usage, object: &mut Value) {
        let (reason, sequence) = match ending {
            Ending::EndToken => ("end_turn", None),
            Ending::ToolCalls => ("tool_use", None),
            Ending::Stop(sequence) => ("stop_sequence", Some(sequence)),
            Ending::Length if usage.completion_tokens >= self.max_tokens => ("max_tokens", None),
            Ending::Length => ("model_context_window_exceeded", None),
        };
        object["stop_reason"] = reason.into();
        object["stop_sequence"] = sequence.into();
    }

    fn start_block(&mut self, kind: Kind, block: Value) -> Vec<Frame> {
        let mut frames = self.stop_block();
        self.open = Some(kind);
        let data = json!({"index": self.closed_blocks, "content_block": block});
        frames.push(frame("content_block_start", data));
        frames
    }

    fn delta(&self, kind: &str, key: &str, text: &str) -> Frame {
        let data = json!({"index": self.closed_blocks, "delta": {"type": kind, key: text}});
        frame("content_block_delta", data)
    }

    fn stop_block(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        if let Some(kind) = self.open.take() {
            if kind == Kind::Thinking {
                frames.push(self.delta("signature_delta", "signature", SIGNATURE));
            }
            let data = json!({"index": self.closed_blocks});
            frames.push(frame("content_block_stop", data));
            self.closed_blocks += 1;
        }
        frames
    }
}

fn thinking_block(text: &str, signature: &str) -> Value {
    json!({"type": "thinking", "thinking": text, "signature": signature})
}

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn tool_use_block(id: &str, name: &str, input: Value) -> Value {
    json!({"type": "tool_use", "id": id, "name": name, "input": input})
}

/// Here `input_tokens` leaves out those found in the prefix cache.
fn usage_of(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    })
}

fn frame(kind: &str, mut data: Value) -> Frame {
    data["type"] = kind.into();
    Frame::default().event(kind).data(data.to_string())
}

/// A failure in Anthropic's form.
pub fn error_body(failure: &Failure) -> Value {
    let kind = match failure.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::REQUEST_TIMEOUT => "timeout_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    // This form has no `param`, so the message must say where the fault is.
    let message = match (&failure.param, &failure.message) {
        // Clients know this error by Anthropic's first words.
        (_, message) if failure.code == "context_length_exceeded" => {
            format!("prompt is too long: {message}")
        }
        (Some(param), message) if !message.contains(&format!("`{param}`")) => {
            format!("{param}: {message}")
        }
        (_, message) => message.clone(),
    };
    let mut error = json!({"type": kind, "message": message});
    // The tool runner of Anthropic's client asks the server to keep its conversation. This code
    // makes it send the whole of it each time.
    if failure.param.as_deref() == Some("thread") {
        error["details"] = json!({"error_code": "thread_unsupported_request"});
    }
    json!({"type": "error", "error": error})
}
