//! `/v1/chat/completions`.

use std::mem;

use serde_json::{Value, json};

use super::body::{Body, Logprobs};
use super::{Envelope, MAX_LISTED_LOGPROBS, conversation, finish_reason, frame, output};
use crate::serve::api::{Api, Frame};
use crate::serve::body::{self, Count};
use crate::serve::event::{Block, Choice, Event, Usage};
use crate::serve::failure::Failure;
use crate::serve::logprobs::{self, Logprob};
use crate::serve::state::Model;
use crate::serve::task::Task;

pub struct ChatCompletions {
    envelope: Envelope,
    /// If they are wanted: those for the next chunk.
    logprobs: Option<Vec<Logprob>>,
    /// How many calls each choice has started.
    calls: Vec<usize>,
    /// What each choice's content starts with: the message that it continues, if `echo` is set.
    echo: String,
    /// The prompt's text, if `verbose` asks for it.
    prompt: Option<String>,
    /// Whether a chunk with no text has `""` as its content, so that a simple client can print each
    /// chunk's. Clients that call tools or are written for llama.cpp expect none.
    always_has_content: bool,
}

impl Api for ChatCompletions {
    fn read(bytes: &[u8], model: &'static Model) -> Result<(Task, Self), Failure> {
        let mut body: Body = body::parse(bytes)?;
        let (mut chat, continued) = conversation::take(&mut body)?;
        let has_tools = !chat.tools.is_empty();
        let output_field;
        (output_field, chat.output) = output::take(&mut body)?;
        let mut task = Task::chat(chat, "messages", model);
        task.output_field = output_field;
        super::take_settings(&mut body, &mut task, model)?;
        match super::max_tokens(&body) {
            Some((0, field)) => return Err(Failure::invalid(field, "at least 1")),
            Some((limit, _)) => task.request.max_tokens = limit,
            None => {}
        }
        if let Some(listed) = listed_logprobs(&body)? {
            (task.logprobs, task.request.top_logprobs) = (true, listed);
        }
        let kind = match body.stream {
            Some(true) => "chat.completion.chunk",
            _ => "chat.completion",
        };
        let prompt = match body.verbose.unwrap_or(model.is_verbose) {
            true => Some(model.spell(&task.tokens(model)?)?),
            false => None,
        };
        let api = Self {
            envelope: Envelope::new("chatcmpl", kind, &body, model),
            logprobs: task.logprobs.then(Vec::new),
            calls: vec![0; task.choices],
            echo: continued
                .filter(|_| body.echo == Some(true))
                .unwrap_or_default(),
            prompt,
            always_has_content: !has_tools && body.timings_per_token != Some(true),
        };
        Ok((task, api))
    }

    fn is_streamed(&self) -> bool {
        self.envelope.is_streamed
    }

    fn whole(mut self, choices: Vec<Choice>, usage: &Usage) -> Value {
        let object = |(index, choice): (usize, Choice)| {
            json!({
                "index": index,
                "finish_reason": choice.ending.as_ref().map(finish_reason),
                "message": message(self.echo.clone(), choice.blocks),
                "logprobs": self.logprobs.as_ref().map(|_| logprobs::of_chat(&choice.logprobs)),
            })
        };
        let choices = choices.into_iter().enumerate().map(object).collect();
        self.with_prompt(self.envelope.whole(choices, usage))
    }

    fn begin(&mut self, _: &Usage) -> Vec<Frame> {
        let content = Some(&self.echo).filter(|it| !it.is_empty());
        let delta = json!({"role": "assistant", "content": content});
        let choices = 0..self.calls.len();
        let opening = |index| {
            let choice = self.choice(index, delta.clone(), None);
            frame(&self.with_prompt(self.envelope.object(vec![choice])))
        };
        choices.map(opening).collect()
    }

    fn event(&mut self, index: usize, event: Event, usage: &Usage) -> Vec<Frame> {
        let (calls, mut reason) = (&mut self.calls[index], None);
        let delta = match event {
            Event::Reasoning(text) => json!({"reasoning_content": text}),
            Event::Text(text) | Event::Malformed(text) => json!({"content": text}),
            Event::Call { id, name } => {
                *calls += 1;
                let function = json!({"name": name, "arguments": ""});
                let call = json!({"index": *calls - 1, "id": id, "type": "function", "function": function});
                json!({"tool_calls": [call]})
            }
            Event::Arguments(more) => {
                json!({"tool_calls": [{"index": *calls - 1, "function": {"arguments": more}}]})
            }
            Event::Logprobs(logprobs) => {
                self.logprobs = Some(logprobs);
                return Vec::new();
            }
            Event::End(ending) => {
                reason = Some(finish_reason(&ending));
                json!({})
            }
        };
        let choice = self.choice(index, delta, reason);
        vec![self.envelope.chunk(choice, usage)]
    }

    fn end(&mut self, usage: &Usage) -> Vec<Frame> {
        self.envelope.end(usage)
    }

    fn fail(&mut self, failure: &Failure) -> Vec<Frame> {
        vec![frame(&failure.body())]
    }
}

impl ChatCompletions {
    /// The choice of one chunk.
    fn choice(&mut self, index: usize, mut delta: Value, finish_reason: Option<&str>) -> Value {
        if self.always_has_content && delta["content"].is_null() {
            delta["content"] = "".into();
        }
        let logprobs = self
            .logprobs
            .as_mut()
            .map(|it| logprobs::of_chat(&mem::take(it)));
        let mut choice = json!({"index": index, "finish_reason": finish_reason});
        (choice["delta"], choice["logprobs"]) = (delta, logprobs.into());
        choice
    }

    /// Adds the prompt's text to the response's first object, if it is wanted.
    fn with_prompt(&mut self, mut object: Value) -> Value {
        if let Some(prompt) = self.prompt.take() {
            object["__verbose"] = json!({"prompt": prompt});
        }
        object
    }
}

fn message(mut content: String, blocks: Vec<Block>) -> Value {
    let (mut reasoning, mut calls) = (String::new(), Vec::new());
    for block in blocks {
        match block {
            Block::Reasoning(text) => reasoning += &text,
            Block::Text(text) => content += &text,
            Block::Call(call) => {
                let function = json!({"name": call.name, "arguments": call.arguments});
                calls.push(json!({"id": call.id, "type": "function", "function": function}));
            }
        }
    }
    let content = Some(content).filter(|it| calls.is_empty() || !it.is_empty());
    let mut message = json!({"role": "assistant", "content": content, "refusal": null});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

/// If log-probabilities are wanted, how many of the likeliest tokens to list with each.
fn listed_logprobs(body: &Body) -> Result<Option<usize>, Failure> {
    let invalid = |key, expected| Err(Failure::invalid(key, expected));
    let listed = body.top_logprobs.map_or(0, |Count(it)| it);
    match body.logprobs {
        _ if listed > MAX_LISTED_LOGPROBS => invalid("top_logprobs", "a number from 0 to 20"),
        Some(Logprobs::Listed(_)) => invalid("logprobs", "true or false"),
        Some(Logprobs::Wanted(true)) => Ok(Some(listed)),
        _ if listed > 0 => invalid("logprobs", "true to use `top_logprobs`"),
        _ => Ok(None),
    }
}
