//! Launching a graph. The types see to it that its memory is still its own until it is queued.

use std::sync::Arc;

use super::Graph;
use super::exec::Piece;
use crate::backend::Raw;
use crate::memory::Block;
use crate::{Error, Result};

/// A graph whose temporaries are in an arena that stays alive as long as this does.
pub(crate) struct Bound<'a> {
    pub(super) graph: &'a mut Graph,
    _scratch: Option<Arc<Block>>,
}

/// A graph that stands for its step as it is now, and whose inputs no other thread can reuse.
pub(crate) struct Ready<'a>(Bound<'a>);

impl Graph {
    /// `scratch` holds the step's temporaries, and belongs to its stream.
    #[inline]
    pub fn bind(&mut self, scratch: Option<Arc<Block>>) -> Bound<'_> {
        if let Some(moved) = self.step.move_to(scratch.as_deref()) {
            self.note_changes(moved);
        }
        Bound {
            graph: self,
            _scratch: scratch,
        }
    }

    /// Binds it, holds its inputs, and takes in the patched parameters.
    #[inline]
    pub fn ready(&mut self, scratch: Option<Arc<Block>>) -> Result<Ready<'_>> {
        let ready = Ready(self.bind(scratch));
        let graph = &mut *ready.0.graph;
        if graph.step.can_change() {
            graph.step.hold_inputs()?;
            graph.refresh()?;
        }
        Ok(ready)
    }

    /// Takes in the patched parameters that were set.
    pub fn refresh(&mut self) -> Result<()> {
        let mut changed = Vec::new();
        let outcome = self.step.refresh_bindings(&mut changed);
        self.note_changes(changed);
        outcome
    }
}

impl Bound<'_> {
    pub fn graph(&self) -> &Graph {
        self.graph
    }

    /// Whether the execs lag behind the step.
    pub fn is_stale(&self) -> bool {
        (self.graph.execs.as_ref()).is_some_and(|execs| !execs.stale.is_empty())
    }
}

impl<'a> Ready<'a> {
    pub fn bound(&mut self) -> &mut Bound<'a> {
        &mut self.0
    }

    /// Whether [`launch`](Self::launch) can be called now, and is then one call to the driver.
    #[inline]
    pub fn is_one_call(&self) -> bool {
        let execs = self.0.graph.execs.as_ref();
        !self.0.is_stale()
            && execs.is_some_and(|execs| matches!(execs.pieces[..], [Piece::Exec(_)]))
    }

    /// Launches the execs, which must be built and patched, with the breaks between them.
    #[inline]
    pub fn launch(&mut self) -> Result<()> {
        let Graph { execs, step, .. } = &mut *self.0.graph;
        let execs = execs.as_ref().filter(|execs| execs.stale.is_empty());
        let mut published = 0;
        for piece in &execs.expect("the graph is built and patched").pieces {
            match piece {
                // SAFETY: no node is stale, so the exec holds the step's present values, which were
                // vouched for when they were recorded. The step pins its memory, and `self` holds
                // the arena and the inputs.
                Piece::Exec(exec) => unsafe { step.queue.lock()?.launch_exec(exec.raw()) },
                // SAFETY: `self` holds the arena and the inputs.
                Piece::Break(op) => unsafe { step.issue(*op..op + 1, &mut published, None) },
            }?;
        }
        step.publish_outputs();
        Ok(())
    }

    /// Runs the step launch by launch. With a `capture_stream`, its foreign calls go there.
    pub(super) fn issue(&mut self, capture_stream: Option<Raw>) -> Result<()> {
        if self.0.graph.is_whole() {
            let message = "the driver has refused this bucket's graph; capture the step again";
            return Err(Error::other(message));
        }
        let step = &mut self.0.graph.step;
        // SAFETY: `self` holds the arena and the inputs.
        unsafe { step.issue(0..step.ops().len(), &mut 0, capture_stream) }?;
        step.publish_outputs();
        Ok(())
    }

    pub fn issue_eagerly(&mut self) -> Result<()> {
        self.issue(None)
    }
}

impl Drop for Ready<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.graph.step.release_inputs();
    }
}
