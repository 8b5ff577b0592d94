//! The measurements and their targets.

use std::cell::Cell;
use std::time::Duration;

use hipgraph::{Backend, Device, Engine, Error, Result};

use crate::heap;
use crate::raw::{Graph, PINNED_SLOTS, Raw, Write};
use crate::table::{Outcome, row};
use crate::timing::{medians, time};
use crate::work::Work;

const REPLAY_ADDS_NS: f64 = 1000.0;
const RUN_NS_PER_LAUNCH: f64 = 200.0;
const CAPTURE_RATIO: f64 = 1.25;
/// How much more a launch may cost in the longest step than in the shortest.
const GROWTH_RATIO: f64 = 1.5;
/// "No slower", with room for noise.
const EQUAL_RATIO: f64 = 1.1;

/// The time given to each row.
const BUDGET: Duration = Duration::from_millis(500);
const COUNTED_REPLAYS: u32 = 10;
const SHORT_STEP_LAUNCHES: u32 = 10;

pub struct Bench {
    /// `None` on the CPU.
    raw: Option<Raw>,
    work: Work,
}

type Step = fn(&Work, &Engine<u32>, u32, u32) -> Result<()>;

/// What the stream is doing when the timed step is queued.
#[derive(Clone, Copy)]
enum Start {
    /// Nothing: the host has just waited for a whole step, and its caches may have gone cold.
    Idle,
    /// The same step, queued just before.
    Busy,
}

impl Bench {
    pub fn new(device: &Device) -> Result<Self> {
        let work = Work::new(device)?;
        let on_gpu = device.info().backend != Backend::Cpu;
        let raw = on_gpu.then(|| Raw::new(&work)).transpose()?;
        Ok(Self { raw, work })
    }

    /// What `replay` adds to a raw graph launch, in time and in calls to the allocator.
    pub fn replay(&self, sizes: [u32; 3]) -> Result<()> {
        let mut heap_calls = 0;
        for launches in sizes {
            let engine = self.work.engine(1, launches)?;
            let replay = || self.work.replay(&engine, 0, launches);
            for (start, stream) in [(Start::Idle, "an idle"), (Start::Busy, "a busy")] {
                let (ns, raw) = self.beside_raw_replay(start, launches, replay)?;
                let added = raw.map(|raw| Outcome::Time(ns - raw, REPLAY_ADDS_NS));
                let case = format!("replay adds on {stream} stream, {launches} launches");
                row(&case, Some(ns), raw, added.unwrap_or(Outcome::Unjudged));
            }
            for _ in 0..COUNTED_REPLAYS {
                self.synchronize()?;
                heap_calls += heap_calls_in(replay)?;
            }
            self.work.verify(&engine, 1)?;
        }
        if heap_calls_in(|| self.work.engine(1, 1).map(drop))? == 0 {
            return Err(Error::other("the allocator's count misses even a capture"));
        }
        let case = "replay, heap allocations and frees";
        row(case, None, None, Outcome::Count(heap_calls));
        Ok(())
    }

    /// What a hit in `run` adds for each launch that it records and compares.
    pub fn run(&self, sizes: [u32; 3]) -> Result<()> {
        let mut costs = Vec::new();
        for launches in sizes {
            let engine = self.work.engine(0, launches)?;
            let run = || self.work.run(&engine, 0, launches);
            let (ns, raw) = self.beside_raw_replay(Start::Idle, launches, run)?;
            self.work.verify(&engine, 1)?;
            let cost = (ns - raw.unwrap_or(0.0)) / f64::from(launches);
            let case = format!("a hit in run adds per launch, {launches} launches");
            row(&case, Some(ns), raw, Outcome::Time(cost, RUN_NS_PER_LAUNCH));
            costs.push(cost);
        }
        growth("run", sizes, &costs);
        Ok(())
    }

    /// `capture`, closure and all, against a raw capture, instantiation and upload.
    pub fn capture(&self, sizes: [u32; 3]) -> Result<()> {
        let (mut costs, mut raw_costs) = (Vec::new(), Vec::new());
        for launches in sizes {
            let (engine, captures) = (self.work.engine(0, launches)?, Cell::new(0));
            // Each side destroys its graph before the other's turn, and outside the timing.
            let ours = || {
                let capture = || engine.capture(0, || self.work.step(launches));
                let elapsed = self.host_time(capture)?;
                captures.set(captures.get() + 1);
                engine.invalidate(0)?;
                self.work.stream.synchronize().map(|()| elapsed)
            };
            let (ns, raw) = match &self.raw {
                None => (medians(BUDGET, [&ours])?[0], None),
                Some(raw) => {
                    let theirs = || {
                        let mut graph = None;
                        self.host_time(|| raw.capture(launches).map(|new| graph = Some(new)))
                    };
                    let [ns, raw] = medians(BUDGET, [&ours, &theirs])?;
                    (ns, Some(raw))
                }
            };
            self.work.verify(&engine, captures.get())?;
            let ratio = raw.map(|raw| Outcome::Ratio(ns / raw, CAPTURE_RATIO));
            let case = format!("capture, {launches} launches");
            row(&case, Some(ns), raw, ratio.unwrap_or(Outcome::Unjudged));
            costs.push(ns / f64::from(launches));
            raw_costs.extend(raw.map(|raw| raw / f64::from(launches)));
        }
        growth("capture", sizes, &costs);
        if !raw_costs.is_empty() {
            growth("raw capture", sizes, &raw_costs);
        }
        Ok(())
    }

