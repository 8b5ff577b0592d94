//! The flags of `serve` and `chat`, which load a model before they know what it will be asked.

use axum::http::Uri;
use axum::http::uri::Authority;
use clap::builder::NonEmptyStringValueParser;
use hipgraph::model::Decoder;

use super::{
    DAY_SECONDS, DeviceChoice, Drafting, MOST_TOKENS, Sampling, Templating, TensorParallel,
    Weights, count,
};

#[derive(clap::Args, Clone)]
#[command(after_help = "\
Examples:
  hipgraph serve
  hipgraph serve --model ./my-model-Q4_K_M.gguf --context 16384
  hipgraph serve --model ./my-70B-model --tensor-parallel 4
  HIPGRAPH_API_KEY=secret hipgraph serve --host 0.0.0.0")]
pub struct Serve {
    /// The address to listen on; 0.0.0.0 takes requests from other machines, and needs a key
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 takes any that is free
    #[arg(long, default_value_t = 8080)]
    pub port: u16,
    /// The bearer token that requests must have; unlike the flag, the variable is hidden from `ps`
    #[arg(
        long,
        value_name = "KEY",
        env = "HIPGRAPH_API_KEY",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    pub api_key: Option<String>,
    /// Let anyone who can reach --host use the model
    #[arg(long, conflicts_with = "api_key")]
    pub no_api_key: bool,
    /// Let the web pages of this origin use the server, such as http://localhost:3000; * for all
    #[arg(long, value_name = "URL", value_delimiter = ',', value_parser = origin)]
    pub allow_origin: Vec<String>,
    /// A name, besides localhost, by which clients reach a server that has no key; * for all
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = host_name)]
    pub allow_host: Vec<String>,
    /// The model's name in replies and in /v1/models [default: as given to --model]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub served_model_name: Option<String>,
    /// Add the prompt's text to each chat completion, to debug a template
    #[arg(long)]
    pub verbose_replies: bool,
    /// The most requests to decode together [default: 64 on a GPU, 8 on the CPU]
    #[arg(long, value_name = "N", value_parser = count(1, Decoder::MAX_BATCH))]
    pub batch: Option<usize>,
    /// How many more may wait; further ones get a 429
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count(1, 1 << 20))]
    pub queue: usize,
    /// How long a client may take over its headers, or its body, or may leave a reply unread
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = count(1, DAY_SECONDS))]
    pub client_timeout: usize,
    /// How long requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 25, value_parser = count(0, DAY_SECONDS))]
    pub shutdown_timeout: usize,
    #[command(flatten)]
    pub model: ResidentModel,
    #[command(flatten)]
    pub ranks: TensorParallel,
}

#[derive(clap::Args)]
#[command(after_help = "\
Ctrl-C stops a reply, /clear starts a new conversation, and /exit or Ctrl-D ends the chat.

Examples:
  hipgraph chat
  hipgraph chat --model ./my-model-Q4_K_M.gguf --system \"Answer in French.\"")]
pub struct Chat {
    /// Instructions that hold for the whole conversation
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// The most tokens in a reply [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = count(1, usize::MAX))]
    pub max_tokens: Option<usize>,
    #[command(flatten)]
    pub model: ResidentModel,
    #[command(
        flatten,
        next_help_heading = "Sampling (by default as the model recommends, or else greedy)"
    )]
    pub sampling: Sampling,
}

#[derive(clap::Args, Clone)]
pub struct ResidentModel {
    #[command(flatten)]
    pub weights: Weights,
    /// The most tokens in a prompt and its reply [default: all that the model and the KV cache allow]
    #[arg(long, value_name = "N", value_parser = count(1, MOST_TOKENS))]
    pub context: Option<usize>,
    /// The size of the KV cache, on each rank [default: enough, within 80% of a GPU's free memory or 25% of the CPU's]
    #[arg(long, value_name = "MIB", value_parser = count(1, 1 << 30))]
    pub kv_cache: Option<usize>,
    /// Use hipgraph's own kernel for large products, even if rocBLAS or cuBLAS is installed
    #[arg(long)]
    pub no_blas: bool,
    #[command(flatten)]
    pub templating: Templating,
    #[command(flatten)]
    pub drafting: Drafting,
    #[command(flatten)]
    pub device: DeviceChoice,
}

/// An origin as a browser sends it: with no path, and no port that is its scheme's own.
fn origin(text: &str) -> Result<String, &'static str> {
    // `null` is the origin of a page that was opened from a file.
    if matches!(text, "*" | "null") {
        return Ok(text.into());
    }
    let url = text.to_ascii_lowercase().parse().unwrap_or(Uri::default());
    match (url.scheme_str(), url.authority(), url.port_u16()) {
        _ if url.path() != "/" => None,
        (Some(scheme @ "http"), Some(it), Some(80))
        | (Some(scheme @ "https"), Some(it), Some(443)) => {
            Some(format!("{scheme}://{}", it.host()))
        }
        (Some(scheme), Some(authority), _) => Some(format!("{scheme}://{authority}")),
        _ => None,
    }
    .ok_or("give a scheme and a host with no path, such as http://localhost:3000")
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let authority = text.parse::<Authority>();
    let authority = authority.map_err(|_| "give a name alone, such as gpu.example.com")?;
    Ok(authority.host().trim_end_matches('.').into())
}
