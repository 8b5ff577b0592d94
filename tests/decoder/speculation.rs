//! Each way of drafting against plain decoding, and what `Auto` does. The library's own tests script
//! the drafts, and compare a draft head's with a reference.

use std::collections::BTreeMap;

use hipgraph::model::Speculation::{self, Auto, Draft, Mtp, Ngram, Off};
use hipgraph::model::{DecoderOptions, Error, Finish, Mode, Quantization, Request, Source, Token};
use hipgraph::{Backend, Device};

use crate::harness::{Case, Outcome, cases};
use crate::scheduling::{drain, matches_solo, request};
use crate::scratch::Scratch;
use crate::{answer, answers, ids, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        speculation_gives_plain_tokens_by_every_method,
        speculation_by_the_model_itself_is_accepted_across_steps_of_every_kind,
        speculation_takes_a_draft_model_of_another_kind,
        speculation_samples_the_distribution_of_the_model,
        speculation_in_steady_state_only_replays,
        speculation_by_auto_stops_when_drafts_are_refused,
        speculation_by_auto_follows_the_text_and_the_batch,
        speculation_keeps_snapshots_of_a_hybrid_s_reply,
        speculation_with_synthetic_acceptance_yields_its_mean,
        speculation_that_cannot_work_is_refused;
];

fn by(method: Speculation) -> impl Fn(&mut DecoderOptions) {
    move |options| options.speculate = method
}

/// The drafts that were checked, and those that were accepted.
fn counts(tokens: &[Token]) -> (usize, usize) {
    let last = tokens[tokens.len() - 1];
    (last.drafted, last.accepted)
}

/// A negative penalty makes any model repeat itself.
fn repeating(max_tokens: usize) -> Request {
    let mut asked = request(10..40, max_tokens);
    (asked.presence_penalty, asked.frequency_penalty) = (-2.0, -2.0);
    asked
}

fn speculation_gives_plain_tokens_by_every_method(device: &Device) -> Outcome {
    for (name, method, has_draft) in [
        ("llama", Ngram, false),
        ("qwen3", Draft, true),
        ("gemma3_text", Draft, true),
        ("sliding", Auto, true),
        ("qwen3_moe", Draft, true),
        ("qwen3_5", Mtp, false),
        ("qwen3_5_moe", Auto, false),
        ("gguf/qwen35", Mtp, false),
        ("gguf/qwen35moe", Mtp, false),
    ] {
        let checkpoint = tiny(name)?;
        let target = Source::from(&checkpoint);
        let draft = Source::Quantized(&target, Quantization::Q4_0);
        let source = if has_draft {
            Source::WithDraft(&target, &draft)
        } else {
            target
        };
        let mut decoder = load(device, source, |it| {
            (it.speculate, it.max_batch, it.max_context_tokens) = (method, 3, 100);
            it.max_step_tokens = Some(40);
        })?;
        let requests = [
            request(10..60, 99),
            request(70..73, 30),
            request(90..110, 9),
            request(10..50, 20),
        ];
        let all = answers(&mut decoder, &requests)?;
        assert_eq!(
            (all[0].len(), all[0][49].finish),
            (50, Some(Finish::ContextFull))
        );
        assert_eq!([1, 2, 3].map(|it| all[it].len()), [30, 9, 20]);
        let mut plain = load(device, target, by(Off))?;
        for (asked, tokens) in requests.iter().zip(&all) {
            matches_solo(&mut plain, &asked.prompt, tokens)?;
        }
        let (drafted, accepted) = counts(&all[0]);
        assert!(
            method == Auto || accepted < drafted,
            "{name}: {accepted} of {drafted}"
        );
        assert!(method != Draft || accepted > 0, "{name}");
        decoder.set_mode(Mode::Eager);
        assert_eq!(answers(&mut decoder, &requests)?, all, "{name}");
    }
    Ok(())
}

