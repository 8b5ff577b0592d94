//! Wakes the tasks that await the device, on any executor. One thread polls for all of them, and
//! lives only while some are waiting.

use std::task::{Poll, Waker};
use std::thread;
use std::time::Duration;

use crate::memory::Mark;
use crate::sync::{Mutex, Rank};
use crate::{Error, Result};

const PAUSE: Duration = Duration::from_micros(20);
/// The thread ends after this many pauses with nothing to watch.
const IDLE_PAUSES: u32 = 1000;

/// The new arrivals; `None` while there is no thread.
static ARRIVALS: Mutex<Option<Vec<(Mark, Waker)>>> = Mutex::new(Rank::Waiters, None);

pub(super) fn poll(mark: &Mark, waker: &Waker) -> Poll<Result<()>> {
    if mark.poll()? {
        return Poll::Ready(Ok(()));
    }
    let arrival = (mark.clone(), waker.clone());
    let mut arrivals = ARRIVALS.lock();
    if arrivals.is_none() {
        let thread = thread::Builder::new().name("hipgraph-waiter".into());
        thread.spawn(watch).map_err(Error::other)?;
    }
    arrivals.get_or_insert_default().push(arrival);
    Poll::Pending
}

fn watch() {
    let (mut watched, mut idle) = (Vec::new(), 0);
    loop {
        {
            let mut arrivals = ARRIVALS.lock();
            watched.append(arrivals.get_or_insert_default());
            idle = if watched.is_empty() { idle + 1 } else { 0 };
            if idle > IDLE_PAUSES {
                *arrivals = None;
                return;
            }
        }
        // After a failure the task polls again, and so meets the error itself.
        let ended = watched.extract_if(.., |(mark, _)| !matches!(mark.poll(), Ok(false)));
        ended.for_each(|(_, waker)| waker.wake());
        thread::sleep(PAUSE);
    }
}
