//! A driver stream and how far it has got.
//!
//! Events divide a stream's work into numbered epochs. A [`Mark`] names an epoch without calling
//! the driver, so any `Drop` can take one; the event is recorded when someone first asks about it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::Result;
use crate::backend::{Driver, EventUse, Raw};
use crate::sync::{Guard, Mutex, Rank, thread};

/// With this many events outstanding, recording another first recycles those that have passed.
const BUSY_EVENTS: usize = 16;

/// How a thread waits for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitMode {
    /// Polls without pause: the lowest latency, and a whole core.
    Spin,
    /// Polls, and lets other threads run in between.
    Yield,
    /// Sleeps until the driver wakes it.
    Block,
}

/// A driver event, destroyed on drop.
pub(crate) struct OwnedEvent {
    driver: Arc<dyn Driver>,
    pub raw: Raw,
}

impl OwnedEvent {
    pub fn new(driver: &Arc<dyn Driver>, purpose: EventUse) -> Result<Self> {
        Ok(Self {
            raw: driver.event_create(purpose)?,
            driver: driver.clone(),
        })
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        let _ = self.driver.event_destroy(self.raw);
    }
}

#[derive(Default)]
pub(crate) struct Events {
    /// In the order of their epochs. A blocked waiter shares its event, which is then not reused.
    recorded: VecDeque<(u64, Arc<OwnedEvent>)>,
    spare: Vec<Arc<OwnedEvent>>,
}

pub(crate) struct Timeline {
    pub id: u64,
    pub raw: Raw,
    pub driver: Arc<dyn Driver>,
    wait_mode: WaitMode,
    /// The epoch that the next event will close.
    open_epoch: AtomicU64,
    done_epoch: AtomicU64,
    /// Whether work has been queued since the last event.
    has_work: AtomicBool,
    /// Whether others hold the raw handle, and may queue work unseen.
    exposed: AtomicBool,
    /// Whether a capture may begin on it at any time.
    is_captured: AtomicBool,
    closed: AtomicBool,
    events: Mutex<Events>,
    borrowed: bool,
}

impl Timeline {
    /// Makes a stream, or takes the one that is lent.
    pub fn new(
        driver: Arc<dyn Driver>,
        wait_mode: WaitMode,
        borrowed: Option<Raw>,
    ) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let raw = borrowed.map_or_else(|| driver.stream_create(), Ok)?;
        Ok(Arc::new(Self {
            id: NEXT_ID.fetch_add(1, SeqCst),
            raw,
            driver,
            wait_mode,
            open_epoch: 1.into(),
            done_epoch: 0.into(),
            has_work: false.into(),
            exposed: borrowed.is_some().into(),
            is_captured: borrowed.is_some().into(),
            closed: false.into(),
            events: Mutex::new(Rank::Events, Events::default()),
            borrowed: borrowed.is_some(),
        }))
    }

    pub fn is_borrowed(&self) -> bool {
        self.borrowed
    }

    fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    /// Call after queueing anything, and before letting go of what it uses.
    #[inline]
    pub fn note_work(&self) {
        self.has_work.store(true, Release);
    }

    pub fn expose(&self) -> Raw {
        self.exposed.store(true, SeqCst);
        self.raw
    }

    /// Call before the driver captures this very stream.
    pub fn expect_captures(&self) {
        self.expose();
        self.is_captured.store(true, SeqCst);
    }

    /// The end of the work queued so far. Calls nothing.
    pub fn mark(self: &Arc<Self>) -> Mark {
        let busy = self.has_work.load(SeqCst) || self.exposed.load(SeqCst);
        Mark {
            epoch: self.open_epoch.load(SeqCst) - u64::from(!busy),
            timeline: self.clone(),
        }
    }

    /// As `mark`, but records the event at once, so that later work does not delay it.
    pub fn mark_now(self: &Arc<Self>) -> Result<Mark> {
        let mark = self.mark();
        if !mark.is_known_done() {
            self.event_for(&mut self.events.lock(), mark.epoch)?;
        }
        Ok(mark)
    }

    /// Makes events ahead of need, so that the first laps of a staging ring do not allocate.
    pub fn stock_events(&self) -> Result<()> {
        let mut events = self.events.lock();
        events.recorded.reserve(2 * BUSY_EVENTS);
        events.spare.reserve(2 * BUSY_EVENTS);
        while events.spare.len() + events.recorded.len() < BUSY_EVENTS {
            let event = self.new_event()?;
            events.spare.push(event);
        }
        Ok(())
    }

    /// Keeps other threads from recording or polling this stream's events during a capture of it.
    pub fn hold_events(&self) -> Guard<'_, Events> {
        self.events.lock()
    }

    /// Makes this stream's later work wait for `mark`, without blocking the host.
    pub fn wait_for(&self, mark: &Mark) -> Result<()> {
        let other = &mark.timeline;
        if other.id != self.id && !mark.is_known_done() {
            let event = other.event_for(&mut other.events.lock(), mark.epoch)?;
            self.driver.stream_wait_event(self.raw, event.raw)?;
            self.note_work();
        }
        Ok(())
    }

    /// Waits for everything queued. Nothing may be queued afterwards.
    pub fn close(self: &Arc<Self>) {
        self.mark().settle();
        self.closed.store(true, Release);
        *self.events.lock() = Events::default();
    }

    fn new_event(&self) -> Result<Arc<OwnedEvent>> {
        let purpose = match self.wait_mode {
            WaitMode::Block => EventUse::Block,
            _ => EventUse::Poll,
        };
        OwnedEvent::new(&self.driver, purpose).map(Arc::new)
    }

    /// The first event that closes `epoch` or a later one, recorded now if there is none.
    fn event_for(&self, events: &mut Events, epoch: u64) -> Result<Arc<OwnedEvent>> {
        let index = events.recorded.partition_point(|(at, _)| *at < epoch);
        if let Some((_, event)) = events.recorded.get(index) {
            return Ok(event.clone());
        }
        if events.recorded.len() >= BUSY_EVENTS {
            self.advance(events, u64::MAX)?;
        }
        let event = events.spare.pop().map_or_else(|| self.new_event(), Ok)?;
        // In this order, a concurrent `mark` can name a later epoch than it needs, never an earlier.
        let epoch = self.open_epoch.fetch_add(1, SeqCst);
        self.has_work.store(false, SeqCst);
        self.driver.event_record(event.raw, self.raw)?;
        events.recorded.push_back((epoch, event.clone()));
        Ok(event)
    }

    /// Retires the events that have passed, as far as `epoch`. Polls none while a capture is open.
    fn advance(&self, events: &mut Events, epoch: u64) -> Result<()> {
        let gate = self.driver.capture_gate().map(|gate| gate.try_read());
        let may_poll = !matches!(gate, Some(None));
        while let Some((at, event)) = events.recorded.front() {
            let done = self.done_epoch.load(Acquire);
            if *at > done && !(done < epoch && may_poll && self.driver.event_query(event.raw)?) {
                break;
            }
            self.done_epoch.fetch_max(*at, SeqCst);
            let passed = events.recorded.pop_front().map(|(_, event)| event);
            let unshared = passed.filter(|event| Arc::strong_count(event) == 1);
            if events.spare.len() < 2 * BUSY_EVENTS {
                events.spare.extend(unshared);
            }
        }
        Ok(())
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // HIP's events point at their stream, so they go first.
        *self.events.get_mut() = Events::default();
        if !self.is_borrowed() {
            let _ = self.driver.stream_destroy(self.raw);
        }
    }
}

