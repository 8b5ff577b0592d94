//! Turns the [`Body`] of a completion request into what the decoder takes.

use hipgraph::model::{Message, Request, Setting};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::body::{self, Body, Content, Count, Limit, Logprobs, Part, Prompt, Seed, Stop};
use super::failure::Failure;
use super::other_fields::{IN_BODY, IN_MESSAGE, IN_STREAM_OPTIONS};
use super::state::Model;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// OpenAI's default for `/v1/completions`. A chat goes on until its context is full.
const DEFAULT_TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Text,
}

/// How the client wants its answer.
#[derive(Clone, Copy)]
pub struct Format {
    pub api: Api,
    pub logprobs: bool,
    pub stream: bool,
    /// Whether a stream ends with the token counts.
    pub include_usage: bool,
}

/// A request that the decoder will take.
pub struct Completion {
    pub request: Request,
    pub stops: Vec<String>,
    pub format: Format,
}

impl Completion {
    pub fn new(
        api: Api,
        mut body: Body,
        credentials: &[u8],
        model: &Model,
    ) -> Result<Self, Failure> {
        let sampling = take_sampling(&mut body)?;
        IN_BODY.check("", &body.others)?;
        if !matches!(body.reasoning_effort.as_deref(), None | Some("" | "none")) {
            let what = "`reasoning_effort` other than \"none\"";
            return Err(Failure::unsupported("reasoning_effort", what));
        }
        let options = body.stream_options.as_ref();
        if let Some(options) = options {
            IN_STREAM_OPTIONS.check("stream_options.", &options.others)?;
        }
        let listed = listed_logprobs(api, &body)?;
        let format = Format {
            api,
            logprobs: listed.is_some(),
            stream: body.stream == Some(true),
            include_usage: options.is_some_and(|it| it.include_usage == Some(true)),
        };
        let stops = stops(body.stop.take())?;

        let mut request = model.defaults.clone();
        apply_sampling(&sampling, body.seed, &mut request);
        request.max_tokens = max_tokens(api, &body)?;
        request.stop_at_end_token = body.ignore_eos != Some(true);
        request.top_logprobs = listed.unwrap_or(0);
        request.cache_salt = cache_salt(credentials, &body);
        let (input, prompt) = match api {
            Api::Chat => ("messages", chat_tokens(body, model)?),
            Api::Text => ("prompt", prompt_tokens(body.prompt, model)?),
        };
        if prompt.len() >= model.context_tokens {
            let size = format!("{} tokens", prompt.len());
            return Err(Failure::past_context(input, &size, model.context_tokens));
        }
        request.prompt = prompt;
        request
            .check(&model.config)
            .map_err(|error| Failure::of_request(error, input))?;
        Ok(Self {
            request,
            stops,
            format,
        })
    }
}

/// Callers that differ in any of these share no prefix. If they did, `cached_tokens` or the time of
/// a reply would let one confirm a guess at another's prompt.
fn cache_salt(credentials: &[u8], body: &Body) -> [u8; 32] {
    let caller = json!([
        credentials,
        body.user,
        body.safety_identifier,
        body.cache_salt
    ]);
    Sha256::digest(caller.to_string()).into()
}

/// Takes the settings of sampling out of the body's other fields.
fn take_sampling(body: &mut Body) -> Result<Vec<(&'static Setting, f64)>, Failure> {
    let mut take = |key, is_count| {
        let read = |value: Value| match is_count {
            true => Limit::try_from(value).map(|Limit(it)| it.unwrap_or(0) as f64),
            false => value.as_f64().ok_or("a number"),
        };
        let value = body.others.remove(key).filter(|it| !it.is_null());
        value
            .map(read)
            .transpose()
            .map_err(|it| Failure::invalid(key, it))
    };
    // llama.cpp's name for it.
    let repeat_penalty = take("repeat_penalty", false)?;
    let mut given = Vec::new();
    for setting in Setting::ALL {
        let value = take(setting.key, setting.is_count())?;
        let alias = repeat_penalty.filter(|_| setting.key == "repetition_penalty");
        if value
            .zip(alias)
            .is_some_and(|(value, alias)| value != alias)
        {
            let expected = "left out, or equal to `repetition_penalty`";
            return Err(Failure::invalid("repeat_penalty", expected));
        }
        given.extend(value.or(alias).map(|value| (setting, value)));
    }
    Ok(given)
}

fn apply_sampling(given: &[(&Setting, f64)], seed: Option<Seed>, request: &mut Request) {
    given
        .iter()
        .for_each(|(setting, value)| setting.set(request, *value));
    // OpenAI takes 0, for the likeliest token alone.
    if request.top_p == 0.0 {
        request.top_p = f32::MIN_POSITIVE;
    }
    request.seed = match seed {
        None | Some(Seed(-1)) => crate::random(),
        Some(Seed(seed)) => seed as u64,
    };
}

fn max_tokens(api: Api, body: &Body) -> Result<usize, Failure> {
    let tokens = |key, limit| match limit {
        Some(Limit(Some(0))) => Err(Failure::invalid(key, "at least 1")),
        limit => Ok(limit.map(|Limit(it)| it.unwrap_or(usize::MAX))),
    };
    let openai = match body.max_completion_tokens {
        None => tokens("max_tokens", body.max_tokens)?,
        newer => tokens("max_completion_tokens", newer)?,
    };
    let given = openai
        .into_iter()
        .chain(tokens("n_predict", body.n_predict)?);
    Ok(given.min().unwrap_or(match api {
        Api::Chat => usize::MAX,
        Api::Text => DEFAULT_TEXT_TOKENS,
    }))
}

