//! Turns the worker's tokens into the text of one answer. Dropping it cancels the request.

use hipgraph::model::{Finish, Request, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::failure::Failure;
use super::logprobs::{self, Logprob};
use super::metrics::{Metrics, Outcome};
use super::request::{Api, Format};
use super::worker::Step;
use crate::reply::Reply;

/// The next part of an answer.
#[derive(Default)]
pub struct Delta {
    pub text: String,
    pub logprobs: Vec<Logprob>,
    /// In the last part.
    pub finish_reason: Option<&'static str>,
}

pub struct Answer {
    steps: UnboundedReceiver<Result<Step, Failure>>,
    reply: Reply<'static>,
    tokenizer: &'static Tokenizer,
    /// If they are wanted: those that have not been given out. They wait while text is held back,
    /// since they would show the start of a stop string.
    logprobs: Option<Vec<Logprob>>,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    /// `None` once the answer has ended and been counted.
    metrics: Option<&'static Metrics>,
}

impl Answer {
    pub fn new(
        steps: UnboundedReceiver<Result<Step, Failure>>,
        request: &Request,
        stops: Vec<String>,
        format: Format,
        tokenizer: &'static Tokenizer,
        metrics: &'static Metrics,
    ) -> Result<Self, Failure> {
        let raw_prompt = (format.api == Api::Text).then_some(&request.prompt[..]);
        Ok(Self {
            steps,
            reply: Reply::new(tokenizer, raw_prompt, stops)?,
            tokenizer,
            logprobs: format.logprobs.then(Vec::new),
            prompt_tokens: request.prompt.len(),
            cached_tokens: 0,
            completion_tokens: 0,
            metrics: Some(metrics),
        })
    }

    /// Waits for more text. Gives `None` after the last part or an error.
    pub async fn next(&mut self) -> Option<Result<Delta, Failure>> {
        while self.metrics.is_some() {
            let step = self
                .steps
                .recv()
                .await
                .unwrap_or_else(|| Err(Failure::stopping()));
            let delta = step.and_then(|step| self.push(step));
            match &delta {
                Ok(delta) if delta.finish_reason.is_some() => self.end(Outcome::Answered),
                Ok(delta) if delta.text.is_empty() => continue,
                Ok(_) => {}
                Err(_) => self.end(Outcome::Failed),
            }
            return Some(delta);
        }
        None
    }

    pub fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }

    fn push(&mut self, step: Step) -> Result<Delta, Failure> {
        let token = step.token;
        self.completion_tokens += 1;
        self.cached_tokens = token.reused_tokens;
        let piece = self.reply.push(&token)?;
        let finish_reason = match token.finish {
            _ if piece.cut.is_some() => Some("stop"),
            Some(Finish::EndToken) => Some("stop"),
            other => other.map(|_| "length"),
        };
        let mut delta = Delta {
            text: piece.text,
            logprobs: Vec::new(),
            finish_reason,
        };
        if let Some(waiting) = &mut self.logprobs {
            if token.finish != Some(Finish::EndToken) {
                waiting.push(Logprob::new(step, self.tokenizer)?);
            }
            logprobs::remove_from_end(waiting, piece.cut.unwrap_or_default().as_bytes());
            if finish_reason.is_some() || !(delta.text.is_empty() || self.reply.is_holding_back()) {
                delta.logprobs = std::mem::take(waiting);
            }
        }
        Ok(delta)
    }

    fn end(&mut self, outcome: Outcome) {
        self.steps.close();
        if let Some(metrics) = self.metrics.take() {
            metrics.count_request(outcome);
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.end(Outcome::Cancelled);
    }
}
