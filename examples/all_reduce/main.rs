//! An all-reduce captured in a step, with an engine and a thread for each visible GPU. With no GPU,
//! two CPU devices stand in.
//!
//! A collective hangs unless every rank issues it, equally often and in the same way. So no rank
//! decides anything alone:
//!
//! 1. Warm up eagerly on every rank. A warm-up hook would not do: it is a real collective, and a
//!    rank that repeats or skips a capture would repeat or skip the hook.
//! 2. Capture the same buckets in the same order, while no collective is running.
//! 3. Vote on each bucket. Unless every rank has its graph, every rank runs it eagerly.
//! 4. Freeze the engine, so that nothing is captured or evicted later.
//! 5. Drop the engines before the communicators.
//!
//! The last rank's capture of one bucket is made to fail, to show the vote at work.

mod collective;
#[path = "../shared/library.rs"]
mod library;
mod model;
mod vote;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{process, thread};

use hipgraph::{Backend, Device, Engine, Error, Foreign, Plan, Result, Stream};

use collective::Communicator;
use model::Model;
use vote::Vote;

/// A bucket here is the number of elements that a step reduces.
const BUCKETS: [usize; 3] = [256, 1024, model::MAX_LEN];
const FAILING_BUCKET: usize = BUCKETS[1];
const STEPS: u32 = 300;
const CPU_RANKS: usize = 2;

/// Every rank must come to the same bucket at each step.
fn schedule() -> impl Iterator<Item = (u32, usize)> {
    (0..STEPS).zip(BUCKETS.into_iter().cycle())
}

fn run_rank(rank: usize, device: &Device, communicator: &Communicator, vote: &Vote) -> Result<()> {
    let engine = Engine::new(device)?;
    let stream = engine.stream();
    let model = Model::new(&engine, rank, communicator)?;
    // An allocation can wait for a collective that is waiting for this rank. So the ranks meet, with
    // idle streams, between allocating and communicating.
    let meet = || stream.synchronize().map(|()| vote.meet());

    meet()?;
    BUCKETS.into_iter().try_for_each(|len| model.step(len))?;
    model.reset()?;
    meet()?;

    let mut graphed = BTreeSet::new();
    for len in BUCKETS {
        let captured = engine.capture(len, || {
            model.step(len)?;
            if len == FAILING_BUCKET && rank + 1 == vote.ranks() {
                fail_the_capture(stream)?;
            }
            Ok(())
        });
        // `capture` also succeeds when only the driver's part failed, so ask what a replay would do.
        let has_graph = captured.is_ok() && engine.plan(len)? == Plan::Replay;
        if vote.unanimous(has_graph) {
            graphed.insert(len);
        } else {
            engine.invalidate(len)?;
        }
    }
    engine.set_frozen(true)?;
    meet()?;

    for (step, len) in schedule() {
        model.set_step(step)?;
        match graphed.contains(&len) {
            true => engine.replay(len)?,
            false => model.step(len)?,
        }
    }
    meet()?;

    let right = model.read_totals()? == model::expected_totals(vote.ranks(), schedule());
    assert!(right, "rank {rank} has wrong sums");
    let replays = engine.stats()?.counters.replays;
    let due = schedule().filter(|(_, len)| *len != FAILING_BUCKET).count();
    assert_eq!(replays, due as u64, "{:#?}", engine.stats_by_bucket()?);
    println!(
        "rank {rank} on {}: right sums after {STEPS} steps; {replays} replays of buckets \
         {graphed:?}, and bucket {FAILING_BUCKET} eager by vote",
        device.info().name
    );
    Ok(())
}

fn fail_the_capture(stream: &Stream) -> Result<()> {
    let call = Foreign::new("failure", |_| Err(Error::other("failed on purpose")));
    // SAFETY: it queues nothing.
    unsafe { stream.foreign(call, &[]) }
}

/// Ends the process if `body` fails: the other ranks would wait for this one for ever.
fn or_exit(body: impl FnOnce() -> Result<()>) {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return,
        Ok(Err(error)) => eprintln!("error: {error}"),
        Err(_already_printed) => {}
    }
    process::exit(1);
}

fn run() -> Result<()> {
    let backend = Device::best()?.info().backend;
    let devices: Vec<_> = match backend {
        Backend::Cpu => (0..CPU_RANKS).map(|_| Device::cpu()).collect(),
        _ => (0..backend.device_count()?)
            .map(|ordinal| Device::open(backend, ordinal))
            .collect::<Result<_>>()?,
    };
    let ranks = devices.len();
    let communicators = Communicator::group(backend, ranks)?;
    match backend {
        Backend::Hip => println!("RCCL on {ranks} GPU(s)"),
        Backend::Cuda => println!("NCCL on {ranks} GPU(s)"),
        _ => println!("no GPU: {ranks} CPU devices, with a sum on the host in place of RCCL"),
    }

    let vote = &Vote::new(ranks);
    thread::scope(|scope| {
        for (rank, (device, communicator)) in devices.iter().zip(&communicators).enumerate() {
            scope.spawn(move || or_exit(|| run_rank(rank, device, communicator, vote)));
        }
    });
    Ok(())
}

fn main() {
    or_exit(run);
}
