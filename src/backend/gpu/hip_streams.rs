//! HIP's streams, which are reused and not destroyed.
//!
//! A library's handle remembers the last stream that it was given, and may ask HIP about it later,
//! as `rocblas_set_stream` does. HIP 7 reads a destroyed stream without checking. So a stream that
//! has lost its owner waits here for the next, and the process keeps as many as it ever had at once.

use std::ffi::c_uint;
use std::ptr::null;
use std::time::Duration;

use parking_lot::Mutex;

use super::api::{Api, CAPTURE_NONE, CAPTURE_RELAXED, Status, Vendor, call};
use super::device::HIP_GATE;
use super::hip::Hip;
use crate::backend::Raw;

/// `hipStreamSetCaptureDependencies`.
pub(super) const REPLACE_DEPENDENCIES: c_uint = 1;
/// Another thread's blocking call can spoil a reset, as it can any capture.
const RESET_TRIES: usize = 4;
/// A stream can lose its owner under any lock, so the wait for the gate needs a limit.
const GATE_WAIT: Duration = Duration::from_secs(2);

/// Each with the number of its device.
static SPARE: Mutex<Vec<(usize, Raw)>> = Mutex::new(Vec::new());

pub(super) fn take_spare(device: usize) -> Option<Raw> {
    let mut spare = SPARE.lock();
    let index = spare.iter().rposition(|(owner, _)| *owner == device)?;
    Some(spare.remove(index).1)
}

/// Takes over a stream of the current device, unless it cannot be made usable. Says whether it did.
pub(super) fn keep_spare(hip: &Hip, api: &Api, device: usize, stream: Raw) -> bool {
    let is_usable = || (hip.capture_info(stream)).is_ok_and(|it| it.status == CAPTURE_NONE);
    let is_reset = || {
        let Some(_no_other_capture) = HIP_GATE.try_write_for(GATE_WAIT) else {
            return false;
        };
        let succeeded = (0..RESET_TRIES).any(|_| reset(hip, api, stream).is_ok());
        hip.clear_error();
        succeeded
    };
    let is_kept = is_usable() || is_reset();
    SPARE.lock().extend(is_kept.then_some((device, stream)));
    is_kept
}

/// Before 7.14 a failed capture leaves its stream capturing, and every stream that a library forked
/// from it. An empty capture that succeeds releases them all.
fn reset(hip: &Hip, api: &Api, stream: Raw) -> Status {
    // After an unjoined fork the capture is still active, and no other can begin. This wait fails,
    // and invalidates it.
    // SAFETY: the stream is live.
    let _ = unsafe { call!(api.stream_synchronize, stream) };
    // SAFETY: the stream is live.
    unsafe { call!(api.capture_begin, stream, CAPTURE_RELAXED) }?;
    // The stream still lists the last nodes of the failed capture, which HIP has freed.
    // SAFETY: the list is empty, and the call does not read the nodes that it replaces.
    unsafe { call!(hip.depend_on, stream, null(), 0, REPLACE_DEPENDENCIES) }?;
    let mut graph = Raw(0);
    // SAFETY: the stream lists no freed node now, and the call writes one handle.
    unsafe { call!(api.capture_end, stream, &mut graph) }?;
    // SAFETY: nothing else has the graph.
    unsafe { call!(api.graph_destroy, graph) }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ffi::{c_int, c_void};

    use super::*;
    use crate::backend::gpu::api::CAPTURE_ACTIVE;
    use crate::backend::status;

    const INVALIDATED: c_int = 2;
    const ILLEGAL_STATE: c_int = 401;

    // One stream, by the rules of HIP 6.3 to 7.13.
    thread_local! {
        static STATUS: Cell<c_int> = const { Cell::new(CAPTURE_NONE) };
        static LISTS_FREED_NODES: Cell<bool> = const { Cell::new(false) };
        static CAPTURES_TO_SPOIL: Cell<usize> = const { Cell::new(0) };
    }

    extern "C" fn info(_: Raw, status: &mut c_int, _: Raw, _: Raw, _: Raw, _: Raw) -> c_int {
        *status = STATUS.get();
        0
    }

    extern "C" fn synchronize(_: Raw) -> c_int {
        STATUS.set(INVALIDATED);
        status::CAPTURE_UNSUPPORTED
    }

    extern "C" fn begin(_: Raw, _: c_int) -> c_int {
        match STATUS.replace(CAPTURE_ACTIVE) {
            CAPTURE_ACTIVE => ILLEGAL_STATE,
            _ => 0,
        }
    }

    extern "C" fn depend_on(_: Raw, _: Raw, _: usize, flags: c_uint) -> c_int {
        LISTS_FREED_NODES.set(flags != REPLACE_DEPENDENCIES);
        0
    }

    extern "C" fn end(_: Raw, _: Raw) -> c_int {
        assert!(!LISTS_FREED_NODES.get(), "HIP would read freed memory");
        let spoiled = CAPTURES_TO_SPOIL.get();
        CAPTURES_TO_SPOIL.set(spoiled.saturating_sub(1));
        let (left, outcome) = match spoiled {
            0 => (CAPTURE_NONE, 0),
            _ => (INVALIDATED, status::CAPTURE_INVALIDATED),
        };
        STATUS.set(left);
        outcome
    }

    extern "C" fn succeed() -> c_int {
        0
    }

    /// Gives up a stream whose capture is in `status`, on a device that no other test has.
    fn give_up(device: usize, status: c_int) -> bool {
        let lookup = |name: &str| {
            Some(match name {
                "hipStreamGetCaptureInfo_v2" => info as *const c_void,
                "hipStreamSynchronize" => synchronize as _,
                "hipStreamBeginCapture" => begin as _,
                "hipStreamUpdateCaptureDependencies" => depend_on as _,
                "hipStreamEndCapture" => end as _,
                _ => succeed as _,
            })
        };
        let (hip, api) = (Hip::load(&lookup, 0), Api::load(&lookup, 0));
        STATUS.set(status);
        LISTS_FREED_NODES.set(status != CAPTURE_NONE);
        keep_spare(&hip.unwrap(), &api.unwrap(), device, Raw(7))
    }

    #[test]
    fn a_stream_is_reused_on_its_device_however_its_capture_ended() {
        for status in [CAPTURE_NONE, INVALIDATED, CAPTURE_ACTIVE] {
            assert!(give_up(100, status));
            assert_eq!(STATUS.get(), CAPTURE_NONE);
            let taken = [101, 100, 100].map(take_spare);
            assert_eq!(taken, [None, Some(Raw(7)), None]);
        }
    }

    #[test]
    fn a_spoiled_reset_is_tried_again_and_a_stuck_stream_is_never_reused() {
        for (spoiled, expected) in [(1, Some(Raw(7))), (RESET_TRIES, None)] {
            CAPTURES_TO_SPOIL.set(spoiled);
            assert_eq!(give_up(102, INVALIDATED), expected.is_some());
            assert_eq!(take_spare(102), expected);
        }
    }
}
