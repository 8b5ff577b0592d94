//! Decodes a Llama written in candle, eagerly and by replay, and compares tokens and speed.
//!
//! ```sh
//! cargo run --release --example llama -- --shape llama-3.2-1b
//! ```

mod checkpoint;
mod decoder;
mod model;
mod random;
mod shapes;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use candle_core::DType;
use clap::{Parser, ValueEnum, value_parser};
use hipgraph::Ladder;
use hipgraph::benchmark::{Benchmark, Mode, Report};
use hipgraph_candle::Graphs;
use serde_json::json;

use checkpoint::Checkpoint;
use decoder::Decoder;
use shapes::Shape;

/// Contexts are rounded up to a multiple of this.
const BUCKET_TOKENS: u32 = 64;

/// Decodes a Llama in bf16, eagerly and by replay. Fails if their tokens differ.
#[derive(Parser)]
struct Args {
    /// A folder, or with feature `hub` a model on the Hugging Face hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The text to continue
    #[arg(long, default_value = "The sky is blue because")]
    prompt: String,
    /// Random weights of this size, and a prompt of 32 tokens
    #[arg(long, conflicts_with_all = ["model", "prompt"])]
    shape: Option<Shape>,
    /// How many tokens to decode; an end token does not stop it
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u32).range(2..))]
    tokens: u32,
    /// How many timed runs each way the median is taken over
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// Print one JSON object for each mode
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args) -> Result<()> {
    let (config, checkpoint) = match args.shape {
        Some(shape) => (shape.config(), None),
        None => {
            let checkpoint = Checkpoint::locate(&args.model)?;
            (checkpoint.config()?, Some(checkpoint))
        }
    };
    let tokenizer = checkpoint.as_ref().map(Checkpoint::tokenizer).transpose()?;
    let prompt = match &tokenizer {
        Some(tokenizer) => {
            let encoded = tokenizer.encode(args.prompt.as_str(), true);
            encoded.map_err(|error| anyhow!(error))?.get_ids().to_vec()
        }
        None => Vec::from_iter((1..=32).map(|index| index * 7919 % config.vocab_size as u32)),
    };
    ensure!(!prompt.is_empty(), "--prompt is empty");
    ensure!(
        (prompt.iter()).all(|&token| (token as usize) < config.vocab_size),
        "the tokenizer gives tokens that the model does not have"
    );
    let (context, limit) = (
        prompt.len() + args.tokens as usize - 1,
        config.max_position_embeddings,
    );
    ensure!(
        context <= limit,
        "the prompt and --tokens need {context} positions, and the model has {limit}"
    );

    let mut graphs = Graphs::new(0)?;
    let weights = match checkpoint {
        Some(checkpoint) => checkpoint.weights(DType::BF16, graphs.device())?,
        None => random::weights(&config, DType::BF16, graphs.device())?,
    };
    let capacity = u32::try_from(context.next_multiple_of(BUCKET_TOKENS as usize))?;
    let mut decoder = Decoder::new(&weights, &config, Ladder::steps(BUCKET_TOKENS, capacity))?;
    drop(weights);

    // The prompt gives the first token, and is not timed.
    let mut benchmark = Benchmark::new(args.tokens as usize - 1);
    benchmark.rounds = args.runs as usize;
    let stream = graphs.engine().stream().clone();
    let report = benchmark.run(
        &stream,
        &mut decoder,
        |decoder| Ok(decoder.prefill(&prompt)?),
        |decoder, mode, _| decoder.decode((mode == Mode::Replay).then_some(&mut graphs)),
        |decoder| Ok(decoder.tokens.clone()),
    )?;

    let mut out = std::io::stdout();
    if let (Some(tokenizer), false) = (&tokenizer, args.json) {
        let text = tokenizer.decode(&decoder.tokens, false);
        writeln!(out, "{}\n", text.map_err(|error| anyhow!(error))?)?;
    }
    print(&mut out, args, &graphs, &report)
}

/// A report exists only if every run gave eager's tokens.
fn print(out: &mut impl Write, args: &Args, graphs: &Graphs, report: &Report) -> Result<()> {
    let shape = args.shape.and_then(|shape| shape.to_possible_value());
    let model = shape.as_ref().map_or(&*args.model, |name| name.get_name());
    let device = &graphs.engine().stream().device().info().name;
    let buckets = graphs.engine().stats()?.entries;
    if !args.json {
        let tokens = args.tokens;
        writeln!(out, "{model} on {device}, in bf16")?;
        writeln!(
            out,
            "{tokens} tokens, the same both ways, from {buckets} graphs\n"
        )?;
        return Ok(writeln!(out, "{report}")?);
    }
    for (mode, rates) in [("eager", &report.eager), ("graph", &report.replay)] {
        let line = json!({
            "model": model,
            "device": device,
            "tokens": args.tokens,
            "buckets": buckets,
            "mode": mode,
            "tokens_per_second": rates.median(),
            "slowest_run_tokens_per_second": rates.min(),
            "fastest_run_tokens_per_second": rates.max(),
            "matches_eager": true,
        });
        writeln!(out, "{line}")?;
    }
    Ok(())
}
