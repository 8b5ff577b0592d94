//! Hands recorded operations to the driver: eagerly, or into an open capture.

use smallvec::SmallVec;

use super::{Action, Foreign, Home, Op, Queue, Recording, Stream, Value};
use crate::backend::{Dims, Raw, RawLaunch};
use crate::{Kernel, Result};

/// Calls `body` with a launch's arguments as bytes.
#[inline]
pub(crate) fn with_raw<T>(
    (kernel, dims): (&Kernel, Dims),
    args: &[Value],
    homes: &[Home],
    after_overlap: bool,
    body: impl FnOnce(&RawLaunch<'_>) -> T,
) -> T {
    let address = |arg: &Value| arg.address(homes).to_ne_bytes();
    let addresses: SmallVec<[_; 24]> = args.iter().map(address).collect();
    let bytes = args.iter().zip(&addresses).map(|(arg, address)| match arg {
        Value::Plain(bytes) => &bytes[..],
        _ => &address[..],
    });
    body(&RawLaunch {
        function: &kernel.0.function,
        dims,
        args: &bytes.collect::<SmallVec<[_; 24]>>(),
        // After a fill, a copy or a foreign call, a kernel's early reads could be too early.
        overlap: after_overlap && kernel.0.overlap,
    })
}

impl Stream {
    /// Queues a launch that was checked, and whose memory knows that this stream uses it.
    pub(super) fn issue_launch(
        &self,
        queue: &mut Queue,
        launch: (&Kernel, Dims),
        args: &[Value],
        homes: &[Home],
    ) -> Result<()> {
        self.flush_params(queue)?;
        with_raw(launch, args, homes, queue.after_overlap, |raw| {
            // SAFETY: whoever called `launch` vouched for the kernel and its arguments, and memory
            // and modules are released only after the streams that use them have finished.
            unsafe { self.driver().launch(self.0.timeline.raw, raw) }
        })?;
        self.queued(queue);
        queue.after_overlap = launch.0.0.overlap;
        Ok(())
    }

    /// Queues an exec, after the parameters that were set.
    ///
    /// # Safety
    /// The exec's nodes hold the present values of a recording of this stream, which is alive.
    #[inline]
    pub(crate) unsafe fn issue_exec(&self, exec: Raw) -> Result<()> {
        let mut queue = self.lock_queue()?;
        self.flush_params(&mut queue)?;
        // SAFETY: each node was vouched for when it was recorded, and the recording pins its memory.
        unsafe { self.driver().exec_launch(exec, self.0.timeline.raw) }?;
        self.queued(&mut queue);
        Ok(())
    }

    /// Makes a foreign call now. On a `detour` stream, the host orders it with this one.
    pub(super) fn issue_foreign(
        &self,
        foreign: &mut Foreign,
        args: &[Value],
        homes: &[Home],
        detour: Option<Raw>,
    ) -> Result<()> {
        /// A call that fails or panics may still have queued work.
        struct Queued<'a>(&'a Stream, Option<Raw>);
        impl Drop for Queued<'_> {
            fn drop(&mut self) {
                self.0.queued(&mut self.0.0.queue.lock());
                if let Some(detour) = self.1 {
                    let _ = self.0.driver().stream_synchronize(detour);
                }
            }
        }

        self.flush_params(&mut *self.lock_queue()?)?;
        if detour.is_some() {
            self.0.timeline.mark().wait()?;
        }
        let _queued = Queued(self, detour);
        let raw = detour.unwrap_or(self.0.timeline.raw);
        foreign.invoke(self, raw, args, homes)?;
        detour.map_or(Ok(()), |detour| self.driver().stream_synchronize(detour))
    }

    /// Notes that something went to the driver.
    #[inline]
    pub(super) fn queued(&self, queue: &mut Queue) {
        self.0.timeline.note_work();
        queue.after_overlap = false;
    }
}

impl Recording {
    /// Runs a placed recording eagerly. The foreign calls that a graph would hold go on
    /// `capture_stream` if there is one, so that their libraries set themselves up for it.
    pub fn issue(&mut self, stream: &Stream, capture_stream: Option<Raw>) -> Result<()> {
        (0..self.ops.len()).try_for_each(|index| self.issue_op(index, stream, capture_stream))
    }

    pub fn issue_op(
        &mut self,
        index: usize,
        stream: &Stream,
        capture_stream: Option<Raw>,
    ) -> Result<()> {
        let (Op { action, args }, homes) = (&mut self.ops[index], &self.homes);
        match action {
            Action::Launch(kernel, dims) => {
                stream.issue_launch(&mut *stream.lock_queue()?, (kernel, *dims), args, homes)
            }
            Action::Foreign(foreign) => stream.issue_foreign(foreign, args, homes, capture_stream),
            Action::ForeignBreak(foreign) => stream.issue_foreign(foreign, args, homes, None),
            Action::Break(body) => body.as_mut().map_or(Ok(()), |body| body(stream)),
        }
    }

    /// Removes every operation, and returns the foreign calls, whose work may still be running.
    pub(super) fn take_foreign(&mut self) -> Vec<Foreign> {
        let foreign = |op: Op| match op.action {
            Action::Foreign(foreign) | Action::ForeignBreak(foreign) => Some(*foreign),
            _ => None,
        };
        self.ops.drain(..).filter_map(foreign).collect()
    }
}