/// The draft's layers lie in the pages of the target's, whatever windows either has.
fn speculation_takes_a_draft_model_of_another_kind(device: &Device) -> Outcome {
    for (name, draft) in [
        ("sliding", "llama"),
        ("llama", "gpt_oss"),
        ("gpt_oss_bf16", "sliding"),
        ("qwen3_5", "qwen3"),
    ] {
        let (target, draft) = (tiny(name)?, tiny(draft)?);
        let (target, draft) = (Source::from(&target), Source::Random(draft.config()));
        let mut decoder = load(device, Source::WithDraft(&target, &draft), |it| {
            (it.speculate, it.max_batch, it.max_step_tokens) = (Draft, 6, Some(64));
        })?;
        let requests = Vec::from_iter((0..6).map(|it| request(it..5 + 30 * it, 40)));
        let mut plain = load(device, target, by(Off))?;
        for (asked, tokens) in requests.iter().zip(answers(&mut decoder, &requests)?) {
            assert!(tokens.len() == 40 && counts(&tokens).0 > 60);
            matches_solo(&mut plain, &asked.prompt, &tokens)?;
        }
    }
    Ok(())
}

/// Such drafts are right only if the draft's keys and values are those of the text, through chunks
/// of prompts, reused pages, and the plain rows of steps that read another's prompt.
fn speculation_by_the_model_itself_is_accepted_across_steps_of_every_kind(
    device: &Device,
) -> Outcome {
    for name in ["llama3", "gemma3_text"] {
        let checkpoint = tiny(name)?;
        let model = Source::from(&checkpoint);
        let mut decoder = load(device, Source::WithDraft(&model, &model), |it| {
            (it.speculate, it.max_batch, it.max_step_tokens) = (Draft, 2, Some(24));
        })?;
        let mut requests = [
            request(10..20, 80),
            request(30..100, 21),
            request(30..110, 41),
        ];
        requests[2].temperature = 1.0;
        let all = answers(&mut decoder, &requests)?;
        assert!(all[2][0].reused_tokens > 0);
        for (drafted, accepted) in all.iter().map(|it| counts(it)) {
            // The last round may be cut short, and a GPU breaks some near ties the other way.
            let least = match device.info().backend {
                Backend::Cpu => drafted - 2,
                _ => drafted * 2 / 3,
            };
            assert!(
                drafted >= 15 && accepted >= least,
                "{name}: {accepted} of {drafted}"
            );
        }
    }
    Ok(())
}

/// A top-k of 3 leaves a vocabulary so small that each of the 27 texts has a known probability.
fn speculation_samples_the_distribution_of_the_model(device: &Device) -> Outcome {
    const DRAWS: u64 = 3000;
    let checkpoint = tiny("llama")?;
    let mut plain = load(device, &checkpoint, by(Off))?;
    let mut exact = BTreeMap::from([(vec![40], 1.0)]);
    for _ in 0..3 {
        for (text, chance) in std::mem::take(&mut exact) {
            let (mut scheduler, mut asked) = (plain.scheduler(), Request::new(text.clone(), 1));
            asked.top_logprobs = 3;
            scheduler.submit(asked)?;
            let hipgraph::model::Update::TopLogprobs { tokens, .. } = scheduler.step()?.remove(0)
            else {
                panic!("the list comes first");
            };
            let total: f64 = tokens.iter().map(|it| f64::from(it.1).exp()).sum();
            for (token, logprob) in tokens {
                exact.insert(
                    [&text[..], &[token]].concat(),
                    chance * f64::from(logprob).exp() / total,
                );
            }
        }
    }

    let target = Source::from(&checkpoint);
    let draft = Source::Quantized(&target, Quantization::Q4_0);
    let mut decoder = load(device, Source::WithDraft(&target, &draft), |it| {
        (it.speculate, it.draft_tokens, it.max_batch) = (Draft, Some(1), 30);
    })?;
    let (mut drawn, mut accepted) = (BTreeMap::new(), 0);
    // A step that starts a request has no drafts, so each batch starts together.
    for first in (0..DRAWS).step_by(30) {
        let seeded = |seed| {
            let mut asked = request(40..41, 3);
            (asked.temperature, asked.top_k, asked.seed) = (1.0, 3, seed);
            asked
        };
        for tokens in answers(
            &mut decoder,
            &Vec::from_iter((first..first + 30).map(seeded)),
        )? {
            *drawn
                .entry([vec![40], ids(&tokens)].concat())
                .or_insert(0.0) += 1.0;
            accepted += usize::from(tokens[1].accepted > 0);
        }
    }
    assert!((200..2800).contains(&accepted), "{accepted}");
    let term = |(text, chance): (&Vec<u32>, &f64)| {
        let expected = chance * DRAWS as f64;
        (drawn.get(text).unwrap_or(&0.0) - expected).powi(2) / expected
    };
    // With 26 degrees of freedom, chance passes 62 once in ten thousand times.
    let chi_squared: f64 = exact.iter().map(term).sum();
    assert!(chi_squared < 62.0, "{chi_squared}");
    assert!(drawn.keys().all(|it| exact.contains_key(it)));
    Ok(())
}

