//! `hipgraph bench`: times the decode loop of `generate`, as graphs and eagerly.

use std::io::Write;
use std::time::{Duration, Instant};

use hipgraph::model::{Decoder, DecoderOptions, Request, Token};
use serde::Serialize;

use crate::args::{Bench, Mode};
use crate::console::progress_bar;
use crate::open::{self, Model};
use crate::{Result, bandwidth};

/// One pass through a batch of prompts.
struct Run {
    tokens: Vec<Token>,
    /// Until the first token reached the host.
    prompt_time: Duration,
    /// From each step's tokens to the next's.
    step_times: Vec<Duration>,
}

/// The figures for one batch size and mode.
#[derive(Serialize)]
struct Line<'a> {
    model: &'a str,
    device: &'a str,
    backend: String,
    batch: usize,
    context: usize,
    tokens: usize,
    mode: &'static str,
    tokens_per_second: f64,
    slowest_run_tokens_per_second: f64,
    fastest_run_tokens_per_second: f64,
    median_step_microseconds: f64,
    p99_step_microseconds: f64,
    prompt_tokens_per_second: f64,
    capture_milliseconds: f64,
    read_bytes_per_second: f64,
    bandwidth_share: f64,
    device_bytes: usize,
    matches_eager: bool,
}

pub fn run(args: &Bench) -> Result {
    let device = open::device(&args.device)?;
    let free_at_start = device.memory()?.free_bytes;
    let model = Model::open(&args.model)?;
    let (config, info) = (model.source().config(), device.info());
    let mut options = DecoderOptions::default();
    options.max_batch = args.batch.iter().copied().max().unwrap_or(1);
    options.max_context_tokens = args.context + args.tokens - 1;
    let longest = Request::new(vec![0; options.max_context_tokens], 1);
    (longest.check(config)).map_err(|error| format!("--context and --tokens: {error}"))?;

    let read_bytes_per_second = bandwidth::measure(&device)?;
    let mut decoder = Decoder::new(&device, model.source(), &options, progress_bar("Loading"))?;
    let name = args.model.shape.as_ref().unwrap_or(&args.model.model);
    let mut out = std::io::stdout();
    if !args.json {
        let (context, tokens, runs) = (args.context, args.tokens, args.runs);
        writeln!(
            out,
            "{name} on {} ({}), which reads {:.0} GB/s",
            info.name,
            info.backend,
            read_bytes_per_second / 1e9
        )?;
        writeln!(
            out,
            "{context} tokens in and {tokens} out; the median of {runs} runs; times are for the graph\n"
        )?;
        writeln!(
            out,
            "batch  eager tok/s  graph tok/s  ratio  median us   p99 us  prompt tok/s  capture ms  bandwidth"
        )?;
    }

    for &batch in &args.batch {
        let requests = requests(args, batch, config.vocab_size);
        let captured_before = decoder.stats()?.counters.capture_time;
        // These two also compile the kernels and capture the graphs.
        let expected = time(&mut decoder, Mode::Eager, &requests)?.tokens;
        let check = |run: Run| match run.tokens == expected {
            true => Ok(run),
            false => Err(format!(
                "at batch {batch}, two runs gave different tokens; run `hipgraph doctor` to test the device"
            )),
        };
        check(time(&mut decoder, Mode::Graph, &requests)?)?;
        let capture_time = decoder.stats()?.counters.capture_time - captured_before;

        let modes = [Mode::Eager, Mode::Graph];
        let mut runs = modes.map(|mode| (mode, Vec::new()));
        for _ in 0..args.runs {
            for (mode, runs) in &mut runs {
                runs.push(check(time(&mut decoder, *mode, &requests)?)?);
            }
        }
        let step_bytes = decoder.step_bytes(batch * (args.context + args.tokens / 2));
        let device_bytes = free_at_start.saturating_sub(device.memory()?.free_bytes);
        let lines = runs.map(|(mode, runs)| {
            let rate = |count: usize, time: Duration| (batch * count) as f64 / time.as_secs_f64();
            let rates = sorted(
                runs.iter()
                    .map(|run| rate(run.step_times.len(), run.step_times.iter().sum())),
            );
            let prompt_rates = sorted(runs.iter().map(|run| rate(args.context, run.prompt_time)));
            let steps = sorted(
                runs.iter()
                    .flat_map(|run| &run.step_times)
                    .map(|time| time.as_secs_f64() * 1e6),
            );
            let steps_per_second = quantile(&rates, 0.5) / batch as f64;
            Line {
                model: name,
                device: &info.name,
                backend: info.backend.to_string(),
                batch,
                context: args.context,
                tokens: args.tokens,
                mode: mode.name(),
                tokens_per_second: quantile(&rates, 0.5),
                slowest_run_tokens_per_second: quantile(&rates, 0.0),
                fastest_run_tokens_per_second: quantile(&rates, 1.0),
                median_step_microseconds: quantile(&steps, 0.5),
                p99_step_microseconds: quantile(&steps, 0.99),
                prompt_tokens_per_second: quantile(&prompt_rates, 0.5),
                capture_milliseconds: if mode == Mode::Graph {
                    capture_time.as_secs_f64() * 1e3
                } else {
                    0.0
                },
                read_bytes_per_second,
                bandwidth_share: steps_per_second * step_bytes as f64 / read_bytes_per_second,
                device_bytes,
                matches_eager: runs.iter().all(|run| run.tokens == expected),
            }
        });
        print(&mut out, &lines, args.json)?;
    }
    Ok(())
}

/// Prompts of scattered tokens, each different, that no end token stops.
fn requests(args: &Bench, batch: usize, vocab_size: usize) -> Vec<Request> {
    let request = |row: usize| {
        let token =
            |position: usize| ((row * args.context + position + 1) * 7919 % vocab_size) as u32;
        let mut request = Request::new(Vec::from_iter((0..args.context).map(token)), args.tokens);
        request.stop_at_end_token = false;
        request
    };
    (0..batch).map(request).collect()
}

fn time(decoder: &mut Decoder, mode: Mode, requests: &[Request]) -> Result<Run> {
    decoder.set_mode(mode.into());
    let (mut tokens, mut clock) = (Vec::new(), vec![Instant::now()]);
    for token in decoder.generate(requests.to_vec())? {
        let token = token?;
        if token.request == 0 {
            clock.push(Instant::now());
        }
        tokens.push(token);
    }
    let mut gaps = clock.windows(2).map(|pair| pair[1] - pair[0]);
    Ok(Run {
        tokens,
        prompt_time: gaps.next().unwrap_or_default(),
        step_times: gaps.collect(),
    })
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn quantile(sorted: &[f64], share: f64) -> f64 {
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

fn print(out: &mut impl Write, lines @ [eager, graph]: &[Line<'_>; 2], json: bool) -> Result {
    if json {
        for line in lines {
            writeln!(out, "{}", serde_json::to_string(line)?)?;
        }
        return Ok(());
    }
    Ok(writeln!(
        out,
        "{:5}  {:11.1}  {:11.1}  {:5.2}  {:9.0}  {:7.0}  {:12.0}  {:10.1}  {:8.0}%",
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
