//! Builds execs through the driver's stream capture.
//!
//! The capture is thread-local, is on a private stream unless the engine's is borrowed, and is open
//! only while a finished step is issued into it. The only user code inside is foreign calls.

use std::ops::Range;
use std::sync::Arc;

use super::exec::{DriverGraph, Exec, Execs, Piece};
use super::{Bound, Graph, Ready, Whole};
use crate::backend::{Driver, Raw, RawLaunch};
use crate::queue::Queue;
use crate::record::{Action, Op, Placed, Purpose, with_raw};
use crate::sync::thread::InCapture;
use crate::sync::{Held, Rank, drop_later};
use crate::{Error, Result};

/// Why a step has no execs.
pub(crate) enum BuildError {
    /// The driver refused, or a foreign call did something that no capture allows.
    Refused(Error),
    /// The foreign call of this name, or its warm-up, failed for a reason of its own.
    Foreign(String, Error),
}

impl From<Error> for BuildError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// The stream that an engine captures on. No event is ever recorded on a private one.
#[derive(Default)]
pub(crate) struct Capturer {
    private: Option<PrivateStream>,
    /// Changes whenever the private stream is given up.
    generation: u64,
}

struct PrivateStream(Arc<dyn Driver>, Raw);

impl Drop for PrivateStream {
    fn drop(&mut self) {
        let _ = self.0.stream_destroy(self.1);
    }
}

impl Capturer {
    /// The private stream, or `None` if captures are on the engine's own.
    fn private_stream(&mut self, queue: &Queue) -> Result<Option<Raw>> {
        if self.private.is_none() && !queue.timeline.is_borrowed() {
            let driver = queue.driver();
            self.private = Some(PrivateStream(driver.clone(), driver.stream_create()?));
        }
        Ok(self.private.as_ref().map(|private| private.1))
    }
}

/// An open capture. Dropping it ends the capture, exactly once and on its own thread.
pub(crate) struct OpenCapture<'a> {
    driver: &'a Arc<dyn Driver>,
    stream: Option<Raw>,
    _in_capture: InCapture,
}

impl<'a> OpenCapture<'a> {
    pub fn begin(driver: &'a Arc<dyn Driver>, stream: Raw) -> Result<Self> {
        driver.capture_begin(stream)?;
        Ok(Self {
            driver,
            stream: Some(stream),
            _in_capture: InCapture::enter(),
        })
    }

    pub fn end(mut self) -> Result<DriverGraph> {
        self.end_once().expect("the capture is open")
    }

    fn end_once(&mut self) -> Option<Result<DriverGraph>> {
        let (raw, driver) = (
            self.driver.capture_end(self.stream.take()?),
            self.driver.clone(),
        );
        Some(raw.map(|raw| DriverGraph { driver, raw }))
    }
}

impl Drop for OpenCapture<'_> {
    fn drop(&mut self) {
        self.end_once();
    }
}

impl Graph {
    /// Whether a step that `run` recorded must run once for real before it can be captured.
    pub fn needs_warm_up(&self, capturer: &Capturer) -> bool {
        self.step.origin == Purpose::Run
            && self.step.has_foreign_calls()
            && self.warmed_on != Some(capturer.generation)
    }
}

impl Ready<'_> {
    /// Runs the step eagerly, with its foreign calls on the capture stream.
    pub fn issue_as_warm_up(&mut self, capturer: &mut Capturer) -> Result<()> {
        let capture_stream = capturer.private_stream(&self.bound().graph.step.queue)?;
        self.issue(capture_stream)?;
        self.bound().graph.warmed_on = Some(capturer.generation);
        Ok(())
    }
}

impl Bound<'_> {
    /// Captures and instantiates every piece. If any fails, there are none.
    pub fn build(&mut self, capturer: &mut Capturer) -> Result<(), BuildError> {
        let Graph {
            execs,
            step,
            warmed_on,
            framework,
        } = &mut *self.graph;
        *execs = None;
        if let Some(whole) = framework.as_ref().and_then(|it| it.whole()) {
            *execs = Some(instantiate_whole(step, whole)?);
            return Ok(());
        }
        let private = capturer.private_stream(&step.queue)?;
        if step.origin == Purpose::Capture && *warmed_on != Some(capturer.generation) {
            for op in 0..step.ops().len() {
                let failed = step.warm_up(op, private)?;
                failed.map_err(|error| BuildError::Foreign(step.ops()[op].name().into(), error))?;
            }
            *warmed_on = Some(capturer.generation);
        }

        // A stream on which a capture failed or panicked may be stuck, so only success puts it back.
        let in_use = std::mem::take(capturer);
        capturer.generation = in_use.generation + 1;
        let built = capture_pieces(step, private.unwrap_or(step.queue.timeline.raw));
        *execs = Some(built.map_err(|error| diagnose(&step.queue, error))?);
        *capturer = in_use;
        Ok(())
    }
}