fn speculation_in_steady_state_only_replays(device: &Device) -> Outcome {
    let (llama, hybrid) = (tiny("llama")?, tiny("qwen3_5")?);
    let (llama, hybrid) = (Source::from(&llama), Source::from(&hybrid));
    for (source, method) in [
        (llama, Ngram),
        (Source::WithDraft(&llama, &llama), Draft),
        (hybrid, Mtp),
    ] {
        let mut decoder = load(device, source, |it| {
            (it.speculate, it.max_batch, it.max_graphs) = (method, 2, usize::MAX);
            it.max_context_tokens = 300;
        })?;
        decoder.capture_all(|_| ())?;
        let mut scheduler = decoder.scheduler();
        let before = scheduler.counters()?;
        scheduler.submit(repeating(999))?;
        scheduler.submit(request(50..60, 100))?;
        scheduler.step()?;
        // Each call waits for one step, and queues one graph behind the step that follows it.
        for _ in 0..20 {
            let (replays, drafted) = (
                scheduler.counters()?.replays,
                scheduler.usage().drafted_tokens,
            );
            scheduler.step()?;
            assert_eq!(scheduler.counters()?.replays, replays + 1);
            assert!(scheduler.usage().drafted_tokens > drafted);
        }
        while !scheduler.is_idle() {
            scheduler.step()?;
        }
        let after = scheduler.counters()?;
        assert_eq!(
            (after.captures, after.patches),
            (before.captures, 0),
            "{method:?}"
        );
    }
    Ok(())
}

fn speculation_by_auto_stops_when_drafts_are_refused(device: &Device) -> Outcome {
    let mut asked = request(10..40, 450);
    asked.temperature = 2.0;
    let (llama, hybrid) = (tiny("llama")?, tiny("qwen3_5")?);
    assert_eq!(
        counts(&answer(&mut load(device, &llama, by(Auto))?, &asked)?),
        (0, 0)
    );
    // The head's weights are random.
    (asked.temperature, asked.repetition_penalty) = (0.0, 50.0);
    asked.max_tokens = 250;
    let (drafted, _) = counts(&answer(&mut load(device, &hybrid, by(Auto))?, &asked)?);
    assert!(drafted <= 12, "{drafted}");
    Ok(())
}

fn speculation_by_auto_follows_the_text_and_the_batch(device: &Device) -> Outcome {
    let checkpoint = tiny("llama")?;
    let mut decoder = load(device, &checkpoint, |it| {
        (it.speculate, it.max_batch) = (Auto, 40)
    })?;
    let tokens = answer(&mut decoder, &repeating(200))?;
    let (drafted, accepted) = counts(&tokens);
    assert!(
        accepted > 120 && drafted < accepted + 30,
        "{accepted} of {drafted}"
    );
    assert_eq!(
        ids(&tokens),
        ids(&answer(
            &mut load(device, &checkpoint, by(Off))?,
            &repeating(200)
        )?)
    );
    let crowd = answers(&mut decoder, &vec![repeating(60); 40])?;
    assert_eq!(counts(&crowd[0]), (0, 0));
    Ok(())
}

