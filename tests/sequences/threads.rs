//! Threads share engines, and pass outputs from one to another while they replay, evict and trim.
//!
//! Each thread follows a seeded sequence, and checks every value that it is handed. The steps that
//! consume an output write to it too, so a replay that reached reassigned memory would show.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::common::*;

pub const CASES: &[Case] = cases![Everywhere: threads_that_share_engines_see_only_their_own_values];

const THREADS: u32 = 6;
const BUCKETS: u32 = 3;

fn threads_that_share_engines_see_only_their_own_values(device: &Device) -> Outcome {
    let limits = |options: &mut EngineOptions| {
        (options.max_entries, options.max_bytes) = (2, Some(64 << 10))
    };
    let shared = Shared {
        producer: rig_with(device, limits)?,
        consumer: rig_with(device, limits)?,
        replays: AtomicU32::new(0),
        live_closures: Arc::default(),
    };
    thread::scope(|scope| {
        let shared = &shared;
        let workers: Vec<_> = (0..THREADS)
            .map(|id| scope.spawn(move || shared.work(id)))
            .collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap())
    })?;
    assert!(shared.replays.load(SeqCst) > 0 && counters(&shared.producer.0).hits > 0);
    let live_closures = shared.live_closures.clone();
    drop(shared);
    assert_eq!((settled_bytes(device)?, live_closures.load(SeqCst)), (0, 0));
    Ok(())
}

struct Shared {
    producer: (Engine<u32>, Ops),
    consumer: (Engine<u32>, Ops),
    replays: AtomicU32,
    live_closures: Arc<AtomicU64>,
}

impl Shared {
    fn work(&self, id: u32) -> Outcome {
        let ((producer, ops), (consumer, _)) = (&self.producer, &self.consumer);
        // The engines' own streams are busy whenever another thread is in a step.
        let reader = ops.on(&ops.device().stream()?);
        let mut runner = TestRunner::new(Config {
            rng_seed: RngSeed::Fixed(crate::SEED + u64::from(id)),
            ..Config::default()
        });
        let choices = prop::collection::vec((0..16u32, 0..BUCKETS), scaled(600).max(40) as usize);
        let choices = choices
            .new_tree(&mut runner)
            .map_err(|reason| reason.to_string())?
            .current();

        for (value, (choice, bucket)) in (id << 16..).zip(choices) {
            let output = producer.run(bucket, || {
                let output = ops.word(value)?;
                ops.add_via(&output, 0, 64 << bucket).map(|()| output)
            })?;
            match choice {
                0..6 => match consumer.replay(bucket) {
                    Ok(()) => _ = self.replays.fetch_add(1, SeqCst),
                    Err(Error::Stale | Error::NotCaptured) => {}
                    Err(error) => return Err(error.into()),
                },
                6 => _ = producer.invalidate(bucket)?,
                7 => consumer.set_enabled(bucket > 0)?,
                8 => ops.device().trim()?,
                _ => {}
            }
            assert_eq!(reader.get(&output)?, [value]);
            if choice % 2 == 1 {
                consumer.run(bucket, || self.consume(output, bucket == 0))?;
            }
        }
        Ok(())
    }

    fn consume(&self, input: Buffer<u32>, with_break: bool) -> Result<()> {
        let ops = &self.consumer.1;
        if with_break {
            let (live, device) = (self.live_closures.clone(), ops.device().clone());
            live.fetch_add(1, SeqCst);
            let guard = OnDrop::new(move || {
                device.memory().unwrap();
                live.fetch_sub(1, SeqCst);
            });
            // Other threads get their chance in the middle of a replay.
            ops.eager(move |_| guard.stay_owned().inspect(|()| thread::yield_now()))?;
        }
        ops.fill(&input, u32::MAX)
    }
}
