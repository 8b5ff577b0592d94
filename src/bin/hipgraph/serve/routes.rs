//! The URLs, and a request's way from its headers to the worker.

use std::time::Instant;

use axum::body::{Bytes, HttpBody};
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::answer::Answer;
use super::api::{self, Api};
use super::failure::{self, Failure};
use super::messages::{self, Messages};
use super::openai::{ChatCompletions, Completions};
use super::responses::Responses;
use super::state::{Model, Server};
use super::{access, tokens};

const MAX_BODY_BYTES: usize = 4 << 20;
const HEALTH: &str = "/health";

type Shared = State<&'static Server>;

pub fn router(server: &'static Server) -> Router {
    let apis = Router::new()
        .route("/chat/completions", post(generate::<ChatCompletions>))
        .route(
            "/chat/completions/input_tokens",
            post(count::<ChatCompletions>),
        )
        .route("/completions", post(generate::<Completions>))
        .route("/responses", post(generate::<Responses>))
        .route("/responses/input_tokens", post(count_input))
        .route("/messages", post(generate::<Messages>))
        .route("/messages/count_tokens", post(count::<Messages>))
        .route("/models", get(models))
        // An id has slashes, and any name gets the one model.
        .route("/models/{*id}", get(model))
        .route(
            "/tokenize",
            post(|it, request| compute(it, request, tokens::tokenize)),
        )
        .route(
            "/detokenize",
            post(|it, request| compute(it, request, tokens::detokenize)),
        )
        .route(
            "/apply-template",
            post(|it, request| compute(it, request, tokens::apply_template)),
        )
        .route("/tokenizer_info", get(tokenizer_info));
    Router::new()
        // Clients differ on whether a base URL ends with it.
        .nest("/v1", apis.clone())
        .merge(apis)
        .route("/metrics", get(metrics))
        .route(HEALTH, get(health))
        .fallback(async || {
            let message =
                "there is no such URL; try /v1/chat/completions, /v1/completions or /v1/models";
            Failure::new(StatusCode::NOT_FOUND, "unknown_url", message)
        })
        .method_not_allowed_fallback(async || {
            let message = "use POST for a URL that takes a body, and GET for the others";
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn_with_state(server, guard))
        .with_state(server)
}

/// Keeps out web pages and callers with no key, and notes the errors. The health check needs no key,
/// and its errors are routine.
async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let is_health = uri.path() == HEALTH;
    let page = server.access.check_page(request.headers());
    let mut response = match &page {
        Err(failure) => failure.clone().into_response(),
        // A browser sends no key with this question.
        Ok(Some(_)) if request.method() == Method::OPTIONS => access::preflight(request.headers()),
        Ok(_) => match server.access.check_key(request.headers()) {
            Err(failure) if !is_health => failure.into_response(),
            _ => next.run(request).await,
        },
    };
    if !is_health && let Some(failure) = response.extensions_mut().remove::<Failure>() {
        server.metrics.count_error(failure.status.as_u16());
        failure::log(failure.status.as_u16(), failure.code);
        *response.body_mut() = error_body(uri.path(), &failure).to_string().into();
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    if let Ok(Some(origin)) = page {
        access::share_with(origin, response.headers_mut());
    }
    response
}

/// A failure in the form of the API at `path`.
fn error_body(path: &str, failure: &Failure) -> Value {
    match path.trim_start_matches("/v1").starts_with("/messages") {
        true => messages::error_body(failure),
        false => failure.body(),
    }
}

async fn health(State(server): Shared) -> Result<Json<Value>, Failure> {
    server.ready_model().map(|_| Json(json!({"status": "ok"})))
}

async fn model(State(server): Shared) -> Result<Json<Value>, Failure> {
    let model = server.ready_model()?;
    Ok(Json(json!({
        "id": model.name,
        "object": "model",
        "created": server.started,
        "owned_by": "hipgraph",
        "max_model_len": model.context_tokens,
    })))
}

async fn models(server: Shared) -> Result<Json<Value>, Failure> {
    let Json(model) = model(server).await?;
    Ok(Json(json!({"object": "list", "data": [model]})))
}

async fn tokenizer_info(State(server): Shared) -> Result<Json<Value>, Failure> {
    Ok(Json(tokens::info(server.ready_model()?)))
}

async fn metrics(State(server): Shared) -> Result<impl IntoResponse, Failure> {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok((
        [(CONTENT_TYPE, kind)],
        server.metrics.text().map_err(Failure::internal)?,
    ))
}

async fn generate<A: Api>(State(server): Shared, request: Request) -> Result<Response, Failure> {
    let arrived = Instant::now();
    let credentials = access::credentials(request.headers());
    let (api, answer) = admit(server, request, move |body, model, place| {
        let (task, api) = A::read(body, model)?;
        let work = task.prepare(&credentials, model)?;
        let answer = Answer::start(work, place, arrived, model, &server.metrics)?;
        Ok((api, answer))
    })
    .await?;
    api::respond(api, answer).await
}

/// Counts the tokens in the prompt of a request, and does not run it.
async fn count<A: Api>(server: Shared, request: Request) -> Result<Json<Value>, Failure> {
    compute(server, request, |body, model| {
        let (task, _) = A::read(body, model)?;
        Ok(json!({"input_tokens": task.tokens(model)?.len()}))
    })
    .await
}

/// The same, as the Responses API answers.
async fn count_input(server: Shared, request: Request) -> Result<Json<Value>, Failure> {
    let mut object = count::<Responses>(server, request).await?;
    object["object"] = "response.input_tokens".into();
    Ok(object)
}

/// Answers a request that needs only the tokenizer.
async fn compute(
    State(server): Shared,
    request: Request,
    answer: fn(&[u8], &'static Model) -> Result<Value, Failure>,
) -> Result<Json<Value>, Failure> {
    let answered = admit(server, request, move |body, model, _place| {
        answer(body, model)
    });
    answered.await.map(Json)
}

/// Gives a request a place and reads its body. `work` then runs on a thread where it may take its
/// time, as rendering a template or compiling a grammar does.
async fn admit<T: Send + 'static>(
    server: &'static Server,
    request: Request,
    work: impl FnOnce(&[u8], &'static Model, SemaphorePermit<'static>) -> Result<T, Failure>
    + Send
    + 'static,
) -> Result<T, Failure> {
    let model = server.ready_model()?;
    // It is taken before the body is read, so that the queue's limit also bounds memory.
    let place = model.take_places(1)?;
    let body = read_body(server, request).await?;
    let working = spawn_blocking(move || work(&body, model, place));
    working.await.map_err(Failure::internal)?
}

async fn read_body(server: &Server, request: Request) -> Result<Bytes, Failure> {
    let too_large = || {
        let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    };
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match timeout(server.client_timeout, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(cause)) if cause.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
        Ok(Err(cause)) => Err(Failure::new(
            StatusCode::BAD_REQUEST,
            "invalid_body",
            cause.body_text(),
        )),
        Err(_) => Err(Failure::timeout(server.client_timeout)),
    }
}