fn speculation_keeps_snapshots_of_a_hybrid_s_reply(device: &Device) -> Outcome {
    let checkpoint = tiny("qwen3_5")?;
    let mut decoder = load(device, &checkpoint, by(Ngram))?;
    let (mut scheduler, mut all) = (decoder.scheduler(), BTreeMap::new());
    let first = repeating(80);
    scheduler.submit(first.clone())?;
    drain(&mut scheduler, &mut all)?;
    assert!(counts(&all[&0]).1 > 50);
    let second = request(
        first.prompt.into_iter().chain(ids(&all[&0])).chain(7..12),
        10,
    );
    scheduler.submit(second.clone())?;
    drain(&mut scheduler, &mut all)?;
    assert_eq!(all[&1][0].reused_tokens, 96);
    matches_solo(
        &mut load(device, &checkpoint, by(Off))?,
        &second.prompt,
        &all[&1],
    )
}

fn speculation_with_synthetic_acceptance_yields_its_mean(device: &Device) -> Outcome {
    let mut decoder = load(device, &tiny("llama")?, |it| {
        (it.speculate, it.draft_tokens, it.synthetic_acceptance) = (Ngram, Some(3), Some(2.5));
    })?;
    let tokens = answer(&mut decoder, &request(10..20, 101))?;
    assert_eq!(counts(&tokens), (3 * 40, 60));
    Ok(())
}

fn speculation_that_cannot_work_is_refused(device: &Device) -> Outcome {
    let (llama, hybrid, other) = (tiny("llama")?, tiny("qwen3_5")?, tiny("gemma4_text")?);
    let shuffled = Scratch::of("llama").edit("tokenizer.json", |json| {
        let vocabulary = json["model"]["vocab"].as_object_mut().unwrap().values_mut();
        for id in vocabulary.filter(|it| (100..200).contains(&it.as_u64().unwrap())) {
            *id = (id.as_u64().unwrap() ^ 1).into();
        }
    });
    let shuffled = shuffled.open()?;
    let [llama, hybrid, other, shuffled] = [&llama, &hybrid, &other, &shuffled].map(Source::from);
    let refusal = |source: Source<'_>, method, drafts, mean| {
        let mut options = DecoderOptions::default();
        (
            options.speculate,
            options.draft_tokens,
            options.synthetic_acceptance,
        ) = (method, drafts, mean);
        let early = source.check_speculation(&options).unwrap_err();
        let late = hipgraph::model::Decoder::new(device, source, &options, |_| ()).unwrap_err();
        assert_eq!(early.to_string(), late.to_string());
        late
    };
    for (target, draft, cause) in [
        (llama, other, "`vocab_size`"),
        (llama, shuffled, "tokenizer has other text for 100"),
        (hybrid, hybrid, "recurrent state"),
    ] {
        let error = refusal(Source::WithDraft(&target, &draft), Auto, None, None);
        assert!(
            matches!(&error, Error::UnfitDraft { cause: it, .. } if it.contains(cause)),
            "{error}"
        );
    }
    for (error, wanted) in [
        (refusal(llama, Draft, None, None), "speculate"),
        (refusal(llama, Mtp, None, None), "speculate"),
        (
            refusal(Source::WithDraft(&llama, &llama), Ngram, None, None),
            "speculate",
        ),
        (refusal(llama, Ngram, Some(0), None), "draft_tokens"),
        (refusal(llama, Auto, Some(16), None), "draft_tokens"),
        (
            refusal(llama, Ngram, Some(3), Some(4.5)),
            "synthetic_acceptance",
        ),
        (
            refusal(llama, Ngram, None, Some(f32::NAN)),
            "synthetic_acceptance",
        ),
    ] {
        assert!(
            matches!(&error, Error::InvalidSetting { key, .. } if key == wanted),
            "{error}"
        );
    }
    Ok(())
}
