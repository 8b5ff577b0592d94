//! Writes an answer as OpenAI's JSON: whole, or as server-sent events.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::answer::{Answer, Delta};
use super::failure::Failure;
use super::logprobs;
use super::request::{Api, Format};

pub async fn respond(
    answer: Answer,
    format: Format,
    model: &'static str,
) -> Result<Response, Failure> {
    let prefix = if format.api == Api::Chat {
        "chatcmpl"
    } else {
        "cmpl"
    };
    let writer = Writer {
        answer,
        format,
        model,
        id: format!("{prefix}-{:016x}", crate::random()),
        created: jiff::Timestamp::now().as_second(),
        has_begun: false,
        text_offset: 0,
    };
    if !format.stream {
        return Ok(Json(writer.whole().await?).into_response());
    }
    let parts = stream::unfold(writer, async |mut writer| {
        Some((writer.events().await?, writer))
    });
    let events = parts
        .flat_map(stream::iter)
        .map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Ok(Sse::new(events).into_response())
}

struct Writer {
    answer: Answer,
    format: Format,
    model: &'static str,
    id: String,
    created: i64,
    has_begun: bool,
    text_offset: usize,
}

impl Writer {
    async fn whole(mut self) -> Result<Value, Failure> {
        let mut all = Delta::default();
        while let Some(delta) = self.answer.next().await.transpose()? {
            all.text += &delta.text;
            all.logprobs.extend(delta.logprobs);
            all.finish_reason = delta.finish_reason;
        }
        let choice = self.choice(all);
        Ok(self.object(vec![choice], self.answer.usage()))
    }

    /// The data of the events that the answer's next part makes.
    async fn events(&mut self) -> Option<Vec<String>> {
        let delta = match self.answer.next().await? {
            Ok(delta) => delta,
            Err(failure) => return Some(vec![failure.body().to_string()]),
        };
        let (is_last, choice) = (delta.finish_reason.is_some(), self.choice(delta));
        let mut events = vec![self.object(vec![choice], Value::Null).to_string()];
        if is_last && self.format.include_usage {
            events.push(self.object(Vec::new(), self.answer.usage()).to_string());
        }
        events.extend(is_last.then(|| "[DONE]".into()));
        Some(events)
    }

    fn choice(&mut self, delta: Delta) -> Value {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let text = delta.text;
        let (key, content) = match (self.format.api, self.format.stream) {
            (Api::Text, _) => ("text", text.into()),
            (Api::Chat, false) => (
                "message",
                json!({"role": "assistant", "content": text, "refusal": null}),
            ),
            (Api::Chat, true) if is_first => {
                ("delta", json!({"role": "assistant", "content": text}))
            }
            (Api::Chat, true) => ("delta", json!({"content": text})),
        };
        let logprobs = self.format.logprobs.then(|| match self.format.api {
            Api::Chat => logprobs::of_chat(&delta.logprobs),
            Api::Text => logprobs::of_text(&delta.logprobs, &mut self.text_offset),
        });
        let mut choice = json!({"index": 0, "finish_reason": delta.finish_reason});
        (choice[key], choice["logprobs"]) = (content, logprobs.into());
        choice
    }

    fn object(&self, choices: Vec<Value>, usage: Value) -> Value {
        let kind = match (self.format.api, self.format.stream) {
            (Api::Text, _) => "text_completion",
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
        };
        let mut object =
            json!({"id": self.id, "object": kind, "created": self.created, "model": self.model});
        object["choices"] = choices.into();
        if self.format.include_usage || !self.format.stream {
            object["usage"] = usage;
        }
        object
    }
}
