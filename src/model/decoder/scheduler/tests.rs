//! Rounds whose drafts are scripted, so that every count of them is accepted, against plain decoding.

use crate::model::kernels::random::random_bits;
use crate::model::*;
use crate::{Backend, Device};

const CONTEXT: usize = 150;
const REQUESTS: usize = 12;

/// A request's tokens, each with the likeliest there.
type Answer = Vec<(Token, Vec<(u32, f32)>)>;

struct Dice(u64, u64);

impl Dice {
    fn below(&mut self, end: usize) -> usize {
        self.1 += 1;
        random_bits(self.0, self.1) as usize % end
    }
}

/// Its number is its seed. Some share a start, some fill the context, and some meet an end token.
fn request(number: usize, dice: &mut Dice) -> Request {
    let shared = (0..dice.below(2) * 70).map(|at| 30 + at as u32);
    let own = Vec::from_iter((0..1 + dice.below(40)).map(|_| dice.below(300) as u32));
    let max_tokens = [1 + dice.below(20), 60 + dice.below(40), CONTEXT][number % 3];
    let mut request = Request::new(Vec::from_iter(shared.chain(own)), max_tokens);
    (request.seed, request.top_logprobs) = (number as u64, 3);
    request.temperature = [0.0, 0.7, 1.5][dice.below(3)];
    (request.top_k, request.top_p) = [(0, 1.0), (12, 1.0), (0, 0.8)][dice.below(3)];
    if dice.below(2) == 0 {
        request.repetition_penalty = 1.2;
        (request.presence_penalty, request.frequency_penalty) =
            [(0.8, 0.3), (-1.5, 0.4)][dice.below(2)];
    }
    request
}

/// Takes a step, and returns how many drafts each request that had any has accepted.
fn step(scheduler: &mut Scheduler<'_>, answers: &mut [Answer]) -> Vec<usize> {
    let before = Vec::from_iter(answers.iter().map(|it| it.last().map(|it| it.0)));
    let mut listed = Vec::new();
    for update in scheduler.step().unwrap() {
        match update {
            Update::TopLogprobs { tokens, .. } => listed = tokens,
            Update::Token(token) => {
                answers[token.request].push((token, std::mem::take(&mut listed)))
            }
            other => panic!("{other:?}"),
        }
    }
    let accepted = |(before, answer): (Option<Token>, &Answer)| {
        let (before, now) = before.zip(answer.last().map(|it| it.0))?;
        (now.drafted > before.drafted).then(|| now.accepted - before.accepted)
    };
    before
        .into_iter()
        .zip(&*answers)
        .filter_map(accepted)
        .collect()
}

/// Products that read 16-bit inputs break some near ties the other way. Unless it `is_exact`, an answer
/// is compared by the mean error, as far as the first token that differs and the likeliest there.
fn assert_matches(is_exact: bool, answers: &[Answer], plain: &[Answer], label: &str) {
    let mut errors = Vec::new();
    for (answer, plain) in answers.iter().zip(plain) {
        for ((ours, our_list), (theirs, their_list)) in answer.iter().zip(plain) {
            errors.extend((0..3).map(|at| (our_list[at].1 - their_list[at].1).abs()));
            if ours.id != theirs.id && !is_exact {
                break;
            }
            assert_eq!(
                (ours.id, ours.finish),
                (theirs.id, theirs.finish),
                "{label}"
            );
            errors.push((ours.logprob - theirs.logprob).abs());
        }
    }
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    let worst = errors.iter().copied().fold(0.0, f32::max);
    assert!(errors.len() > 400, "{label}: {}", errors.len());
    assert!(
        if is_exact { worst < 0.01 } else { mean < 0.04 },
        "{label}: {mean}, {worst}"
    );
}

