//! The URLs, the key, and a request's way from its headers to the worker.

use std::time::Instant;

use axum::body::{Bytes, HttpBody};
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::answer::Answer;
use super::failure::Failure;
use super::request::{Api, Completion};
use super::response;
use super::state::Server;
use super::worker::{Job, Message};

const MAX_BODY_BYTES: usize = 4 << 20;
const HEALTH: &str = "/health";

type Shared = State<&'static Server>;

pub fn router(server: &'static Server) -> Router {
    let completions = |api| post(move |server, request| complete(api, server, request));
    Router::new()
        .route("/v1/chat/completions", completions(Api::Chat))
        .route("/v1/completions", completions(Api::Text))
        .route("/v1/models", get(models))
        .route("/metrics", get(metrics))
        .route(HEALTH, get(health))
        .fallback(async || {
            let message =
                "there is no such URL; try /v1/chat/completions, /v1/completions or /v1/models";
            Failure::new(StatusCode::NOT_FOUND, "unknown_url", message)
        })
        .method_not_allowed_fallback(async || {
            let message = "use POST for completions, and GET for the other URLs";
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn_with_state(server, guard))
        .with_state(server)
}

/// Checks the key and counts the errors of every URL but the health check.
async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    if request.uri().path() == HEALTH {
        return next.run(request).await;
    }
    let header = request.headers().get(AUTHORIZATION);
    let parts = header.and_then(|it| it.as_bytes().split_at_checked("Bearer ".len()));
    let key = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "));
    let response = if server.accepts(key.map_or(&[], |(_, key)| key.trim_ascii())) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Failure::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
    };
    if !response.status().is_success() {
        server.metrics.count_error(response.status().as_u16());
    }
    response
}

async fn health(State(server): Shared) -> Result<Json<Value>, Failure> {
    server.ready_model().map(|_| Json(json!({"status": "ok"})))
}

async fn models(State(server): Shared) -> Result<Json<Value>, Failure> {
    let model = json!({
        "id": server.model_name,
        "object": "model",
        "created": server.started,
        "owned_by": "hipgraph",
        "max_model_len": server.ready_model()?.context_tokens,
    });
    Ok(Json(json!({"object": "list", "data": [model]})))
}

async fn metrics(State(server): Shared) -> Result<impl IntoResponse, Failure> {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok((
        [(CONTENT_TYPE, kind)],
        server.metrics.text().map_err(Failure::internal)?,
    ))
}

async fn complete(api: Api, State(server): Shared, request: Request) -> Result<Response, Failure> {
    let (arrived, model) = (Instant::now(), server.ready_model()?);
    // It is taken before the body is read, so that the queue's limit also bounds memory.
    let place = model.places.try_acquire().map_err(|_| {
        let message = format!(
            "the server has its limit of {} open requests; try again soon",
            model.most_requests
        );
        Failure::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
    })?;
    let body = read_body(server, request).await?;
    let parsing = spawn_blocking(move || (Completion::parse(api, &body, model), place));
    let (completion, place) = parsing.await.map_err(Failure::internal)?;
    let Completion {
        request,
        stops,
        format,
    } = completion?;

    let (sender, steps) = mpsc::unbounded_channel();
    let answer = Answer::new(
        steps,
        &request,
        stops,
        format,
        &model.tokenizer,
        &server.metrics,
    )?;
    let job = Job::new(sender, place, arrived);
    // If the worker has ended, the answer finds its channel closed.
    let _ = model.worker.send(Message::Start(request, job));
    response::respond(answer, format, &server.model_name).await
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
