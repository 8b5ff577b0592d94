//! Builds execs through the driver's stream capture.
//!
//! The capture is thread-local, is on a private stream unless the engine's is borrowed, and is open
//! only while a finished recording is issued into it. The only user code inside is foreign calls.

use std::ops::Range;
use std::sync::Arc;

use super::Graph;
use super::exec::{Exec, Piece, Pieces, Source};
use crate::backend::{CAPTURING, Driver, Raw};
use crate::stream::{Action, Op, Purpose, with_raw};
use crate::{Error, Result, Stream};

/// The stream that an engine captures on. No event is ever recorded on a private one.
#[derive(Default)]
pub(crate) struct Capturer {
    private: Option<PrivateStream>,
    generation: u64,
}

struct PrivateStream(Arc<dyn Driver>, Raw);

impl Drop for PrivateStream {
    fn drop(&mut self) {
        let _ = self.0.stream_destroy(self.1);
    }
}

impl Capturer {
    /// Changes whenever the private stream is replaced.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The private stream, or `None` if captures are on `stream` itself.
    pub(super) fn private_stream(&mut self, stream: &Stream) -> Result<Option<Raw>> {
        if self.private.is_none() && !stream.timeline().is_borrowed() {
            let driver = stream.driver();
            self.private = Some(PrivateStream(driver.clone(), driver.stream_create()?));
        }
        Ok(self.private.as_ref().map(|private| private.1))
    }
}

/// An open capture. Dropping it ends the capture, exactly once and on its own thread.
struct OpenCapture<'a> {
    driver: &'a Arc<dyn Driver>,
    stream: Option<Raw>,
}

impl<'a> OpenCapture<'a> {
    fn begin(driver: &'a Arc<dyn Driver>, stream: Raw) -> Result<Self> {
        driver.capture_begin(stream)?;
        CAPTURING.set(true);
        let stream = Some(stream);
        Ok(Self { driver, stream })
    }

    fn end(&mut self) -> Option<Result<Source>> {
        let graph = self.driver.capture_end(self.stream.take()?);
        CAPTURING.set(false);
        Some(graph.map(|graph| Source::new(self.driver, graph)))
    }
}

impl Drop for OpenCapture<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl Graph {
    /// Captures and instantiates every piece. If any fails, there are none.
    pub fn build(&mut self, capturer: &mut Capturer) -> Result<()> {
        self.unbuild();
        let private = capturer.private_stream(&self.stream)?;
        if self.recording.purpose == Purpose::Capture && self.warmed_on != Some(capturer.generation)
        {
            for Op { action, args } in &mut self.recording.ops {
                if let Action::Foreign(foreign) = action {
                    foreign.run_warm_up(&self.stream, private, args, &self.recording.homes)?;
                }
            }
            self.warmed_on = Some(capturer.generation);
        }

        // A stream on which a capture failed or panicked may be stuck, so only success puts it back.
        let taken = capturer.private.take();
        capturer.generation += 1;
        let on = private.unwrap_or(self.stream.timeline().raw);
        let mut pieces = Pieces::new();
        if let Err(error) = self.build_pieces(on, &mut pieces) {
            self.stream.retire(pieces);
            return Err(self.diagnose(error, private.is_none()));
        }
        capturer.private = taken;
        capturer.generation -= 1;
        self.pieces = Some(pieces);
        Ok(())
    }

    fn build_pieces(&mut self, on: Raw, pieces: &mut Pieces) -> Result<()> {
        let mut start = 0;
        for end in 0..=self.launches() {
            let next = self.recording.ops.get(end);
            if next.is_some_and(|op| !op.is_break()) {
                continue;
            }
            let at_break = next.is_some();
            if start < end {
                pieces.push(Piece::Exec(self.capture(on, start..end)?));
            }
            pieces.extend(at_break.then_some(Piece::Break(end)));
            start = end + 1;
        }
        Ok(())
    }

    fn capture(&mut self, on: Raw, ops: Range<usize>) -> Result<Exec> {
        let (stream, homes) = (&self.stream, &self.recording.homes);
        let (driver, timeline) = (stream.driver(), stream.timeline());
        let mut nodes = Vec::with_capacity(ops.len());
        let source = {
            let _no_events = timeline.is_borrowed().then(|| timeline.hold_events());
            let _no_polls = driver.capture_gate().map(|gate| gate.write());
            let mut open = OpenCapture::begin(driver, on)?;
            let mut after_overlap = false;
            for Op { action, args } in &mut self.recording.ops[ops.clone()] {
                let follows_overlap = std::mem::take(&mut after_overlap);
                nodes.push(match action {
                    Action::Launch(kernel, dims) => {
                        with_raw((kernel, *dims), args, homes, follows_overlap, |launch| {
                            // SAFETY: the stream is capturing, so this makes a node and runs nothing.
                            unsafe { driver.launch(on, launch) }
                        })?;
                        after_overlap = kernel.0.overlap;
                        Some(driver.capture_last_node(on)?)
                    }
                    Action::Foreign(foreign) => {
                        foreign.invoke(stream, on, args, homes)?;
                        None
                    }
                    Action::ForeignBreak(_) | Action::Break(_) => {
                        unreachable!("breaks end a piece")
                    }
                });
            }
            open.end().expect("the capture is open")?
        };
        Exec::new(stream, source, ops.start, nodes)
    }

    /// Tells a failed capture from one that has ruined a stream which the engine cannot replace.
    fn diagnose(&self, error: Error, borrowed: bool) -> Error {
        let driver = self.stream.driver();
        if borrowed && driver.rules().failed_capture_sticks {
            let probe = driver.stream_synchronize(self.stream.timeline().raw);
            if matches!(probe, Err(Error::Driver { .. })) {
                let cause = error.to_string();
                return Error::StreamStuck { cause };
            }
        }
        error
    }
}
