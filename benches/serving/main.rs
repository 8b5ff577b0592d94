//! A load test of `hipgraph serve` on loopback, beside the library on the same requests.
//!
//! Each client sends its next request when the last has ended. On a GPU, run it with
//! `cargo bench --bench serving`. It fails if a graph is captured after start-up.
//! With `--schema` it also times requests whose replies must fit a JSON schema, against free ones.

mod model;
#[path = "../../tests/common/server.rs"]
mod server;

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use hipgraph::Device;
use hipgraph::model::{Checkpoint, Config, Decoder, DecoderOptions, Request, Speculation, Update};
use serde_json::{Value, json};

use crate::server::{CHAT, Server, agent, events, text_of};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "llama-3.2-1b")]
    shape: String,
    #[arg(long, default_value = "1,64", value_delimiter = ',')]
    clients: Vec<usize>,
    /// In each prompt, and in each reply
    #[arg(long, default_value_t = 128)]
    tokens: usize,
    /// How many each client sends in a run
    #[arg(long, default_value_t = 10)]
    requests: usize,
    /// How many runs to take the median of
    #[arg(long, default_value_t = 5)]
    runs: usize,
    /// Sample as Qwen2.5 recommends, with top-k, top-p and a penalty, and not greedily
    #[arg(long)]
    sample: bool,
    /// Also time requests whose replies must fit a JSON schema
    #[arg(long)]
    schema: bool,
    /// No run starts after this long
    #[arg(long, default_value_t = 300)]
    seconds: u64,
    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    fn request(&self, prompt: &[u32]) -> Request {
        let mut request = Request::new(prompt, self.tokens);
        request.stop_at_end_token = false;
        if self.sample {
            (request.temperature, request.top_k, request.top_p) = (0.7, 20, 0.8);
            request.repetition_penalty = 1.05;
        }
        request
    }
}

/// A list that is too long to end within `tokens`. Random weights repeat their last token, and so
/// would close a string at once or never. With these limits, over a third of the tokens are words.
fn endless_schema(tokens: usize) -> Value {
    let properties = json!({
        "title": {"type": "string", "minLength": 20, "maxLength": 50},
        "year": {"type": "integer", "minimum": 0, "maximum": 9999},
        "kind": {"enum": ["book", "film"]},
        "summary": {"type": "string", "minLength": 150, "maxLength": 250},
    });
    let item = json!({
        "type": "object",
        "properties": properties,
        "required": ["title", "year", "kind", "summary"],
        "additionalProperties": false,
    });
    json!({"type": "array", "items": item, "minItems": tokens.div_ceil(32)})
}

/// When a request was sent, and when each of its tokens came.
type Times = Vec<Instant>;

/// The prompts of each client. No two of a test start alike, so none is found in the KV cache.
fn prompts(args: &Args, clients: usize, vocab: usize, count: &mut usize) -> Vec<Vec<Vec<u32>>> {
    let mut prompt = || {
        *count += 1;
        let word = |at| model::FIRST_WORD + (*count + at * 7919) % (vocab - model::FIRST_WORD);
        Vec::from_iter((0..args.tokens).map(|at| word(at) as u32))
    };
    let of_client = |_| (0..args.requests).map(|_| prompt()).collect();
    (0..clients).map(of_client).collect()
}

fn through_library(
    decoder: &mut Decoder,
    clients: &[Vec<Vec<u32>>],
    args: &Args,
) -> Result<Vec<Times>> {
    let (mut scheduler, mut open, mut all) = (decoder.scheduler(), HashMap::new(), Vec::new());
    let mut free = Vec::from_iter(clients.iter().map(|prompts| prompts.iter()));
    loop {
        for mut client in free.drain(..) {
            if let Some(prompt) = client.next() {
                let request = args.request(prompt);
                open.insert(scheduler.submit(request)?, (client, vec![Instant::now()]));
            }
        }
        if open.is_empty() {
            return Ok(all);
        }
        for update in scheduler.step()? {
            let Update::Token(token) = update else {
                return Err(format!("{update:?}").into());
            };
            open.entry(token.request)
                .and_modify(|(_, times)| times.push(Instant::now()));
            if token.finish.is_some()
                && let Some((client, times)) = open.remove(&token.request)
            {
                free.push(client);
                all.push(times);
            }
        }
    }
}

fn through_server(
    server: &Server,
    clients: &[Vec<Vec<u32>>],
    schema: Option<&Value>,
    args: &Args,
) -> Vec<Times> {
    let stream = |agent: &ureq::Agent, prompt: &[u32]| {
        let text = String::from_iter(prompt.iter().copied().map(model::word));
        let request = args.request(prompt);
        let body = json!({
            "messages": [{"role": "user", "content": text}],
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_k": request.top_k,
            "top_p": request.top_p,
            "repetition_penalty": request.repetition_penalty,
            "json_schema": schema,
            "ignore_eos": true,
            "stream": true,
        });
        let mut times = vec![Instant::now()];
        let response = agent.post(server.url(CHAT)).send(body.to_string());
        let mut reply = String::new();
        for chunk in events(response.expect("the server answers")) {
            times.extend((!text_of(&chunk).is_empty()).then(Instant::now));
            reply += text_of(&chunk);
        }
        assert_eq!(
            times.len(),
            1 + args.tokens,
            "each token is an event: {reply}"
        );
        if schema.is_some() {
            let parsed = serde_json::from_str::<Value>(&reply);
            assert!(
                parsed.is_err_and(|it| it.is_eof()),
                "not the start of JSON: {reply}"
            );
        }
        times
    };
    let client = |prompts: &[Vec<u32>]| {
        let agent = agent();
        Vec::from_iter(prompts.iter().map(|prompt| stream(&agent, prompt)))
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(clients.iter().map(|it| scope.spawn(|| client(it))));
        threads
            .into_iter()
            .flat_map(|it| it.join().expect("a client failed"))
            .collect()
    })
}

