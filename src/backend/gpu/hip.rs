//! HIP's own calls, structs and constants, for ROCm 6.3 to 7.x.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::io::ErrorKind;
use std::ptr::null_mut;

use super::api::{Api, ArgPointers, CaptureInfo, HOST_PORTABLE_MAPPED, Status, Vendor, call};
use super::graph_reader::HipReader;
use super::library::{Lookup, Problem, Search, Toolkit, function_table};
use super::{AnyVendor, Runtime, hip_streams};
use crate::backend::{Backend, DeviceInfo, Dim3, Raw, RawLaunch, Rules};

/// Before 6.3 an exec in flight is not reference-counted and a failed capture poisons the process.
const OLDEST_VERSION: c_int = 60_300_000;
pub const ROCM: Toolkit = Toolkit {
    variables: &["ROCM_PATH", "HIP_PATH"],
    usual_root: "/opt/rocm",
    wheels: &["_rocm_sdk_core"],
};
pub const INSTALL: &str = "install ROCm 6.3 or later, or set ROCM_PATH to where it is";

// Other attribute numbers have moved between releases; these have not.
const ATTRIBUTE_MULTIPROCESSORS: c_int = 63;
const ATTRIBUTE_SHARED_PER_BLOCK: c_int = 74;
const ATTRIBUTE_WAVE_SIZE: c_int = 87;
const COPY_DEFAULT: c_int = 4;
const HOST_COHERENT: c_uint = 0x4000_0000;

/// `hipKernelNodeParams`. CUDA's has the same fields in another order.
#[repr(C)]
pub(crate) struct KernelNodeParams {
    pub block: Dim3,
    pub extra: ArgPointers,
    pub function: Raw,
    pub grid: Dim3,
    pub args: ArgPointers,
    pub shared_bytes: c_uint,
}

/// `hipDeviceProp_tR0600`, of which only the architecture is read.
#[repr(C, align(8))]
pub(crate) struct Properties {
    before: [u8; 1160],
    arch: [u8; 256],
    after: [u8; 56],
}

function_table! {
    /// The functions that only HIP has in this form.
    Hip {
        // The unsuffixed symbol fills the struct of HIP 5.
        properties: [hipGetDevicePropertiesR0600] (*mut Properties, c_int) -> c_int;
        get_device: [hipGetDevice] (*mut c_int) -> c_int;
        set_device: [hipSetDevice] (c_int) -> c_int;
        error_string: [hipGetErrorString] (c_int) -> *const c_char;
        last_error: [hipGetLastError] () -> c_int;
        copy: [hipMemcpyAsync] (usize, usize, usize, c_int, Raw) -> c_int;
        capture_info: [hipStreamGetCaptureInfo_v2]
            (Raw, *mut c_int, *mut u64, *mut Raw, *mut *const Raw, *mut usize) -> c_int;
        depend_on: [hipStreamUpdateCaptureDependencies] (Raw, *const Raw, usize, c_uint) -> c_int;
        patch: [hipGraphExecKernelNodeSetParams] (Raw, Raw, *const KernelNodeParams) -> c_int;
    }
}

#[cfg(feature = "link-hip")]
pub fn search() -> Search<Runtime> {
    let mut search = Search::settled(Backend::Hip, load(&super::linked::address));
    search.tried.push(("libamdhip64 (linked)".into(), None));
    search
}

/// A runtime that the process already holds is the only candidate, even if it is too old: the host
/// application's streams, memory and kernels mean nothing to a second one.
#[cfg(not(feature = "link-hip"))]
pub fn search() -> Search<Runtime> {
    let names = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
    let missing = Problem {
        cause: "libamdhip64 was not found".into(),
        cure: INSTALL,
    };
    let accept = |library: &super::library::Loaded| load(&|name| library.address(name));
    let mut known_names = (names.into_iter()).chain(["libamdhip64.so.5", "libamdhip64.so.8"]);
    match known_names.find(|name| super::loader::is_loaded(name)) {
        None => Search::first(Backend::Hip, ROCM.candidates(&names), missing, accept),
        Some(name) => Search::first(Backend::Hip, vec![name.into()], missing, |library| {
            accept(library).map_err(|problem| Problem {
                cause: format!("{name} is already loaded, and {}", problem.cause),
                cure: "update the part of this program that loads it to ROCm 6.3 or later",
            })
        }),
    }
}

fn load(lookup: Lookup<'_>) -> Result<Runtime, Problem> {
    let vendor = AnyVendor::Hip(Hip::load(lookup, 0)?);
    let (api, reader) = (Api::load(lookup, 0)?, HipReader::load(lookup, 0)?);
    let runtime = Runtime::new(Backend::Hip, api, vendor, reader, lookup);
    if runtime.version < OLDEST_VERSION {
        return Err(Problem {
            cause: format!("HIP {} is too old for safe graphs", runtime.version_text()),
            cure: INSTALL,
        });
    }
    Ok(runtime)
}

