//! Work in a step that is not one of its kernels: library calls, and eager breaks.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};

use super::argument::Kind;
use super::recording::Values;
use super::step::Target;
use super::{Action, Arg, Home, Op, Purpose, Stream, Value};
use crate::backend::Raw;
use crate::{Error, Result};

type Body = Box<dyn FnMut(&ForeignCall) -> Result<()> + Send>;

/// A call into another library, such as a BLAS product or a collective, for [`Stream::foreign`].
///
/// Let the closure own the library's handle and workspace. It is dropped only after its graphs are
/// destroyed and the work that it queued has ended.
pub struct Foreign {
    pub(crate) name: String,
    pub(crate) key: Option<Vec<u8>>,
    body: Body,
    warm_up: Option<Body>,
}

/// What a [`Foreign`] closure works with. The device is current on its thread.
#[derive(Debug)]
pub struct ForeignCall {
    stream: Raw,
    addresses: Vec<*mut c_void>,
}

impl ForeignCall {
    /// The `hipStream_t` or `CUstream` to queue on. It can differ from one call to the next.
    pub fn stream(&self) -> *mut c_void {
        self.stream.0 as *mut c_void
    }

    /// The device addresses of the declared buffers, in the order given.
    pub fn addresses(&self) -> &[*mut c_void] {
        &self.addresses
    }
}

/// Keeps what it is fed, so that two keys are compared in full.
struct KeyBytes(Vec<u8>);

impl Hasher for KeyBytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

impl Foreign {
    /// `body` queues the work. It is called at each capture and eager run, and not at a replay.
    pub fn new(
        name: impl Into<String>,
        body: impl FnMut(&ForeignCall) -> Result<()> + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            key: None,
            body: Box::new(body),
            warm_up: None,
        }
    }

    /// States every host value that the closure uses, such as sizes; `()` if there are none.
    ///
    /// `run` captures again when the key or an address changes. It cannot tell when a call with no
    /// key has changed, so it makes that call a break.
    #[must_use]
    pub fn key(mut self, key: impl Hash) -> Self {
        let mut bytes = KeyBytes(Vec::new());
        key.hash(&mut bytes);
        self.key = Some(bytes.0);
        self
    }

    /// Gives `capture` a way to set the library up on the capture stream first. It really runs, so
    /// it must leave lasting state alone. `run` needs none: its first step is the warm-up.
    #[must_use]
    pub fn warm_up(
        mut self,
        hook: impl FnMut(&ForeignCall) -> Result<()> + Send + 'static,
    ) -> Self {
        self.warm_up = Some(Box::new(hook));
        self
    }

    pub(crate) fn invoke(
        &mut self,
        stream: &Stream,
        on: Raw,
        args: &[Value],
        homes: &[Home],
    ) -> Result<()> {
        let call = ForeignCall {
            stream: on,
            addresses: args.iter().map(|arg| arg.address(homes) as _).collect(),
        };
        stream.driver().with_current(&mut || (self.body)(&call))
    }

    /// Runs the warm-up hook, if there is one, in order with `stream`.
    pub(crate) fn run_warm_up(
        &mut self,
        stream: &Stream,
        detour: Option<Raw>,
        args: &[Value],
        homes: &[Home],
    ) -> Result<()> {
        let Some(hook) = self.warm_up.take() else {
            return Ok(());
        };
        let mut stand_in = Self {
            name: String::new(),
            key: None,
            body: hook,
            warm_up: None,
        };
        let outcome = stream.issue_foreign(&mut stand_in, args, homes, detour);
        self.warm_up = Some(stand_in.body);
        outcome
    }
}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Foreign").field(&self.name).finish()
    }
}

impl Stream {
    /// Queues a library call that uses `buffers`, which may include device parameters. A step's
    /// graph holds what the call queues, and pins the buffers.
    ///
    /// # Safety
    /// The closure queues work only on the stream that it is handed. That work touches only
    /// `buffers` and memory that the closure owns, and can be repeated any number of times.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if one of `buffers` is a plain or patched value, and the
    /// closure's own when it runs eagerly.
    pub unsafe fn foreign(&self, call: Foreign, buffers: &[&dyn Arg]) -> Result<()> {
        let mut call = Some(Box::new(call));
        let eager = self.route(|mut target| {
            let is_memory =
                |arg: &&dyn Arg| matches!(arg.source().0, Kind::Span(_) | Kind::Param(_));
            if !buffers.iter().all(is_memory) {
                return Err(Error::invalid(
                    "a foreign call declares only buffers and device parameters; \
                     put host values in its key",
                ));
            }
            let mut args = Values::new();
            self.resolve_all(buffers, target.recording(), &mut args)?;
            let Target::Recording(recording) = target else {
                return Ok(Some(args));
            };
            let checked_again = recording.purpose == Purpose::Run;
            let action = call.take().map(|call| match call.key {
                None if checked_again => Action::ForeignBreak(call),
                _ => Action::Foreign(call),
            });
            if let Some(action) = action {
                recording.push(Op { action, args });
            }
            Ok(None)
        })?;
        let (Some(args), Some(mut call)) = (eager, call) else {
            return Ok(());
        };
        let outcome = self.issue_foreign(&mut call, &args, &[], None);
        self.retire(call);
        outcome
    }

    /// Breaks a step's graph in two, and runs `body` eagerly between the pieces at every replay.
    /// It may read, wait and branch. Outside a step it just runs.
    ///
    /// Move clones of the buffers that it needs into the closure.
    ///
    /// # Errors
    /// The closure's own, when it runs.
    pub fn eager(&self, body: impl FnMut(&Self) -> Result<()> + Send + 'static) -> Result<()> {
        let mut body = Some(body);
        self.route(|mut target| {
            if let Some(recording) = target.recording() {
                let action = Action::Break(body.take().map(|body| Box::new(body) as _));
                let args = Default::default();
                recording.push(Op { action, args });
            }
            Ok(())
        })?;
        body.map_or(Ok(()), |mut body| body(self))
    }
}
