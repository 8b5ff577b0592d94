//! A conversation that comes in pieces, as the Messages and Responses APIs send it.
//!
//! There, one turn's reasoning, text and calls are separate blocks or items. A chat template wants
//! them in one message, and many want the roles to alternate.

use hipgraph::model::{Message, ToolCall};

#[derive(Default)]
pub struct History(Vec<Turn>);

enum Turn {
    System(String),
    User(String),
    Assistant(Reply),
    Result { call_id: String, text: String },
}

#[derive(Default)]
struct Reply {
    reasoning: String,
    text: String,
    calls: Vec<ToolCall>,
}

impl History {
    pub fn push_system(&mut self, text: String) {
        match self.0.last_mut() {
            Some(Turn::System(so_far)) => append(so_far, &text),
            _ => self.0.push(Turn::System(text)),
        }
    }

    pub fn push_user(&mut self, text: String) {
        match self.0.last_mut() {
            Some(Turn::User(so_far)) => append(so_far, &text),
            _ => self.0.push(Turn::User(text)),
        }
    }

    pub fn push_assistant(&mut self, text: String) {
        self.edit_reply(|reply| append(&mut reply.text, &text));
    }

    pub fn push_reasoning(&mut self, text: String) {
        self.edit_reply(|reply| append(&mut reply.reasoning, &text));
    }

    pub fn push_call(&mut self, call: ToolCall) {
        self.edit_reply(|reply| reply.calls.push(call));
    }

    pub fn push_result(&mut self, call_id: String, text: String) {
        self.0.push(Turn::Result { call_id, text });
    }

    pub fn into_messages(self) -> Vec<Message> {
        let message = |turn| match turn {
            Turn::System(text) => Message::system(text),
            Turn::User(text) => Message::user(text),
            Turn::Assistant(reply) => Message::assistant(reply.text)
                .with_reasoning(reply.reasoning)
                .with_calls(reply.calls),
            Turn::Result { call_id, text } => Message::tool(call_id, text),
        };
        self.0.into_iter().map(message).collect()
    }

    /// Edits the assistant's turn that is last, or starts one.
    fn edit_reply(&mut self, edit: impl FnOnce(&mut Reply)) {
        match self.0.last_mut() {
            Some(Turn::Assistant(reply)) => edit(reply),
            _ => {
                let mut reply = Reply::default();
                edit(&mut reply);
                self.0.push(Turn::Assistant(reply));
            }
        }
    }
}

/// Pieces are joined by line feeds, as a chat completion's text parts are.
fn append(so_far: &mut String, piece: &str) {
    if !so_far.is_empty() && !piece.is_empty() {
        so_far.push('\n');
    }
    so_far.push_str(piece);
}
