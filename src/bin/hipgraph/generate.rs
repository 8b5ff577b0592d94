//! `hipgraph generate`.

use std::time::Instant;

use hipgraph::model::{
    Chat, ChatPrompt, Checkpoint, Constraint, DecoderOptions, Effort, Error, Message, Request,
    Tokenizer,
};

use crate::args::Generate;
use crate::console;
use crate::output::notice;
use crate::prompts::{Prompts, read_schema};
use crate::ranks::Ranks;
use crate::transcript::Transcript;
use crate::{Result, open};

/// Prompts that are this short in all are read in small steps, which need no BLAS. Loading that
/// would take longer than it saves.
const SHORT_PROMPTS_TOKENS: usize = 1024;
const SMALL_STEP_TOKENS: usize = 64;

pub fn run(args: &Generate, ranks: &Ranks) -> Result {
    let prompts = Prompts::read(args)?;
    let schema = args.json_schema.as_deref().map(read_schema).transpose();
    let schema = schema.map_err(|error| blame_schema(args, error))?;
    let device = ranks.device(&args.device)?;
    let driver_up = Instant::now();
    let checkpoint = open::checkpoint(&args.weights.model)?;
    let needs_no_text = args.prompt_tokens.is_some() && args.stop.is_empty() && schema.is_none();
    let mut tokenizer = match args.templating.tokenizer(&checkpoint) {
        Err(Error::MissingFile { .. } | Error::NoVocabulary { .. }) if needs_no_text => None,
        // A GGUF file's vocabulary cannot be taken out or replaced, as `tokenizer.json` can.
        Err(cause @ Error::Unsupported { .. }) if needs_no_text => {
            notice!("Showing token ids, since {cause}.");
            None
        }
        outcome => Some(outcome?),
    };
    if let Some(tokenizer) = &mut tokenizer {
        tokenizer.limit_to_context(checkpoint.config().context_limit().1);
    }
    let (mut requests, mut chats) =
        requests(args, &checkpoint, tokenizer.as_ref(), prompts.as_ref())?;
    if let (Some(schema), Some(tokenizer)) = (schema, &tokenizer) {
        // The answers all start in the same way, so one grammar serves them all.
        let grammar = match prompts
            .iter()
            .flat_map(Prompts::iter)
            .next()
            .filter(|_| !args.raw)
        {
            Some((_, text)) => {
                tokenizer
                    .prompt(&chat(args, text, Some(schema)))
                    .map(|mut prompt| {
                        prompt.tokens = Vec::new();
                        chats.fill(prompt.clone());
                        prompt.grammar
                    })
            }
            // JSON may follow a space, so the prompt makes no difference.
            None => tokenizer.grammar(&schema).map(Some),
        };
        let grammar = grammar.map_err(|error| blame_schema(args, error))?;
        requests
            .iter_mut()
            .for_each(|it| it.grammar = grammar.clone());
    }

    let mut options = DecoderOptions::default();
    options.max_batch = args.batch.min(requests.len());
    let longest = requests.iter().map(|request| request.prompt.len()).max();
    options.max_context_tokens = longest.unwrap_or(0).saturating_add(args.max_tokens);
    options.kv_cache_bytes = args.kv_cache.map(|mebibytes| mebibytes << 20);
    options.blas = !args.no_blas;
    let prompt_tokens: usize = requests.iter().map(|request| request.prompt.len()).sum();
    if prompt_tokens <= SHORT_PROMPTS_TOKENS {
        options.max_step_tokens = Some(SMALL_STEP_TOKENS);
    }
    let drafting = args.drafting.on_ranks(ranks.count());
    // In a cache of a given size, more context could cost places in the batch.
    if args.kv_cache.is_none() {
        let context = &mut options.max_context_tokens;
        *context = context.saturating_add(drafting.slack_tokens());
    }
    let (source, quantize) = ((&checkpoint).into(), args.weights.quantize);
    let mut decoder = drafting.with_source(source, quantize, options, |source, options| {
        open::decoder(&device, ranks, source, options)
    })?;
    decoder.set_mode(args.mode.into());

    let (info, batch) = (device.info(), decoder.max_batch());
    let mut transcript = Transcript::new(args, &requests, &chats, tokenizer.as_ref(), info.backend);
    let mut count = 0;
    let mut first = None;
    // Of each request: how many drafts were checked, and how many became its tokens.
    let mut drafts = vec![(0, 0); requests.len()];
    // The requests have been checked against the model, so only a small cache can refuse one.
    let mut generation = decoder
        .generate(requests.clone())
        .map_err(|error| format!("--kv-cache: {error}"))?
        .stop_on(&console::CTRL_C);
    while let Some(token) = generation.next() {
        let token = token?;
        first.get_or_insert_with(Instant::now);
        console::watch_interrupts();
        count += 1;
        drafts[token.request] = (token.drafted, token.accepted);
        transcript.push(token, &mut generation)?;
    }
    let (first, last) = (first.unwrap_or(driver_up), Instant::now());
    transcript.finish(&generation)?;

    if let cut @ 1.. = transcript.count("max_tokens") {
        let which = match requests.len() {
            1 => "The answer was".into(),
            all => format!("{cut} of {all} answers were"),
        };
        notice!("{which} cut at --max-tokens {}.", args.max_tokens);
    }
    if transcript.count("context_full") > 0 {
        let or_cache = args.kv_cache.map_or("", |_| " or --kv-cache");
        notice!("The model's context{or_cache} filled up before --max-tokens was reached.");
    }
    // The first step's tokens come before the clock starts.
    let rate = match count - batch.min(count) {
        0 => String::new(),
        timed => format!(
            ", {:.1} tokens/s",
            timed as f64 / (last - first).as_secs_f64()
        ),
    };
    let total = |sum: (usize, usize), it: &(usize, usize)| (sum.0 + it.0, sum.1 + it.1);
    let drafts = match drafts.iter().fold((0, 0), total) {
        (0, _) => String::new(),
        (drafted, accepted) => format!("; {accepted} of {drafted} drafts were accepted"),
    };
    let (mode, start) = (args.mode.name(), (first - driver_up).as_secs_f64());
    notice!(
        "{count} tokens{rate} on {} ({}, {mode}); the first came after {start:.2} s{drafts}.",
        ranks.cards(&device),
        info.backend
    );
    Ok(())
}

