//! Work in a step that is not one of its kernels: library calls, and eager breaks.

use super::Stream;
use super::step::Target;
use crate::record::{ArgKind, BreakFn, invoke};
use crate::sync::thread::noted;
use crate::{Arg, Error, Foreign, Result};

impl Stream {
    /// Queues a library call that uses `buffers`, which may include device parameters. A step's
    /// graph holds what the call queues, and pins the buffers.
    ///
    /// # Safety
    /// The closure queues work only on the stream that it is handed. That work touches only
    /// `buffers` and memory that the closure owns, and can be repeated any number of times. On the
    /// CPU it does not race with another stream's work, or with the host's access to pinned memory.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if one of `buffers` is a plain or patched value, and the
    /// closure's own when it runs eagerly.
    pub unsafe fn foreign(&self, call: Foreign, buffers: &[&dyn Arg]) -> Result<()> {
        let is_memory =
            |arg: &&dyn Arg| matches!(arg.source().0, ArgKind::Span(_) | ArgKind::Param(_));
        if !buffers.iter().all(is_memory) {
            return Err(noted(Error::invalid(
                "a foreign call declares only buffers and device parameters; \
                 put host values in its key",
            )));
        }
        let unrecorded = self.route(|mut target| {
            let args = target.values_of(buffers)?;
            Ok(match target {
                Target::Driver(_) => Some((call, args)),
                Target::Recorder(recorder) => {
                    recorder.add_foreign(call, args);
                    None
                }
            })
        })?;
        let Some((call, args)) = unrecorded else {
            return Ok(());
        };
        let mut closures = self.0.retiring(call.closures);
        let addresses = args.iter().map(|arg| arg.address(&[]));
        (self.0).call_library(None, |stream| {
            invoke(&mut closures.body, &self.0, stream, addresses)
        })?
    }

    /// Breaks a step's graph in two, and runs `body` eagerly between the pieces at every replay.
    /// It may read, wait and branch. Outside a step it just runs.
    ///
    /// Move clones of the buffers that it needs into the closure. It is dropped outside any step,
    /// with no lock held.
    ///
    /// # Errors
    /// The closure's own, when it runs.
    pub fn eager(&self, mut body: impl FnMut(&Self) -> Result<()> + Send + 'static) -> Result<()> {
        let stream = self.clone();
        let body = BreakFn::new(Box::new(move || body(&stream)));
        let unrecorded = self.route(|target| match target {
            Target::Driver(_) => Ok(Some(body)),
            Target::Recorder(recorder) => {
                recorder.add_break(body);
                Ok(None)
            }
        })?;
        unrecorded.map_or(Ok(()), |mut body| body())
    }
}
