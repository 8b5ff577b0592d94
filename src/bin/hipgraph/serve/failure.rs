//! Refusals and errors, in OpenAI's form. None names a file of the server's.

use axum::Json;
use axum::http::header::{CONNECTION, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use hipgraph::model::Error;
use serde_json::{Value, json};

use crate::output::{self, notice};

/// A failure's message may quote the client, so only its code is shown.
pub fn log(status: u16, code: &'static str) {
    // Clients decide how many lines there are, so a log that nobody reads must not stop the server.
    if output::has_room_for_notice() {
        notice!("Refused a request: {status} {code}.");
    }
}

/// Its response carries a copy among its extensions, for the log and for other APIs' forms.
#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// The field of the request that is at fault.
    pub param: Option<String>,
    /// Of a prompt that is too long: its tokens, as far as they were counted, and the context's.
    sizes: Option<(usize, usize)>,
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
            param: None,
            sizes: None,
        }
    }

    pub fn of_field(code: &'static str, param: &str, message: impl Into<String>) -> Self {
        Self {
            param: Some(param.into()),
            ..Self::new(StatusCode::BAD_REQUEST, code, message)
        }
    }

    pub fn invalid(param: &str, expected: &str) -> Self {
        Self::of_field(
            "invalid_value",
            param,
            format!("`{param}` must be {expected}"),
        )
    }

    pub fn unsupported(param: &str, what: &str) -> Self {
        let message = format!("hipgraph does not implement {what}; leave it out");
        Self::of_field("unsupported_parameter", param, message)
    }

    /// The first words are OpenAI's, by which LiteLLM and other clients know this error. `tokens` is
    /// `None` if counting stopped, at twice the context.
    pub fn past_context(param: &str, tokens: Option<usize>, context_tokens: usize) -> Self {
        let size = tokens.map_or("far more".into(), |it| format!("{it} tokens"));
        let message = format!(
            "This model's maximum context length is {context_tokens} tokens, for a prompt and its \
             reply together. However, the prompt has {size}; shorten it"
        );
        Self {
            sizes: Some((tokens.unwrap_or(2 * context_tokens), context_tokens)),
            ..Self::of_field("context_length_exceeded", param, message)
        }
    }

    pub fn unavailable(code: &'static str, message: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub fn stopping() -> Self {
        Self::unavailable("stopping", "the server is shutting down")
    }

    pub fn timeout(limit: std::time::Duration) -> Self {
        let message = format!("the request did not arrive within {} s", limit.as_secs());
        Self::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "internal_error",
            cause.to_string(),
        )
    }

    /// Why the library refused a request for what is in the field `input`.
    pub fn of_request(error: Error, input: &str) -> Self {
        let message = match error {
            Error::InvalidSetting { key, expected, .. } => return Self::invalid(&key, &expected),
            Error::PromptPastContext { context_tokens, .. } => {
                return Self::past_context(input, None, context_tokens);
            }
            Error::UnusedName { index, .. } => {
                let param = format!("messages[{index}].name");
                let message = format!(
                    "the model's chat template has no place for `{param}`; leave it out, or put \
                     it in the content"
                );
                return Self::of_field("unsupported_parameter", &param, message);
            }
            Error::NoChatTemplate { .. } => {
                "the model has no chat template; use /v1/completions".into()
            }
            Error::ChatTemplate { cause, .. } => {
                format!("the model's chat template failed: {cause}")
            }
            Error::Tokenize { cause, .. } => format!("the model's tokenizer failed: {cause}"),
            Error::InvalidConstraint { cause, .. } => {
                format!("`{input}` cannot constrain the reply: {cause}")
            }
            error => error.to_string(),
        };
        Self::of_field("invalid_value", input, message)
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let mut error =
            json!({"message": self.message, "type": kind, "param": self.param, "code": self.code});
        // By these, llama.cpp's clients know how much of a conversation to drop.
        if let Some((prompt_tokens, context_tokens)) = self.sizes {
            error["type"] = "exceed_context_size_error".into();
            error["n_prompt_tokens"] = prompt_tokens.into();
            error["n_ctx"] = context_tokens.into();
        }
        json!({"error": error})
    }
}

/// An error after the request was accepted.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Tokenize { cause, .. } => {
                Self::internal(format!("the model's tokenizer failed: {cause}"))
            }
            // A grammar can lead a reply to where no token fits. To try again would not help.
            error @ Error::InvalidConstraint { .. } => {
                Self::new(StatusCode::BAD_REQUEST, "invalid_value", error.to_string())
            }
            error => Self::internal(error),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let mut add = |name, value| {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value))
        };
        match self.status {
            StatusCode::UNAUTHORIZED => add(WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                add(RETRY_AFTER, "1")
            }
            _ => None,
        };
        // The others may leave a body unread, so the connection cannot be used again.
        if self.status != StatusCode::BAD_REQUEST {
            add(CONNECTION, "close");
        }
        response.extensions_mut().insert(self);
        response
    }
}
