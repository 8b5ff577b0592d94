//! `hipgraph serve`: the decoder behind OpenAI's and Anthropic's APIs.
//!
//! One thread, the [`worker`], owns the decoder, and never waits for a client. All else runs on
//! tokio: [`connections`] feed [`routes`], which check [`access`]. Each [`api`] makes a [`task`] of
//! a request's [`body`]. The worker's tokens for it become an [`answer`], a stream of [`event`]s,
//! which the API writes in its own form. This file starts and stops them.

mod access;
mod answer;
mod api;
mod body;
mod connections;
mod event;
mod failure;
mod fields;
mod history;
mod logprobs;
mod messages;
mod metrics;
mod openai;
mod other_fields;
mod responses;
mod routes;
mod sequence;
mod state;
mod task;
mod tokens;
mod worker;

use std::net::{TcpListener, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use hipgraph::model::{Error, Message, Request};
use hipgraph::{Backend, Device};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout, timeout_at};

use self::access::Access;
use self::state::{Model, Phase, Server};
use self::worker::Worker;
use crate::args::Serve;
use crate::console;
use crate::output::notice;
use crate::ranks::Ranks;
use crate::signals::Signals;
use crate::{Result, open};

/// Tokenizing takes over a hundred times a text's size in memory, so few prompts are read at once.
const TOKENIZER_THREADS: usize = 4;
/// How long the last errors have to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub fn run(args: &Serve, ranks: &Ranks) -> Result {
    let cannot_listen = |cause| {
        let (host, port) = (&args.host, args.port);
        format!("cannot listen on {host}, port {port}: {cause}; choose another --host or --port")
    };
    let addresses = (&*args.host, args.port).to_socket_addrs();
    let addresses = Vec::from_iter(addresses.map_err(cannot_listen)?);
    let access = Access::new(args, &addresses)?;
    let listener = TcpListener::bind(&addresses[..]).map_err(cannot_listen)?;
    let device = ranks.device(&args.model.device)?;
    serve(args, access, listener, device, ranks.clone())
}

fn serve(
    args: &Serve,
    access: Access,
    listener: TcpListener,
    device: Device,
    ranks: Ranks,
) -> Result {
    // It lasts as long as the process, and replies borrow its tokenizer.
    let server: &'static Server = Box::leak(Box::new(Server::new(args, access)));
    let address = listener.local_addr()?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(TOKENIZER_THREADS)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        let signals = Signals::new()?;
        let (closing, closed) = watch::channel(());
        let listener = connections::adopt(listener)?;
        tokio::spawn(connections::accept(listener, server, closed));
        notice!("Listening on http://{address}, and loading the model.");

        let (report, ended) = oneshot::channel();
        let grace = Duration::from_secs(args.shutdown_timeout as u64);
        let args = args.clone();
        thread::spawn(move || report.send(decode(server, &device, &ranks, &args)));
        supervise(server, signals, ended, closing, grace).await
    });
    runtime.shutdown_background();
    outcome
}

/// Loads the model, and works until it is told to stop or the device or a rank is lost.
fn decode(server: &'static Server, device: &Device, ranks: &Ranks, args: &Serve) -> Result {
    let choice = &args.model;
    let checkpoint = open::checkpoint(&choice.weights.model)?;
    let mut tokenizer = choice.templating.tokenizer(&checkpoint)?;
    // This also forks the process that renders templates, which is cheapest before the weights load.
    if let Err(error @ Error::ChatTemplate { .. }) = tokenizer.encode_chat(&[Message::user("Hi")]) {
        notice!("warning: {error}");
    }
    let mut defaults = Request::new([], usize::MAX);
    // OpenAI's default, for a checkpoint that names none.
    defaults.temperature = 1.0;
    checkpoint.apply_sampling(&mut defaults)?;

    let info = device.info();
    let batch = args
        .batch
        .unwrap_or(if info.backend == Backend::Cpu { 8 } else { 64 });
    let mut decoder = open::resident_decoder(device, ranks, &checkpoint, choice, batch)?;
    let batch = decoder.max_batch();
    let start = Instant::now();
    decoder.capture_all(console::graph_bar())?;
    let (graphs, seconds) = (
        decoder.stats()?.counters.captures,
        start.elapsed().as_secs_f64(),
    );
    notice!("Captured {graphs} graphs in {seconds:.2} s.");

    let (context_tokens, (sender, inbox)) = (decoder.context_tokens(), mpsc::channel());
    let worker = Worker::new(decoder.scheduler(), device, &server.metrics, inbox);
    tokenizer.limit_to_context(context_tokens);
    server.open(Model {
        name: (args.served_model_name.clone()).unwrap_or_else(|| choice.weights.model.clone()),
        config: checkpoint.config().clone(),
        tokenizer,
        defaults,
        is_verbose: args.verbose_replies,
        effort: choice.templating.reasoning_effort,
        context_tokens,
        most_requests: batch + args.queue,
        places: Semaphore::new(batch + args.queue),
        worker: sender,
    });
    drop(checkpoint);
    notice!(
        "Ready on {} ({}), for {batch} requests at a time and a context of {context_tokens} tokens.",
        ranks.cards(device),
        info.backend
    );
    worker.run()
}

/// Waits for a signal or for the worker's end, and winds the server down.
async fn supervise(
    server: &'static Server,
    mut signals: Signals,
    mut ended: oneshot::Receiver<Result>,
    closing: watch::Sender<()>,
    grace: Duration,
) -> Result {
    let close = async || {
        closing.send_replace(());
        closing.closed().await;
    };
    let flatten = |ended: std::result::Result<Result, _>| {
        ended.unwrap_or_else(|_| Err("the decoder's thread panicked".into()))
    };
    tokio::select! {
        () = signals.next() => {}
        outcome = &mut ended => {
            if server.enter(Phase::Failed) == Phase::Ready {
                sleep(LAST_WORDS).await;
            }
            let _ = timeout(LAST_WORDS, close()).await;
            return flatten(outcome);
        }
    }
    server.enter(Phase::Stopping);
    let Some(model) = server.loaded_model() else {
        return Ok(());
    };
    notice!(
        "Finishing the open requests, for up to {} s. A second signal ends them now.",
        grace.as_secs()
    );
    let finish = async {
        let _all_ended = model.places.acquire_many(model.most_requests as u32).await;
        close().await;
    };
    tokio::select! {
        _ = timeout(grace, finish) => {}
        () = signals.next() => {}
    }
    // It may have ended by itself.
    let _ = model.worker.send(worker::Message::Stop);
    let deadline = tokio::time::Instant::now() + LAST_WORDS;
    let _ = timeout_at(deadline, close()).await;
    timeout_at(deadline, ended).await.map_or(Ok(()), flatten)
}

#[cfg(test)]
mod tests;
