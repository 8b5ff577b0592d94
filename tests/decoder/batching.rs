//! Many sequences at once, and where each one stops.

use std::collections::HashSet;

use hipgraph::Device;
use hipgraph::model::{Config, Decoder, Finish, Request, Source};

use crate::harness::{Case, Outcome, cases, scaled};
use crate::references::{Reference, check};
use crate::{answer, answers, ids, load, tiny};

pub const CASES: &[Case] = cases![Everywhere:
    sequences_that_join_and_leave_get_what_they_would_alone,
    a_batch_of_64_passes_through_every_bucket,
    windows_and_post_norms_match_in_every_bucket,
    a_batch_of_256_matches_with_and_without_blas,
    an_end_token_stops_a_sequence_exactly,
    a_full_context_stops_a_sequence,
    an_abandoned_generation_leaves_no_trace,
    a_long_context_gives_the_same_tokens_whether_read_or_generated,
];

/// Checks a request for each of `references`. They have many lengths, so they end at many steps.
fn staggered<'a>(
    device: &Device,
    family: &str,
    references: impl Iterator<Item = &'a Reference>,
    max_batch: usize,
) -> Outcome<Decoder> {
    let mut decoder = load(device, &tiny(family)?, |options| {
        options.max_batch = max_batch
    })?;
    let wanted = (references.enumerate()).map(|(index, it)| (it, 1 + index * 5 % it.tokens.len()));
    let worst = check(&mut decoder, &Vec::from_iter(wanted))?;
    println!("{family}: log-probabilities are within {worst:.4}");
    Ok(decoder)
}

fn sequences_that_join_and_leave_get_what_they_would_alone(device: &Device) -> Outcome {
    for family in ["qwen3", "mistral"] {
        let references = Reference::all(&format!("{family}/reference.json"))?;
        staggered(device, family, references.iter().cycle().take(7), 3)?;
    }
    Ok(())
}

fn windows_and_post_norms_match_in_every_bucket(device: &Device) -> Outcome {
    for family in ["gemma3_text", "granite", "yarn"] {
        let references = Reference::all(&format!("{family}/reference.json"))?;
        // Only a few have the long prompt.
        let each = references.iter().chain(references[..3].iter().cycle());
        staggered(device, family, each.take(scaled(66) as usize), 64)?;
    }
    Ok(())
}

fn a_batch_of_64_passes_through_every_bucket(device: &Device) -> Outcome {
    // With a prompt each, a sequence that reads another's cache gets other tokens.
    let references = Reference::all("qwen2/batch.json")?;
    let prompts: HashSet<_> = references.iter().map(|it| &it.prompt_tokens).collect();
    assert_eq!(prompts.len(), 70);
    let stats = staggered(device, "qwen2", references.iter(), 64)?.stats()?;
    // Decode steps of 64, 32, 16 and 8 rows, and a step for prompts.
    assert!(stats.counters.captures >= 5, "{stats:?}");
    assert_eq!(stats.counters.patches, 0);
    Ok(())
}

fn a_batch_of_256_matches_with_and_without_blas(device: &Device) -> Outcome {
    let references = Reference::all("qwen2/batch.json")?;
    // The lengths take the batch down through 128 rows too.
    let wanted = (references.iter().cycle().zip(0..256)).map(|(it, index)| (it, 4 + index % 3));
    let wanted = Vec::from_iter(wanted);
    for blas in [true, false] {
        let mut decoder = load(device, &tiny("qwen2")?, |options| {
            (options.max_batch, options.max_context_tokens, options.blas) = (256, 32, blas);
            options.max_step_tokens = Some(2048);
        })?;
        assert_eq!(decoder.blas_fault(), None);
        assert!(blas || decoder.blas().is_none());
        let worst = check(&mut decoder, &wanted)?;
        println!("with BLAS {:?}: within {worst:.4}", decoder.blas());
        if decoder.blas().is_none() {
            break;
        }
    }
    Ok(())
}

fn random(device: &Device, end_tokens: Vec<u32>, max_context_tokens: usize) -> Outcome<Decoder> {
    let mut config: Config = tiny("llama")?.config().clone();
    (config.end_tokens, config.max_context_tokens, config.layers) = (end_tokens, 4096, 1);
    load(device, Source::Random(&config), |options| {
        options.max_context_tokens = max_context_tokens
    })
}

fn an_end_token_stops_a_sequence_exactly(device: &Device) -> Outcome {
    let mut request = Request::new([5, 6, 7], 12);
    (request.temperature, request.seed) = (2.0, 1);
    let whole = ids(&answer(&mut random(device, vec![], 64)?, &request)?);
    let stop = whole.iter().position(|id| *id == whole[5]).unwrap();

    // The second takes over the first's slot while a spare step of the first is still queued.
    let mut unstopped = request.clone();
    unstopped.stop_at_end_token = false;
    let both = answers(
        &mut random(device, vec![whole[5]], 64)?,
        &[request, unstopped],
    )?;
    assert_eq!(ids(&both[0]), whole[..=stop]);
    assert_eq!(both[0][stop].finish, Some(Finish::EndToken));
    assert_eq!(ids(&both[1]), whole);
    assert_eq!(both[1][11].finish, Some(Finish::MaxTokens));
    Ok(())
}

fn a_full_context_stops_a_sequence(device: &Device) -> Outcome {
    let mut decoder = random(device, vec![], 6)?;
    for (prompt_len, expected) in [(3, 3), (5, 1)] {
        let tokens = answer(&mut decoder, &Request::new(vec![9; prompt_len], usize::MAX))?;
        assert_eq!(tokens.len(), expected);
        assert_eq!(tokens[expected - 1].finish, Some(Finish::ContextFull));
    }
    Ok(())
}

fn an_abandoned_generation_leaves_no_trace(device: &Device) -> Outcome {
    let (mut decoder, request) = (random(device, vec![], 64)?, Request::new([1, 2], 4));
    let expected = answer(&mut decoder, &request)?;
    decoder
        .generate([Request::new([3, 4, 5], 40)])?
        .next()
        .unwrap()?;
    assert_eq!(answer(&mut decoder, &request)?, expected);
    Ok(())
}

/// Decoding splits the context over many blocks, and reading a prompt over few.
fn a_long_context_gives_the_same_tokens_whether_read_or_generated(device: &Device) -> Outcome {
    let mut decoder = random(device, vec![], 1100)?;
    let mut request = Request::new(Vec::from_iter((0..1020).map(|at| at * 7 % 320)), 9);
    let generated = answer(&mut decoder, &request)?;
    request.prompt.extend(ids(&generated[..8]));
    let read = answer(&mut decoder, &request)?[0];
    assert_eq!(read.id, generated[8].id);
    assert!((read.logprob - generated[8].logprob).abs() < 0.02);
    Ok(())
}
