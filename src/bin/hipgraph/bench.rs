//! `hipgraph bench`: times the decode loop of `generate`, as graphs and eagerly.

mod run;

use std::time::Duration;

use hipgraph::benchmark::{self, Benchmark, Report, Samples};
use hipgraph::model::{Decoder, DecoderOptions, Request, Token};
use hipgraph::{Backend, Error, StepError};
use serde::Serialize;

use self::run::Run;
use crate::args::{Bench, Drafting, Method, Mode, Quantize};
use crate::open::{self, Model};
use crate::output::Results;
use crate::ranks::Ranks;
use crate::{Result, bandwidth};

/// The figures for one batch size and mode.
#[derive(Serialize)]
struct Line<'a> {
    model: &'a str,
    /// Null without `--quantize`.
    quantize: Option<Quantize>,
    device: &'a str,
    backend: String,
    /// The count of ranks. The bytes and the bandwidth are those of rank 0.
    tensor_parallel: usize,
    /// Null if hipgraph's own kernel makes the large products.
    blas: Option<&'a str>,
    batch: usize,
    context: usize,
    tokens: usize,
    mode: &'static str,
    speculate: &'static str,
    /// Each of these three is null without its flag.
    draft_model: Option<&'a str>,
    draft_tokens: Option<usize>,
    synthetic_acceptance: Option<f32>,
    /// For one sequence, as measured.
    tokens_per_round: f64,
    tokens_per_second: f64,
    slowest_run_tokens_per_second: f64,
    fastest_run_tokens_per_second: f64,
    median_step_microseconds: f64,
    p99_step_microseconds: f64,
    prompt_tokens_per_second: f64,
    capture_milliseconds: f64,
    /// How many different ones a decode step reads, on average. Null in a dense model.
    experts_per_layer: Option<f64>,
    read_bytes_per_second: f64,
    bandwidth_share: f64,
    device_bytes: usize,
    /// Always true: a run that differs is an error, and gets no line.
    matches_eager: bool,
}

pub fn run(args: &Bench, ranks: &Ranks) -> Result {
    let device = ranks.device(&args.device)?;
    let free_at_start = device.memory()?.free_bytes;
    let model = Model::open(&args.model.weights, args.model.shape.as_deref())?;
    let (config, info) = (model.source().config(), device.info());
    let mut options = DecoderOptions::default();
    options.max_batch = args.batch.iter().copied().max().unwrap_or(1);
    options.max_context_tokens = args.context + args.tokens;
    let (key, limit_tokens) = config.context_limit();
    if options.max_context_tokens > limit_tokens {
        return Err(format!(
            "--context and --tokens make {} tokens, which is past the model's `{key}` of \
             {limit_tokens}; lower either",
            options.max_context_tokens
        )
        .into());
    }
    let step_tokens = if info.backend == Backend::Cpu {
        128
    } else {
        2048
    };
    let lead = |batch| lead_tokens(batch, args.context, step_tokens);
    let drafting = args.drafting().on_ranks(ranks.count());
    let slack = drafting.slack_tokens();
    options.max_context_tokens += lead(options.max_batch) + slack;
    (options.max_step_tokens, options.blas) = (Some(step_tokens), !args.no_blas);

    let read_bytes_per_second = bandwidth::measure(&device)?;
    let (source, quantize) = (model.source(), args.model.weights.quantize);
    let mut decoder = drafting.with_source(source, quantize, options, |source, options| {
        open::decoder(&device, ranks, source, options)
    })?;
    let name = args
        .model
        .shape
        .as_ref()
        .unwrap_or(&args.model.weights.model);
    let mut out = Results::new();
    if !args.json {
        let (context, tokens, runs) = (args.context, args.tokens, args.runs);
        writeln!(
            out,
            "{name} on {} ({}), which reads {:.0} GB/s",
            ranks.cards(&device),
            info.backend,
            read_bytes_per_second / 1e9
        )?;
        writeln!(
            out,
            "{context} tokens in and {tokens} out; the median of {runs} runs; times are for the graph"
        )?;
        print_heading(&mut out, &drafting)?;
    }

    for &batch in &args.batch {
        let requests = requests(args, batch, lead(batch), slack, config.vocab_size);
        let captured_before = decoder.stats()?.counters.capture_time;
        let used_before = decoder.expert_use()?;
        let (report, runs) = compare(args, &mut decoder, &requests)?;
        let capture_time = decoder.stats()?.counters.capture_time - captured_before;

        let used = decoder.expert_use()?;
        let experts_per_layer = (used.layers > 0).then(|| {
            (used.experts - used_before.experts) as f64 / (used.layers - used_before.layers) as f64
        });
        let step_bytes = decoder.step_bytes(batch * (args.context + args.tokens / 2)) as f64
            + (batch * decoder.recurrent_state_bytes()) as f64
            + experts_per_layer.unwrap_or(0.0) * used.bytes_each as f64;
        let device_bytes = free_at_start.saturating_sub(device.memory()?.free_bytes);
        let modes = [(Mode::Eager, report.eager), (Mode::Graph, report.replay)];
        let lines = modes.map(|(mode, rates)| {
            let runs = || runs.iter().filter(|run| run.mode == mode);
            let prompt_rates: Samples = runs()
                .map(|run| (batch * args.context) as f64 / run.prompt_time.as_secs_f64())
                .collect();
            let steps: Samples = runs()
                .flat_map(|run| &run.step_times)
                .map(|time| time.as_secs_f64() * 1e6)
                .collect();
            let tokens_per_round = Samples::from_iter(runs().map(Run::tokens_per_round)).median();
            let steps_per_second = rates.median() / batch as f64 / tokens_per_round;
            Line {
                model: name,
                quantize,
                device: &info.name,
                backend: info.backend.to_string(),
                tensor_parallel: ranks.count(),
                blas: decoder.blas(),
                batch,
                context: args.context,
                tokens: args.tokens,
                mode: mode.name(),
                speculate: drafting.method().name(),
                draft_model: drafting.draft_model.as_deref(),
                draft_tokens: drafting.draft_tokens,
                synthetic_acceptance: drafting.accept,
                tokens_per_round,
                tokens_per_second: rates.median(),
                slowest_run_tokens_per_second: rates.min(),
                fastest_run_tokens_per_second: rates.max(),
                median_step_microseconds: steps.median(),
                p99_step_microseconds: steps.quantile(0.99),
                prompt_tokens_per_second: prompt_rates.median(),
                capture_milliseconds: if mode == Mode::Graph {
                    capture_time.as_secs_f64() * 1e3
                } else {
                    0.0
                },
                experts_per_layer,
                read_bytes_per_second,
                bandwidth_share: steps_per_second * step_bytes / read_bytes_per_second,
                device_bytes,
                matches_eager: true,
            }
        });
        print(&mut out, &lines, args.json)?;
    }
    Ok(())
}

