//! Feature `link-hip`: fills the function tables from symbols that the linker resolved.

use std::ffi::{c_char, c_int, c_uint, c_void};

// `hip-runtime-sys` binds the headers of HIP 5.4, which predate these symbols.
unsafe extern "C" {
    fn hipGetDevicePropertiesR0600(properties: *mut c_void, ordinal: c_int) -> c_int;
    fn hipGetFuncBySymbol(function: *mut c_void, symbol: *const c_void) -> c_int;
    fn hipGraphMemAllocNodeGetParams(node: *mut c_void, params: *mut c_void) -> c_int;
    fn hipGraphMemFreeNodeGetParams(node: *mut c_void, address: *mut c_void) -> c_int;
    fn hipGraphDebugDotPrint(graph: *mut c_void, path: *const c_char, flags: c_uint) -> c_int;
}

/// Only addresses are taken from the bindings: they return a Rust enum, for which a status code
/// newer than HIP 5.4 would be undefined behaviour.
pub fn address(name: &str) -> Option<*const c_void> {
    macro_rules! bound {
        ($($symbol:ident)*; $($newer:ident)*) => {
            match name {
                $(stringify!($symbol) => Some(hip_runtime_sys::$symbol as *const c_void),)*
                $(stringify!($newer) => Some($newer as *const c_void),)*
                _ => None,
            }
        };
    }
    bound! {
        hipInit hipRuntimeGetVersion hipGetErrorString hipGetLastError
        hipGetDeviceCount hipGetDevice hipSetDevice hipDeviceGetName hipDeviceGetAttribute
        hipMemGetInfo hipMalloc hipFree hipHostMalloc hipHostFree hipMemcpyAsync
        hipStreamCreateWithFlags hipStreamDestroy hipStreamSynchronize hipStreamWaitEvent
        hipEventCreateWithFlags hipEventDestroy hipEventRecord hipEventQuery hipEventSynchronize
        hipEventElapsedTime
        hipModuleLoadData hipModuleUnload hipModuleGetFunction hipFuncGetAttribute
        hipModuleGetGlobal hipModuleLaunchKernel
        hipStreamBeginCapture hipStreamEndCapture hipStreamGetCaptureInfo_v2
        hipStreamUpdateCaptureDependencies
        hipGraphDestroy hipGraphInstantiateWithFlags hipGraphUpload hipGraphLaunch
        hipGraphExecDestroy hipGraphExecKernelNodeSetParams
        hipPointerGetAttribute hipThreadExchangeStreamCaptureMode hipKernelNameRef
        hipGraphGetNodes hipGraphGetEdges hipGraphNodeGetType hipGraphKernelNodeGetParams
        hipGraphMemcpyNodeGetParams hipGraphMemsetNodeGetParams hipDeviceGraphMemTrim
        hipMemAddressReserve hipMemAddressFree hipMemCreate hipMemRelease hipMemMap hipMemSetAccess
        hipMemUnmap;
        hipGetDevicePropertiesR0600 hipGetFuncBySymbol hipGraphMemAllocNodeGetParams
        hipGraphMemFreeNodeGetParams hipGraphDebugDotPrint
    }
}
