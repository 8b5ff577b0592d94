//! The back end that needs no GPU: asynchronous streams and graphs whose kernels are Rust functions.
//!
//! It refuses what HIP refuses, so a step that works here follows HIP's capture rules. Give a
//! kernel its Rust twin with [`Program::cpu`](crate::Program::cpu), and provoke failures with
//! [`Faults`].

mod call;
mod device;
mod faults;
mod globals;
mod heap;
mod pages;
mod worker;

use std::ffi::c_void;
use std::sync::Arc;

pub use call::Call;
pub(crate) use call::Twin;
pub(crate) use device::Cpu;
pub use faults::Faults;
pub(crate) use globals::{Addresses, Globals};
pub(crate) use worker::pause;

use super::{Raw, status};
use crate::sync::UserValue;
use crate::{Error, Result};

/// Queues `work` on the CPU stream with the raw handle `stream`, as a library queues a kernel.
///
/// This is what a [`Foreign`](crate::Foreign) call does on this back end. If the stream is being
/// captured, `work` becomes a node and runs at every replay. If it panics, the device is lost.
///
/// # Errors
/// [`Error::Driver`] if the handle is not a live CPU stream, or its capture was invalidated.
pub fn enqueue(stream: *mut c_void, work: impl Fn() + Send + Sync + 'static) -> Result<()> {
    let work = UserValue::new(work);
    let node = call::Node::host(Arc::new(move |_| (*work)()));
    worker::find("enqueue", Raw(stream as usize))?.launch(node)
}

/// Held by each fill, copy and write on the CPU, by a collective while it touches its buffer, and by
/// the host while it touches pinned memory. Its holder waits for nothing else.
///
/// Safe code can aim these at one buffer from several streams. On a GPU that leaves unspecified
/// values. Here it would be a data race, so they take turns.
pub(crate) fn exclusive_transfer() -> parking_lot::MutexGuard<'static, ()> {
    static TRANSFERS: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    TRANSFERS.lock()
}

fn refuse(call: &'static str, status: i32) -> Error {
    let message = match status {
        status::OUT_OF_MEMORY => "out of memory",
        status::INVALID_HANDLE => "invalid handle",
        status::CAPTURE_UNSUPPORTED => "not permitted while capturing",
        status::CAPTURE_INVALIDATED => "the capture was invalidated",
        status::CAPTURED_EVENT => "the event's stream is capturing",
        status::UNKNOWN => "injected fault",
        _ => "invalid value",
    };
    Error::Driver {
        call,
        status,
        message: message.into(),
    }
}
