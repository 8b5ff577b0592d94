//! Temperature, top-k, top-p and min-p.

use std::collections::BTreeMap;

use hipgraph::Device;
use hipgraph::model::{Decoder, Mode, Request, Source};

use crate::harness::{Case, Outcome, cases};
use crate::{answer, answers, ids, load, tiny};

pub const CASES: &[Case] = cases![Everywhere:
    a_seed_gives_the_same_text_eagerly_and_across_evictions,
    the_narrowest_filters_are_greedy,
    samples_follow_the_exact_distribution,
];

fn sampled(
    prompt: &[u32],
    tokens: usize,
    (temperature, top_k, top_p, min_p): (f32, usize, f32, f32),
    seed: u64,
) -> Request {
    let mut request = Request::new(prompt, tokens);
    (request.temperature, request.top_k, request.top_p) = (temperature, top_k, top_p);
    request.min_p = min_p;
    (request.seed, request.stop_at_end_token) = (seed, false);
    request
}

fn a_seed_gives_the_same_text_eagerly_and_across_evictions(device: &Device) -> Outcome {
    let mut decoder = load(device, &tiny("llama")?, |options| options.max_graphs = 1)?;
    let request = |seed| sampled(&[40, 41, 42], 10, (1.5, 50, 0.95, 0.0), seed);
    let first = answer(&mut decoder, &request(7))?;
    assert_ne!(ids(&answer(&mut decoder, &request(8))?), ids(&first));
    assert_eq!(answer(&mut decoder, &request(7))?, first);
    assert!(decoder.stats()?.counters.evictions >= 4);
    decoder.set_mode(Mode::Eager);
    assert_eq!(answer(&mut decoder, &request(7))?, first);
    Ok(())
}

fn the_narrowest_filters_are_greedy(device: &Device) -> Outcome {
    let mut decoder = load(device, &tiny("llama")?, |_| ())?;
    let mut with = |settings| answer(&mut decoder, &sampled(&[40], 6, settings, 3));
    let greedy = with((0.0, 0, 1.0, 0.0))?;
    assert_ne!(with((5.0, 0, 1.0, 0.0))?, greedy);
    for settings in [
        (5.0, 1, 1.0, 0.0),
        (5.0, 0, 1e-30, 0.0),
        (1e-30, 0, 0.5, 0.0),
        (0.0, 9, 0.9, 0.0),
        (5.0, 0, 1.0, 1.0),
    ] {
        assert_eq!(with(settings)?, greedy, "{settings:?}");
    }
    Ok(())
}

/// For each token that was drawn, how often, and its log-probability.
fn draw(
    decoder: &mut Decoder,
    settings: (f32, usize, f32, f32),
    count: u64,
) -> Outcome<BTreeMap<u32, (f64, f64)>> {
    let requests: Vec<_> = (0..count)
        .map(|seed| sampled(&[40], 1, settings, seed))
        .collect();
    let mut drawn = BTreeMap::new();
    for token in answers(decoder, &requests)?.concat() {
        drawn
            .entry(token.id)
            .or_insert((0.0, token.logprob.into()))
            .0 += 1.0;
    }
    Ok(drawn)
}

fn samples_follow_the_exact_distribution(device: &Device) -> Outcome {
    const DRAWS: u64 = 64 * 40;
    let checkpoint = tiny("llama")?;
    let mut config = checkpoint.config().clone();
    (config.vocab_size, config.layers, config.hidden_size) = (48, 1, 8);
    let mut decoder = load(device, Source::Random(&config), |options| {
        (options.max_batch, options.max_context_tokens) = (64, 4);
    })?;

    // At a huge temperature every token turns up, and tells its probability.
    let flat = draw(&mut decoder, (1e6, 0, 1.0, 0.0), 64 * 12)?;
    let mut ranked: Vec<_> = flat
        .into_iter()
        .map(|(id, (_, logprob))| (id, logprob))
        .collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    assert_eq!(ranked.len(), config.vocab_size);
    assert!((ranked.iter().map(|(_, logprob)| logprob.exp()).sum::<f64>() - 1.0).abs() < 1e-4);

    for settings @ (temperature, top_k, top_p, min_p) in [
        (1.5, 0, 1.0, 0.0),
        (2.0, 6, 1.0, 0.0),
        (3.0, 0, 0.6, 0.0),
        (4.0, 20, 0.7, 0.0),
        (2.0, 0, 1.0, 0.2),
    ] {
        let weigh = |(id, logprob): &(u32, f64)| (*id, (logprob / f64::from(temperature)).exp());
        let kept = if top_k == 0 { ranked.len() } else { top_k };
        let mut exact: Vec<_> = ranked.iter().take(kept).map(weigh).collect();
        let total = |tokens: &[(u32, f64)]| tokens.iter().map(|(_, weight)| weight).sum::<f64>();
        let enough =
            (1..kept).find(|count| total(&exact[..*count]) >= f64::from(top_p) * total(&exact));
        exact.truncate(enough.unwrap_or(kept));
        let least = exact[0].1 * f64::from(min_p);
        exact.retain(|(_, weight)| *weight >= least);
        assert!(exact.len() > 3 && (min_p == 0.0 || exact.len() < kept));

        let mut drawn = draw(&mut decoder, settings, DRAWS)?;
        let mut chi_square = 0.0;
        for (id, weight) in &exact {
            let expected = weight / total(&exact) * DRAWS as f64;
            let seen = drawn.remove(id).map_or(0.0, |(count, _)| count);
            chi_square += (seen - expected).powi(2) / expected;
        }
        assert!(drawn.is_empty(), "{settings:?} let {drawn:?} through");
        // The statistic's mean, and four standard deviations.
        let freedom = exact.len() as f64 - 1.0;
        assert!(
            chi_square < freedom + 4.0 * (2.0 * freedom).sqrt(),
            "{settings:?}: {chi_square} for {freedom}"
        );
    }
    Ok(())
}
