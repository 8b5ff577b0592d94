//! What an API supplies, and how its answer is sent: whole, or as server-sent events.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::answer::Answer;
use super::event::{Choice, Event, Usage};
use super::failure::Failure;
use super::state::Model;
use super::task::Task;

/// One server-sent event.
pub type Frame = axum::response::sse::Event;

/// One request's translator, from its body to a [`Task`] and from [`Event`]s to its response.
pub trait Api: Sized + Send + 'static {
    fn read(body: &[u8], model: &'static Model) -> Result<(Task, Self), Failure>;

    fn is_streamed(&self) -> bool;

    /// The response to a request that is not streamed.
    fn whole(self, choices: Vec<Choice>, usage: &Usage) -> Value;

    /// Opens a stream. The first token has come, so `usage` has the prompt's counts.
    fn begin(&mut self, usage: &Usage) -> Vec<Frame>;

    fn event(&mut self, choice: usize, event: Event, usage: &Usage) -> Vec<Frame>;

    /// Closes a stream in which every choice has ended.
    fn end(&mut self, usage: &Usage) -> Vec<Frame>;

    /// Closes a stream that has failed.
    fn fail(&mut self, failure: &Failure) -> Vec<Frame>;
}

pub async fn respond<A: Api>(api: A, mut answer: Answer) -> Result<Response, Failure> {
    if !api.is_streamed() {
        let choices = answer.gather().await?;
        return Ok(Json(api.whole(choices, &answer.usage)).into_response());
    }
    let batches = stream::unfold(Some((api, answer, true)), async |open| {
        let (mut api, mut answer, is_first) = open?;
        let next = answer.next().await;
        let mut frames = match is_first {
            true => api.begin(&answer.usage),
            false => Vec::new(),
        };
        let goes_on = matches!(next, Some(Ok(_)));
        frames.extend(match next {
            Some(Ok((choice, event))) => api.event(choice, event, &answer.usage),
            Some(Err(failure)) => api.fail(&failure),
            None => api.end(&answer.usage),
        });
        Some((frames, goes_on.then_some((api, answer, false))))
    });
    let frames = batches.flat_map(stream::iter).map(Ok::<_, Infallible>);
    // Clients and proxies drop a stream that is silent through a long queue or prefill.
    Ok(Sse::new(frames)
        .keep_alive(KeepAlive::new())
        .into_response())
}
