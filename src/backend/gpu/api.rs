//! The calls that HIP and CUDA's driver API share, and the trait for those that differ.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::graph_reader::AllocationParams;
use super::library::function_table;
use super::pages::{PageAccess, PageProperties};
use crate::backend::{DeviceInfo, Raw, RawLaunch, Rules};

/// `hipStreamNonBlocking`: no implicit ordering with the null stream.
pub const STREAM_NON_BLOCKING: c_uint = 1;
/// `hipEventBlockingSync`.
pub const EVENT_BLOCKING: c_uint = 1;
/// `hipEventDisableTiming`.
pub const EVENT_NO_TIMING: c_uint = 2;
/// `hipHostMallocPortable | hipHostMallocMapped`.
pub const HOST_PORTABLE_MAPPED: c_uint = 1 | 2;
/// `hipStreamCaptureModeThreadLocal`.
pub const CAPTURE_THREAD_LOCAL: c_int = 1;
/// `hipStreamCaptureModeRelaxed`.
pub const CAPTURE_RELAXED: c_int = 2;
/// `hipStreamCaptureStatusNone`.
pub const CAPTURE_NONE: c_int = 0;
/// `hipStreamCaptureStatusActive`.
pub const CAPTURE_ACTIVE: c_int = 1;
/// `HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK`.
pub const FUNCTION_MAX_THREADS: c_int = 0;
/// `HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES`.
pub const FUNCTION_STATIC_SHARED: c_int = 1;
/// `HIP_FUNC_ATTRIBUTE_NUM_REGS`.
pub const FUNCTION_REGISTERS: c_int = 4;
/// `HIP_POINTER_ATTRIBUTE_MEMORY_TYPE`.
pub const POINTER_MEMORY_TYPE: c_int = 2;
/// `hipMemoryTypeHost`.
pub const MEMORY_HOST: c_uint = 1;
/// `HIP_POINTER_ATTRIBUTE_DEVICE_POINTER`.
pub const POINTER_DEVICE_ADDRESS: c_int = 3;
/// `HIP_POINTER_ATTRIBUTE_HOST_POINTER`.
pub const POINTER_HOST_ADDRESS: c_int = 4;
/// `HIP_POINTER_ATTRIBUTE_BUFFER_ID`, which has 32 bits on HIP and 64 on CUDA.
pub const POINTER_BUFFER_ID: c_int = 7;
/// `HIP_LAUNCH_PARAM_BUFFER_POINTER`.
pub const EXTRA_BUFFER: usize = 1;
/// `HIP_LAUNCH_PARAM_BUFFER_SIZE`.
pub const EXTRA_SIZE: usize = 2;

/// The array of pointers to a kernel's arguments.
pub type ArgPointers = *mut *mut c_void;

