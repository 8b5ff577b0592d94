//! Requests that come and go, share prefixes and run out of pages.

use std::collections::BTreeMap;

use hipgraph::Device;
use hipgraph::model::{
    Checkpoint, Config, Decoder, Error, Finish, Request, Scheduler, Source, Token, Update,
};
use safetensors::SafeTensors;

use crate::harness::{Case, Outcome, cases};
use crate::{answer, ids, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        a_second_turn_reads_only_its_new_tokens_and_one_page,
        a_nan_or_a_bad_request_fails_alone,
        steady_decoding_captures_and_patches_nothing,
        after_capture_all_no_request_captures;
    Cpu:
        the_kv_cache_budget_limits_the_context,
        a_share_of_the_free_memory_cuts_the_kv_cache,
        a_nearly_full_device_gets_smaller_steps,
        a_failed_step_ends_every_request_and_the_scheduler_goes_on;
];

const PAGE_TOKENS: usize = 32;
/// What a page of the tiny Llama takes: its layers, KV heads, keys and values, and head size.
pub fn page_bytes(config: &Config) -> usize {
    PAGE_TOKENS * config.layers * config.kv_heads * 2 * config.head_size * size_of::<u16>()
}
/// Two tokens this close in log-probability may come out either way.
pub const NEAR_TIE: f32 = 0.1;

pub fn request(prompt: impl IntoIterator<Item = u32>, max_tokens: usize) -> Request {
    let mut request = Request::new(Vec::from_iter(prompt), max_tokens);
    request.stop_at_end_token = false;
    request
}

/// Takes a step, and adds its tokens to `answers`. Returns the requests that failed.
pub fn step(
    scheduler: &mut Scheduler<'_>,
    answers: &mut BTreeMap<usize, Vec<Token>>,
) -> Outcome<Vec<usize>> {
    let mut failed = Vec::new();
    for update in scheduler.step()? {
        match update {
            Update::Token(token) => answers.entry(token.request).or_default().push(token),
            Update::Failed {
                request,
                error: Error::NotFinite,
                ..
            } => failed.push(request),
            other => panic!("{other:?}"),
        }
    }
    Ok(failed)
}

pub fn drain(scheduler: &mut Scheduler<'_>, answers: &mut BTreeMap<usize, Vec<Token>>) -> Outcome {
    while !scheduler.is_idle() {
        assert_eq!(step(scheduler, answers)?, [0; 0]);
    }
    assert_eq!(scheduler.usage().held_pages, 0);
    Ok(())
}

/// Checks every one of `tokens` against a run alone, which starts again after a near tie.
pub fn matches_solo(solo: &mut Decoder, prompt: &[u32], tokens: &[Token]) -> Outcome {
    let mut checked = 0;
    while checked < tokens.len() {
        let so_far = prompt.iter().copied().chain(ids(&tokens[..checked]));
        for alone in answer(solo, &request(so_far, tokens.len() - checked))? {
            let token = tokens[checked];
            assert!(
                (token.logprob - alone.logprob).abs() < NEAR_TIE,
                "{token:?} {alone:?}"
            );
            checked += 1;
            if token.id != alone.id {
                break;
            }
        }
    }
    Ok(())
}

fn a_second_turn_reads_only_its_new_tokens_and_one_page(device: &Device) -> Outcome {
    let mut decoder = load(device, &tiny("qwen3")?, |_| ())?;
    let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
    // The answer's last token would fill a page, but is never read: the worst case.
    let first = request(10..90, 16);
    scheduler.submit(first.clone())?;
    drain(&mut scheduler, &mut answers)?;
    let second = request(
        first
            .prompt
            .into_iter()
            .chain(ids(&answers[&0]))
            .chain(1..6),
        4,
    );
    scheduler.submit(second.clone())?;
    drain(&mut scheduler, &mut answers)?;
    let usage = scheduler.usage();
    assert_eq!((usage.reused_tokens, usage.read_tokens), (64, 80 + 32 + 5));
    matches_solo(&mut decoder, &second.prompt, &answers[&1])
}

fn a_nan_or_a_bad_request_fails_alone(device: &Device) -> Outcome {
    // This model's head is not tied to its embedding, so only this token's requests are hurt.
    const DAMAGED_TOKEN: u32 = 7;
    let (folder, sound) = (tempfile::tempdir()?, tiny("mistral")?);
    std::fs::copy(
        "tests/fixtures/mistral/config.json",
        folder.path().join("config.json"),
    )?;
    let mut file = std::fs::read("tests/fixtures/mistral/model.safetensors")?;
    let (header_bytes, metadata) = SafeTensors::read_metadata(&file)?;
    let table = metadata
        .info("model.embed_tokens.weight")
        .unwrap()
        .data_offsets
        .0;
    let row = DAMAGED_TOKEN as usize * sound.config().hidden_size * size_of::<u16>();
    file[size_of::<u64>() + header_bytes + table + row..][..2].fill(0xff);
    std::fs::write(folder.path().join("model.safetensors"), file)?;

    let mut decoder = load(device, &Checkpoint::open(folder.path())?, |options| {
        (options.max_batch, options.max_context_tokens) = (3, 64);
    })?;
    let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
    let mut requests = vec![request(20..30, 6), request(5..60, 6), request(40..43, 6)];
    for request in &requests {
        scheduler.submit(request.clone())?;
    }
    let refusal = scheduler.submit(request([9999], 1));
    assert!(matches!(refusal, Err(Error::TokenPastVocabulary { .. })));
    assert_eq!(step(&mut scheduler, &mut answers)?, [1]);
    // This one takes over the slot and the pages that are full of NaN.
    requests.push(request(50..85, 6));
    assert_eq!(scheduler.submit(requests[3].clone())?, 3);
    drain(&mut scheduler, &mut answers)?;

    assert_eq!(Vec::from_iter(answers.keys().copied()), [0, 2, 3]);
    let mut solo = load(device, &sound, |_| ())?;
    for (id, tokens) in answers {
        assert_eq!(tokens.len(), 6);
        matches_solo(&mut solo, &requests[id].prompt, &tokens)?;
    }
    Ok(())
}

