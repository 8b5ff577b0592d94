//! What `/metrics` reports. docs/serving.md lists it.

use std::fmt;
use std::time::Duration;

use hipgraph::Counters;
use hipgraph::model::{Scheduler, Usage};
use parking_lot::Mutex;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// Counters that one label tells apart.
type Labelled = Family<[(&'static str, String); 1], Counter>;

/// How a request that was accepted ended.
#[derive(Clone, Copy)]
pub enum Outcome {
    Answered,
    Cancelled,
    Failed,
}

const OUTCOMES: [&str; 3] = ["answered", "cancelled", "failed"];

pub struct Metrics {
    first_token: Histogram,
    between_tokens: Histogram,
    generated_tokens: Counter,
    requests: [Counter; OUTCOMES.len()],
    errors: Labelled,
    /// As of the worker's last step.
    decoder: Mutex<(Usage, Counters)>,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            first_token: Histogram::new(exponential_buckets(0.001, 2.0, 18)),
            between_tokens: Histogram::new(exponential_buckets(0.00025, 2.0, 16)),
            generated_tokens: Counter::default(),
            requests: Default::default(),
            errors: Labelled::default(),
            decoder: Mutex::default(),
        }
    }

    pub fn count_first_token(&self, wait: Duration) {
        self.generated_tokens.inc();
        self.first_token.observe(wait.as_secs_f64());
    }

    pub fn count_next_token(&self, gap: Duration) {
        self.generated_tokens.inc();
        self.between_tokens.observe(gap.as_secs_f64());
    }

    pub fn count_request(&self, outcome: Outcome) {
        self.requests[outcome as usize].inc();
    }

    pub fn count_error(&self, status: u16) {
        self.errors
            .get_or_create(&[("status", status.to_string())])
            .inc();
    }

    pub fn publish(&self, scheduler: &Scheduler<'_>) {
        // That fails only inside a step.
        if let Ok(counters) = scheduler.counters() {
            *self.decoder.lock() = (scheduler.usage(), counters);
        }
    }

    pub fn text(&self) -> Result<String, fmt::Error> {
        let (usage, engine) = self.decoder.lock().clone();
        let mut registry = Registry::with_prefix("hipgraph");
        for (name, help, histogram) in [
            (
                "time_to_first_token_seconds",
                "From a request's headers to its first token",
                &self.first_token,
            ),
            (
                "time_between_tokens_seconds",
                "From one token of a request to the next",
                &self.between_tokens,
            ),
        ] {
            registry.register(name, help, histogram.clone());
        }
        for (name, help, value) in [
            ("running_requests", "Requests in the batch", usage.running),
            ("waiting_requests", "Requests in the queue", usage.waiting),
            (
                "kv_pages",
                "Pages in the KV cache, of 32 tokens each",
                usage.pages,
            ),
            (
                "kv_held_pages",
                "Pages that running requests hold",
                usage.held_pages,
            ),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        for (name, help, value) in [
            (
                "generated_tokens",
                "Tokens generated",
                self.generated_tokens.get(),
            ),
            ("read_tokens", "Prompt tokens read", usage.read_tokens),
            (
                "cached_tokens",
                "Prompt tokens found in the KV cache",
                usage.reused_tokens,
            ),
            ("drafted_tokens", "Drafts checked", usage.drafted_tokens),
            (
                "accepted_tokens",
                "Drafts that became tokens",
                usage.accepted_tokens,
            ),
            (
                "preemptions",
                "Times that a request gave up its pages",
                usage.preemptions,
            ),
            ("graph_captures", "Graphs captured", engine.captures),
            ("graph_replays", "Graphs replayed", engine.replays),
            ("graph_evictions", "Graphs evicted", engine.evictions),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }

        let (requests, eager) = (Labelled::default(), Labelled::default());
        for (outcome, count) in OUTCOMES.into_iter().zip(&self.requests) {
            requests
                .get_or_create(&[("outcome", outcome.into())])
                .inc_by(count.get());
        }
        for (reason, count) in engine.eager {
            eager
                .get_or_create(&[("reason", format!("{reason:?}"))])
                .inc_by(count);
        }
        registry.register("requests", "Accepted requests that have ended", requests);
        registry.register(
            "http_errors",
            "Responses with an error status",
            self.errors.clone(),
        );
        registry.register("eager_steps", "Steps that ran without a graph", eager);

        let mut text = String::new();
        encode(&mut text, &registry).map(|()| text)
    }
}
