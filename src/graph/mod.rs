//! A placed step together with the driver's execs of it.
//!
//! The step is the truth. The execs are a faster way to issue it, are patched to match it before
//! every launch, and can be thrown away and built again at any time.
//!
//! | Type | Is | Can be |
//! |---|---|---|
//! | [`Graph`] | a bucket's latest step | made ready |
//! | [`Spare`] | a graph whose step has been superseded | compared, and updated into a `Graph` |
//! | [`Bound`] | either of them, with its scratch memory | built and patched |
//! | [`Ready`] | a bound `Graph` whose inputs are held | launched |
#![allow(unsafe_code)]

mod capture;
mod exec;
mod launch;

use std::any::Any;
use std::sync::Arc;

pub(crate) use capture::{BuildError, Capturer, OpenCapture, before_capturing, stuck_or};
use exec::Execs;
pub(crate) use exec::{DriverGraph, Patching};
pub(crate) use launch::{Bound, Ready};

use crate::backend::Raw;
use crate::memory::Block;
use crate::record::{Placed, Recording, Region, Update};
use crate::{Error, Result};

pub(crate) struct Graph {
    /// `None` until it is built, and after a change that the execs cannot follow. They are dropped
    /// before the step, which owns the modules and libraries that they name.
    execs: Option<Execs>,
    step: Placed,
    /// The generation of the capture stream on which its foreign calls have run.
    warmed_on: Option<u64>,
    framework: Option<Box<dyn Adopted>>,
}

/// What a graph of a framework's step has besides its operations.
pub(crate) trait Adopted: Any + Send {
    /// Fails if the framework seems to have let go of memory that `step` names.
    fn check_watches(&self, step: &Placed) -> Result<()>;
    /// The memory that `address` points into, for a picture.
    fn region_at(&self, address: usize) -> Option<Region>;
    fn whole(&self) -> Option<&Whole>;
}

/// The driver's own graph of a step that has memory nodes. Its temporaries have memory only while
/// that graph runs, so the step can be neither issued eagerly nor captured from its operations.
pub(crate) struct Whole {
    pub graph: Arc<DriverGraph>,
    /// For each operation that the step made on the engine's stream, the marker that it replaces.
    pub markers: Vec<Option<Raw>>,
}

impl Graph {
    /// Nothing is captured yet. A `sibling` has the same foreign calls, so its warm-up serves both.
    pub fn new(step: Placed, sibling: Option<&Spare>) -> Box<Self> {
        Box::new(Self {
            execs: None,
            step,
            warmed_on: sibling.and_then(|sibling| sibling.0.warmed_on),
            framework: None,
        })
    }

    /// A graph for `capture`, of the engine's own step or of a framework's.
    pub fn captured(step: Placed, framework: Option<Box<dyn Adopted>>) -> Box<Self> {
        let mut graph = Self::new(step, None);
        graph.framework = framework;
        graph
    }

    pub fn framework(&self) -> Option<&dyn Adopted> {
        self.framework.as_deref()
    }

    #[inline]
    pub fn is_whole(&self) -> bool {
        self.framework().and_then(Adopted::whole).is_some()
    }

    pub fn to_dot(&self) -> String {
        (self.step).to_dot(|address| self.framework()?.region_at(address))
    }

    /// Fails if the framework has let go of memory that the step names.
    #[inline]
    pub fn check_watches(&self) -> Result<()> {
        (self.framework()).map_or(Ok(()), |it| it.check_watches(&self.step))
    }

    /// Fails unless a replay would do what `recording` does.
    pub fn check(&mut self, recording: &Recording) -> Result<()> {
        self.step.check_inputs()?;
        self.check_watches()?;
        self.refresh()?;
        let difference = self.step.first_difference(recording);
        difference.map_or(Ok(()), |found| Err(Error::Mismatch(found.into())))
    }

    pub fn step(&self) -> &Placed {
        &self.step
    }

    pub fn is_built(&self) -> bool {
        self.execs.is_some()
    }

    /// Whether dropping it could free device memory, apart from scratch.
    pub fn may_own_memory(&self) -> bool {
        self.framework.is_some()
            || self.step.may_own_memory()
            || self.execs.as_ref().is_some_and(Execs::has_leaked)
    }

    /// Gives up the closures of the step's breaks, which may own its outputs.
    pub fn supersede(mut self: Box<Self>) -> Spare {
        self.step.release_breaks();
        Spare(self)
    }

    /// Notes that operations have changed. A captured foreign call can only be captured again.
    fn note_changes(&mut self, changed: Vec<usize>) {
        let ops = self.step.ops();
        if changed.iter().any(|op| ops[*op].is_foreign()) {
            self.execs = None;
        } else if let Some(execs) = &mut self.execs {
            (execs.stale).extend(changed.into_iter().filter(|op| !ops[*op].is_break()));
        }
    }
}

impl Drop for Graph {
    /// Its parts are retired behind the stream's present mark. Without an event here, work queued
    /// later would put off their release.
    fn drop(&mut self) {
        let _ = self.step.queue.timeline.mark_now();
    }
}

/// A graph that waits for a step of the same structure. It cannot be launched.
pub(crate) struct Spare(Box<Graph>);

/// Whose closures an updated graph keeps for its captured foreign calls. Their keys are equal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnUpdate {
    /// The ones that it was warmed up or captured with.
    KeepClosures,
    /// The new step's, since that will run eagerly.
    ReplaceClosures,
}

impl Spare {
    pub fn graph(&self) -> &Graph {
        &self.0
    }

    pub fn bind(&mut self, scratch: Option<Arc<Block>>) -> Bound<'_> {
        self.0.bind(scratch)
    }

    /// Makes it stand for `recording`. After an error or a panic it is gone, so a graph that is half
    /// updated cannot be cached.
    pub fn update(
        self,
        recording: Recording,
        update: Update,
        closures: OnUpdate,
    ) -> Result<Box<Graph>> {
        let mut replaced = Vec::new();
        let mut graph = self.0;
        let replace = (closures == OnUpdate::ReplaceClosures).then_some(&mut replaced);
        let changed = graph.step.update(recording, update, replace)?;
        graph.note_changes(changed);
        if let Some(execs) = graph
            .execs
            .as_mut()
            .filter(|it| it.captured_closures.is_empty())
        {
            execs.captured_closures = replaced;
        }
        Ok(graph)
    }
}
