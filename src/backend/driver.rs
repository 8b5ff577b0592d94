//! What the engine needs from a back end: HIP's calls, one to one, with typed errors.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::RwLock;

use super::cpu::{Faults, Twin};
use super::{DeviceInfo, Dims, FoundFunction, Node, Pages};
use crate::Result;

/// Status codes that HIP and CUDA number alike. They stay integers, since new ones keep appearing.
pub(crate) mod status {
    pub const INVALID_VALUE: i32 = 1;
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const NO_DEVICE: i32 = 100;
    pub const INVALID_HANDLE: i32 = 400;
    pub const NOT_FOUND: i32 = 500;
    pub const NOT_READY: i32 = 600;
    pub const CAPTURE_UNSUPPORTED: i32 = 900;
    pub const CAPTURE_INVALIDATED: i32 = 901;
    pub const CAPTURE_UNJOINED: i32 = 904;
    pub const CAPTURED_EVENT: i32 = 907;
    pub const UNKNOWN: i32 = 999;

    /// Whether the code reports a kernel fault, after which the context is gone.
    pub fn is_fatal(code: i32) -> bool {
        matches!(code, 214 | 700 | 702 | 710 | 714..=719)
    }
}

/// A driver's handle to a stream, event, module, function, graph, node or exec.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct Raw(pub usize);

/// Where an allocation lives. Pinned memory has one address for host and device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Pinned,
}

/// What an event will be asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventUse {
    Poll,
    Block,
    Time,
}

/// The precautions that a back end needs, and the paths that suit it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rules {
    /// A patch takes device memory that only destroying the exec returns, and crashes if there is
    /// none (HIP 6.2 to at least 7.14: ROCm/rocm-systems issues 10713 and 10021).
    pub patches_leak: bool,
    /// HIP 6.3 to 7.x give no guarantee for a patch made while the exec runs.
    pub patch_when_idle: bool,
    /// An invalidated capture leaves its stream unusable (HIP 6.2 to 7.13).
    pub failed_capture_sticks: bool,
    /// Even a small copy costs the host less than a launch (CUDA 13, timed on an H200).
    pub copies_beat_launches: bool,
    /// The driver's memory nodes are sound, and share pages among the graphs of a stream (CUDA).
    /// HIP's block the host before 7.14, and leak on 7.2.
    pub launches_memory_nodes: bool,
}

/// What a kernel allows a launch to ask for.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub max_threads: u32,
    pub max_dynamic_shared_bytes: u32,
    /// The size of each argument, where the driver tells.
    pub argument_bytes: Option<Vec<usize>>,
}

/// Something to launch.
#[derive(Clone)]
pub(crate) enum Function {
    Gpu(Raw),
    /// A framework's. Its nodes are never patched.
    Found(FoundFunction),
    Cpu(Twin),
}

/// One launch, with every argument reduced to bytes.
pub(crate) struct RawLaunch<'a> {
    pub function: &'a Function,
    pub dims: Dims,
    pub args: &'a [&'a [u8]],
    /// Lets the kernel start before the one ahead of it has ended.
    pub overlap: bool,
}