/// Returns how often each count of drafts was accepted, and then how many preemptions, reused
/// tokens and cancellations there were.
fn run_case(device: &Device, name: &str, seed: u64, drafts: usize) -> Vec<usize> {
    let (dice, label) = (&mut Dice(seed, 0), format!("{name}, seed {seed}"));
    let checkpoint = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
    let requests = Vec::from_iter((0..REQUESTS).map(|it| request(it, dice)));
    let mut options = DecoderOptions {
        max_context_tokens: CONTEXT,
        speculate: Speculation::Off,
        ..DecoderOptions::default()
    };
    let load = |options: &DecoderOptions| {
        let mut decoder = Decoder::new(device, &checkpoint, options, |_| ()).unwrap();
        decoder.config.end_tokens = vec![105];
        decoder
    };
    let (mut decoder, mut plain) = (load(&options), vec![Answer::new(); REQUESTS]);
    let mut scheduler = decoder.scheduler();
    (requests.iter()).for_each(|it| _ = scheduler.submit(it.clone()).unwrap());
    while !scheduler.is_idle() {
        step(&mut scheduler, &mut plain);
    }

    (options.speculate, options.draft_tokens) = (Speculation::Ngram, Some(drafts));
    (options.max_batch, options.max_step_tokens) = (4, Some(50));
    let mut decoder = load(&options);
    // Four sequences share the pages of less than two, so some are preempted.
    (decoder.executor.limits.pools.iter_mut()).for_each(|it| it.pages = it.pages.min(7));
    let (mut scheduler, mut answers) = (decoder.scheduler(), vec![Answer::new(); REQUESTS]);
    let (mut submitted, mut cancelled, mut counts) = (0, Vec::new(), vec![0; drafts + 1]);
    while submitted < REQUESTS || !scheduler.is_idle() {
        if submitted < REQUESTS && dice.below(3) == 0 {
            submitted = 1 + scheduler.submit(requests[submitted].clone()).unwrap();
        }
        let running = |id: &usize| answers[*id].last().is_some_and(|it| it.0.finish.is_none());
        if let Some(id) = (0..submitted)
            .filter(|it| it % 5 == 1 && !cancelled.contains(it))
            .find(running)
            && dice.below(3) == 0
        {
            assert!(scheduler.cancel(id));
            cancelled.push(id);
        }
        scheduler.decoder.executor.script_drafts(|id, first| {
            let future = plain[id as usize]
                .iter()
                .skip(first - requests[id as usize].prompt.len());
            let mut script = Vec::from_iter(future.take(drafts).map(|it| it.0.id));
            // The drafts after the wrong one are right, and must be refused all the same.
            if let Some(wrong) = script.get_mut(dice.below(drafts + 1)) {
                *wrong = (*wrong + 1) % 300;
            }
            script
        });
        (step(&mut scheduler, &mut answers).into_iter()).for_each(|it| counts[it] += 1);
    }

    let is_exact = device.info().backend == Backend::Cpu && !name.starts_with("gguf");
    assert_matches(is_exact, &answers, &plain, &label);
    let is_whole = |id: &usize| answers[*id].last().is_some_and(|it| it.0.finish.is_some());
    assert!(
        (0..REQUESTS).all(|id| is_whole(&id) != cancelled.contains(&id)),
        "{label}"
    );
    let usage = scheduler.usage();
    assert_eq!(usage.held_pages, 0);
    counts.extend([
        usage.preemptions as usize,
        usage.reused_tokens as usize,
        cancelled.len(),
    ]);
    counts
}

fn run_cases(device: &Device, names: &[&str], lengths: &[usize]) {
    for &drafts in lengths {
        let mut seen = vec![0; drafts + 4];
        for (seed, name) in (10 * drafts as u64..).zip(names) {
            let counts = run_case(device, name, seed, drafts);
            (seen.iter_mut().zip(counts)).for_each(|(sum, count)| *sum += count);
        }
        assert!(!seen.contains(&0), "{names:?}: {seen:?}");
    }
}

#[test]
fn every_accepted_count_gives_plain_tokens_in_dense_models() {
    run_cases(&Device::cpu(), &["llama", "gguf/qwen3"], &[3, 15]);
}

#[test]
fn every_accepted_count_gives_plain_tokens_in_windowed_models() {
    run_cases(&Device::cpu(), &["sliding", "gemma3_text"], &[3, 15]);
}

#[test]
fn every_accepted_count_gives_plain_tokens_in_mixtures() {
    run_cases(&Device::cpu(), &["qwen3_moe", "gpt_oss_bf16"], &[2, 7]);
}

#[test]
fn every_accepted_count_gives_plain_tokens_in_hybrids() {
    run_cases(&Device::cpu(), &["qwen3_5", "qwen3_5_moe"], &[3, 15]);
}

#[test]
#[ignore = "needs a GPU"]
fn every_accepted_count_gives_plain_tokens_on_a_gpu() {
    let names = ["llama", "gguf/qwen3", "gemma3_text", "qwen3_moe", "qwen3_5"];
    run_cases(&kernels::gpu().0, &names, &[3, 9]);
}
