//! Biases, grammars, and the log-probabilities of a prompt.

use hipgraph::Device;
use hipgraph::model::{
    Checkpoint, Constraint, Decoder, Error, Finish, Mode, Request, Speculation, Token, Update,
};

use crate::harness::{Case, Outcome, cases};
use crate::ranks::OnRanks;
use crate::scheduling::{NEAR_TIE, page_bytes};
use crate::split::together;
use crate::{answer, answers, ids, load, tiny};

pub const CASES: &[Case] = cases![Everywhere:
    a_bias_moves_a_token_by_its_size_and_no_further,
    a_grammar_holds_in_both_modes_and_after_capture_all,
    every_family_drafts_beside_a_grammar_but_not_for_it,
    a_grammar_that_biases_leave_no_token_fails_alone,
    a_prompt_scores_as_it_did_when_it_was_an_answer,
    split_ranks_take_biases_grammars_and_scores,
];

const DATE: &str = "[12][0-9]{3}-[01][0-9]-[0-3][0-9]";

fn endless(prompt: impl IntoIterator<Item = u32>, tokens: usize) -> Request {
    let mut request = Request::new(Vec::from_iter(prompt), tokens);
    request.stop_at_end_token = false;
    request
}

/// All that the `requests` get, by request.
fn updates(decoder: &mut Decoder, requests: &[Request]) -> Outcome<Vec<Vec<Update>>> {
    let (mut scheduler, mut all) = (decoder.scheduler(), Vec::new());
    for request in requests {
        scheduler.submit(request.clone())?;
        all.push(Vec::new());
    }
    while !scheduler.is_idle() {
        for update in scheduler.step()? {
            let (Update::Token(Token { request, .. })
            | Update::Failed { request, .. }
            | Update::TopLogprobs { request, .. }
            | Update::PromptLogprob { request, .. }) = update
            else {
                panic!("{update:?}");
            };
            all[request].push(update);
        }
    }
    Ok(all)
}

fn check_biases(decoder: &mut Decoder) -> Outcome {
    let mut request = endless(22..60, 1);
    request.top_logprobs = 2;
    let Update::TopLogprobs { tokens, .. } = &updates(decoder, &[request.clone()])?[0][0] else {
        panic!("the list comes first");
    };
    let (best, next) = (tokens[0], tokens[1]);
    let gap = best.1 - next.1;
    // The filters see the biases too.
    for (temperature, top_k) in [(0.0, 0), (5.0, 1)] {
        (request.temperature, request.top_k) = (temperature, top_k);
        for (biases, expected) in [
            (vec![(next.0, 0.9 * gap)], best),
            (vec![(next.0, 1.1 * gap)], next),
            (vec![(next.0, 0.6 * gap); 2], next),
            (vec![(best.0, f32::NEG_INFINITY)], next),
            // The slot's last biases are gone.
            (Vec::new(), best),
        ] {
            request.logit_bias = biases;
            let token = answer(decoder, &request)?[0];
            assert_eq!(token.id, expected.0, "{:?}", request.logit_bias);
            assert!((token.logprob - expected.1).abs() < 1e-4);
        }
    }
    Ok(())
}

fn a_bias_moves_a_token_by_its_size_and_no_further(device: &Device) -> Outcome {
    let checkpoint = tiny("llama")?;
    let mut decoder = load(device, &checkpoint, |_| ())?;
    check_biases(&mut decoder)?;
    let vocab = checkpoint.config().vocab_size as u32;
    for biases in [
        vec![(vocab, 1.0)],
        vec![(5, f32::NAN)],
        vec![(5, 101.0)],
        (0..vocab).map(|it| (it, f32::NEG_INFINITY)).collect(),
    ] {
        let mut request = endless([5], 1);
        request.logit_bias = biases;
        let error = decoder.generate([request]).unwrap_err();
        assert!(error.to_string().contains("logit_bias"), "{error}");
    }
    Ok(())
}

