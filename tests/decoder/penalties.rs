//! The penalties, and the lists of likeliest tokens that they are checked against.

use hipgraph::Device;
use hipgraph::model::{Decoder, Mode, Request, Source, Update, Usage};

use crate::harness::{Case, Outcome, cases};
use crate::{answer, ids, load, tiny};

pub const CASES: &[Case] = cases![Everywhere:
    the_repetition_penalty_gives_the_tokens_of_transformers,
    presence_and_frequency_count_the_answer_alone_and_outlast_a_preemption,
];

/// Small enough for every token to be listed.
const VOCAB: usize = 20;

fn the_repetition_penalty_gives_the_tokens_of_transformers(device: &Device) -> Outcome {
    // From `generate(do_sample=False, repetition_penalty=...)` of transformers, in f32.
    let expected = [
        (
            22..122,
            1.5,
            [206, 311, 231, 303, 162, 260, 4, 299, 180, 17, 235, 296],
        ),
        (
            26..126,
            0.7,
            [66, 99, 112, 87, 247, 91, 81, 64, 111, 49, 87, 247],
        ),
    ];
    let mut decoder = load(device, &tiny("llama")?, |_| ())?;
    for (prompt, penalty, tokens) in expected {
        let mut request = Request::new(Vec::from_iter(prompt), tokens.len());
        request.stop_at_end_token = false;
        assert_ne!(ids(&answer(&mut decoder, &request)?), tokens);
        request.repetition_penalty = penalty;
        assert_eq!(ids(&answer(&mut decoder, &request)?), tokens);
        // The filters see the penalised logits too.
        (request.temperature, request.top_k) = (5.0, 1);
        assert_eq!(ids(&answer(&mut decoder, &request)?), tokens);
    }
    Ok(())
}

/// Checks that each token is the best once the penalties are taken from the listed
/// log-probabilities. Returns how often that was not the likeliest token.
fn check_choices(decoder: &mut Decoder, requests: &[Request]) -> Outcome<(usize, Usage)> {
    let mut scheduler = decoder.scheduler();
    for request in requests {
        scheduler.submit(request.clone())?;
    }
    let (mut counts, mut listed, mut swayed) = (vec![[0f32; VOCAB]; requests.len()], None, 0);
    while !scheduler.is_idle() {
        for update in scheduler.step()? {
            let token = match update {
                Update::TopLogprobs {
                    request, tokens, ..
                } => {
                    listed = Some((request, tokens));
                    continue;
                }
                Update::Token(token) => token,
                other => panic!("{other:?}"),
            };
            let (number, listed) = listed.take().unwrap();
            let (request, counts) = (&requests[number], &mut counts[number]);
            assert_eq!((number, listed.len()), (token.request, VOCAB));
            assert!(listed.is_sorted_by(|a, b| a.1 >= b.1));
            assert!((listed.iter().map(|it| it.1.exp()).sum::<f32>() - 1.0).abs() < 1e-4);

            let score = |&(id, logprob): &(u32, f32)| {
                let count = counts[id as usize];
                logprob
                    - count * request.frequency_penalty
                    - count.min(1.0) * request.presence_penalty
            };
            let chosen = listed.iter().find(|it| it.0 == token.id).unwrap();
            assert!((chosen.1 - token.logprob).abs() < 1e-4);
            assert!(
                listed
                    .iter()
                    .all(|other| score(other) < score(chosen) + 1e-4)
            );
            swayed += usize::from(listed[0].0 != token.id);
            counts[token.id as usize] += 1.0;
        }
    }
    Ok((swayed, scheduler.usage()))
}

fn presence_and_frequency_count_the_answer_alone_and_outlast_a_preemption(
    device: &Device,
) -> Outcome {
    let mut config = tiny("llama")?.config().clone();
    (config.vocab_size, config.layers) = (VOCAB, 1);
    let page_bytes = 32 * config.kv_heads * 2 * config.head_size * size_of::<u16>();
    let mut decoder = load(device, Source::Random(&config), |options| {
        (options.max_batch, options.kv_cache_bytes) = (3, Some(5 * page_bytes));
    })?;
    let penalties = [(1.5, 0.0), (0.0, 0.7), (-0.5, 0.9), (0.0, 0.0), (2.0, 2.0)];
    let requests = penalties.map(|penalties| {
        let mut request = Request::new([3, 4, 5, 5, 5, 6], 70);
        (request.presence_penalty, request.frequency_penalty) = penalties;
        (request.top_logprobs, request.stop_at_end_token) = (VOCAB, false);
        request
    });
    for mode in [Mode::Graph, Mode::Eager] {
        decoder.set_mode(mode);
        let (swayed, usage) = check_choices(&mut decoder, &requests)?;
        assert!(swayed > 50 && usage.preemptions > 0, "{swayed}, {usage:?}");
    }
    Ok(())
}
