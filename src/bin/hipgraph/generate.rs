//! `hipgraph generate`.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use hipgraph::model::{
    self, Checkpoint, Decoder, DecoderOptions, Finish, Message, Request, Tokenizer,
};

use crate::args::Generate;
use crate::console::{self, notice, progress_bar};
use crate::transcript::Transcript;
use crate::{Result, open, prompts};

pub fn run(args: &Generate) -> Result {
    let texts = match (&args.prompts, &args.prompt) {
        (Some(path), _) => {
            let place = |(line, text)| (format!("line {line} of {}: ", path.display()), text);
            prompts::read(path)?.into_iter().map(place).collect()
        }
        (None, Some(text)) if text.trim().is_empty() && (text.is_empty() || !args.raw) => {
            return Err(model::Error::EmptyPrompt.into());
        }
        (None, text) => Vec::from_iter(text.clone().map(|text| (String::new(), text))),
    };
    let device = open::device(&args.device)?;
    let driver_up = Instant::now();
    let checkpoint = open::checkpoint(&args.model)?;
    let tokenizer = match checkpoint.tokenizer() {
        Err(model::Error::MissingFile { .. }) if args.prompt_tokens.is_some() => None,
        outcome => Some(outcome?),
    };
    let requests = requests(args, &checkpoint, tokenizer.as_ref(), &texts)?;

    let mut options = DecoderOptions::default();
    options.max_batch = args.batch.min(requests.len());
    let longest = requests.iter().map(|request| request.prompt.len()).max();
    options.max_context_tokens = longest.unwrap_or(0).saturating_add(args.max_tokens);
    let mut decoder = Decoder::new(&device, &checkpoint, &options, progress_bar("Loading"))?;
    decoder.set_mode(args.mode.into());

    let mut transcript = Transcript::new(args, &requests, tokenizer.as_ref());
    let (mut count, mut first, mut cut_short) = (0, None, false);
    for token in decoder.generate(requests.clone())? {
        let token = token?;
        first.get_or_insert_with(Instant::now);
        console::watch_interrupts();
        count += 1;
        cut_short |= token.finish == Some(Finish::ContextFull);
        transcript.push(token)?;
        if console::interrupted() {
            break;
        }
    }
    let (first, last) = (first.unwrap_or(driver_up), Instant::now());
    let info = device.info();
    transcript.finish(info.backend, &decoder.stats()?.counters)?;

    if cut_short {
        notice!("The model's context filled up before --max-tokens was reached.");
    }
    // The first step's tokens come before the clock starts.
    let rate = match count - options.max_batch.min(count) {
        0 => String::new(),
        timed => format!(
            ", {:.1} tokens/s",
            timed as f64 / (last - first).as_secs_f64()
        ),
    };
    let (mode, start) = (args.mode.name(), (first - driver_up).as_secs_f64());
    notice!(
        "{count} tokens{rate} on {} ({}, {mode}); the first came after {start:.2} s.",
        info.name,
        info.backend
    );
    Ok(())
}

/// Makes and checks the requests, from texts that each come with a prefix for their errors.
fn requests(
    args: &Generate,
    checkpoint: &Checkpoint,
    tokenizer: Option<&Tokenizer>,
    texts: &[(String, String)],
) -> Result<Vec<Request>> {
    let seed = args
        .seed
        .unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
    if args.temperature == 0.0 && (args.top_k > 0 || args.top_p < 1.0) {
        notice!(
            "Decoding is greedy, so --top-k and --top-p do nothing; give --temperature to sample."
        );
    } else if args.temperature > 0.0 && args.seed.is_none() {
        notice!("Sampling with --seed {seed}.");
    }
    let request = |place: &str, tokens: model::Result<Vec<u32>>| {
        let checked = tokens.and_then(|tokens| {
            let mut request = Request::new(tokens, args.max_tokens);
            (request.temperature, request.seed) = (args.temperature, seed);
            (request.top_k, request.top_p) = (args.top_k, args.top_p);
            request.check(checkpoint.config()).map(|()| request)
        });
        checked.map_err(|error| match error {
            model::Error::NoChatTemplate { .. } => format!("{error} (--raw)").into(),
            _ => format!("{place}{error}").into(),
        })
    };
    match (&args.prompt_tokens, tokenizer) {
        (None, Some(tokenizer)) => {
            let encode = |text: &str| match args.raw {
                true => tokenizer.encode(text),
                false => tokenizer.encode_chat(&[Message::user(text)]),
            };
            texts
                .iter()
                .map(|(place, text)| request(place, encode(text)))
                .collect()
        }
        (tokens, _) => {
            request("--prompt-tokens: ", Ok(tokens.clone().unwrap_or_default())).map(|it| vec![it])
        }
    }
}