/// If log-probabilities are wanted, how many of the likeliest tokens to list with each.
fn listed_logprobs(api: Api, body: &Body) -> Result<Option<usize>, Failure> {
    let invalid = |key, expected| Err(Failure::invalid(key, expected));
    let top = body.top_logprobs.map_or(0, |Count(it)| it);
    match (api, body.logprobs) {
        (Api::Chat, _) if top > 20 => invalid("top_logprobs", "a number from 0 to 20"),
        (Api::Chat, Some(Logprobs::Listed(_))) => invalid("logprobs", "true or false"),
        (Api::Chat, Some(Logprobs::Wanted(true))) => Ok(Some(top)),
        (Api::Chat, _) if top > 0 => invalid("logprobs", "true to use `top_logprobs`"),
        (Api::Text, _) if top > 0 => invalid("top_logprobs", "left out; `logprobs` is the count"),
        (Api::Text, Some(Logprobs::Listed(Count(listed @ ..=20)))) => Ok(Some(listed)),
        (Api::Text, Some(_)) => invalid("logprobs", "a number from 0 to 20"),
        _ => Ok(None),
    }
}

fn stops(given: Option<Stop>) -> Result<Vec<String>, Failure> {
    let mut stops = match given {
        None => Vec::new(),
        Some(Stop::One(stop)) => vec![stop],
        Some(Stop::Many(stops)) => stops,
    };
    stops.retain(|stop| !stop.is_empty());
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let expected = format!("up to {MAX_STOPS} strings, of up to {MAX_STOP_BYTES} bytes each");
        return Err(Failure::invalid("stop", &expected));
    }
    Ok(stops)
}

fn prompt_tokens(prompt: Option<Prompt>, model: &Model) -> Result<Vec<u32>, Failure> {
    match prompt {
        None => Err(Failure::invalid(
            "prompt",
            "a string or a list of token ids",
        )),
        Some(Prompt::Texts(all)) if all.len() == 1 => {
            (model.tokenizer.encode(&all[0])).map_err(|error| Failure::of_request(error, "prompt"))
        }
        Some(Prompt::Tokens(mut all)) if all.len() == 1 => Ok(all.remove(0)),
        Some(_) => Err(Failure::unsupported(
            "prompt",
            "a second `prompt` in one request",
        )),
    }
}

fn chat_tokens(body: Body, model: &Model) -> Result<Vec<u32>, Failure> {
    let messages = (body.messages.filter(|it| !it.is_empty()))
        .ok_or_else(|| Failure::invalid("messages", "a list of at least one message"))?;
    let messages: Vec<Message> = (messages.into_iter().enumerate())
        .map(|(at, it)| message(it, &format!("messages[{at}].")))
        .collect::<Result<_, _>>()?;
    let mut variables = body.chat_template_kwargs.unwrap_or_default();
    if body.reasoning_effort.as_deref() == Some("none") {
        variables.entry("enable_thinking").or_insert(false.into());
    }
    let tokens = model.tokenizer.encode_chat_with(&messages, &variables);
    tokens.map_err(|error| Failure::of_request(error, "messages"))
}

/// `path` is what comes before a field's name in an error, such as `messages[0].`.
fn message(given: body::Message, path: &str) -> Result<Message, Failure> {
    let field = |key| format!("{path}{key}");
    let message: fn(String) -> Message = match given.role.as_deref() {
        Some("system" | "developer") => Message::system,
        Some("user") => Message::user,
        Some("assistant") => Message::assistant,
        Some(role @ ("tool" | "function")) => {
            let what = format!("a `{role}` message");
            return Err(Failure::unsupported(&field("role"), &what));
        }
        _ => {
            let roles = "system, developer, user or assistant";
            return Err(Failure::invalid(&field("role"), roles));
        }
    };
    IN_MESSAGE.check(path, &given.others)?;
    let text = match given.content {
        Some(Content::Text(text)) => text,
        Some(Content::Parts(parts)) => (parts.into_iter().enumerate())
            .map(|(at, it)| part_text(it, &format!("{path}content[{at}].")))
            .collect::<Result<Vec<_>, _>>()?
            .join("\n"),
        None if given.role.as_deref() == Some("assistant") => String::new(),
        None => {
            let expected = "a string or a list of text parts";
            return Err(Failure::invalid(&field("content"), expected));
        }
    };
    Ok(match given.name.filter(|name| !name.is_empty()) {
        Some(name) => message(text).named(name),
        None => message(text),
    })
}

fn part_text(part: Part, path: &str) -> Result<String, Failure> {
    let field = |key| format!("{path}{key}");
    match part.kind.as_deref() {
        Some("text") => IN_MESSAGE.check(path, &part.others)?,
        Some(kind) => {
            let what = format!("a content part of type `{kind:.40}`");
            return Err(Failure::unsupported(&field("type"), &what));
        }
        None => return Err(Failure::invalid(&field("type"), "\"text\"")),
    }
    (part.text).ok_or_else(|| Failure::invalid(&field("text"), "a string"))
}
