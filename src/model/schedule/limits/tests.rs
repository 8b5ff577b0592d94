//! The limits, with the sizes of Qwen3.8-27B.

use proptest::prelude::*;

use super::*;

const SLOT_BYTES: usize = 161_611_776;
const TOKEN_BYTES: usize = 64 << 10;
const PAGE_BYTES: usize = PAGE_TOKENS * TOKEN_BYTES;
/// What 16.5 GB of weights leave of 24.
const ROOM_BYTES: usize = 7_500_000_000;

fn limits(options: &DecoderOptions, slot_bytes: usize, room_bytes: usize) -> Result<Limits> {
    let groups = [Group {
        window: None,
        token_bytes: TOKEN_BYTES,
    }];
    Limits::new(
        options,
        &groups,
        slot_bytes,
        256 << 10,
        room_bytes,
        Backend::Cuda,
    )
}

/// What `serve` and `chat` ask for.
fn resident(max_batch: usize) -> DecoderOptions {
    DecoderOptions {
        max_batch,
        max_context_tokens: usize::MAX,
        max_kv_cache_share: Some(0.8),
        ..DecoderOptions::default()
    }
}

/// The batch, the snapshots and the context.
fn sizes(options: &DecoderOptions, slot_bytes: usize, room_bytes: usize) -> [usize; 3] {
    let limits = limits(options, slot_bytes, room_bytes).unwrap();
    [limits.batch, limits.snapshots, limits.context]
}

#[test]
fn a_server_on_24_gb_holds_a_long_prompt_and_a_snapshot_for_each_request() {
    assert_eq!(sizes(&resident(64), SLOT_BYTES, ROOM_BYTES), [9, 9, 47_136]);
    assert_eq!(sizes(&resident(1), SLOT_BYTES, ROOM_BYTES), [1, 4, 79_200]);
}

#[test]
fn the_batch_gives_way_to_a_long_context_or_to_the_one_that_is_asked_for() {
    assert_eq!(
        sizes(&resident(64), SLOT_BYTES, 3_500_000_000),
        [2, 2, 32_832]
    );
    let options = DecoderOptions {
        max_context_tokens: 80_000,
        ..resident(64)
    };
    assert_eq!(sizes(&options, SLOT_BYTES, ROOM_BYTES), [2, 2, 80_000]);
}

#[test]
fn no_budget_gives_the_whole_batch_and_so_does_a_budget_of_that_size() {
    let mut options = DecoderOptions {
        max_batch: 16,
        ..DecoderOptions::default()
    };
    assert_eq!(sizes(&options, SLOT_BYTES, 0), [16, 4, 2048]);
    let bytes = limits(&options, SLOT_BYTES, 0).unwrap().cache_bytes();
    assert_eq!(bytes, 20 * SLOT_BYTES + 16 * 2048 * TOKEN_BYTES);
    options.kv_cache_bytes = Some(bytes);
    assert_eq!(sizes(&options, SLOT_BYTES, 0), [16, 4, 2048]);
}

#[test]
fn without_recurrent_state_the_batch_is_whole_and_the_pages_get_everything() {
    assert_eq!(sizes(&resident(64), 0, ROOM_BYTES), [64, 0, 91_552]);
    assert_eq!(sizes(&resident(64), 0, PAGE_BYTES), [64, 0, 32]);
    assert_eq!(sizes(&DecoderOptions::default(), 0, 0), [1, 0, 2048]);
}

#[test]
fn a_budget_without_room_for_a_slot_and_a_page_is_refused_by_name() {
    let (least, mut options) = (SLOT_BYTES + PAGE_BYTES, resident(64));
    let refused = |options: &DecoderOptions, key| {
        let error = limits(options, SLOT_BYTES, least).unwrap_err().to_string();
        assert!(
            error.contains(key) && error.contains("recurrent"),
            "{error}"
        );
    };
    refused(&options, "max_kv_cache_share");
    // The loader then reports the model as too large.
    assert_eq!(
        limits(&options, SLOT_BYTES, 0).unwrap().cache_bytes(),
        least
    );
    options.kv_cache_bytes = Some(least - 1);
    refused(&options, "kv_cache_bytes");
    options.kv_cache_bytes = Some(least);
    assert_eq!(sizes(&options, SLOT_BYTES, least), [1, 0, 32]);
}

proptest! {
    #[test]
    fn pages_and_slots_fill_a_budget_and_never_pass_it(
        (max_batch, max_context_tokens) in (1..=MOST_BATCH, 1..400_000usize),
        (slot_bytes, more_bytes) in (1..1024 * PAGE_BYTES, 0..1usize << 36),
        (slot_shift, more_shift) in (0..20u32, 0..20u32),
    ) {
        let slot_bytes = 1usize + (slot_bytes >> slot_shift);
        let bytes = slot_bytes + PAGE_BYTES + (more_bytes >> more_shift);
        let options = DecoderOptions {
            max_context_tokens,
            kv_cache_bytes: Some(bytes),
            ..resident(max_batch)
        };
        let limits = limits(&options, slot_bytes, 0).unwrap();
        prop_assert!((1..=max_batch).contains(&limits.batch) && limits.context > 0);
        prop_assert!((bytes + 1 - PAGE_BYTES..=bytes).contains(&limits.cache_bytes()));
    }
}