fn instantiate_whole(step: &Placed, whole: &Whole) -> Result<Execs> {
    let mut ops = 0..step.ops().len();
    let exec = Exec::new(
        &step.queue,
        whole.graph.clone(),
        ops.clone(),
        whole.markers.clone(),
    )?;
    ops.try_for_each(|op| whole.markers[op].map_or(Ok(()), |_| exec.patch(step, op)))?;
    let mut execs = Execs::default();
    execs.pieces.push(Piece::Exec(exec));
    Ok(execs)
}

fn capture_pieces(step: &mut Placed, stream: Raw) -> Result<Execs, BuildError> {
    let (mut execs, len) = (Execs::default(), step.ops().len());
    let mut start = 0;
    while start < len {
        let unbroken = step.ops()[start..].iter().take_while(|op| !op.is_break());
        let end = start + unbroken.count();
        if start < end {
            execs
                .pieces
                .push(Piece::Exec(capture(step, start..end, stream)?));
        }
        execs
            .pieces
            .extend((end < len).then_some(Piece::Break(end)));
        start = end + 1;
    }
    Ok(execs)
}

fn capture(step: &mut Placed, ops: Range<usize>, stream: Raw) -> Result<Exec, BuildError> {
    let queue = step.queue.clone();
    let (driver, timeline) = (queue.driver(), &queue.timeline);
    let mut nodes = Vec::with_capacity(ops.len());
    if timeline.is_borrowed() {
        before_capturing(&queue)?;
    }
    let graph = {
        let _no_events = timeline.is_borrowed().then(|| timeline.hold_events());
        let _order = Held::in_order(Rank::CaptureGate);
        let _no_polls = driver.capture_gate().map(|gate| gate.write());
        let open = OpenCapture::begin(driver, stream)?;
        let mut after_overlap = false;
        for index in ops.clone() {
            let Op {
                action: Action::Launch(kernel, dims),
                args,
            } = &step.ops()[index]
            else {
                if let Err(error) = step.capture_foreign(index, stream)? {
                    return Err(blame(step.ops()[index].name(), error, open));
                }
                after_overlap = false;
                nodes.push(None);
                continue;
            };
            with_raw(kernel, *dims, args, step.addresses(), |launch| {
                let overlap = launch.overlap && after_overlap;
                // SAFETY: the stream is capturing, so this makes a node and runs nothing.
                unsafe { driver.launch(stream, &RawLaunch { overlap, ..*launch }) }
            })?;
            after_overlap = kernel.may_overlap();
            nodes.push(Some(driver.capture_last_node(stream)?));
        }
        open.end()?
    };
    Ok(Exec::new(&queue, Arc::new(graph), ops, nodes)?)
}

/// A foreign call's error is its own, unless the capture forbade what it tried or was invalidated.
fn blame(name: &str, error: Error, open: OpenCapture<'_>) -> BuildError {
    match open.end() {
        Ok(_) if matches!(error, Error::InsideStep { .. }) => BuildError::Refused(error),
        Ok(_) => BuildError::Foreign(name.into(), error),
        Err(refusal) => {
            tracing::warn!(call = name, %error, "a foreign call failed in an invalidated capture");
            drop_later(error);
            BuildError::Refused(refusal)
        }
    }
}

/// The engine cannot replace a borrowed stream, so it matters whether the failure has ruined it.
fn diagnose(queue: &Queue, error: BuildError) -> BuildError {
    match error {
        BuildError::Refused(cause) if queue.timeline.is_borrowed() => stuck_or(queue, cause).into(),
        error => error,
    }
}

/// Call before capturing the engine's own stream. If a failure could leave that stuck, nothing could
/// wait for its work any more, nor tell when that work's memory is free. So it must have none.
pub(crate) fn before_capturing(queue: &Queue) -> Result<()> {
    match queue.driver().rules().failed_capture_sticks {
        true => queue.timeline.mark().wait(),
        false => Ok(()),
    }
}

/// The error to report after a capture of the engine's own stream has failed for `cause`.
pub(crate) fn stuck_or(queue: &Queue, cause: Error) -> Error {
    let driver = queue.driver();
    if driver.rules().failed_capture_sticks
        && let Err(Error::Driver { .. }) = driver.stream_synchronize(queue.timeline.raw)
    {
        let cause = cause.to_string();
        return Error::StreamStuck { cause };
    }
    cause
}
