//! The CUDA driver API's own calls, structs and constants, for CUDA 12.4 and later.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use smallvec::SmallVec;

use super::api::{Api, ArgPointers, CaptureInfo, HOST_PORTABLE_MAPPED, Status, Vendor, call};
use super::graph_reader::CudaReader;
use super::library::{Problem, Search, function_table};
use super::{AnyVendor, Runtime};
use crate::backend::{Backend, DeviceInfo, Dim3, Function, Raw, RawLaunch, Rules, status};

const ATTRIBUTE_WARP_SIZE: c_int = 10;
const ATTRIBUTE_MULTIPROCESSORS: c_int = 16;
const ATTRIBUTE_MAJOR: c_int = 75;
const ATTRIBUTE_MINOR: c_int = 76;
const ATTRIBUTE_SHARED_OPT_IN: c_int = 97;
const FUNCTION_MAX_DYNAMIC_SHARED: c_int = 8;
pub const LAUNCH_COOPERATIVE: c_uint = 2;
pub const LAUNCH_CLUSTER: c_uint = 4;
const LAUNCH_PROGRAMMATIC_SERIALIZATION: c_uint = 6;

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct KernelNodeParams {
    pub function: Raw,
    pub grid: Dim3,
    pub block: Dim3,
    pub shared_bytes: c_uint,
    pub args: ArgPointers,
    pub extra: ArgPointers,
    pub kernel: Raw,
    context: Raw,
}

/// `CUlaunchAttributeValue`, holding integers.
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct LaunchValue(pub [c_uint; 16]);

/// `CUlaunchAttribute`.
#[repr(C)]
struct LaunchAttribute {
    id: c_uint,
    value: LaunchValue,
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    grid: Dim3,
    block: Dim3,
    shared_bytes: c_uint,
    stream: Raw,
    attributes: *const LaunchAttribute,
    attribute_count: c_uint,
}

function_table! {
    /// The functions that only CUDA has in this form.
    Cuda {
        retain_context: [cuDevicePrimaryCtxRetain] (*mut usize, c_int) -> c_int;
        get_context: [cuCtxGetCurrent] (*mut usize) -> c_int;
        set_context: [cuCtxSetCurrent] (usize) -> c_int;
        error_string: [cuGetErrorString] (c_int, *mut *const c_char) -> c_int;
        set_attribute: [cuFuncSetAttribute] (Raw, c_int, c_int) -> c_int;
        argument_info: [cuFuncGetParamInfo] (Raw, usize, *mut usize, *mut usize) -> c_int;
        launch: [cuLaunchKernelEx] (*const LaunchConfig, Raw, ArgPointers, ArgPointers) -> c_int;
        copy: [cuMemcpyAsync] (usize, usize, usize, Raw) -> c_int;
        upload: [cuMemcpyHtoDAsync_v2] (usize, usize, usize, Raw) -> c_int;
        capture_info: [cuStreamGetCaptureInfo_v3]
            (Raw, *mut c_int, *mut u64, *mut Raw, *mut *const Raw, *mut *const c_void, *mut usize)
            -> c_int;
        patch: [cuGraphExecKernelNodeSetParams_v2] (Raw, Raw, *const KernelNodeParams) -> c_int;
    }
}

pub fn search() -> Search<Runtime> {
    let missing = Problem {
        cause: "libcuda was not found".into(),
        cure: "install an NVIDIA driver for CUDA 12.4 or later",
    };
    let candidates = vec!["libcuda.so.1".into(), "libcuda.so".into()];
    Search::first(Backend::Cuda, candidates, missing, |library| {
        let lookup = |name: &str| library.address(name);
        let (api, vendor) = (Api::load(&lookup, 1)?, Cuda::load(&lookup, 0)?);
        let reader = CudaReader::load(&vendor, &lookup)?;
        Ok(Runtime::new(
            Backend::Cuda,
            api,
            AnyVendor::Cuda(vendor),
            reader,
            &lookup,
        ))
    })
}

pub fn no_device() -> Problem {
    Problem {
        cause: "it sees no device".into(),
        cure: "check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists the card",
    }
}

impl Cuda {
    pub fn argument_sizes(&self, function: Raw) -> Status<Vec<usize>> {
        let mut sizes = Vec::new();
        loop {
            let (index, mut offset, mut size) = (sizes.len(), 0, 0);
            // SAFETY: the function is live, and the call writes two sizes.
            match unsafe { call!(self.argument_info, function, index, &mut offset, &mut size) } {
                Ok(()) => sizes.push(size),
                // The driver has no call for the count: an index past the end is the only sign.
                Err(end) if end.status == status::INVALID_VALUE => return Ok(sizes),
                Err(failure) => return Err(failure),
            }
        }
    }
}

impl Vendor for Cuda {
    const ATTRIBUTE_INTEGRATED: c_int = 18;
    const EXTRA_END: usize = 0;

    fn rules(&self) -> Rules {
        Rules {
            copies_beat_launches: true,
            launches_memory_nodes: true,
            ..Rules::default()
        }
    }

    fn host_flags(&self) -> c_uint {
        HOST_PORTABLE_MAPPED
    }

    fn explain(&self, status: c_int) -> String {
        let mut text = null();
        // SAFETY: any code is accepted, and the call writes one pointer.
        unsafe { (self.error_string.function)(status, &mut text) };
        // SAFETY: the result is null or a static C string.
        unsafe { super::c_text(text) }
    }

