//! Calls into other libraries, and the closures that a step keeps.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};

use crate::Result;
use crate::backend::Raw;
use crate::queue::Queue;
use crate::sync::UserValue;

type ForeignFn = UserValue<Box<dyn FnMut(&ForeignCall) -> Result<()> + Send>>;
/// The closure of [`Stream::eager`](crate::Stream::eager), with its stream.
pub(crate) type BreakFn = UserValue<Box<dyn FnMut() -> Result<()> + Send>>;

/// A call into another library, such as a BLAS product or a collective, for
/// [`Stream::foreign`](crate::Stream::foreign).
///
/// Let the closure own the library's handle and workspace. It is dropped only after its graphs are
/// destroyed and the work that it queued has ended, outside any step and with no lock held.
pub struct Foreign {
    pub(super) name: String,
    pub(super) key: Option<Vec<u8>>,
    pub(crate) closures: ForeignClosures,
}

pub(crate) struct ForeignClosures {
    pub body: ForeignFn,
    pub warm_up: Option<ForeignFn>,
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
            closures: ForeignClosures {
                body: UserValue::new(Box::new(body)),
                warm_up: None,
            },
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
        self.closures.warm_up = Some(UserValue::new(Box::new(hook)));
        self
    }
}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Foreign").field(&self.name).finish()
    }
}

/// Hands `closure` a raw stream and the addresses of its buffers. The outer error is the driver's,
/// and the inner one is the closure's own.
pub(crate) fn invoke(
    closure: &mut ForeignFn,
    queue: &Queue,
    stream: Raw,
    addresses: impl Iterator<Item = usize>,
) -> Result<Result<()>> {
    let addresses = addresses.map(|address| address as *mut c_void).collect();
    let (call, mut outcome) = (ForeignCall { stream, addresses }, Ok(()));
    queue.driver().with_current(&mut || {
        outcome = closure(&call);
        Ok(())
    })?;
    Ok(outcome)
}
