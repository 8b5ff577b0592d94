//! A recording together with the driver's graphs of it.
//!
//! The recording is the truth. The execs are a faster way to issue it, are patched to match it
//! before every launch, and can be thrown away and built again at any time.
#![allow(unsafe_code)]

mod arena;
mod capture;
mod compare;
mod dot;
mod exec;
mod update;

use std::sync::Arc;

pub(crate) use arena::Arena;
pub(crate) use capture::Capturer;
pub(crate) use compare::Changes;
pub(crate) use exec::Patching;
use exec::{Piece, Pieces};

use crate::memory::Block;
use crate::stream::{Action, Echo, LocalKind, Packing, Purpose, Recording};
use crate::{Error, Result, Stream};

pub(crate) struct Graph {
    stream: Stream,
    recording: Recording,
    /// Empty until `run` has hit, and whenever anything else changes the recording's launches.
    echo: Echo,
    /// `None` until it is built, and after anything that the execs cannot follow.
    pieces: Option<Pieces>,
    /// The operations whose nodes are out of date.
    dirty: Vec<usize>,
    scratch_bytes: usize,
    has_breaks: bool,
    /// The generation of the capture stream on which its foreign calls have run.
    warmed_on: Option<u64>,
}

impl Graph {
    /// Gives a sealed recording its memory, and takes all but its hold on its inputs. Nothing is
    /// captured yet.
    pub fn new(
        stream: &Stream,
        recording: &mut Recording,
        packing: &Packing,
        scratch: Option<&Arc<Block>>,
    ) -> Result<Self> {
        recording.place(stream, packing, scratch)?;
        if recording.purpose == Purpose::Capture {
            // Nothing will check this graph's inputs again, and nothing has written its outputs.
            recording
                .leased
                .drain(..)
                .for_each(|(block, _)| block.reserve());
            for (local, home) in recording.locals.iter().zip(&recording.homes) {
                if matches!(local.kind, LocalKind::Output(_) | LocalKind::Fixed(_)) {
                    stream.clear_block(&home.block)?;
                }
            }
        }
        Recording::hand_out(&mut recording.locals, &recording.homes);
        let mut taken = std::mem::take(recording);
        recording.inputs = std::mem::take(&mut taken.inputs);
        taken.publish_outputs(stream);
        Ok(Self {
            stream: stream.clone(),
            echo: Echo::default(),
            pieces: None,
            dirty: Vec::new(),
            scratch_bytes: packing.bytes.unwrap_or(0),
            has_breaks: taken.ops.iter().any(|op| op.is_break()),
            warmed_on: None,
            recording: taken,
        })
    }

    pub fn is_built(&self) -> bool {
        self.pieces.is_some()
    }

    /// Whether a launch runs any of the user's code.
    pub fn has_breaks(&self) -> bool {
        self.has_breaks
    }

    pub fn launches(&self) -> usize {
        self.recording.ops.len()
    }

    /// Takes in the patched parameters, after checking that its inputs still hold what they did.
    #[inline]
    pub fn refresh(&mut self) -> Result<()> {
        if self.recording.leased.is_empty() && self.recording.bindings.is_empty() {
            return Ok(());
        }
        self.refresh_inputs()
    }

    #[cold]
    #[inline(never)]
    fn refresh_inputs(&mut self) -> Result<()> {
        let recording = &mut self.recording;
        if recording
            .leased
            .iter()
            .any(|(block, lease)| block.lease() != *lease)
        {
            return Err(Error::Stale);
        }
        let outcome = recording.refresh_bindings(&self.stream, &mut self.dirty);
        if !self.dirty.is_empty() {
            self.echo = Echo::default();
        }
        outcome
    }

    /// Launches the execs, which must be built and up to date, with the breaks between them.
    #[inline]
    pub fn launch(&mut self) -> Result<()> {
        assert!(
            self.dirty.is_empty(),
            "an exec is patched before it is launched"
        );
        match self.pieces.as_deref() {
            // SAFETY: no node is dirty, so the exec holds the recording's present values.
            Some([Piece::Exec(exec)]) => unsafe { self.stream.issue_exec(exec.raw()) },
            _ => self.launch_pieces(),
        }
    }

    #[cold]
    #[inline(never)]
    fn launch_pieces(&mut self) -> Result<()> {
        for piece in self.pieces.as_ref().expect("the graph is built") {
            match piece {
                // SAFETY: no node is dirty, so the exec holds the recording's present values.
                Piece::Exec(exec) => unsafe { self.stream.issue_exec(exec.raw()) }?,
                Piece::Break(op) => self.recording.issue_op(*op, &self.stream, None)?,
            }
        }
        Ok(())
    }

    /// Makes other streams wait for the step that was just queued before they use its outputs.
    pub fn publish_outputs(&self) {
        self.recording.publish_outputs(&self.stream);
    }

    /// Runs the recording launch by launch.
    pub fn issue_eagerly(&mut self) -> Result<()> {
        // Steps that never reach the execs must not let the list grow.
        self.dirty.sort_unstable();
        self.dirty.dedup();
        self.recording.issue(&self.stream, None)
    }

    /// Whether a step that `run` recorded must run once for real before it can be captured.
    pub fn needs_warm_up(&self, capturer: &Capturer) -> bool {
        let is_foreign = |op: &crate::stream::Op| matches!(op.action, Action::Foreign(_));
        self.recording.purpose == Purpose::Run
            && self.warmed_on != Some(capturer.generation())
            && self.recording.ops.iter().any(is_foreign)
    }

    /// Runs the recording eagerly, with its foreign calls on the capture stream.
    pub fn issue_as_warm_up(&mut self, capturer: &mut Capturer) -> Result<()> {
        let detour = capturer.private_stream(&self.stream)?;
        self.recording.issue(&self.stream, detour)?;
        self.warmed_on = Some(capturer.generation());
        Ok(())
    }

    /// Says that `other` has the same foreign calls, so one warm-up serves both.
    pub fn share_warm_up(&mut self, other: &Self) {
        self.warmed_on = other.warmed_on;
    }

    /// Throws the execs away, once the device has finished with them.
    pub fn unbuild(&mut self) {
        self.dirty.clear();
        if let Some(pieces) = self.pieces.take() {
            self.stream.retire(pieces);
        }
    }

    /// The size of everything that `graphs` pin, each allocation counted once.
    pub fn pinned_bytes<'a>(graphs: impl IntoIterator<Item = &'a Self>) -> usize {
        Self::bytes_of(graphs, |_| true)
    }

    /// The size of what nothing but `graphs` keeps.
    pub fn evictable_bytes<'a>(graphs: impl IntoIterator<Item = &'a Self>) -> usize {
        Self::bytes_of(graphs, Block::is_orphan)
    }

    fn bytes_of<'a>(
        graphs: impl IntoIterator<Item = &'a Self>,
        counts: fn(&Block) -> bool,
    ) -> usize {
        let blocks = graphs
            .into_iter()
            .flat_map(|graph| graph.recording.blocks());
        Recording::bytes_of(blocks, counts)
    }
}

impl Drop for Graph {
    /// A replay may still be running, so everything stays until the stream has passed this point.
    fn drop(&mut self) {
        // Without an event here, work queued later would put off the release.
        if !crate::backend::CAPTURING.get() {
            let _ = self.stream.timeline().mark_now();
        }
        let recording = std::mem::take(&mut self.recording);
        self.stream.retire((self.pieces.take(), recording));
    }
}