/// The timed runs of one side.
#[derive(Default)]
struct Samples {
    tokens_per_second: Vec<f64>,
    first_token_ms: Vec<f64>,
    gap_ms: Vec<f64>,
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

impl Samples {
    fn add(&mut self, requests: &[Times]) {
        let mut moments = requests.concat();
        moments.sort();
        let seconds = (moments[moments.len() - 1] - moments[0]).as_secs_f64();
        self.tokens_per_second
            .push((moments.len() - requests.len()) as f64 / seconds);
        for times in requests {
            let mut gaps = times
                .windows(2)
                .map(|it| (it[1] - it[0]).as_secs_f64() * 1e3);
            self.first_token_ms.extend(gaps.next());
            self.gap_ms.extend(gaps);
        }
    }

    /// Prints a row of the table, and returns the median rate.
    fn report(mut self, clients: usize, side: &str) -> f64 {
        let [rate, least, most] =
            [0.5, 0.0, 1.0].map(|it| quantile(&mut self.tokens_per_second, it));
        let [first, first_p99] = [0.5, 0.99].map(|it| quantile(&mut self.first_token_ms, it));
        let [gap, gap_p99] = [0.5, 0.99].map(|it| quantile(&mut self.gap_ms, it));
        println!(
            "{clients:7}  {side:7}  {rate:8.0}  {least:6.0} to {most:6.0}  {first:14.1}  {first_p99:6.1}  {gap:6.2}  {gap_p99:6.2}"
        );
        rate
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.tokens < 2 || [args.requests, args.runs].contains(&0) || args.clients.contains(&0) {
        return Err("give at least 2 tokens, and 1 request, run and client".into());
    }
    let deadline = Instant::now() + Duration::from_secs(args.seconds);
    let (device, folder) = (Device::best()?, tempfile::tempdir()?);
    let config = Config::shape(&args.shape)?;
    model::write(&config, folder.path())?;

    // The library gets just the room that these requests need. The server keeps its default.
    let mut options = DecoderOptions::default();
    options.max_batch = args.clients.iter().copied().fold(1, usize::max);
    options.max_context_tokens = 2 * args.tokens;
    // Neither drafts, since the text of random weights loops and drafts would nearly all be right.
    options.speculate = Speculation::Off;
    let mut decoder = Decoder::new(&device, &Checkpoint::open(folder.path())?, &options, |_| ())?;
    decoder.capture_all(|_| ())?;
    let server = Server::spawn(server::command(
        folder.path(),
        &[
            "--batch",
            &options.max_batch.to_string(),
            "--speculate",
            "off",
        ],
    ));
    println!(
        "{}\n{}",
        server.wait_for_notice("Captured"),
        server.wait_for_notice("Ready")
    );
    let captures = server.metric("graph_captures_total");

    println!(
        "\nclients  through  tokens/s             range  first token ms     p99  gap ms     p99"
    );
    let (mut count, schema) = (0, endless_schema(args.tokens));
    for &clients in &args.clients {
        let [mut library, mut served, mut constrained] = [(); 3].map(|()| Samples::default());
        // Run 0 warms up.
        for run in 0..=args.runs {
            if Instant::now() > deadline {
                return Err("the time is up; raise --seconds, or choose a smaller --shape".into());
            }
            let mut fresh_prompts = || prompts(&args, clients, config.vocab_size, &mut count);
            let prompts = fresh_prompts();
            let direct = through_library(&mut decoder, &prompts, &args)?;
            let over_http = through_server(&server, &prompts, None, &args);
            let with_schema = (args.schema)
                .then(|| through_server(&server, &fresh_prompts(), Some(&schema), &args));
            if run > 0 {
                library.add(&direct);
                served.add(&over_http);
                with_schema.inspect(|it| constrained.add(it));
            }
        }
        let base = library.report(clients, "library");
        let free = served.report(clients, "server");
        println!("{:16}  {:7.1}% of the library's", "", 100.0 * free / base);
        if args.schema {
            let share = constrained.report(clients, "schema") / free;
            println!("{:16}  {:7.1}% of the server's", "", 100.0 * share);
        }
    }
    assert_eq!(
        server.metric("read_tokens_total") as usize,
        count * args.tokens,
        "every prompt was read whole"
    );
    assert_eq!(
        server.metric("graph_captures_total"),
        captures,
        "nothing is captured after start-up"
    );
    Ok(())
}
