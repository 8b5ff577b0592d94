//! Seeing what happened: statistics, `tracing` events, pictures and `check`.

use std::cell::RefCell;
use std::fmt::Debug;
use std::time::Duration;

use tracing::field::Field;
use tracing::{Metadata, Subscriber, span};

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        statistics_are_kept_by_bucket_and_outlive_eviction,
        every_decision_is_traced_and_a_plain_replay_is_silent,
        a_picture_shows_kernels_and_labelled_buffers,
        check_names_the_first_launch_and_argument_that_differ,
        check_accepts_parameters_and_outputs;
];

fn statistics_are_kept_by_bucket_and_outlive_eviction(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 1)?;
    let word = ops.word(0)?;
    for (bucket, term) in [(7, 1), (7, 1), (7, 2), (8, 1)] {
        engine.run(bucket, || ops.add_via(&word, term, 1024))?;
    }
    assert_eq!(engine.counters()?, engine.stats()?.counters);
    let (old, new) = (stats_of(&engine, 7), stats_of(&engine, 8));
    let Counters {
        replays,
        hits,
        captures,
        patches,
        evictions,
        capture_time,
        ..
    } = old.counters;
    assert_eq!(
        (replays, hits, captures, patches, evictions),
        (3, 2, 1, 1, 1)
    );
    assert_eq!((old.launches, old.pinned_bytes), (0, 0));
    assert_eq!((new.launches, new.pinned_bytes), (2, 256 + 4096));
    assert!(capture_time > Duration::ZERO && old.id != new.id);
    assert_eq!(
        counters(&engine).capture_time,
        capture_time + new.counters.capture_time
    );
    assert_eq!(counters(&engine).replays, 4);
    Ok(())
}

fn every_decision_is_traced_and_a_plain_replay_is_silent(device: &Device) -> Outcome {
    let (engine, ops) = rig_with(device, |options| options.max_entries = 1)?;
    let word = ops.word(0)?;
    let traced = |bucket, term| events_of(|| engine.run(bucket, || ops.add(&word, term)));
    assert!(traced(0, 1)?.contains("message=captured bucket=1 launches=1"));
    assert!(traced(0, 2)?.contains("message=patched bucket=1 patches=1"));
    assert_eq!(events_of(|| engine.replay(0))?, "");
    assert!(traced(1, 1)?.contains("message=evicted bucket=1"));
    assert!(traced(0, 1)?.contains("message=ran eagerly bucket=1 reason=the cache is full"));
    Ok(())
}

fn a_picture_shows_kernels_and_labelled_buffers(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let weights = ops.word(0)?.labelled("the \"weights\"");
    assert_fails!(engine.to_dot(0), Error::NotCaptured);
    engine.capture(0, || {
        ops.fold(&ops.zeros(1)?.labelled("hidden"), &weights)?;
        ops.eager(|_| Ok(()))
    })?;
    let dot = engine.to_dot(0)?;
    assert!(dot.starts_with("digraph") && dot.ends_with("}\n"));
    for part in [
        "0: fill",
        "1: fold",
        "2: eager break",
        "op0 -> op1",
        "hidden",
        r#"the \"weights\""#,
    ] {
        assert!(dot.contains(part), "no {part} in {dot}");
    }
    Ok(())
}

fn check_names_the_first_launch_and_argument_that_differ(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (a, b) = (ops.word(0)?.labelled("a"), ops.word(0)?.labelled("b"));
    let step = |from: &Buffer<u32>, term: u32, upload: u32| {
        ops.add(&a, 1)?;
        ops.affine(&a, from, 1, term)?;
        ops.write(&a, &[upload])
    };
    assert_fails!(engine.check(0, || step(&a, 1, 1)), Error::NotCaptured);
    engine.capture(0, || step(&a, 1, 1))?;
    engine.check(0, || step(&a, 1, 1))?;
    let differences = [
        (engine.check(0, || step(&a, 2, 2)), 1, Some(4), "now 2"),
        (engine.check(0, || step(&b, 2, 1)), 1, Some(1), "now `b`"),
        (
            engine.check(0, || step(&a, 1, 2)),
            2,
            Some(1),
            "other bytes",
        ),
        (
            engine.check(0, || ops.add(&a, 1)),
            1,
            None,
            "3 launches, now 1",
        ),
        (engine.check(0, || ops.fold(&a, &a)), 0, None, "now `fold`"),
    ];
    for (outcome, launch, argument, detail) in differences {
        assert_fails!(
            outcome,
            Error::Mismatch(found) if (found.launch, found.argument) == (launch, argument)
                && found.detail.contains(detail)
        );
    }
    assert_eq!(ops.get(&a)?, [0]);
    Ok(())
}

fn check_accepts_parameters_and_outputs(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (param, term) = (engine.param(0u32)?, Patched::scalar(0u32));
    let step = || {
        let output = ops.plus(&ops.zeros(1)?, 1)?;
        ops.fold_param(&output, &param)?;
        ops.add(&output, &term).map(|()| output)
    };
    let output = engine.capture(0, step)?;
    param.set(2)?;
    term.set(3)?;
    engine.check(0, step)?;
    engine.replay(0)?;
    assert_eq!(ops.get(&output)?, [36]);
    Ok(())
}

thread_local! {
    static EVENTS: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Installs the subscriber. It is global because call sites cache their interest across threads.
pub fn listen() {
    tracing::subscriber::set_global_default(Listener).expect("there is no other subscriber");
}

/// The fields of the events that `body` emits on this thread.
pub fn events_of(body: impl FnOnce() -> Result<()>) -> Result<String> {
    EVENTS.set(Some(String::new()));
    let outcome = body();
    let events = EVENTS.take().unwrap_or_default();
    outcome.map(|()| events)
}

struct Listener;

impl Subscriber for Listener {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &tracing::Event<'_>) {
        EVENTS.with_borrow_mut(|events| {
            if let Some(text) = events {
                event.record(&mut |field: &Field, value: &dyn Debug| {
                    *text += &format!("{field}={value:?} ")
                });
            }
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