fn dates(checkpoint: &Checkpoint, count: u32) -> Outcome<Vec<Request>> {
    let grammar = (checkpoint.tokenizer()?).grammar(&Constraint::Regex(DATE.into()))?;
    let request = |number: u32| {
        let mut request = endless(30..40 + 9 * number, 30);
        (request.temperature, request.seed) = (number as f32, number.into());
        request.top_p = [1.0, 0.9][number as usize % 2];
        request.grammar = Some(grammar.clone());
        request
    };
    Ok((0..count).map(request).collect())
}

fn assert_is_date(checkpoint: &Checkpoint, tokens: &[Token]) -> Outcome {
    let (last, tokens) = tokens.split_last().unwrap();
    let text = checkpoint.tokenizer()?.decode(&ids(tokens))?;
    let shape = text.replace(|it: char| it.is_ascii_digit(), "0");
    assert_eq!(
        (&*shape, last.finish),
        ("0000-00-00", Some(Finish::EndToken))
    );
    Ok(())
}

fn check_grammars(decoder: &mut Decoder, checkpoint: &Checkpoint) -> Outcome {
    let mut requests = dates(checkpoint, 6)?;
    // A scheduler that is dropped leaves a step that waits for its masks.
    drop(decoder.generate(requests.clone())?.next());
    requests.insert(1, endless(22..60, 30));
    let graphed = answers(decoder, &requests)?;
    decoder.set_mode(Mode::Eager);
    let eager = answers(decoder, &requests)?;
    decoder.set_mode(Mode::Graph);
    for answers in [graphed, eager] {
        assert_eq!(ids(&answers[1]), ids(&answer(decoder, &requests[1])?));
        let dates = answers.iter().enumerate().filter(|it| it.0 != 1);
        (dates.into_iter()).try_for_each(|it| assert_is_date(checkpoint, it.1))?;
    }
    Ok(())
}

fn a_grammar_holds_in_both_modes_and_after_capture_all(device: &Device) -> Outcome {
    let checkpoint = tiny("llama")?;
    let mut decoder = load(device, &checkpoint, |it| {
        (it.max_batch, it.max_graphs, it.max_context_tokens) = (4, 999, 256);
    })?;
    decoder.capture_all(|_| ())?;
    let captures = decoder.stats()?.counters.captures;
    check_grammars(&mut decoder, &checkpoint)?;
    check_scores(&mut decoder)?;
    assert_eq!(decoder.stats()?.counters.captures, captures);
    Ok(())
}

/// The rows of its rounds also score as plain steps do on the CPU.
fn every_family_drafts_beside_a_grammar_but_not_for_it(device: &Device) -> Outcome {
    use Speculation::{Mtp, Ngram};
    for (name, speculate) in [
        ("llama", Ngram),
        ("mistral", Ngram),
        ("qwen2", Ngram),
        ("qwen3", Ngram),
        ("qwen3_moe", Ngram),
        ("qwen3_5", Mtp),
        ("qwen3_5_moe", Mtp),
        ("smollm3", Ngram),
        ("granite", Ngram),
        ("granitemoe", Ngram),
        ("gpt_oss", Ngram),
        ("gemma3_text", Ngram),
        ("gemma4_text", Ngram),
    ] {
        let checkpoint = tiny(name)?;
        let mut decoder = load(device, &checkpoint, |it| {
            (it.max_batch, it.speculate, it.draft_tokens) = (4, speculate, Some(2));
            (it.max_context_tokens, it.max_step_tokens) = (64, Some(32));
        })?;
        let mut requests = dates(&checkpoint, 2)?;
        // It repeats one token, so its drafts are right.
        requests.push(endless([50; 9], 12));
        requests[2].logit_bias = vec![(50, 100.0)];
        let answers = answers(&mut decoder, &requests)?;
        for date in &answers[..2] {
            assert_is_date(&checkpoint, date)?;
            assert!(date.iter().all(|it| it.drafted == 0));
        }
        assert_eq!(ids(&answers[2]), [50; 12]);
        assert!(answers[2][11].accepted >= 6, "{name}: {:?}", answers[2][11]);
        let mut plain = load(&Device::cpu(), &checkpoint, |_| ())?;
        for (ours, plain) in answers[2].iter().zip(answer(&mut plain, &requests[2])?) {
            let error = (ours.logprob - plain.logprob).abs();
            assert!(error < NEAR_TIE, "{name}: {ours:?} {plain:?}");
        }
    }
    Ok(())
}