/// One device of one back end.
///
/// Every [`Raw`] passed in must have come from the same driver, be of the kind that the method
/// names, and not have been destroyed; each has one owner in the layers above. Methods that can
/// also make the device touch arbitrary memory are `unsafe`.
pub(crate) trait Driver: Pages + Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn rules(&self) -> Rules;
    /// Held for writing during a capture, and for reading while an event is polled.
    fn capture_gate(&self) -> Option<&RwLock<()>>;
    fn faults(&self) -> Option<&Faults> {
        None
    }
    /// Fails if the device is known to be lost. Asks the driver nothing.
    fn check_alive(&self) -> Result<()>;

    /// Calls `body` with this device current on the thread, as other libraries expect.
    fn with_current(&self, body: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// Free and total bytes.
    fn memory(&self) -> Result<(usize, usize)>;
    /// Returns an address aligned to 256 bytes.
    fn allocate(&self, space: Space, bytes: usize) -> Result<usize>;
    /// As `allocate`, on a thread that has a capture open, which it leaves intact.
    fn allocate_beside_capture(&self, space: Space, bytes: usize) -> Result<usize>;
    /// Whether the allocation at `address` is known to have held zeros when it was made.
    fn came_zeroed(&self, _address: usize) -> bool {
        false
    }
    /// The driver's number for the allocation that `address` points into, whoever made it.
    fn identify(&self, address: usize) -> Result<Option<u64>>;
    /// The address by which this device's kernels reach that memory, if they can.
    fn device_address(&self, address: usize) -> Result<Option<usize>>;
    /// The address by which the host reaches that memory, if it is pinned host memory.
    fn host_address(&self, address: usize) -> Result<Option<usize>>;
    /// # Safety
    /// `address` came from `allocate`, and nothing uses it or will.
    unsafe fn free(&self, space: Space, address: usize) -> Result<()>;
    /// Hears that an allocation went idle in the pool.
    ///
    /// # Safety
    /// As for `free`, until the pool hands it out again.
    unsafe fn went_idle(&self, _address: usize, _bytes: usize) {}

    fn stream_create(&self) -> Result<Raw>;
    fn stream_destroy(&self, stream: Raw) -> Result<()>;
    fn stream_synchronize(&self, stream: Raw) -> Result<()>;
    fn stream_wait_event(&self, stream: Raw, event: Raw) -> Result<()>;

    fn event_create(&self, purpose: EventUse) -> Result<Raw>;
    fn event_destroy(&self, event: Raw) -> Result<()>;
    fn event_record(&self, event: Raw, stream: Raw) -> Result<()>;
    fn event_query(&self, event: Raw) -> Result<bool>;
    fn event_synchronize(&self, event: Raw) -> Result<()>;
    fn event_elapsed(&self, start: Raw, end: Raw) -> Result<Duration>;

    /// # Safety
    /// `code` is a whole code object: the driver takes no length.
    unsafe fn module_load(&self, code: &[u8]) -> Result<Raw>;
    fn module_unload(&self, module: Raw) -> Result<()>;
    fn module_function(&self, module: Raw, name: &std::ffi::CStr) -> Result<Raw>;
    /// The address and size of a global variable.
    fn module_global(&self, module: Raw, name: &std::ffi::CStr) -> Result<(usize, usize)>;
    fn function_limits(&self, function: &Function) -> Result<Limits>;

    /// # Safety
    /// The arguments suit the kernel, and all that it touches lives until it ends.
    unsafe fn launch(&self, stream: Raw, launch: &RawLaunch<'_>) -> Result<()>;
    /// Copies with the copy engine. Never captured.
    ///
    /// # Safety
    /// Both ranges are device or pinned memory, are disjoint, and live until the copy ends.
    unsafe fn copy(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Result<()>;
    /// As `copy`, from pinned memory. Knowing that can save the driver a look-up.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn upload(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(stream, to, from, bytes) }
    }

    /// Opens a thread-local capture.
    fn capture_begin(&self, stream: Raw) -> Result<()>;
    /// The node that the last captured launch made.
    fn capture_last_node(&self, stream: Raw) -> Result<Raw>;
    fn capture_end(&self, stream: Raw) -> Result<Raw>;
    /// The nodes, in an order in which one stream could run them. Those in `markers` are not read.
    fn graph_read(&self, graph: Raw, markers: &HashSet<Raw>) -> Result<Vec<Node>>;
    fn graph_destroy(&self, graph: Raw) -> Result<()>;
    /// Makes an exec of a graph of about `nodes` nodes, and uploads it on `stream`.
    fn graph_instantiate(&self, graph: Raw, nodes: usize, stream: Raw) -> Result<Raw>;
    fn exec_destroy(&self, exec: Raw) -> Result<()>;
    /// # Safety
    /// As for `launch`, for every node.
    unsafe fn exec_launch(&self, exec: Raw, stream: Raw) -> Result<()>;
    /// Changes a node's arguments and dimensions. Its source graph must still exist.
    fn exec_patch(&self, exec: Raw, node: Raw, launch: &RawLaunch<'_>) -> Result<()>;
}
