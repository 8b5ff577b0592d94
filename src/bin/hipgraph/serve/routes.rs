//! The URLs, and a request's way from its headers to the worker.

use std::time::Instant;

use axum::body::{Bytes, HttpBody};
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::access;
use super::answer::Answer;
use super::body::Body;
use super::failure::{self, Code, Failure};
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
        // An id has slashes, and any name gets the one model.
        .route("/v1/models/{*id}", get(model))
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

/// Keeps out web pages and callers with no key, and notes the errors. The health check needs no key,
/// and its errors are routine.
async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let is_health = request.uri().path() == HEALTH;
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
    if let Some(Code(code)) = response.extensions().get().filter(|_| !is_health) {
        server.metrics.count_error(response.status().as_u16());
        failure::log(response.status().as_u16(), code);
    }
    if let Ok(Some(origin)) = page {
        access::share_with(origin, response.headers_mut());
    }
    response
}

async fn health(State(server): Shared) -> Result<Json<Value>, Failure> {
    server.ready_model().map(|_| Json(json!({"status": "ok"})))
}

async fn model(State(server): Shared) -> Result<Json<Value>, Failure> {
    Ok(Json(json!({
        "id": server.model_name,
        "object": "model",
        "created": server.started,
        "owned_by": "hipgraph",
        "max_model_len": server.ready_model()?.context_tokens,
    })))
}

async fn models(server: Shared) -> Result<Json<Value>, Failure> {
    let Json(model) = model(server).await?;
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
    let credentials = access::credentials(request.headers());
    let bytes = read_body(server, request).await?;
    let parsing = spawn_blocking(move || {
        let completion = |body| Completion::new(api, body, &credentials, model);
        (Body::parse(&bytes).and_then(completion), place)
    });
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
