//! Side streams that branch off and join again.
//!
//! A graph is always one chain, because on HIP any branch loses the prebuilt dispatch packets.

use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;

use super::Stream;
use super::step::Target;
use crate::Result;

/// A stream that starts where its parent was at [`Stream::fork`]. Dropping it joins it.
///
/// Eagerly it runs beside its parent. In a recorded step, its work takes its turn in the one chain.
#[derive(Debug)]
pub struct Fork<'a> {
    parent: &'a Stream,
    /// `None` in a recording, and after the join.
    side: Option<Stream>,
}

impl Stream {
    /// Branches off a side stream. Parameters cannot be set until it has joined.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn fork(&self) -> Result<Fork<'_>> {
        let start = self.route(|target| match target {
            Target::Recording(_) => Ok(None),
            Target::Driver(queue) => {
                self.flush_params(queue)?;
                self.timeline().mark_now().map(Some)
            }
        })?;
        let side = start.map(|start| {
            let idle = self.0.idle_forks.lock().pop();
            let side = idle.map_or_else(|| Self::new(self.device(), None, Some(self)), Ok)?;
            side.timeline().wait_for(&start)?;
            self.0.params.open_forks.fetch_add(1, SeqCst);
            Ok(side)
        });
        Ok(Fork {
            parent: self,
            side: side.transpose()?,
        })
    }
}

impl Fork<'_> {
    /// Makes the parent's later work wait for this fork's. The host does not wait.
    ///
    /// # Errors
    /// If the driver fails; the host has then waited in the parent's place.
    pub fn join(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        let Some(side) = self.side.take() else {
            return Ok(());
        };
        let (parent, end) = (self.parent, side.timeline().mark());
        let joined = (parent.lock_queue()).and_then(|_queue| parent.timeline().wait_for(&end));
        if joined.is_err() {
            end.settle();
        }
        parent.0.params.open_forks.fetch_sub(1, SeqCst);
        parent.0.idle_forks.lock().push(side);
        joined
    }
}

impl Deref for Fork<'_> {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        self.side.as_ref().unwrap_or(self.parent)
    }
}

impl Drop for Fork<'_> {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
