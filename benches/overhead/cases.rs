//! The measurements and their targets.

use std::cell::Cell;
use std::cmp::min_by;
use std::time::Duration;

use hipgraph::{Backend, Device, Engine, Error, Result};

use crate::estimate::Estimate;
use crate::heap;
use crate::raw::{Graph, PINNED_SLOTS, Raw, Write};
use crate::table::{Outcome, ratio_row, row};
use crate::timing::{Contender, median, medians, rounds, time};
use crate::work::Work;

/// `replay` may add this much, or this share of the step if that is more.
const REPLAY_ADDS_NS: f64 = 1000.0;
const REPLAY_ADDS_SHARE: f64 = 0.001;
const RUN_NS_PER_LAUNCH: f64 = 200.0;
const CAPTURE_RATIO: f64 = 1.25;
/// "No growth", with room for noise: what the engine adds to a launch in the longest step, over
/// what it adds in the shortest.
const GROWTH_RATIO: f64 = 1.5;
/// "No slower", with room for noise.
const EQUAL_RATIO: f64 = 1.1;

/// Steps queued back to back: the first few warm up, and the rest are timed.
const BURST: (usize, usize) = (3, 5);
const COUNTED_REPLAYS: u32 = 10;
const SHORT_STEP_LAUNCHES: u32 = 10;

pub struct Bench {
    /// `None` on the CPU.
    raw: Option<Raw>,
    work: Work,
    /// The time given to each row.
    budget: Duration,
}

type Step = fn(&Work, &Engine<u32>, u32, u32) -> Result<()>;

/// How a timed step follows others of its kind, as in a loop.
#[derive(Clone, Copy)]
enum Pace {
    BackToBack,
    /// The host has waited for the whole of the last step, and its caches may have gone cold.
    AfterWait,
}

/// Nanoseconds in each round: the engine's, and the raw driver's if there is one.
struct Pair(Vec<f64>, Option<Vec<f64>>);

impl Pair {
    fn excess(&self) -> Estimate {
        Estimate::of_excess(&self.0, self.1.as_deref())
    }

    fn medians(&self) -> (f64, Option<f64>) {
        (median(&self.0), self.1.as_deref().map(median))
    }
}

impl Bench {
    pub fn new(device: &Device, budget: Duration) -> Result<Self> {
        let work = Work::new(device)?;
        let on_gpu = device.info().backend != Backend::Cpu;
        let raw = on_gpu.then(|| Raw::new(&work)).transpose()?;
        Ok(Self { raw, work, budget })
    }

    /// What `replay` adds to a raw graph launch, in time and in calls to the allocator.
    pub fn replay(&self, sizes: [u32; 3]) -> Result<()> {
        let mut heap_calls = 0;
        for launches in sizes {
            let engine = self.work.engine(1, launches)?;
            let replay = || self.work.replay(&engine, 0, launches);
            let whole_step = || self.host_time(|| replay().and_then(|()| self.synchronize()));
            let [step_ns] = medians(Duration::ZERO, [&whole_step])?;
            let limit_ns = REPLAY_ADDS_NS.max(REPLAY_ADDS_SHARE * step_ns);
            for (pace, how) in [
                (Pace::BackToBack, "back to back"),
                (Pace::AfterWait, "after a wait"),
            ] {
                let pair = self.beside_raw_replay(pace, launches, replay)?;
                let (ns, raw) = pair.medians();
                let added = raw.map(|_| Outcome::Time(pair.excess(), limit_ns));
                let case = format!("replay adds {how}, {launches} launches");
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
            let pair = self.beside_raw_replay(Pace::AfterWait, launches, run)?;
            self.work.verify(&engine, 1)?;
            let ((ns, raw), cost) = (pair.medians(), pair.excess().per(launches));
            let case = format!("a hit in run adds per launch, {launches} launches");
            row(&case, Some(ns), raw, Outcome::Time(cost, RUN_NS_PER_LAUNCH));
            costs.push(cost.median);
        }
        growth("what run adds", sizes, &costs);
        Ok(())
    }

    /// `capture`, closure and all, against a raw capture, instantiation and upload.
    pub fn capture(&self, sizes: [u32; 3]) -> Result<()> {
        let mut own_costs = Vec::new();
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
            let pair = match &self.raw {
                None => self.alone(&ours)?,
                Some(raw) => {
                    let theirs = || {
                        let mut graph = None;
                        self.host_time(|| raw.capture(launches).map(|new| graph = Some(new)))
                    };
                    let [ours, theirs] = rounds(self.budget, [&ours, &theirs])?;
                    Pair(ours, Some(theirs))
                }
            };
            let (ns, raw) = pair.medians();
            self.work.verify(&engine, captures.get())?;
            let ratio = raw.map(|raw| Outcome::Ratio(ns / raw, CAPTURE_RATIO));
            let case = format!("capture, {launches} launches");
            row(&case, Some(ns), raw, ratio.unwrap_or(Outcome::Unjudged));
            own_costs.push(pair.excess().per(launches).median);
        }
        // With no raw driver, the back end's cost cannot be told from the engine's.
        if self.raw.is_some() {
            growth("what capture adds", sizes, &own_costs);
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
            let [ns, base] = medians(
                self.budget,
                [&|| round(&full, many / few), &|| round(&small, 1)],
            )?;
            let case = format!("a hit in {name}, {many} cached buckets against {few}");
            ratio_row(&case, ns, base, EQUAL_RATIO);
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
        let [ns, base] = medians(self.budget, [&ours, &theirs])?;
        let case = "a finished step, against a write by a kernel";
        ratio_row(case, ns, base, EQUAL_RATIO);
        work.verify(&engine, 1)
    }

    /// The host time of `step`, and of a raw replay with whichever parameter write is cheaper.
    fn beside_raw_replay(
        &self,
        pace: Pace,
        launches: u32,
        step: impl Fn() -> Result<()>,
    ) -> Result<Pair> {
        let ours = || self.paced(pace, &step);
        let Some(raw) = &self.raw else {
            return self.alone(&ours);
        };
        // A graph each, so that no exec is launched more often than the engine's.
        let (first, second) = (raw.capture(launches)?, raw.capture(launches)?);
        let theirs = |graph: &Graph, write| {
            // SAFETY: each turn starts from an idle stream, and sends at most a burst of values.
            let step = || unsafe { graph.replay(write, self.work.next_value(launches)) };
            self.paced(pace, &step)
        };
        let by_kernel = || theirs(&first, Write::Kernel);
        let by_copy = || theirs(&second, Write::Copy);
        let [ours, by_kernel, by_copy] = rounds(self.budget, [&ours, &by_kernel, &by_copy])?;
        let cheaper = min_by(by_kernel, by_copy, |a, b| median(a).total_cmp(&median(b)));
        Ok(Pair(ours, Some(cheaper)))
    }

    fn alone(&self, ours: Contender) -> Result<Pair> {
        rounds(self.budget, [ours]).map(|[ours]| Pair(ours, None))
    }

    /// One turn of a contender, and the host time of its typical step.
    fn paced(&self, pace: Pace, step: &dyn Fn() -> Result<()>) -> Result<Duration> {
        self.synchronize()?;
        match pace {
            Pace::AfterWait => step().and_then(|()| self.host_time(step)),
            Pace::BackToBack => {
                (0..BURST.0).try_for_each(|_| step())?;
                let mut times = [Duration::ZERO; BURST.1];
                for elapsed in &mut times {
                    *elapsed = time(step)?;
                }
                times.sort_unstable();
                Ok(times[BURST.1 / 2])
            }
        }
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
    ratio_row(&case, last, first, GROWTH_RATIO);
}
