//! Speculative decoding of a toy model, with one graph for a whole *round*: guess some tokens
//! (*drafts*), run the model on all of them at once, and keep those that it agrees with.
//!
//! How many are kept is known only on the device, so the position lives there and a kernel moves
//! it. The host queues the next round before it learns what the last one gave.

use std::mem::replace;

use hipgraph::cpu::Call;
use hipgraph::{Device, Engine, Program, Result};

const VOCABULARY: u32 = 97;
const PROMPT: [u32; 3] = [3, 1, 4];
const TOKENS: usize = 200;
const DRAFTS: usize = 3;
const ROWS: usize = DRAFTS + 1;
/// Two rounds may be queued while the host still lacks a token.
const CAPACITY: usize = TOKENS + 2 * ROWS;

fn main() -> Result<()> {
    let device = Device::best()?;
    let engine = Engine::new(&device)?;
    let stream = engine.stream();
    let program = Program::new(include_str!("kernels.hip"))
        .define("VOCABULARY", VOCABULARY)
        .define("DRAFTS", DRAFTS)
        .cpu("draft", |call| twin(call, draft))
        .cpu("verify", |call| twin(call, verify))
        .cpu("accept", |call| twin(call, accept));
    let module = device.compile(program)?;

    let text = stream.zeros::<u32>(CAPACITY)?;
    stream.write(&text.view(0..PROMPT.len())?, &PROMPT)?;
    // A buffer, since kernels never write a parameter.
    let position = stream.buffer_from(&[PROMPT.len() as u32 - 1])?;
    let result = stream.zeros::<u32>(1 + ROWS)?;
    engine.capture("round", || {
        for (name, threads) in [("draft", 1), ("verify", ROWS as u32), ("accept", 1)] {
            let kernel = module.kernel(name)?;
            // SAFETY: the types are the kernels', and the loop below stays within `CAPACITY`.
            unsafe { stream.launch(&kernel, (1, threads), &[&text, &position, &result]) }?;
        }
        Ok(())
    })?;
    let queue_round = || {
        engine.replay("round")?;
        // The ticket keeps this result, although the next round overwrites the buffer.
        stream.read(&result)
    };

    let before = engine.stats()?.counters;
    let (mut tokens, mut rounds, mut accepted) = (PROMPT.to_vec(), 0, 0);
    let mut unread = queue_round()?;
    while tokens.len() < TOKENS {
        let result = replace(&mut unread, queue_round()?).wait()?;
        let count = result[0] as usize;
        tokens.extend(&result[1..=count]);
        (rounds, accepted) = (rounds + 1, accepted + count - 1);
    }
    let after = engine.stats()?.counters;

    let mut plain = PROMPT.to_vec();
    while plain.len() < tokens.len() {
        plain.push(choose(&plain));
    }
    assert_eq!(tokens, plain, "drafts changed the text");
    let drafted = rounds * DRAFTS;
    assert!(rounds < accepted && accepted < drafted);
    assert_eq!(after.replays, before.replays + rounds as u64 + 1);
    assert_eq!(after.captures, before.captures);
    assert_eq!(after.patches, before.patches);
    println!(
        "{rounds} rounds on {} kept {accepted} of {drafted} drafts, and gave plain decoding's tokens",
        device.info().name
    );
    Ok(())
}

/// The toy model's token after `text`. The rest of this file is the kernels' twins, for the CPU.
fn choose(text: &[u32]) -> u32 {
    let is_surprise = text.iter().sum::<u32>().is_multiple_of(5);
    (5 * text[text.len() - 1] + 1 + u32::from(is_surprise)) % VOCABULARY
}

fn twin(call: &Call, kernel: fn(&mut [u32], &mut u32, &mut [u32])) {
    // SAFETY: every launch is given three separate buffers of these lengths.
    let slice = |index, len| unsafe { call.slice_mut(index, len) };
    kernel(slice(0, CAPACITY), &mut slice(1, 1)[0], slice(2, 1 + ROWS));
}

fn draft(text: &mut [u32], position: &mut u32, _: &mut [u32]) {
    for at in (*position as usize..).take(DRAFTS) {
        text[at + 1] = (5 * text[at] + 1) % VOCABULARY;
    }
}

fn verify(text: &mut [u32], position: &mut u32, result: &mut [u32]) {
    for row in 0..ROWS {
        result[1 + row] = choose(&text[..=*position as usize + row]);
    }
}

fn accept(text: &mut [u32], position: &mut u32, result: &mut [u32]) {
    let agrees = |ahead: &usize| text[*position as usize + ahead] == result[*ahead];
    let count = 1 + (1..=DRAFTS).take_while(agrees).count();
    *position += count as u32;
    text[*position as usize] = result[count];
    result[0] = count as u32;
}
