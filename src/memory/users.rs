//! The set of streams that have used a resource. It keeps none of them alive: one that has gone
//! has finished all its work.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::timeline::WeakMark;
use super::{Mark, Timeline};
use crate::Result;

/// The points that streams must pass before a resource is free.
pub(crate) type Marks = SmallVec<[Mark; 1]>;

#[derive(Default)]
pub(crate) struct Users {
    /// The id of a user that has nothing to wait for, so that repeated use takes no lock.
    latest: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    users: SmallVec<[User; 1]>,
    ready: Option<WeakMark>,
}

struct User {
    timeline: Weak<Timeline>,
    /// Whether its later work is ordered after `ready`.
    has_waited: bool,
}

impl Users {
    /// Notes a user. A stream that is new to the resource's contents first waits until they are
    /// ready.
    #[inline]
    pub fn add(&self, timeline: &Arc<Timeline>) -> Result<()> {
        if self.latest.load(Acquire) == timeline.id {
            return Ok(());
        }
        let State { users, ready } = &mut *self.state.lock();
        let is_it = |user: &User| user.timeline.as_ptr() == Arc::as_ptr(timeline);
        if !users.iter().any(|user| is_it(user) && user.has_waited) {
            if let Some(ready) = ready.as_ref().and_then(WeakMark::upgrade) {
                timeline.wait_for(&ready)?;
            }
            users.retain(|user| !is_it(user) && user.timeline.strong_count() > 0);
            users.push(User {
                timeline: Arc::downgrade(timeline),
                has_waited: true,
            });
        }
        self.latest.store(timeline.id, Release);
        Ok(())
    }

    /// Says that the resource is ready once `timeline` has done what it holds now: the work of the
    /// memory's last owner, and whatever gives it its first contents.
    pub fn ready_after(&self, timeline: &Arc<Timeline>) {
        let mut state = self.state.lock();
        state.ready = Some(timeline.mark().downgrade());
        for user in &mut state.users {
            user.has_waited = user.timeline.as_ptr() == Arc::as_ptr(timeline);
        }
        if self.latest.load(Acquire) != timeline.id {
            self.latest.store(0, Release);
        }
    }

    /// The present end of each user's work.
    pub fn marks(&self) -> Marks {
        let state = self.state.lock();
        let timelines = state.users.iter().filter_map(|it| it.timeline.upgrade());
        let marks = timelines.map(|timeline| timeline.mark());
        marks.filter(|mark| !mark.is_known_done()).collect()
    }
}
