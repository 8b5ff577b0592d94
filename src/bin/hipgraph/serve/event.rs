//! What an answer is made of, whichever API asked for it.

use std::time::Duration;

use hipgraph::model::ToolCall;

use super::logprobs::Logprob;

/// The next thing in one choice of an answer. No string is empty.
#[derive(Clone)]
pub enum Event {
    Reasoning(String),
    Text(String),
    /// A tool call starts.
    Call {
        id: String,
        name: String,
    },
    /// More of the last call's JSON.
    Arguments(String),
    /// The last call is withdrawn, since it was broken or cut off. This is all of its text.
    Malformed(String),
    /// Those of the tokens that made the next events, if the task wants them.
    Logprobs(Vec<Logprob>),
    End(Ending),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    EndToken,
    /// At this stop string.
    Stop(String),
    /// At `max_tokens`, or with a full context.
    Length,
    /// At an end token or a stop string, with calls for the client to run.
    ToolCalls,
}

/// The work so far, for all choices together. A prompt with several choices counts once.
#[derive(Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Those of `prompt_tokens` that were found in the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of `completion_tokens` that were reasoning.
    pub reasoning_tokens: usize,
    /// From the request's headers to its first token.
    pub prefill: Duration,
    /// From its first token to its latest.
    pub decode: Duration,
}

/// The events of one choice, gathered.
#[derive(Default)]
pub struct Choice {
    pub blocks: Vec<Block>,
    pub logprobs: Vec<Logprob>,
    pub ending: Option<Ending>,
}

pub enum Block {
    Reasoning(String),
    Text(String),
    Call(ToolCall),
}

impl Choice {
    pub fn push(&mut self, event: Event) {
        match (event, self.blocks.last_mut()) {
            (Event::Reasoning(more), Some(Block::Reasoning(text)))
            | (Event::Text(more), Some(Block::Text(text))) => *text += &more,
            (Event::Reasoning(text), _) => self.blocks.push(Block::Reasoning(text)),
            (Event::Text(text), _) => self.blocks.push(Block::Text(text)),
            (Event::Call { id, name }, _) => {
                let arguments = String::new();
                self.blocks.push(Block::Call(ToolCall {
                    id,
                    name,
                    arguments,
                }));
            }
            (Event::Arguments(more), Some(Block::Call(call))) => call.arguments += &more,
            (Event::Arguments(_), _) => unreachable!("arguments follow their call"),
            (Event::Malformed(text), _) => {
                self.blocks.pop_if(|last| matches!(last, Block::Call(_)));
                self.push(Event::Text(text));
            }
            (Event::Logprobs(more), _) => self.logprobs.extend(more),
            (Event::End(ending), _) => self.ending = Some(ending),
        }
    }
}