fn a_grammar_that_biases_leave_no_token_fails_alone(device: &Device) -> Outcome {
    let checkpoint = tiny("llama")?;
    let mut requests = dates(&checkpoint, 2)?;
    let tokenizer = checkpoint.tokenizer()?;
    let vocab = 0..checkpoint.config().vocab_size as u32;
    let dashes = vocab.filter(|it| {
        tokenizer
            .token_bytes(*it)
            .is_ok_and(|it| it.contains(&b'-'))
    });
    requests[0].logit_bias = dashes.map(|it| (it, f32::NEG_INFINITY)).collect();
    let all = updates(
        &mut load(device, &checkpoint, |it| it.max_batch = 2)?,
        &requests,
    )?;
    assert!(matches!(
        all[0].last(),
        Some(Update::Failed {
            error: Error::InvalidConstraint { .. },
            ..
        })
    ));
    assert!(
        matches!(all[1].last(), Some(Update::Token(it)) if it.finish == Some(Finish::EndToken))
    );
    Ok(())
}

/// Three requests score the same text, which the first then leaves in the KV cache.
fn check_scores(decoder: &mut Decoder) -> Outcome {
    let mut first = endless([22], 90);
    first.temperature = 1.0;
    let made = answer(decoder, &first)?;
    let mut scoring = endless([22].into_iter().chain(ids(&made)), 40);
    (scoring.prompt_logprobs, scoring.top_logprobs) = (true, 3);
    for updates in updates(decoder, &vec![scoring; 3])? {
        let (scores, rest) = updates.split_at(made.len());
        let mut error = 0.0;
        for (score, token) in scores.iter().zip(&made) {
            let Update::PromptLogprob {
                logprob, likeliest, ..
            } = score
            else {
                panic!("{score:?}");
            };
            error += (logprob - token.logprob).abs() / made.len() as f32;
            assert!(likeliest.len() == 3 && likeliest[0].1 >= logprob - 1e-5);
            let own = likeliest.iter().find(|it| it.0 == token.id);
            assert!(own.is_none_or(|it| (it.1 - logprob).abs() < 1e-5));
        }
        // Prefill's products read 16-bit inputs on a GPU. Another position's score is off by over 1.
        assert!(error < 0.04, "{error}");
        assert_eq!(rest.len(), 2 * 40);
    }
    Ok(())
}

fn a_prompt_scores_as_it_did_when_it_was_an_answer(device: &Device) -> Outcome {
    for (name, batch) in [("llama", 1), ("gemma3_text", 8), ("qwen3_5", 3)] {
        check_scores(&mut load(device, &tiny(name)?, |it| {
            (it.max_batch, it.max_step_tokens) = (batch, Some(50));
            it.speculate = Speculation::Auto;
        })?)?;
    }
    // So few pages that requests are preempted, and must not score anything twice.
    let checkpoint = tiny("llama")?;
    let pages = 7 * page_bytes(checkpoint.config());
    check_scores(&mut load(device, &checkpoint, |it| {
        (it.max_batch, it.kv_cache_bytes) = (3, Some(pages));
    })?)
}

fn split_ranks_take_biases_grammars_and_scores(device: &Device) -> Outcome {
    OnRanks::new("split_ranks_take_biases_grammars_and_scores", 2).run(device, |communicator| {
        let checkpoint = tiny("llama")?;
        let body = |decoder: &mut Decoder| {
            check_biases(decoder)?;
            check_grammars(decoder, &checkpoint)?;
            check_scores(decoder)
        };
        together(communicator, &checkpoint, |it| it.max_batch = 4, body).map(drop)
    })
}