function_table! {
    /// Functions with one signature on both vendors: HIP's name, then CUDA's.
    Api {
        init: [hipInit, cuInit] (c_uint) -> c_int;
        version: [hipRuntimeGetVersion, cuDriverGetVersion] (*mut c_int) -> c_int;
        device_count: [hipGetDeviceCount, cuDeviceGetCount] (*mut c_int) -> c_int;
        device_name: [hipDeviceGetName, cuDeviceGetName] (*mut c_char, c_int, c_int) -> c_int;
        attribute: [hipDeviceGetAttribute, cuDeviceGetAttribute] (*mut c_int, c_int, c_int) -> c_int;
        memory_info: [hipMemGetInfo, cuMemGetInfo_v2] (*mut usize, *mut usize) -> c_int;
        malloc: [hipMalloc, cuMemAlloc_v2] (*mut usize, usize) -> c_int;
        free: [hipFree, cuMemFree_v2] (usize) -> c_int;
        host_malloc: [hipHostMalloc, cuMemHostAlloc] (*mut usize, usize, c_uint) -> c_int;
        host_free: [hipHostFree, cuMemFreeHost] (usize) -> c_int;
        pointer_attribute: [hipPointerGetAttribute, cuPointerGetAttribute]
            (*mut u64, c_int, usize) -> c_int;
        address_reserve: [hipMemAddressReserve, cuMemAddressReserve]
            (*mut usize, usize, usize, usize, u64) -> c_int;
        address_free: [hipMemAddressFree, cuMemAddressFree] (usize, usize) -> c_int;
        page_create: [hipMemCreate, cuMemCreate] (*mut Raw, usize, *const PageProperties, u64) -> c_int;
        page_release: [hipMemRelease, cuMemRelease] (Raw) -> c_int;
        page_map: [hipMemMap, cuMemMap] (usize, usize, usize, Raw, u64) -> c_int;
        page_access: [hipMemSetAccess, cuMemSetAccess] (usize, usize, *const PageAccess, usize) -> c_int;
        page_unmap: [hipMemUnmap, cuMemUnmap] (usize, usize) -> c_int;
        trim_graph_memory: [hipDeviceGraphMemTrim, cuDeviceGraphMemTrim] (c_int) -> c_int;
        stream_create: [hipStreamCreateWithFlags, cuStreamCreate] (*mut Raw, c_uint) -> c_int;
        stream_destroy: [hipStreamDestroy, cuStreamDestroy_v2] (Raw) -> c_int;
        stream_synchronize: [hipStreamSynchronize, cuStreamSynchronize] (Raw) -> c_int;
        stream_wait_event: [hipStreamWaitEvent, cuStreamWaitEvent] (Raw, Raw, c_uint) -> c_int;
        event_create: [hipEventCreateWithFlags, cuEventCreate] (*mut Raw, c_uint) -> c_int;
        event_destroy: [hipEventDestroy, cuEventDestroy_v2] (Raw) -> c_int;
        event_record: [hipEventRecord, cuEventRecord] (Raw, Raw) -> c_int;
        event_query: [hipEventQuery, cuEventQuery] (Raw) -> c_int;
        event_synchronize: [hipEventSynchronize, cuEventSynchronize] (Raw) -> c_int;
        event_elapsed: [hipEventElapsedTime, cuEventElapsedTime] (*mut f32, Raw, Raw) -> c_int;
        module_load: [hipModuleLoadData, cuModuleLoadData] (*mut Raw, *const u8) -> c_int;
        module_unload: [hipModuleUnload, cuModuleUnload] (Raw) -> c_int;
        module_function: [hipModuleGetFunction, cuModuleGetFunction]
            (*mut Raw, Raw, *const c_char) -> c_int;
        module_global: [hipModuleGetGlobal, cuModuleGetGlobal_v2]
            (*mut usize, *mut usize, Raw, *const c_char) -> c_int;
        function_attribute: [hipFuncGetAttribute, cuFuncGetAttribute] (*mut c_int, c_int, Raw) -> c_int;
        launch: [hipModuleLaunchKernel, cuLaunchKernel]
            (Raw, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Raw, ArgPointers, ArgPointers)
            -> c_int;
        capture_begin: [hipStreamBeginCapture, cuStreamBeginCapture_v2] (Raw, c_int) -> c_int;
        capture_end: [hipStreamEndCapture, cuStreamEndCapture] (Raw, *mut Raw) -> c_int;
        swap_capture_mode: [hipThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode]
            (*mut c_int) -> c_int;
        graph_nodes: [hipGraphGetNodes, cuGraphGetNodes] (Raw, *mut Raw, *mut usize) -> c_int;
        node_type: [hipGraphNodeGetType, cuGraphNodeGetType] (Raw, *mut c_int) -> c_int;
        allocation_params: [hipGraphMemAllocNodeGetParams, cuGraphMemAllocNodeGetParams]
            (Raw, *mut AllocationParams) -> c_int;
        free_params: [hipGraphMemFreeNodeGetParams, cuGraphMemFreeNodeGetParams]
            (Raw, *mut usize) -> c_int;
        graph_destroy: [hipGraphDestroy, cuGraphDestroy] (Raw) -> c_int;
        instantiate: [hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags]
            (*mut Raw, Raw, u64) -> c_int;
        exec_upload: [hipGraphUpload, cuGraphUpload] (Raw, Raw) -> c_int;
        exec_launch: [hipGraphLaunch, cuGraphLaunch] (Raw, Raw) -> c_int;
        exec_destroy: [hipGraphExecDestroy, cuGraphExecDestroy] (Raw) -> c_int;
    }
}

