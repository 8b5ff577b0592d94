//! Accepts connections, and bounds how long a client can keep one idle.
//!
//! `axum::serve` has no limit on the time for headers, so this drives hyper itself.

use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::io::{self, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

use super::failure::{self, Failure};
use super::routes;
use super::state::Server;

/// Limits a request's headers, and how much of a reply waits in memory as text.
const BUFFER_BYTES: usize = 64 << 10;
/// A load tester opens all its connections at once.
const BACKLOG: i32 = 4096;
/// Closing a socket with unread input resets it, and the client may then lose the refusal that was
/// sent. So input is thrown away for this long first.
const LINGER: Duration = Duration::from_secs(2);

pub fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    SockRef::from(&listener).listen(BACKLOG)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Runs until `closing` changes. Each connection then ends after its reply, and drops its copy.
pub async fn accept(
    mut listener: TcpListener,
    server: &'static Server,
    mut closing: watch::Receiver<()>,
) {
    let router = routes::router(server);
    loop {
        tokio::select! {
            (stream, _) = Listener::accept(&mut listener) => {
                tokio::spawn(converse(stream, server, router.clone(), closing.clone()));
            }
            _ = closing.changed() => return,
        }
    }
}

async fn converse(
    stream: TcpStream,
    server: &'static Server,
    router: Router,
    mut closing: watch::Receiver<()>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The system then drops a client that takes none of its reply. Serving goes on without it.
    let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(server.client_timeout));
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(server.client_timeout)
        .max_header_size(BUFFER_BYTES)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    let outcome = tokio::select! {
        outcome = &mut connection => outcome,
        _ = closing.changed() => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await
        }
    };
    drop(closing);

    let parts = connection.into_parts();
    let mut stream = parts.io.into_inner();
    // With no byte of a request, the connection was only idle.
    let is_late =
        matches!(&outcome, Err(error) if error.is_timeout()) && !parts.read_buf.is_empty();
    // hyper has answered these by itself.
    match outcome {
        Err(error) if error.is_parse_too_large() => failure::log(431, "headers_too_large"),
        Err(error) if error.is_parse() => failure::log(400, "invalid_http"),
        _ => {}
    }
    let close = async {
        if is_late {
            server.metrics.count_error(408);
            failure::log(408, "request_timeout");
            stream
                .write_all(late_headers(server.client_timeout).as_bytes())
                .await?;
        }
        stream.shutdown().await?;
        io::copy(&mut stream, &mut io::sink()).await
    };
    timeout(LINGER, close).await?.map(drop)
}

/// hyper only gives up on late headers, and sends nothing.
fn late_headers(limit: Duration) -> String {
    let body = Failure::timeout(limit).body().to_string();
    format!(
        "HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\
         connection: close\r\n\r\n{body}",
        body.len()
    )
}
