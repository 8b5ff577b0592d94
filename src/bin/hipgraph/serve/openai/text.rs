//! `/v1/completions`.

use std::collections::HashMap;
use std::mem;

use hipgraph::model::ToolChoice;
use serde_json::{Value, json};

use super::body::{Body, Logprobs, Prompts};
use super::{Envelope, MAX_LISTED_LOGPROBS, conversation, finish_reason, frame, output};
use crate::serve::api::{Api, Frame};
use crate::serve::body::{self, Count};
use crate::serve::event::{Block, Choice, Ending, Event, Usage};
use crate::serve::failure::Failure;
use crate::serve::logprobs::{self, Logprob};
use crate::serve::state::Model;
use crate::serve::task::{Input, RawPrompt, Task};

/// OpenAI's default.
const DEFAULT_TOKENS: usize = 16;

pub struct Completions {
    envelope: Envelope,
    wants_logprobs: bool,
    /// By the choice's index.
    listings: HashMap<usize, Listing>,
}

/// The log-probabilities of one choice.
#[derive(Default)]
struct Listing {
    /// Those for its next chunk.
    waiting: Vec<Logprob>,
    /// The characters of the tokens before those.
    offset: usize,
}

impl Api for Completions {
    fn read(bytes: &[u8], model: &'static Model) -> Result<(Task, Self), Failure> {
        let mut body: Body = body::parse(bytes)?;
        refuse_chat_fields(&body)?;
        let prompts: Vec<_> = match body.prompt.take() {
            Some(Prompts::Texts(all)) => all.into_iter().map(RawPrompt::Text).collect(),
            Some(Prompts::Tokens(all)) => all.into_iter().map(RawPrompt::Tokens).collect(),
            None => {
                return Err(Failure::invalid(
                    "prompt",
                    "a string or a list of token ids",
                ));
            }
        };
        let (output_field, output) = output::take(&mut body)?;
        let echo = body.echo == Some(true);
        let mut task = Task::new(
            Input::Prompts {
                prompts,
                output,
                echo,
            },
            "prompt",
            model,
        );
        task.output_field = output_field;
        super::take_settings(&mut body, &mut task, model)?;
        task.request.max_tokens = super::max_tokens(&body).map_or(DEFAULT_TOKENS, |it| it.0);
        if let Some(listed) = listed_logprobs(&body)? {
            (task.logprobs, task.request.top_logprobs) = (true, listed);
        }
        let api = Self {
            envelope: Envelope::new("cmpl", "text_completion", &body, model),
            wants_logprobs: task.logprobs,
            listings: HashMap::new(),
        };
        Ok((task, api))
    }

    fn is_streamed(&self) -> bool {
        self.envelope.is_streamed
    }

    fn whole(mut self, choices: Vec<Choice>, usage: &Usage) -> Value {
        let object = |(index, mut choice): (usize, Choice)| {
            self.listings.entry(index).or_default().waiting = choice.logprobs;
            let text = match choice.blocks.pop() {
                Some(Block::Text(text)) => text,
                _ => String::new(),
            };
            self.choice(index, text, choice.ending)
        };
        let choices = choices.into_iter().enumerate().map(object).collect();
        self.envelope.whole(choices, usage)
    }

    fn begin(&mut self, _: &Usage) -> Vec<Frame> {
        Vec::new()
    }

    fn event(&mut self, index: usize, event: Event, usage: &Usage) -> Vec<Frame> {
        let choice = match event {
            Event::Text(text) => self.choice(index, text, None),
            Event::End(ending) => self.choice(index, String::new(), Some(ending)),
            Event::Logprobs(more) => {
                self.listings.entry(index).or_default().waiting.extend(more);
                return Vec::new();
            }
            _ => unreachable!("a raw prompt's reply is all text"),
        };
        vec![self.envelope.chunk(choice, usage)]
    }

    fn end(&mut self, usage: &Usage) -> Vec<Frame> {
        self.envelope.end(usage)
    }

    fn fail(&mut self, failure: &Failure) -> Vec<Frame> {
        vec![frame(&failure.body())]
    }
}

impl Completions {
    fn choice(&mut self, index: usize, text: String, ending: Option<Ending>) -> Value {
        let Listing { waiting, offset } = self.listings.entry(index).or_default();
        let logprobs =
            (self.wants_logprobs).then(|| logprobs::of_text(&mem::take(waiting), offset));
        let reason = ending.as_ref().map(finish_reason);
        let mut choice = json!({"index": index, "finish_reason": reason});
        (choice["text"], choice["logprobs"]) = (text.into(), logprobs.into());
        choice
    }
}

/// These would change a chat's answer, and a raw prompt has no place for them.
fn refuse_chat_fields(body: &Body) -> Result<(), Failure> {
    let tool_choice = conversation::tool_choice(body.tool_choice.as_ref())?;
    let effort = body.reasoning_effort.as_deref();
    let given = [
        (
            "tools",
            body.tools.as_ref().is_some_and(|it| !it.is_empty()),
        ),
        (
            "tool_choice",
            !matches!(tool_choice, ToolChoice::Auto | ToolChoice::None),
        ),
        (
            "reasoning_effort",
            !matches!(effort, None | Some("" | "none")),
        ),
        (
            "continue_final_message",
            body.continue_final_message == Some(true),
        ),
        (
            "add_generation_prompt",
            body.add_generation_prompt == Some(false),
        ),
        ("verbose", body.verbose == Some(true)),
    ];
    match given.into_iter().find(|(_, is_given)| *is_given) {
        Some((field, _)) => Err(Failure::unsupported(
            field,
            &format!("`{field}` for a raw prompt"),
        )),
        None => Ok(()),
    }
}

/// If log-probabilities are wanted, how many of the likeliest tokens to list with each.
fn listed_logprobs(body: &Body) -> Result<Option<usize>, Failure> {
    if let Some(Count(1..)) = body.top_logprobs {
        return Err(Failure::invalid(
            "top_logprobs",
            "left out; `logprobs` is the count",
        ));
    }
    match body.logprobs {
        None => Ok(None),
        Some(Logprobs::Listed(Count(listed @ ..=MAX_LISTED_LOGPROBS))) => Ok(Some(listed)),
        Some(_) => Err(Failure::invalid("logprobs", "a number from 0 to 20")),
    }
}
