//! OpenAI's chat completions and completions, with the fields that llama.cpp and vLLM add to them.
//!
//! This file has what the two share: most of a request, and the object around a reply's choices.

mod body;
mod chat;
mod conversation;
mod logit_bias;
mod output;
mod text;

use serde_json::{Value, json};

use self::body::{Body, Stop};
pub use self::chat::ChatCompletions;
pub use self::text::Completions;
use super::api::Frame;
use super::body::{Count, Limit};
use super::event::{Ending, Usage};
use super::failure::Failure;
use super::other_fields::{IN_BODY, IN_STREAM_OPTIONS};
use super::state::Model;
use super::task::Task;

const MAX_CHOICES: usize = 128;
const MAX_LISTED_LOGPROBS: usize = 20;
const FINGERPRINT: &str = concat!("hipgraph-", env!("CARGO_PKG_VERSION"));

/// Moves the fields that mean the same in both APIs to `task`, and refuses unknown ones.
fn take_settings(body: &mut Body, task: &mut Task, model: &Model) -> Result<(), Failure> {
    task.take_sampling(&mut body.others)?;
    IN_BODY.check("", &body.others)?;
    if let Some(options) = &body.stream_options {
        IN_STREAM_OPTIONS.check("stream_options.", &options.others)?;
    }
    match body.stop.take() {
        None => {}
        Some(Stop::One(stop)) => task.set_stops("stop", vec![stop])?,
        Some(Stop::Many(stops)) => task.set_stops("stop", stops)?,
    }
    task.choices = match body.n {
        None => 1,
        Some(Count(n @ 1..=MAX_CHOICES)) => n,
        Some(_) => return Err(Failure::invalid("n", &format!("from 1 to {MAX_CHOICES}"))),
    };
    task.request.stop_at_end_token = body.ignore_eos != Some(true);
    if let Some(given) = body.logit_bias.take() {
        task.request.logit_bias = logit_bias::read(given, model)?;
    }
    task.caller = json!([body.user, body.safety_identifier, body.cache_salt]);
    Ok(())
}

/// The lowest limit that is given on a reply's length, and its field.
fn max_tokens(body: &Body) -> Option<(usize, &'static str)> {
    let openai = match body.max_completion_tokens {
        None => (body.max_tokens, "max_tokens"),
        newer => (newer, "max_completion_tokens"),
    };
    let given = |(limit, field): (Option<Limit>, _)| Some((limit?.0.unwrap_or(usize::MAX), field));
    [openai, (body.n_predict, "n_predict")]
        .into_iter()
        .filter_map(given)
        .min()
}

fn finish_reason(ending: &Ending) -> &'static str {
    match ending {
        Ending::EndToken | Ending::Stop(_) => "stop",
        Ending::Length => "length",
        Ending::ToolCalls => "tool_calls",
    }
}

/// Writes the objects that hold a reply's choices.
struct Envelope {
    id: String,
    /// The `object` of each.
    kind: &'static str,
    created: i64,
    model: &'static str,
    is_streamed: bool,
    /// Whether a stream ends with the token counts.
    includes_usage: bool,
    times_each_chunk: bool,
}

impl Envelope {
    fn new(id_prefix: &str, kind: &'static str, body: &Body, model: &'static Model) -> Self {
        let options = body.stream_options.as_ref();
        Self {
            id: format!("{id_prefix}-{:016x}", crate::random()),
            kind,
            created: jiff::Timestamp::now().as_second(),
            model: &model.name,
            is_streamed: body.stream == Some(true),
            includes_usage: options.is_some_and(|it| it.include_usage == Some(true)),
            times_each_chunk: body.timings_per_token == Some(true),
        }
    }

    fn object(&self, choices: Vec<Value>) -> Value {
        let mut object = json!({
            "id": self.id,
            "object": self.kind,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": FINGERPRINT,
        });
        object["choices"] = choices.into();
        if self.includes_usage {
            object["usage"] = Value::Null;
        }
        object
    }

    fn whole(&self, choices: Vec<Value>, usage: &Usage) -> Value {
        let mut object = self.object(choices);
        object["usage"] = json!({
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        });
        object["timings"] = timings(usage);
        object
    }

    fn chunk(&self, choice: Value, usage: &Usage) -> Frame {
        let mut object = self.object(vec![choice]);
        if self.times_each_chunk {
            object["timings"] = timings(usage);
        }
        frame(&object)
    }

    fn end(&self, usage: &Usage) -> Vec<Frame> {
        let counts = (self.includes_usage).then(|| frame(&self.whole(Vec::new(), usage)));
        Vec::from_iter(counts.into_iter().chain([Frame::default().data("[DONE]")]))
    }
}

fn frame(object: &Value) -> Frame {
    Frame::default().data(object.to_string())
}

/// The speed of a reply in llama.cpp's form, which chat programs show.
fn timings(usage: &Usage) -> Value {
    let read_tokens = usage.prompt_tokens - usage.cached_tokens;
    let (prefill, decode) = (usage.prefill.as_secs_f64(), usage.decode.as_secs_f64());
    // The first token comes of the prefill.
    let decoded_tokens = usage.completion_tokens.saturating_sub(1);
    json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": read_tokens,
        "prompt_ms": prefill * 1e3,
        "prompt_per_second": read_tokens as f64 / prefill,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": decode * 1e3,
        "predicted_per_second": decoded_tokens as f64 / decode,
    })
}