/// Makes and checks the requests. Unless they are raw, each comes with what reads its reply.
fn requests<'a>(
    args: &Generate,
    checkpoint: &Checkpoint,
    tokenizer: Option<&'a Tokenizer>,
    prompts: Option<&Prompts>,
) -> Result<(Vec<Request>, Vec<ChatPrompt<'a>>)> {
    let mut settings = Request::new([], args.max_tokens);
    args.sampling.apply(&mut settings);
    let request = |tokens: Vec<u32>| {
        let mut request = settings.clone();
        request.prompt = tokens;
        request.check(checkpoint.config()).map(|()| request)
    };
    let (Some(prompts), Some(tokenizer)) = (prompts, tokenizer) else {
        let request = request(args.prompt_tokens.clone().unwrap_or_default());
        let request = request.map_err(|error| format!("--prompt-tokens: {error}"))?;
        return Ok((vec![request], Vec::new()));
    };
    let mut chats = Vec::new();
    let encode = |(line, text)| {
        let tokens = match args.raw {
            true => tokenizer.encode(text),
            false => tokenizer.prompt(&chat(args, text, None)).map(|mut prompt| {
                let tokens = std::mem::take(&mut prompt.tokens);
                chats.push(prompt);
                tokens
            }),
        };
        tokens.and_then(request).map_err(|error| match error {
            Error::NoChatTemplate { .. } => format!("{error} (--raw)").into(),
            _ => prompts.blame(line, error).into(),
        })
    };
    let requests = prompts.iter().map(encode).collect::<Result<_>>()?;
    Ok((requests, chats))
}

fn chat(args: &Generate, text: &str, output: Option<Constraint>) -> Chat {
    let system = args.system.iter().map(Message::system);
    let mut chat = Chat::new(Vec::from_iter(system.chain([Message::user(text)])));
    // Under a schema the reasoning is not shown, and would use up the tokens unseen.
    let by_default = args.json_schema.is_some().then_some(Effort::None);
    chat.effort = args.templating.reasoning_effort.or(by_default);
    chat.output = output;
    chat
}

fn blame_schema(args: &Generate, problem: impl std::fmt::Display) -> String {
    let path = args.json_schema.clone().unwrap_or_default();
    format!("--json-schema {}: {problem}", path.display())
}