/// A call that did not return success.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    pub call: &'static str,
    pub status: c_int,
}

/// The result of a raw call.
pub(crate) type Status<T = ()> = Result<T, Failure>;

/// Calls a table's function and checks its status. Expands to an unsafe call.
macro_rules! call {
    ($entry:expr $(, $arg:expr)* $(,)?) => {
        match ($entry.function)($($arg),*) {
            0 => Ok(()),
            status => Err($crate::backend::gpu::api::Failure { call: $entry.name, status }),
        }
    };
}
pub(crate) use call;

impl Api {
    pub fn device_attribute(&self, attribute: c_int, ordinal: c_int) -> Status<u32> {
        let mut value = 0;
        // SAFETY: the call writes one integer, and rejects a bad attribute or ordinal.
        unsafe { call!(self.attribute, &mut value, attribute, ordinal) }?;
        Ok(value.unsigned_abs())
    }
}

/// What a capturing stream reports: its status and the nodes that the next one would follow.
pub(crate) struct CaptureInfo {
    pub status: c_int,
    pub nodes: *const Raw,
    pub count: usize,
}

impl CaptureInfo {
    pub const EMPTY: Self = Self {
        status: CAPTURE_NONE,
        nodes: std::ptr::null(),
        count: 0,
    };
}

/// The calls whose signatures, structs or constants differ between vendors. Handles follow the
/// rule of [`Driver`](crate::backend::Driver).
pub(crate) trait Vendor: Clone + Send + Sync {
    /// The device attribute that is 1 for a GPU inside the processor.
    const ATTRIBUTE_INTEGRATED: c_int;
    /// The key that ends the `extra` list of a launch.
    const EXTRA_END: usize;

    fn rules(&self) -> Rules;
    fn host_flags(&self) -> c_uint;
    /// The driver's words for a status. Also clears any record of it that the driver keeps.
    fn explain(&self, status: c_int) -> String;
    /// Fills in the properties that vendors number differently.
    fn describe(&self, api: &Api, info: &mut DeviceInfo) -> Status;

    /// The value that makes this device current.
    fn context(&self, ordinal: c_int) -> Status<usize>;
    /// The thread's current context, if it has one.
    fn current(&self) -> Status<Option<usize>>;
    fn set_current(&self, context: usize) -> Status;

    /// A stream of the current device that [`keep_stream`](Self::keep_stream) has taken over.
    fn spare_stream(&self, _context: usize) -> Option<Raw> {
        None
    }
    /// Takes over a stream that would otherwise be destroyed. Says whether it did.
    fn keep_stream(&self, _api: &Api, _context: usize, _stream: Raw) -> bool {
        false
    }

    /// Lets a function use `shared_bytes` of dynamic shared memory, and returns its arguments'
    /// sizes if the driver knows them.
    fn prepare(&self, function: Raw, shared_bytes: u32) -> Status<Option<Vec<usize>>>;
    /// Makes a launch that overlaps the kernel ahead or is a framework's, if the vendor has a call of
    /// its own for that. `args` are the driver's `kernelParams` and `extra`.
    ///
    /// # Safety
    /// As for [`Driver::launch`](crate::backend::Driver::launch).
    unsafe fn launch_with_attributes(
        &self,
        stream: Raw,
        function: Raw,
        launch: &RawLaunch<'_>,
        args: [ArgPointers; 2],
    ) -> Option<Status>;
    /// # Safety
    /// As for [`Driver::copy`](crate::backend::Driver::copy).
    unsafe fn copy(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Status;
    /// # Safety
    /// As for [`Driver::upload`](crate::backend::Driver::upload).
    unsafe fn upload(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Status {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(stream, to, from, bytes) }
    }
    fn capture_info(&self, stream: Raw) -> Status<CaptureInfo>;
    /// # Safety
    /// `args` points to one readable value for each of the function's arguments.
    unsafe fn patch(
        &self,
        exec: Raw,
        node: Raw,
        function: Raw,
        launch: &RawLaunch<'_>,
        args: ArgPointers,
    ) -> Status;
}