/// Says why a HIP runtime that loaded sees no device.
pub fn no_device() -> Problem {
    let node = std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/kfd");
    explain_no_device(node.err().map(|error| error.kind()))
}

/// `kfd_error` is why the kernel driver's device file does not open.
fn explain_no_device(kfd_error: Option<ErrorKind>) -> Problem {
    let (cause, cure) = match kfd_error {
        Some(ErrorKind::NotFound) => (
            "it sees no device, and /dev/kfd does not exist",
            "load the amdgpu driver, or pass /dev/kfd and /dev/dri into the container",
        ),
        Some(_) => (
            "it sees no device, and this user has no access to /dev/kfd",
            "join the `render` and `video` groups, then log in again",
        ),
        None => (
            "it sees no device",
            "check HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES, each of \
             which hides AMD cards, and that ROCm supports the card",
        ),
    };
    Problem {
        cause: cause.into(),
        cure,
    }
}

impl Hip {
    /// From 7.0 an error stays until it is read, and the host application would find ours.
    pub fn clear_error(&self) {
        // SAFETY: the call takes no arguments.
        unsafe { (self.last_error.function)() };
    }
}

impl Vendor for Hip {
    const ATTRIBUTE_INTEGRATED: c_int = 16;
    const EXTRA_END: usize = 3;

    fn rules(&self) -> Rules {
        Rules {
            patches_leak: true,
            patch_when_idle: true,
            failed_capture_sticks: true,
            ..Rules::default()
        }
    }

    fn host_flags(&self) -> c_uint {
        HOST_PORTABLE_MAPPED | HOST_COHERENT
    }

    fn explain(&self, status: c_int) -> String {
        self.clear_error();
        // SAFETY: any code is accepted.
        let text = unsafe { (self.error_string.function)(status) };
        // SAFETY: the result is null or a static C string.
        unsafe { super::c_text(text) }
    }

    fn describe(&self, api: &Api, info: &mut DeviceInfo) -> Status {
        let ordinal = info.ordinal as c_int;
        let mut properties = Properties {
            before: [0; _],
            arch: [0; _],
            after: [0; _],
        };
        // SAFETY: `Properties` has the size and alignment of the struct that the call fills.
        unsafe { call!(self.properties, &mut properties, ordinal) }?;
        let target = CStr::from_bytes_until_nul(&properties.arch).unwrap_or_default();
        // Code built without the feature suffixes of `gfx942:sramecc+:xnack-` runs in every mode.
        let target = target.to_string_lossy();
        info.arch = target.split(':').next().unwrap_or_default().to_owned();
        info.wave_size = api.device_attribute(ATTRIBUTE_WAVE_SIZE, ordinal)?;
        info.multiprocessors = api.device_attribute(ATTRIBUTE_MULTIPROCESSORS, ordinal)?;
        info.max_shared_bytes = api.device_attribute(ATTRIBUTE_SHARED_PER_BLOCK, ordinal)?;
        Ok(())
    }

    fn context(&self, ordinal: c_int) -> Status<usize> {
        Ok(ordinal as usize)
    }

    #[inline]
    fn current(&self) -> Status<Option<usize>> {
        let mut ordinal = 0;
        // SAFETY: the call writes one integer.
        unsafe { call!(self.get_device, &mut ordinal) }?;
        Ok(Some(ordinal as usize))
    }

    fn set_current(&self, context: usize) -> Status {
        // SAFETY: the call rejects a bad ordinal.
        unsafe { call!(self.set_device, context as c_int) }
    }

    fn spare_stream(&self, context: usize) -> Option<Raw> {
        hip_streams::take_spare(context)
    }

    fn keep_stream(&self, api: &Api, context: usize, stream: Raw) -> bool {
        hip_streams::keep_spare(self, api, context, stream)
    }

    fn prepare(&self, _function: Raw, _shared_bytes: u32) -> Status<Option<Vec<usize>>> {
        Ok(None)
    }

    unsafe fn launch_with_attributes(
        &self,
        _: Raw,
        _: Raw,
        _: &RawLaunch<'_>,
        _: [ArgPointers; 2],
    ) -> Option<Status> {
        None
    }

    #[inline]
    unsafe fn copy(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Status {
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(self.copy, to, from, bytes, COPY_DEFAULT, stream) }
    }

    fn capture_info(&self, stream: Raw) -> Status<CaptureInfo> {
        let mut info = CaptureInfo::EMPTY;
        let (mut id, mut graph) = (0, Raw(0));
        // SAFETY: the stream is live, and each output points to a local of its type.
        unsafe {
            call!(
                self.capture_info,
                stream,
                &mut info.status,
                &mut id,
                &mut graph,
                &mut info.nodes,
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
            block: launch.dims.block,
            extra: null_mut(),
            function,
            grid: launch.dims.grid,
            args,
            shared_bytes: launch.dims.shared_bytes,
        };
        // SAFETY: the handles are live, and HIP copies the arguments before it returns.
        unsafe { call!(self.patch, exec, node, &params) }
    }
}

#[cfg(test)]
mod tests {
    use cubecl_hip_sys as amd;

