//! The set of streams that have used a resource. It keeps none of them alive: one that has gone
//! has finished all its work.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::timeline::WeakMark;
use super::{Mark, Timeline};
use crate::Result;
use crate::backend::Raw;
use crate::sync::{Mutex, Rank, thread};

/// The points that streams must pass before a resource is free.
pub(crate) type Marks = SmallVec<[Mark; 1]>;

pub(crate) struct Users {
    /// The id of a user that has nothing to wait for, so that repeated use takes no lock.
    latest: AtomicU64,
    list: Mutex<UserList>,
}

#[derive(Default)]
struct UserList {
    users: SmallVec<[User; 1]>,
    /// When the present contents are ready.
    ready: Option<WeakMark>,
    /// How many times the resource has been given contents.
    version: u64,
}

struct User {
    timeline: Weak<Timeline>,
    /// The version that its later work is ordered after.
    version: u64,
}

impl UserList {
    fn user(&mut self, timeline: &Arc<Timeline>) -> &mut User {
        let is_it = |user: &User| user.timeline.as_ptr() == Arc::as_ptr(timeline);
        let index = self.users.iter().position(is_it).unwrap_or_else(|| {
            self.users.retain(|user| user.timeline.strong_count() > 0);
            self.users.push(User {
                timeline: Arc::downgrade(timeline),
                version: 0,
            });
            self.users.len() - 1
        });
        &mut self.users[index]
    }
}

impl Default for Users {
    fn default() -> Self {
        Self {
            latest: 0.into(),
            list: Mutex::new(Rank::Users, UserList::default()),
        }
    }
}

impl Users {
    /// Notes a user. A stream that is new to the resource's contents first waits until they are
    /// ready. Inside the driver's capture it cannot, so the caller adds it again afterwards.
    #[inline]
    pub fn add(&self, timeline: &Arc<Timeline>) -> Result<()> {
        while self.latest.load(Acquire) != timeline.id {
            let mut list = self.list.lock();
            let version = list.version;
            if list.user(timeline).version == version {
                self.latest.store(timeline.id, Release);
                break;
            }
            let ready = list.ready.as_ref().and_then(WeakMark::upgrade);
            drop(list);
            if ready.is_some() && thread::in_capture() {
                break;
            }
            ready.map_or(Ok(()), |ready| timeline.wait_for(&ready))?;
            self.list.lock().user(timeline).version = version;
        }
        Ok(())
    }

    pub fn includes(&self, timeline: &Arc<Timeline>) -> bool {
        let is_it = |user: &User| user.timeline.as_ptr() == Arc::as_ptr(timeline);
        self.list.lock().users.iter().any(is_it)
    }

    /// Notes a user that has no need of the contents.
    pub fn note(&self, timeline: &Arc<Timeline>) {
        self.list.lock().user(timeline);
    }

    /// Says that `timeline` uses the resource, and that it is ready once that stream has done what
    /// it holds now: the work of the memory's last owner, and whatever gives it its first contents.
    pub fn ready_after(&self, timeline: &Arc<Timeline>) {
        let mut list = self.list.lock();
        list.ready = Some(timeline.mark().downgrade());
        list.version += 1;
        list.user(timeline).version = list.version;
        self.latest.store(timeline.id, Release);
    }

    /// Calls `work` with the users' streams. No other becomes a user meanwhile.
    pub fn with_streams<R>(&self, work: impl FnOnce(Vec<Raw>) -> R) -> R {
        let list = self.list.lock();
        let timelines = list.users.iter().filter_map(|it| it.timeline.upgrade());
        work(timelines.map(|timeline| timeline.raw).collect())
    }

    /// The present end of each user's work.
    pub fn marks(&self) -> Marks {
        let list = self.list.lock();
        let timelines = list.users.iter().filter_map(|it| it.timeline.upgrade());
        let marks = timelines.map(|timeline| timeline.mark());
        marks.filter(|mark| !mark.is_known_done()).collect()
    }
}
