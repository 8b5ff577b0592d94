//! How long a running request waits while another's long prompt is read, and what a second turn of
//! that conversation costs. Run it on a GPU with `cargo bench --bench latency`.

use std::time::{Duration, Instant};

use hipgraph::Device;
use hipgraph::model::{
    Config, Decoder, DecoderOptions, Request, Result, Scheduler, Source, Speculation, Update,
};

const SHAPE: &str = "llama-3.2-1b";
const PROMPT_TOKENS: u32 = 4096;
const ANSWER_TOKENS: usize = 40;
const NEW_TOKENS: u32 = 50;
const RUNS: u32 = 5;

fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let mut request = Request::new(prompt, max_tokens);
    request.stop_at_end_token = false;
    request
}

/// What one prompt cost, and what it did to the request that was running.
struct Turn {
    answer: Vec<u32>,
    read_tokens: u64,
    first_token: Duration,
    longest_gap: Duration,
}

fn take_turn(scheduler: &mut Scheduler<'_>, prompt: &[u32]) -> Result<Turn> {
    let (start, read_before) = (Instant::now(), scheduler.usage().read_tokens);
    let id = scheduler.submit(request(prompt.to_vec(), ANSWER_TOKENS))?;
    let (mut answer, mut first_token) = (Vec::new(), None);
    let (mut last, mut longest_gap) = (start, Duration::ZERO);
    while answer.len() < ANSWER_TOKENS {
        for update in scheduler.step()? {
            match update {
                Update::Token(token) if token.request == id => {
                    first_token.get_or_insert_with(|| start.elapsed());
                    answer.push(token.id);
                }
                Update::Failed { error, .. } => return Err(error),
                _ => (longest_gap, last) = (longest_gap.max(last.elapsed()), Instant::now()),
            }
        }
    }
    Ok(Turn {
        answer,
        read_tokens: scheduler.usage().read_tokens - read_before,
        first_token: first_token.unwrap_or_default(),
        longest_gap,
    })
}

fn main() -> Result<()> {
    let (device, config) = (Device::best()?, Config::shape(SHAPE)?);
    let mut options = DecoderOptions::default();
    (options.max_batch, options.max_context_tokens) = (2, 2 * PROMPT_TOKENS as usize);
    // The text of random weights loops, so drafts would nearly all be right.
    options.speculate = Speculation::Off;
    let mut decoder = Decoder::new(&device, Source::Random(&config), &options, |_| ())?;
    println!(
        "{SHAPE} on {}; run 0 captures the graphs\n",
        device.info().name
    );
    println!("run  prompt  tokens read  first token ms  other's longest gap ms");
    for run in 0..=RUNS {
        let mut scheduler = decoder.scheduler();
        scheduler.submit(request(vec![1; 32], usize::MAX))?;
        for _ in 0..8 {
            scheduler.step()?;
        }
        let mut prompt = Vec::from_iter((0..PROMPT_TOKENS).map(|at| at * 31 + run));
        for _ in 0..2 {
            let turn = take_turn(&mut scheduler, &prompt)?;
            let [first, gap] =
                [turn.first_token, turn.longest_gap].map(|it| it.as_secs_f64() * 1e3);
            println!(
                "{run:3}  {:6}  {:11}  {first:14.1}  {gap:22.1}",
                prompt.len(),
                turn.read_tokens
            );
            prompt.extend(turn.answer.into_iter().chain(0..NEW_TOKENS));
        }
    }
    Ok(())
}
