//! Sliding windows: their memory, and prefix caching and preemption with them.

use std::collections::BTreeMap;

use hipgraph::Device;
use hipgraph::model::{Decoder, DecoderOptions, Source};

use crate::crowds::come_and_go_at_random;
use crate::harness::{Case, Outcome, cases, scaled};
use crate::scheduling::{drain, matches_solo, page_bytes, request, step};
use crate::{ids, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        windowed_requests_that_come_and_go_match_their_solo_runs,
        a_window_holds_four_pages_however_long_its_sequence,
        a_second_turn_reuses_the_last_window_of_the_first;
    Cpu:
        only_the_layers_with_no_window_grow_with_the_context,
        a_budget_goes_to_the_layers_that_can_use_it;
];

fn windowed_requests_that_come_and_go_match_their_solo_runs(device: &Device) -> Outcome {
    come_and_go_at_random(device, "sliding")?;
    come_and_go_at_random(device, "yarn")
}

/// The window is 40 positions.
fn a_window_holds_four_pages_however_long_its_sequence(device: &Device) -> Outcome {
    let checkpoint = tiny("sliding")?;
    let mut decoder = load(device, &checkpoint, |options| {
        options.kv_cache_bytes = Some(4 * page_bytes(checkpoint.config()));
    })?;
    assert_eq!(decoder.context_tokens(), 1024);
    let long = request((0..500).map(|at| at * 7 % 300), scaled(300) as usize);
    let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
    scheduler.submit(long.clone())?;
    while !scheduler.is_idle() {
        step(&mut scheduler, &mut answers)?;
    }
    let usage = scheduler.usage();
    assert_eq!(
        (usage.pages, usage.preemptions, usage.read_tokens),
        (4, 0, 500)
    );
    assert_eq!(answers[&0].len(), long.max_tokens);
    matches_solo(
        &mut load(device, &checkpoint, |_| ())?,
        &long.prompt,
        &answers[&0],
    )
}

fn a_second_turn_reuses_the_last_window_of_the_first(device: &Device) -> Outcome {
    for family in ["sliding", "gemma3"] {
        let mut decoder = load(device, &tiny(family)?, |it| it.max_step_tokens = Some(64))?;
        let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
        let mut prompt = Vec::from_iter(10..290);
        for turn in 0..2 {
            scheduler.submit(request(prompt.clone(), 20))?;
            drain(&mut scheduler, &mut answers)?;
            prompt.extend(ids(&answers[&turn]).into_iter().chain(1..6));
        }
        assert_eq!(scheduler.usage().reused_tokens, 288, "{family}");
        // As when a user asks for another reply.
        scheduler.submit(request(prompt[..305].to_vec(), 1))?;
        drain(&mut scheduler, &mut answers)?;
        assert_eq!(answers[&2][0].reused_tokens, 288, "{family}");
        matches_solo(&mut decoder, &prompt[..305], &answers[&1])?;
    }
    Ok(())
}

/// What a page takes in one layer of the `gemma3` fixture, whose 7 layers have one with no window.
const LAYER_PAGE_BYTES: usize = 32 * 4 * 2 * 16 * size_of::<u16>();

fn long_gemma(device: &Device, configure: impl FnOnce(&mut DecoderOptions)) -> Outcome<Decoder> {
    let mut config = tiny("gemma3")?.config().clone();
    config.max_context_tokens = 1 << 17;
    load(device, Source::Random(&config), configure)
}

fn only_the_layers_with_no_window_grow_with_the_context(device: &Device) -> Outcome {
    for context in [1024, 65_536] {
        let decoder = long_gemma(device, |it| {
            (it.max_batch, it.max_context_tokens) = (2, context)
        })?;
        // Three pages for each sequence's window of 32, and four for a chunk of a prompt.
        let pages = 2 * context / 32 + 6 * (2 * 3 + 4);
        assert_eq!(decoder.kv_cache_bytes(), pages * LAYER_PAGE_BYTES);
        assert_eq!(decoder.kv_cache_tokens(), 2 * context);
    }
    Ok(())
}

fn a_budget_goes_to_the_layers_that_can_use_it(device: &Device) -> Outcome {
    // The windows take what they need, then half, and at last as many pages as the other layer.
    for (batch, budget, left) in [(1, 700, 700 - 6 * 7), (64, 600, 300), (64, 14, 2)] {
        let decoder = long_gemma(device, |it| {
            (it.max_batch, it.max_context_tokens) = (batch, usize::MAX);
            it.kv_cache_bytes = Some(budget * LAYER_PAGE_BYTES);
        })?;
        assert_eq!(decoder.kv_cache_bytes(), budget * LAYER_PAGE_BYTES);
        assert_eq!(decoder.context_tokens(), left * 32);
    }
    Ok(())
}