    /// A hit in a full cache against one in a small cache. Both go round the same number of
    /// buckets, so that the driver meets as many graphs on each side.
    pub fn cached_buckets(&self, [few, many]: [u32; 2]) -> Result<()> {
        let (work, launches) = (&self.work, SHORT_STEP_LAUNCHES);
        let (small, full) = (work.engine(few, launches)?, work.engine(many, launches)?);
        for (name, step) in [("replay", Work::replay as Step), ("run", Work::run)] {
            let round = |engine, stride| {
                let hit = |turn| self.host_time(|| step(work, engine, turn * stride, launches));
                Ok((0..few).map(hit).sum::<Result<Duration>>()? / few)
            };
            let [ns, base] = medians(BUDGET, [&|| round(&full, many / few), &|| round(&small, 1)])?;
            let case = format!("a hit in {name}, {many} cached buckets against {few}");
            row(
                &case,
                Some(ns),
                Some(base),
                Outcome::Ratio(ns / base, EQUAL_RATIO),
            );
        }
        work.verify(&small, few)?;
        work.verify(&full, many)
    }

    /// The device's side of a parameter write: the engine against a raw write by a kernel, over
    /// `steps` short steps in a row, until the device has finished them.
    pub fn parameter_write(&self, steps: u32) -> Result<()> {
        let Some(raw) = &self.raw else {
            return Ok(());
        };
        assert!(steps < PINNED_SLOTS);
        let (work, launches) = (&self.work, SHORT_STEP_LAUNCHES);
        let (engine, graph) = (work.engine(1, launches)?, raw.capture(launches)?);
        let burst = |step: &dyn Fn() -> Result<()>| {
            let all = || (0..steps).try_for_each(|_| step());
            Ok(self.host_time(|| all().and_then(|()| raw.synchronize()))? / steps)
        };
        let ours = || burst(&|| work.replay(&engine, 0, launches));
        // SAFETY: a burst starts on an idle stream, and has fewer values than there are slots.
        let theirs =
            || burst(&|| unsafe { graph.replay(Write::Kernel, work.next_value(launches)) });
        let [ns, base] = medians(BUDGET, [&ours, &theirs])?;
        let case = "a finished step, against a write by a kernel";
        row(
            case,
            Some(ns),
            Some(base),
            Outcome::Ratio(ns / base, EQUAL_RATIO),
        );
        work.verify(&engine, 1)
    }

    /// The host time of `step`, and of a raw replay with whichever parameter write is cheaper.
    fn beside_raw_replay(
        &self,
        start: Start,
        launches: u32,
        step: impl Fn() -> Result<()>,
    ) -> Result<(f64, Option<f64>)> {
        let timed = |step: &dyn Fn() -> Result<()>| match start {
            Start::Idle => self.host_time(step),
            Start::Busy => self.host_time(step).and_then(|_| time(step)),
        };
        let ours = || timed(&step);
        let Some(raw) = &self.raw else {
            return Ok((medians(BUDGET, [&ours])?[0], None));
        };
        // A graph each, so that no exec is launched more often than the engine's.
        let (first, second) = (raw.capture(launches)?, raw.capture(launches)?);
        let theirs = |graph: &Graph, write| {
            // SAFETY: each timing starts from an idle stream, and sends at most two values.
            timed(&|| unsafe { graph.replay(write, self.work.next_value(launches)) })
        };
        let by_kernel = || theirs(&first, Write::Kernel);
        let by_copy = || theirs(&second, Write::Copy);
        let [ns, by_kernel, by_copy] = medians(BUDGET, [&ours, &by_kernel, &by_copy])?;
        Ok((ns, Some(by_kernel.min(by_copy))))
    }

    /// Times `body` from an idle stream, so that it never waits for room in the queue.
    fn host_time(&self, body: impl FnOnce() -> Result<()>) -> Result<Duration> {
        self.synchronize()?;
        time(body)
    }

    fn synchronize(&self) -> Result<()> {
        match &self.raw {
            Some(raw) => raw.synchronize(),
            None => self.work.stream.synchronize(),
        }
    }
}

fn heap_calls_in(body: impl FnOnce() -> Result<()>) -> Result<u64> {
    let before = heap::calls();
    body().map(|()| heap::calls() - before)
}

fn growth(what: &str, [shortest, _, longest]: [u32; 3], costs: &[f64]) {
    let (first, last) = (costs[0], costs[2]);
    let case = format!("{what} per launch, {longest} launches against {shortest}");
    row(
        &case,
        Some(last),
        Some(first),
        Outcome::Ratio(last / first, GROWTH_RATIO),
    );
}
