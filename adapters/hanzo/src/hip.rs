//! The few questions for HIP that hanzo-ml has no call for. They go to the runtime that it links.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use hanzo_ml::rocm_backend::rocm_rs::hip::bindings as sys;
use hanzo_ml::{Result, RocmDevice};

fn check(status: sys::hipError_t) -> Result<()> {
    if status == sys::hipError_t_hipSuccess {
        return Ok(());
    }
    forget_last_error();
    Err(hanzo_ml::rocm_backend::rocm_rs::hip::Error::new(status).into())
}

/// HIP remembers a failed call, and a library that asks later would take it for its own.
pub fn forget_last_error() {
    // SAFETY: the call takes nothing.
    unsafe { sys::hipGetLastError() };
}

/// The number of the allocation that holds `address`. HIP counts them in the order of their making.
pub fn allocation_number(address: usize) -> Result<u32> {
    let mut number = 0u32;
    let attribute = sys::hipPointer_attribute_HIP_POINTER_ATTRIBUTE_BUFFER_ID;
    let output = (&raw mut number).cast();
    // SAFETY: this attribute has 32 bits, and the address is only looked up.
    check(unsafe { sys::hipPointerGetAttribute(output, attribute, address as *mut c_void) })?;
    Ok(number)
}

/// The allocation that holds `address`.
pub fn allocation(address: usize) -> Result<Range<usize>> {
    let (mut start, mut bytes) = (null_mut(), 0);
    // SAFETY: the call writes those two, and the address is only looked up.
    check(unsafe { sys::hipMemGetAddressRange(&mut start, &mut bytes, address as *mut c_void) })?;
    Ok(start as usize..start as usize + bytes)
}

/// Waits for the device, and frees an allocation.
///
/// # Safety
/// `start` is from `hipMalloc`, and nothing will use or free it again.
pub unsafe fn free(start: usize) -> Result<()> {
    // SAFETY: the caller vouches for it.
    check(unsafe { sys::hipFree(start as *mut c_void) })
}

/// What a thread may do while it has a capture open.
#[derive(Clone, Copy)]
pub struct CaptureMode(sys::hipStreamCaptureMode);

impl CaptureMode {
    /// Allows `hipMalloc`.
    pub const RELAXED: Self = Self(sys::hipStreamCaptureMode_hipStreamCaptureModeRelaxed);

    /// Makes this the calling thread's mode, and returns the one before.
    pub fn set(mut self) -> Result<Self> {
        // SAFETY: the call reads and writes one integer.
        check(unsafe { sys::hipThreadExchangeStreamCaptureMode(&mut self.0) })?;
        Ok(self)
    }
}

/// How many kernels the capture that is open on the device's stream has so far, if one is.
pub fn captured_kernels(device: &RocmDevice) -> Result<Option<u64>> {
    let (stream, mut status, mut graph) = (device.stream().as_raw(), 0, null_mut());
    // SAFETY: the stream is live, and the outputs that are null are optional.
    check(unsafe {
        let (id, last_nodes, count) = (null_mut(), null_mut(), null_mut());
        sys::hipStreamGetCaptureInfo_v2(stream, &mut status, id, &mut graph, last_nodes, count)
    })?;
    if status != sys::hipStreamCaptureStatus_hipStreamCaptureStatusActive {
        return Ok(None);
    }
    let mut count = 0;
    // SAFETY: the graph lives while its capture is open. With no array, the call only counts.
    check(unsafe { sys::hipGraphGetNodes(graph, null_mut(), &mut count) })?;
    let mut nodes = vec![null_mut(); count];
    // SAFETY: as above, and the array has that length.
    check(unsafe { sys::hipGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) })?;
    let mut kernels = 0;
    for node in nodes {
        let mut kind = 0;
        // SAFETY: the node is that graph's.
        check(unsafe { sys::hipGraphNodeGetType(node, &mut kind) })?;
        kernels += u64::from(kind == sys::hipGraphNodeType_hipGraphNodeTypeKernel);
    }
    Ok(Some(kernels))
}
