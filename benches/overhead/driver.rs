//! The driver's functions, from the very library that the engine loaded.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use hipgraph::{Backend, DeviceInfo, Error, Result};

use crate::library::{Library, check};

pub type Handle = *mut c_void;
pub const CAPTURE_THREAD_LOCAL: c_int = 1;

macro_rules! functions {
    ($($field:ident: $hip:literal, $cuda:literal, ($($arg:ty),*);)*) => {
        #[derive(Clone, Copy)]
        pub struct Driver {
            $(pub $field: unsafe extern "C" fn($($arg),*) -> c_int,)*
        }

        impl Driver {
            fn resolve(library: &Library, backend: Backend) -> Result<Self> {
                let pick = |hip, cuda| if backend == Backend::Hip { hip } else { cuda };
                Ok(Self {$(
                    // SAFETY: each row states the signature in both vendors' headers.
                    $field: unsafe { library.function(pick($hip, $cuda)) }?,
                )*})
            }
        }
    };
}

functions! {
    launch: "hipModuleLaunchKernel", "cuLaunchKernel",
        (Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut Handle, *mut Handle);
    synchronize: "hipStreamSynchronize", "cuStreamSynchronize", (Handle);
    begin_capture: "hipStreamBeginCapture", "cuStreamBeginCapture_v2", (Handle, c_int);
    end_capture: "hipStreamEndCapture", "cuStreamEndCapture", (Handle, *mut Handle);
    instantiate: "hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags", (*mut Handle, Handle, u64);
    upload: "hipGraphUpload", "cuGraphUpload", (Handle, Handle);
    launch_graph: "hipGraphLaunch", "cuGraphLaunch", (Handle, Handle);
    destroy_exec: "hipGraphExecDestroy", "cuGraphExecDestroy", (Handle);
    destroy_graph: "hipGraphDestroy", "cuGraphDestroy", (Handle);
    allocate_pinned: "hipHostMalloc", "cuMemHostAlloc", (*mut *mut u32, usize, c_uint);
    free_pinned: "hipHostFree", "cuMemFreeHost", (*mut u32);
    copy_to_device: "hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2", (*mut u32, *const u32, usize, Handle);
}

impl Driver {
    /// Loads the functions, and makes the device current on this thread.
    pub fn load(device: &DeviceInfo) -> Result<Self> {
        let tried = device.backend.probe().libraries;
        let loaded = tried.iter().find(|(_, problem)| problem.is_none());
        let (path, _) = loaded.ok_or_else(|| Error::other("the back end loaded no library"))?;
        let library = Library::open(&[path])?;
        match device.backend {
            Backend::Hip => select_on_hip(&library, device.ordinal as c_int),
            _ => select_on_cuda(&library, device.ordinal as c_int),
        }?;
        Self::resolve(&library, device.backend)
    }
}

fn select_on_hip(library: &Library, ordinal: c_int) -> Result<()> {
    // SAFETY: this is the signature in the header.
    let select: unsafe extern "C" fn(c_int) -> c_int = unsafe { library.function("hipSetDevice") }?;
    // SAFETY: any number is accepted.
    check("hipSetDevice", unsafe { select(ordinal) })
}

fn select_on_cuda(library: &Library, ordinal: c_int) -> Result<()> {
    type Retain = unsafe extern "C" fn(*mut Handle, c_int) -> c_int;
    type Select = unsafe extern "C" fn(Handle) -> c_int;
    // SAFETY: these are the signatures in the header.
    let (retain, select) = unsafe {
        (
            library.function::<Retain>("cuDevicePrimaryCtxRetain")?,
            library.function::<Select>("cuCtxSetCurrent")?,
        )
    };
    let mut context = null_mut();
    // SAFETY: the call writes one handle.
    let status = unsafe { retain(&mut context, ordinal) };
    check("cuDevicePrimaryCtxRetain", status)?;
    // SAFETY: the context was just retained, and is never released.
    check("cuCtxSetCurrent", unsafe { select(context) })
}