    use super::super::api;
    use super::*;
    use crate::backend::status;

    #[test]
    fn the_hint_for_no_device_names_every_variable_that_hides_one() {
        for prefix in ["HIP", "ROCR", "CUDA"] {
            let cure = explain_no_device(None).cure;
            assert!(
                cure.contains(&format!("{prefix}_VISIBLE_DEVICES")),
                "{cure}"
            );
        }
    }

    #[test]
    fn structs_are_laid_out_as_in_amds_headers() {
        type Node = amd::hipKernelNodeParams;
        type Props = amd::hipDeviceProp_tR0600;
        same_layout!(Dim3, amd::dim3: x = x, y = y, z = z);
        same_layout!(Properties, Props: arch = gcnArchName);
        same_layout!(KernelNodeParams, Node: block = blockDim, extra = extra, function = func,
            grid = gridDim, args = kernelParams, shared_bytes = sharedMemBytes);
    }

    #[test]
    fn constants_have_the_values_in_amds_headers() {
        macro_rules! same {
            ($($ours:expr => $theirs:ident),* $(,)?) => {
                $(assert_eq!($ours as i64, amd::$theirs as i64, stringify!($theirs));)*
            };
        }
        same! {
            ATTRIBUTE_MULTIPROCESSORS => hipDeviceAttribute_t_hipDeviceAttributeMultiprocessorCount,
            ATTRIBUTE_SHARED_PER_BLOCK => hipDeviceAttribute_t_hipDeviceAttributeMaxSharedMemoryPerBlock,
            ATTRIBUTE_WAVE_SIZE => hipDeviceAttribute_t_hipDeviceAttributeWarpSize,
            Hip::ATTRIBUTE_INTEGRATED => hipDeviceAttribute_t_hipDeviceAttributeIntegrated,
            COPY_DEFAULT => hipMemcpyKind_hipMemcpyDefault,
            HOST_COHERENT => hipHostMallocCoherent,
            api::STREAM_NON_BLOCKING => hipStreamNonBlocking,
            api::EVENT_BLOCKING => hipEventBlockingSync,
            api::EVENT_NO_TIMING => hipEventDisableTiming,
            api::CAPTURE_THREAD_LOCAL => hipStreamCaptureMode_hipStreamCaptureModeThreadLocal,
            api::CAPTURE_RELAXED => hipStreamCaptureMode_hipStreamCaptureModeRelaxed,
            api::FUNCTION_REGISTERS => hipFunction_attribute_HIP_FUNC_ATTRIBUTE_NUM_REGS,
            api::POINTER_BUFFER_ID => hipPointer_attribute_HIP_POINTER_ATTRIBUTE_BUFFER_ID,
            api::POINTER_DEVICE_ADDRESS => hipPointer_attribute_HIP_POINTER_ATTRIBUTE_DEVICE_POINTER,
            status::CAPTURE_UNJOINED => hipError_t_hipErrorStreamCaptureUnjoined,
            hip_streams::REPLACE_DEPENDENCIES => hipStreamUpdateCaptureDependenciesFlags_hipStreamSetCaptureDependencies,
            api::CAPTURE_NONE => hipStreamCaptureStatus_hipStreamCaptureStatusNone,
            api::CAPTURE_ACTIVE => hipStreamCaptureStatus_hipStreamCaptureStatusActive,
            api::FUNCTION_MAX_THREADS => hipFunction_attribute_HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            api::FUNCTION_STATIC_SHARED => hipFunction_attribute_HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
            status::INVALID_VALUE => hipError_t_hipErrorInvalidValue,
            status::OUT_OF_MEMORY => hipError_t_hipErrorOutOfMemory,
            status::NO_DEVICE => hipError_t_hipErrorNoDevice,
            status::INVALID_HANDLE => hipError_t_hipErrorInvalidHandle,
            status::NOT_FOUND => hipError_t_hipErrorNotFound,
            status::NOT_READY => hipError_t_hipErrorNotReady,
            status::CAPTURE_UNSUPPORTED => hipError_t_hipErrorStreamCaptureUnsupported,
            status::CAPTURE_INVALIDATED => hipError_t_hipErrorStreamCaptureInvalidated,
            status::CAPTURED_EVENT => hipError_t_hipErrorCapturedEvent,
            status::UNKNOWN => hipError_t_hipErrorUnknown,
        }
        assert_eq!(
            HOST_PORTABLE_MAPPED,
            amd::hipHostMallocPortable | amd::hipHostMallocMapped
        );
        for fault in [
            amd::hipError_t_hipErrorECCNotCorrectable,
            amd::hipError_t_hipErrorIllegalAddress,
            amd::hipError_t_hipErrorLaunchTimeOut,
            amd::hipError_t_hipErrorAssert,
            amd::hipError_t_hipErrorLaunchFailure,
        ] {
            assert!(status::is_fatal(fault as i32), "{fault}");
        }
    }
}
