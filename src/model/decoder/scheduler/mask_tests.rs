//! Masks that come late, against masks that come in time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use crate::model::*;
use crate::{Backend, Device};

const TOKENS: usize = 40;

fn load(device: &Device, name: &str, speculate: Speculation) -> (Decoder, Grammar) {
    let checkpoint = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
    let options = DecoderOptions {
        max_batch: 4,
        max_context_tokens: 128,
        speculate,
        draft_tokens: Some(2).filter(|_| speculate != Speculation::Off),
        ..DecoderOptions::default()
    };
    let endless = Constraint::Regex("([a-m]{1,3}[0-9] ){500}".into());
    (
        Decoder::new(device, &checkpoint, &options, |_| ()).unwrap(),
        checkpoint.tokenizer().unwrap().grammar(&endless).unwrap(),
    )
}

/// The first is free. The others have all that a token's choice depends on.
fn requests(grammar: &Grammar) -> Vec<Request> {
    let request = |number: usize| {
        let mut request = Request::new(vec![40 + number as u32; 28 + number], TOKENS);
        (request.seed, request.top_logprobs) = (number as u64, 2);
        request.stop_at_end_token = false;
        request.grammar = (number > 0).then(|| grammar.clone());
        if number > 1 {
            (request.temperature, request.top_k) = (1.5, 6 * (number - 2));
            (request.repetition_penalty, request.frequency_penalty) = (1.2, 0.7);
            request.logit_bias = Vec::from_iter((0..200).map(|it| (it, (it % 5) as f32)));
        }
        request
    };
    (0..4).map(request).collect()
}

/// Each request's tokens, each after the likeliest there. Also returns in how many steps one was late.
fn run(scheduler: &mut Scheduler<'_>, requests: Vec<Request>) -> (Vec<Vec<u32>>, usize) {
    let (mut answers, mut late_steps) = (vec![Vec::new(); requests.len()], 0);
    (requests.into_iter()).for_each(|it| _ = scheduler.submit(it).unwrap());
    while !scheduler.is_idle() {
        for update in scheduler.step().unwrap() {
            match update {
                Update::TopLogprobs { request, tokens } => answers[request].push(tokens[0].0),
                Update::Token(token) => answers[token.request].push(token.id),
                other => panic!("{other:?}"),
            }
        }
        late_steps += usize::from(scheduler.masks.has_late());
    }
    assert_eq!(scheduler.usage().held_pages, 0);
    (answers, late_steps)
}

/// Every seventh of its masks is slow.
fn slowed(decoder: &mut Decoder) -> Scheduler<'_> {
    let (mut scheduler, made) = (decoder.scheduler(), AtomicUsize::new(0));
    scheduler.masks.delay = Some(Arc::new(move |_| {
        if made.fetch_add(1, Relaxed) % 7 == 0 {
            sleep(Duration::from_millis(150));
        }
    }));
    scheduler
}

fn late_masks_change_no_token(device: &Device, name: &str, speculate: Speculation) {
    let (mut decoder, grammar) = load(device, name, Speculation::Off);
    let alone = |request| run(&mut decoder.scheduler(), vec![request]).0.remove(0);
    let expected = Vec::from_iter(requests(&grammar).into_iter().map(alone));
    assert!(expected.iter().all(|it| it.len() == 2 * TOKENS));
    // Alone, a request has the very same logits, so the host must choose as the device does.
    let (answers, late_steps) = run(&mut slowed(&mut decoder), requests(&grammar).split_off(3));
    assert_eq!(
        (&answers[0], late_steps > 0),
        (&expected[3], true),
        "{name}"
    );

    let (mut decoder, _) = load(device, name, speculate);
    // Four sequences share the pages of two, so some are preempted.
    (decoder.executor.limits.pools.iter_mut()).for_each(|it| it.pages = it.pages.min(6));
    let mut scheduler = slowed(&mut decoder);
    let (answers, late_steps) = run(&mut scheduler, requests(&grammar));
    assert!(late_steps > 0, "{name}");
    assert!(scheduler.usage().preemptions > 0, "{name}");
    // On a GPU, steps of other sizes break some near ties the other way.
    let agreeing = (answers.iter().zip(&expected)).map(|(ours, theirs)| {
        ours.iter()
            .zip(theirs)
            .take_while(|it| it.0 == it.1)
            .count()
    });
    let share = agreeing.sum::<usize>() as f32 / (4 * 2 * TOKENS) as f32;
    let is_cpu = device.info().backend == Backend::Cpu;
    assert!(share >= if is_cpu { 1.0 } else { 0.5 }, "{name}: {share}");
}

#[test]
fn late_masks_change_no_token_of_a_dense_model() {
    late_masks_change_no_token(&Device::cpu(), "llama", Speculation::Off);
    late_masks_change_no_token(&Device::cpu(), "llama", Speculation::Ngram);
}

#[test]
fn late_masks_change_no_token_of_a_hybrid() {
    late_masks_change_no_token(&Device::cpu(), "qwen3_5", Speculation::Mtp);
}

#[test]
#[ignore = "needs a GPU"]
fn late_masks_change_no_token_on_a_gpu() {
    late_masks_change_no_token(&kernels::gpu().0, "llama", Speculation::Ngram);
    late_masks_change_no_token(&kernels::gpu().0, "qwen3_5", Speculation::Mtp);
}

#[test]
fn other_requests_end_while_a_mask_is_stuck() {
    let (mut decoder, grammar) = load(&Device::cpu(), "llama", Speculation::Off);
    let (mut scheduler, gate) = (decoder.scheduler(), Arc::new(Mutex::new(())));
    let (theirs, closed) = (gate.clone(), gate.lock().unwrap());
    scheduler.masks.delay = Some(Arc::new(move |request| {
        if request == 2 {
            drop(theirs.lock());
        }
    }));
    (requests(&grammar).into_iter()).for_each(|it| _ = scheduler.submit(it).unwrap());
    let mut lengths = [0; 4];
    let mut run_until = |open: usize| {
        while scheduler.usage().running + scheduler.usage().waiting > open {
            for update in scheduler.step().unwrap() {
                if let Update::Token(token) = update {
                    lengths[token.request] += 1;
                }
            }
        }
        lengths
    };
    assert_eq!(run_until(1), [TOKENS, TOKENS, 0, TOKENS]);
    drop(closed);
    assert_eq!(run_until(0), [TOKENS; 4]);
}