fn steady_decoding_captures_and_patches_nothing(device: &Device) -> Outcome {
    ["llama", "granitemoe", "qwen3_5_moe"]
        .into_iter()
        .try_for_each(|it| decode_steadily(device, it))
}

fn decode_steadily(device: &Device, name: &str) -> Outcome {
    let mut decoder = load(device, &tiny(name)?, |options| options.max_batch = 3)?;
    let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
    for length in [3, 17, 30] {
        scheduler.submit(request(length..2 * length, 100))?;
    }
    step(&mut scheduler, &mut answers)?;
    let before = scheduler.stats()?.counters;
    // Each sequence opens a new page on the way.
    for _ in 0..40 {
        step(&mut scheduler, &mut answers)?;
    }
    let after = scheduler.stats()?.counters;
    assert_eq!((after.captures, after.patches), (before.captures, 0));
    assert_eq!(after.replays, before.replays + 40);
    assert_eq!(scheduler.usage().held_pages, 2 + 2 + 3);
    Ok(())
}

fn the_kv_cache_budget_limits_the_context(device: &Device) -> Outcome {
    let checkpoint = tiny("llama")?;
    let mut decoder = load(device, &checkpoint, |options| {
        options.kv_cache_bytes = Some(2 * page_bytes(checkpoint.config()) - 1);
    })?;
    let refusal = decoder
        .generate([request(0..32, 1)])
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains("kv_cache_bytes") && refusal.contains("prompt's 32"),
        "{refusal}"
    );
    let tokens = answer(&mut decoder, &request(0..30, 100))?;
    assert_eq!(
        (tokens.len(), tokens[1].finish),
        (2, Some(Finish::ContextFull))
    );
    Ok(())
}

fn a_nearly_full_device_gets_smaller_steps(device: &Device) -> Outcome {
    let load = || {
        load(device, &tiny("llama")?, |options| {
            (options.max_batch, options.max_step_tokens) = (4, Some(4096));
        })
    };
    let roomy = load()?;
    let needed_bytes = device.memory()?.used_bytes;
    drop(roomy);
    device.trim()?;
    device
        .faults()
        .unwrap()
        .set_memory_limit(needed_bytes * 3 / 4);
    assert_eq!(answer(&mut load()?, &request(0..70, 2))?.len(), 2);
    Ok(())
}

fn a_failed_step_ends_every_request_and_the_scheduler_goes_on(device: &Device) -> Outcome {
    let config = tiny("llama")?.config().clone();
    let mut decoder = load(device, Source::Random(&config), |_| ())?;
    let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
    scheduler.submit(request(0..5, 3))?;
    device.faults().unwrap().fail_next("exec_launch");
    assert!(matches!(scheduler.step(), Err(Error::Engine(_))));
    assert!(scheduler.is_idle());
    assert_eq!(scheduler.submit(request(3..9, 3))?, 1);
    drain(&mut scheduler, &mut answers)?;
    assert_eq!(answers[&1].len(), 3);
    matches_solo(&mut decoder, &Vec::from_iter(3..9), &answers[&1])
}

fn after_capture_all_no_request_captures(device: &Device) -> Outcome {
    let mut decoder = load(device, &tiny("llama")?, |options| {
        (options.max_batch, options.max_graphs) = (20, usize::MAX);
    })?;
    let last = std::cell::Cell::new((0, 0));
    decoder.capture_all(|it| last.set((it.done_graphs, it.total_graphs)))?;
    decoder.capture_all(|_| ())?;
    let before = decoder.stats()?;
    assert_eq!(last.get(), (before.entries, before.entries));
    assert_eq!(
        (before.counters.captures, before.counters.replays),
        (before.entries as u64, 0)
    );

    // The batch shrinks through every size, and the last request crosses a context's edge.
    let requests = (1..=20).map(|number| {
        let mut request = request(0..if number == 20 { 250 } else { number }, number as usize);
        (request.temperature, request.top_k) = (1.0, usize::from(number % 3 == 0));
        request.top_logprobs = usize::from(number % 4 == 0);
        request
    });
    assert_eq!(
        decoder
            .generate(requests)?
            .collect::<Result<Vec<_>, _>>()?
            .len(),
        210
    );
    assert_eq!(decoder.stats()?.counters.captures, before.counters.captures);

    let mut small = load(device, &tiny("llama")?, |options| options.max_graphs = 2)?;
    small.capture_all(|_| ())?;
    assert_eq!(small.stats()?.counters.captures, 2);
    Ok(())
}

fn a_share_of_the_free_memory_cuts_the_kv_cache(device: &Device) -> Outcome {
    let mut config = tiny("llama")?.config().clone();
    config.max_context_tokens = 1 << 20;
    device.faults().unwrap().set_memory_limit(64 << 20);
    let with = |share| {
        load(device, Source::Random(&config), |options| {
            (options.max_context_tokens, options.max_kv_cache_share) = (usize::MAX, share);
        })
    };
    assert!(with(None).is_err() && with(Some(0.0)).is_err() && with(Some(f64::NAN)).is_err());

    let mut decoder = with(Some(0.5))?;

    let tokens = decoder.context_tokens();
    assert!((31 << 20..32 << 20).contains(&(tokens / PAGE_TOKENS * page_bytes(&config))));
    let refusal = decoder.scheduler().submit(Request::new(vec![1; tokens], 1));
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("max_kv_cache_share")
    );
    Ok(())
}