    fn describe(&self, api: &Api, info: &mut DeviceInfo) -> Status {
        let ordinal = info.ordinal as c_int;
        let attribute = |number| api.device_attribute(number, ordinal);
        let major = attribute(ATTRIBUTE_MAJOR)?;
        info.arch = format!("sm_{major}{}", attribute(ATTRIBUTE_MINOR)?);
        info.wave_size = attribute(ATTRIBUTE_WARP_SIZE)?;
        info.multiprocessors = attribute(ATTRIBUTE_MULTIPROCESSORS)?;
        info.max_shared_bytes = attribute(ATTRIBUTE_SHARED_OPT_IN)?;
        info.overlaps_launches = major >= 9;
        Ok(())
    }

    /// The primary context, which other libraries share. It stays for the life of the process,
    /// as HIP's does.
    fn context(&self, ordinal: c_int) -> Status<usize> {
        let mut context = 0;
        // SAFETY: the call writes one handle, and rejects a bad ordinal.
        unsafe { call!(self.retain_context, &mut context, ordinal) }?;
        Ok(context)
    }

    #[inline]
    fn current(&self) -> Status<Option<usize>> {
        let mut context = 0;
        // SAFETY: the call writes one handle.
        unsafe { call!(self.get_context, &mut context) }?;
        Ok((context != 0).then_some(context))
    }

    fn set_current(&self, context: usize) -> Status {
        // SAFETY: the context is a retained one, or was current a moment ago.
        unsafe { call!(self.set_context, context) }
    }

    fn prepare(&self, function: Raw, shared_bytes: u32) -> Status<Option<Vec<usize>>> {
        let (attribute, value) = (FUNCTION_MAX_DYNAMIC_SHARED, shared_bytes as c_int);
        // SAFETY: the function is live.
        unsafe { call!(self.set_attribute, function, attribute, value) }?;
        self.argument_sizes(function).map(Some)
    }

    unsafe fn launch_with_attributes(
        &self,
        stream: Raw,
        function: Raw,
        launch: &RawLaunch<'_>,
        [args, extra]: [ArgPointers; 2],
    ) -> Option<Status> {
        let mut attributes = SmallVec::<[LaunchAttribute; 2]>::new();
        let mut add = |id, numbers: &[c_uint]| {
            let mut value = LaunchValue::default();
            value.0[..numbers.len()].copy_from_slice(numbers);
            attributes.push(LaunchAttribute { id, value });
        };
        if launch.overlap {
            add(LAUNCH_PROGRAMMATIC_SERIALIZATION, &[1]);
        }
        if let Function::Found(found) = launch.function {
            if found.is_cooperative {
                add(LAUNCH_COOPERATIVE, &[1]);
            }
            if let Some(cluster) = found.cluster {
                add(LAUNCH_CLUSTER, &cluster.axes());
            }
        }
        let config = LaunchConfig {
            grid: launch.dims.grid,
            block: launch.dims.block,
            shared_bytes: launch.dims.shared_bytes,
            stream,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as c_uint,
        };
        // SAFETY: the caller vouches for the launch, and `config` outlives the call.
        Some(unsafe { call!(self.launch, &config, function, args, extra) })
    }

    unsafe fn copy(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Status {
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(self.copy, to, from, bytes, stream) }
    }

    #[inline]
    unsafe fn upload(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Status {
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(self.upload, to, from, bytes, stream) }
    }

    fn capture_info(&self, stream: Raw) -> Status<CaptureInfo> {
        let mut info = CaptureInfo::EMPTY;
        let (mut id, mut graph, mut edges) = (0, Raw(0), null());
        // SAFETY: the stream is live, and each output points to a local of its type.
        unsafe {
            call!(
                self.capture_info,
                stream,
                &mut info.status,
                &mut id,
                &mut graph,
                &mut info.nodes,
                &mut edges,
                &mut info.count
            )
        }?;
        Ok(info)
    }

    unsafe fn patch(
        &self,
        exec: Raw,
        node: Raw,
        function: Raw,
        launch: &RawLaunch<'_>,
        args: ArgPointers,
    ) -> Status {
        let params = KernelNodeParams {
            function,
            grid: launch.dims.grid,
            block: launch.dims.block,
            shared_bytes: launch.dims.shared_bytes,
            args,
            extra: null_mut(),
            kernel: Raw(0),
            context: Raw(0),
        };
        // SAFETY: the handles are live, and the driver copies the arguments before it returns.
        unsafe { call!(self.patch, exec, node, &params) }
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::Layout;

    use cudarc::driver::sys as nvidia;

    use super::*;

    #[test]
    fn the_integrated_attribute_has_the_value_in_nvidias_headers() {
        let theirs = nvidia::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;
        assert_eq!(Cuda::ATTRIBUTE_INTEGRATED, theirs as c_int);
    }

    #[test]
    fn structs_have_the_sizes_in_nvidias_headers() {
        assert_eq!(
            Layout::new::<KernelNodeParams>(),
            Layout::new::<nvidia::CUDA_KERNEL_NODE_PARAMS>()
        );
        assert_eq!(
            Layout::new::<LaunchConfig>(),
            Layout::new::<nvidia::CUlaunchConfig>()
        );
        assert_eq!(
            Layout::new::<LaunchAttribute>(),
            Layout::new::<nvidia::CUlaunchAttribute>()
        );
    }
}
