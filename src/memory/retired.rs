//! Resources that have no owner left, but that the device may still be using: execs, modules,
//! foreign closures and the owners of borrowed memory. Later calls drop those that have finished.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::in_flight::InFlight;
use super::{Mark, Marks, Timeline};
use crate::Result;
use crate::sync::{Mutex, Rank, Section, thread};

/// Each time this many more things have been retired, the finished ones are dropped.
const BATCH: u64 = 32;
/// Dropping one resource may retire others. A trim follows such a chain this far.
const TRIM_ROUNDS: usize = 4;
/// How long a device goes without a call before the sweeper takes it for abandoned.
const SWEEP_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Retired(Mutex<RetiredList>);

#[derive(Default)]
struct RetiredList {
    /// Each with its place in the order of retirement.
    waiting: InFlight<(u64, Box<dyn Send>)>,
    retirements: u64,
    /// How many times a call has looked for finished resources.
    looks: u64,
    has_sweeper: bool,
}

impl Retired {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Rank::Retired, RetiredList::default())))
    }

    /// Drops `resource` once every mark has passed. Waits for nothing.
    pub fn add(&self, marks: Marks, resource: impl Send + 'static) {
        let is_finished = marks.iter().all(Mark::is_known_done);
        let mut list = self.0.lock();
        list.retirements += 1;
        let number = list.retirements;
        list.waiting.push(marks, (number, Box::new(resource)));
        drop(list);
        if is_finished || number.is_multiple_of(BATCH) {
            self.drop_finished();
        }
    }

    /// Drops what the device has finished with, oldest first: an exec before the module that it
    /// names, and before the closures that own its libraries.
    pub fn drop_finished(&self) {
        if thread::in_capture() {
            return;
        }
        let _whole_batch_first = Section::enter();
        let mut list = self.0.lock();
        list.looks += 1;
        let mut finished = list.waiting.take_finished();
        drop(list);
        finished.sort_unstable_by_key(|(number, _)| *number);
    }

    /// Waits for the device, and drops everything.
    pub fn trim(&self) -> Result<()> {
        for _ in 0..TRIM_ROUNDS {
            let marks: Vec<Mark> = self.0.lock().waiting.marks().cloned().collect();
            marks.iter().try_for_each(Mark::wait)?;
            self.drop_finished();
        }
        Ok(())
    }

    /// Makes sure that what waits now is dropped even if no call ever comes again.
    ///
    /// A stream's last clone waits and drops everything. But when a retired closure owns a clone,
    /// no clone that the user drops is the last. A thread then watches for the device to go unused.
    pub fn ensure_dropped(self: &Arc<Self>) {
        if self.0.lock().waiting.is_empty() {
            return;
        }
        self.drop_finished();
        let mut list = self.0.lock();
        if !list.waiting.is_empty() && !list.has_sweeper {
            let (retired, looks) = (Arc::downgrade(self), list.looks);
            let sweeper = std::thread::Builder::new().name("hipgraph-sweeper".into());
            list.has_sweeper = sweeper.spawn(move || sweep(&retired, looks)).is_ok();
        }
    }
}

fn sweep(retired: &Weak<Retired>, mut looks: u64) {
    loop {
        std::thread::sleep(SWEEP_AFTER);
        let Some(retired) = retired.upgrade() else {
            return;
        };
        let mut list = retired.0.lock();
        let is_in_use = std::mem::replace(&mut looks, list.looks) != list.looks;
        if is_in_use {
            continue;
        }
        // The owner of a borrowed stream may be capturing it, and a poll would spoil that.
        let borrows = list.waiting.marks().any(|mark| mark.timeline.is_borrowed());
        if borrows || list.waiting.is_empty() {
            list.has_sweeper = false;
            return;
        }
        drop(list);
        // The panic hook has reported a user's panic, and there is no caller to hand it to.
        let _ = catch_unwind(AssertUnwindSafe(|| retired.drop_finished()));
        looks += 1;
    }
}

/// Something that a stream's queued work uses. Dropping it, on any path, retires it behind that work.
pub(crate) struct Retiring<T: Send + 'static> {
    resource: Option<T>,
    retired: Arc<Retired>,
    timeline: Arc<Timeline>,
}

impl Retired {
    pub fn guard<T: Send>(self: &Arc<Self>, timeline: &Arc<Timeline>, resource: T) -> Retiring<T> {
        Retiring {
            resource: Some(resource),
            retired: self.clone(),
            timeline: timeline.clone(),
        }
    }
}

impl<T: Send> Deref for Retiring<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.resource.as_ref().expect("only `drop` takes it")
    }
}

impl<T: Send> DerefMut for Retiring<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.resource.as_mut().expect("only `drop` takes it")
    }
}

impl<T: Send> Drop for Retiring<T> {
    fn drop(&mut self) {
        let marks = [self.timeline.mark()].into();
        self.retired.add(marks, self.resource.take());
    }
}