/// How far the first request can get while the others' prompts are read. A step has a row for each
/// running request, and is at least twice the batch.
fn lead_tokens(batch: usize, context: usize, step_tokens: usize) -> usize {
    ((batch - 1) * context).div_ceil(step_tokens.max(2 * batch) - batch)
}

/// Prompts of scattered tokens, each with its own start, that no end token stops. All but the last
/// go on for `lead` more tokens, so that the batch is full until the last ends. All have `slack`
/// more, so that no timed round is cut short.
fn requests(
    args: &Bench,
    batch: usize,
    lead: usize,
    slack: usize,
    vocab_size: usize,
) -> Vec<Request> {
    let request = |row: usize| {
        let token = |position: usize| ((row + 1) * (position * 7919 + 1) % vocab_size) as u32;
        let max_tokens = args.tokens + slack + if row + 1 < batch { lead } else { 0 };
        let mut request = Request::new(Vec::from_iter((0..args.context).map(token)), max_tokens);
        request.stop_at_end_token = false;
        request
    };
    (0..batch).map(request).collect()
}

/// Decodes `requests` in both modes. Returns the rates, and the runs that they were taken from.
fn compare(
    args: &Bench,
    decoder: &mut Decoder,
    requests: &[Request],
) -> Result<(Report, Vec<Run>)> {
    // The first token comes with the prompt, and is not timed as a step.
    let mut benchmark = Benchmark::new(args.tokens - 1);
    benchmark.tokens_per_step = requests.len();
    benchmark.rounds = args.runs;
    // One round captures the graphs.
    benchmark.warm_up_rounds = 1;

    let mut runs = Vec::new();
    let report = benchmark.run_passes(|mode| -> Result<(Vec<Token>, Duration)> {
        let mode = match mode {
            benchmark::Mode::Eager => Mode::Eager,
            benchmark::Mode::Replay => Mode::Graph,
        };
        let (tokens, run) = Run::time(decoder, mode, requests, args.tokens - 1)?;
        // A run makes another count of tokens if it has drafts, or if a sequence reaches the model's
        // longest context.
        let whole_steps = requests.len() * (args.tokens - 1);
        let steps_time = (run.step_times.iter().sum::<Duration>())
            .mul_f64(whole_steps as f64 / run.step_tokens as f64);
        runs.push(run);
        Ok((tokens, steps_time))
    });
    match report {
        Ok(report) => Ok((report, runs.split_off(2 * benchmark.warm_up_rounds))),
        Err(StepError::Engine(Error::ResultsDiffer { .. })) => Err(format!(
            "at batch {}, two runs gave different tokens; run `hipgraph doctor` to test the device",
            requests.len()
        )
        .into()),
        Err(error) => Err(error.into()),
    }
}

fn print_heading(out: &mut Results, drafting: &Drafting) -> Result {
    let mut last_column = "";
    if drafting.method() != Method::Off {
        let method = drafting.method().name();
        writeln!(
            out,
            "With --speculate {method}, a step's time is a round's, and rates count all of its tokens."
        )?;
        last_column = "  tok/round";
    }
    if let Some(mean) = drafting.accept {
        writeln!(
            out,
            "The acceptance is synthetic: --accept forces {mean} tokens a round, so the rate is no measured gain."
        )?;
    }
    Ok(writeln!(
        out,
        "\nbatch  eager tok/s  graph tok/s  ratio  median us   p99 us  prompt tok/s  capture ms  bandwidth{last_column}"
    )?)
}

fn print(out: &mut Results, lines @ [eager, graph]: &[Line<'_>; 2], json: bool) -> Result {
    if json {
        for line in lines {
            writeln!(out, "{}", serde_json::to_string(line)?)?;
        }
        return Ok(());
    }
    let last_column = match graph.speculate == Method::Off.name() {
        true => String::new(),
        false => format!("  {:9.2}", graph.tokens_per_round),
    };
    Ok(writeln!(
        out,
        "{:5}  {:11.1}  {:11.1}  {:5.2}  {:9.0}  {:7.0}  {:12.0}  {:10.1}  {:8.0}%{last_column}",
        graph.batch,
        eager.tokens_per_second,
        graph.tokens_per_second,
        graph.tokens_per_second / eager.tokens_per_second,
        graph.median_step_microseconds,
        graph.p99_step_microseconds,
        graph.prompt_tokens_per_second,
        graph.capture_milliseconds,
        graph.bandwidth_share * 100.0
    )?)
}
