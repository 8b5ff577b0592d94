//! A side stream, from where it branches off until it joins.
//!
//! It reads the parameters of the streams that it branched from, so those cannot be set meanwhile.
//! After the join it is an ordinary stream, which matters if the user has kept a clone.

use std::sync::Arc;

use super::Queue;
use crate::Result;
use crate::sync::drop_later;
use crate::sync::thread::in_capture;

/// Dropping it joins it.
pub(crate) struct OpenFork {
    parent: Arc<Queue>,
    /// `None` once it has joined.
    side: Option<Arc<Queue>>,
}

impl OpenFork {
    /// Returns the fork and its stream.
    pub fn new(parent: &Arc<Queue>) -> Result<(Self, Arc<Queue>)> {
        let mut issuer = parent.lock()?;
        let idle = issuer.state.idle_forks.pop();
        let mut tables = issuer.state.inherited_params.clone();
        drop(issuer);
        tables.push(parent.params.clone());

        let side = idle.map_or_else(|| Queue::new(&parent.device, None), Ok)?;
        (tables.iter()).for_each(|table| table.open_fork(&side.timeline));
        side.state.lock().inherited_params = tables;
        let fork = Self {
            parent: parent.clone(),
            side: Some(side.clone()),
        };
        parent.lock()?.flush_params()?;
        side.timeline.wait_for(&parent.timeline.mark_now()?)?;
        Ok((fork, side))
    }

    /// Makes the parent's later work wait for the fork's. If that fails, the host waits.
    pub fn join(&mut self) -> Result<()> {
        let Some(side) = self.side.take() else {
            return Ok(());
        };
        let parent = &self.parent;
        if in_capture() {
            let (parent, side) = (parent.clone(), Some(side));
            drop_later(Self { parent, side });
            return Ok(());
        }
        let tables = std::mem::take(&mut side.state.lock().inherited_params);
        let end = side.timeline.mark();
        let joined = (parent.lock()).and_then(|_in_order| parent.timeline.wait_for(&end));
        if joined.is_err() {
            end.settle();
        }
        (tables.iter()).for_each(|table| table.close_fork(&side.timeline));
        if Arc::strong_count(&side) == 1 {
            parent.state.lock().idle_forks.push(side);
        }
        joined
    }
}

impl Drop for OpenFork {
    fn drop(&mut self) {
        let _ = self.join();
    }
}