/// A point in one stream's work.
#[derive(Clone)]
pub(crate) struct Mark {
    pub timeline: Arc<Timeline>,
    epoch: u64,
}

/// A [`Mark`] that lets its stream be destroyed.
pub(super) struct WeakMark(Weak<Timeline>, u64);

impl WeakMark {
    /// `None` once the stream has gone.
    pub fn upgrade(&self) -> Option<Mark> {
        Some(Mark {
            timeline: self.0.upgrade()?,
            epoch: self.1,
        })
    }
}

impl Mark {
    pub(super) fn downgrade(&self) -> WeakMark {
        WeakMark(Arc::downgrade(&self.timeline), self.epoch)
    }

    /// Whether the stream is known to have passed this point. Calls nothing.
    pub fn is_known_done(&self) -> bool {
        self.timeline.done_epoch.load(Acquire) >= self.epoch || self.timeline.is_closed()
    }

    /// Asks the driver. Never blocks: while a capture is in the way, the answer is no.
    pub fn poll(&self) -> Result<bool> {
        let timeline = &self.timeline;
        if !self.is_known_done()
            && !thread::in_capture()
            && let Some(mut events) = timeline.events.try_lock()
        {
            timeline.event_for(&mut events, self.epoch)?;
            timeline.advance(&mut events, self.epoch)?;
        }
        Ok(self.is_known_done())
    }

    pub fn wait(&self) -> Result<()> {
        thread::outside_capture("wait")?;
        let timeline = &self.timeline;
        while !self.poll()? {
            match timeline.wait_mode {
                WaitMode::Spin => std::hint::spin_loop(),
                WaitMode::Yield => std::thread::yield_now(),
                // A blocked wait would spoil a capture that begins on the stream.
                WaitMode::Block if timeline.is_captured.load(SeqCst) => {
                    std::thread::sleep(Duration::from_micros(50));
                }
                WaitMode::Block => {
                    let event = timeline.event_for(&mut timeline.events.lock(), self.epoch)?;
                    timeline.driver.event_synchronize(event.raw)?;
                    timeline.done_epoch.fetch_max(self.epoch, SeqCst);
                }
            }
        }
        Ok(())
    }

    /// Waits where an error cannot be reported. If both ways fail, the device runs nothing more.
    pub fn settle(&self) {
        assert!(
            !thread::in_capture(),
            "a wait is put off until the capture ends"
        );
        if self.wait().is_err() {
            let _ = self.timeline.driver.stream_synchronize(self.timeline.raw);
        }
    }
}
