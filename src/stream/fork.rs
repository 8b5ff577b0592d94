//! Side streams that branch off and join again.
//!
//! A graph is always one chain, because on HIP any branch loses the prebuilt dispatch packets.

use std::fmt;
use std::ops::Deref;

use super::Stream;
use crate::Result;
use crate::queue::OpenFork;
use crate::sync::thread::noted;

/// A stream that starts where its parent was at [`Stream::fork`]. Dropping it joins it.
///
/// Eagerly it runs beside its parent. In a recorded step, its work takes its turn in the one chain.
/// A clone that outlives the join is an ordinary stream, which refuses its parent's parameters.
pub struct Fork<'a> {
    parent: &'a Stream,
    /// `None` in a recorded step.
    side: Option<(Stream, OpenFork)>,
}

impl Stream {
    /// Branches off a side stream. Parameters cannot be set until it has joined.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn fork(&self) -> Result<Fork<'_>> {
        let is_recorded = self.route(|mut target| Ok(target.recorder().is_some()))?;
        let side = (!is_recorded)
            .then(|| OpenFork::new(&self.0))
            .transpose()
            .map_err(noted)?;
        Ok(Fork {
            parent: self,
            side: side.map(|(fork, queue)| (Self(queue), fork)),
        })
    }
}

impl Fork<'_> {
    /// Makes the parent's later work wait for this fork's. The host does not wait.
    ///
    /// # Errors
    /// If the driver fails; the host has then waited in the parent's place.
    pub fn join(mut self) -> Result<()> {
        self.side.take().map_or(Ok(()), |(stream, mut fork)| {
            // The side stream is used again only if no clone of it is left.
            drop(stream);
            fork.join()
        })
    }
}

impl Deref for Fork<'_> {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        self.side.as_ref().map_or(self.parent, |(side, _)| side)
    }
}

impl Drop for Fork<'_> {
    fn drop(&mut self) {
        drop(self.side.take());
    }
}

impl fmt::Debug for Fork<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = self.side.as_ref().map(|(side, _)| side);
        f.debug_struct("Fork")
            .field("parent", self.parent)
            .field("side", &side)
            .finish()
    }
}
