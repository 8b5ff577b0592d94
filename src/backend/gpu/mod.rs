//! GPUs: one [`Driver`] over a HIP or a CUDA function table, loaded at run time.

mod api;
mod cuda;
mod device;
mod hip;
mod library;
#[cfg(feature = "link-hip")]
mod linked;
pub(super) mod rtc;

use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use api::{Api, Failure, Vendor, call};
use device::Gpu;
use library::Search;

use super::{Backend, Driver, status};
use crate::Result;

/// A vendor's runtime library, with every function resolved.
pub(super) struct Runtime {
    backend: Backend,
    api: Api,
    vendor: AnyVendor,
    version: c_int,
    /// Where it was found, unless the loader's own path supplied it.
    folder: Option<PathBuf>,
}

enum AnyVendor {
    Hip(hip::Hip),
    Cuda(cuda::Cuda),
}

impl Runtime {
    fn new(backend: Backend, api: Api, vendor: AnyVendor, folder: Option<&Path>) -> Self {
        let mut version = 0;
        // SAFETY: the call writes one integer and needs no device. A failure leaves version 0.
        unsafe { (api.version.function)(&mut version) };
        Self {
            backend,
            api,
            vendor,
            version,
            folder: folder.map(Path::to_owned),
        }
    }

    pub fn version_text(&self) -> String {
        let n = self.version;
        match self.backend {
            Backend::Hip => format!("{}.{}.{}", n / 10_000_000, n / 100_000 % 100, n % 100_000),
            _ => format!("{}.{}", n / 1000, n % 1000 / 10),
        }
    }

    fn explain(&self, status: c_int) -> String {
        match &self.vendor {
            AnyVendor::Hip(hip) => hip.explain(status),
            AnyVendor::Cuda(cuda) => cuda.explain(status),
        }
    }
}

pub(super) fn open(backend: Backend, ordinal: usize) -> Result<Arc<dyn Driver>> {
    let Runtime { api, vendor, .. } = runtime(backend).get()?;
    Ok(match vendor {
        AnyVendor::Hip(hip) => Arc::new(Gpu::open(backend, api, hip, ordinal)?),
        AnyVendor::Cuda(cuda) => Arc::new(Gpu::open(backend, api, cuda, ordinal)?),
    })
}

pub(super) fn runtime(backend: Backend) -> &'static Search<Runtime> {
    static HIP: LazyLock<Search<Runtime>> = LazyLock::new(hip::search);
    static CUDA: LazyLock<Search<Runtime>> = LazyLock::new(cuda::search);
    if backend == Backend::Hip { &HIP } else { &CUDA }
}

pub(super) fn device_count(backend: Backend) -> Result<usize> {
    let runtime = runtime(backend).get()?;
    let mut count = 0;
    // SAFETY: the call takes flags only, and may be repeated.
    let started = unsafe { call!(runtime.api.init, 0) };
    // SAFETY: the call writes one integer.
    let counted = started.and_then(|()| unsafe { call!(runtime.api.device_count, &mut count) });
    if count > 0 {
        return Ok(count as usize);
    }
    let mut problem = match backend {
        Backend::Hip => hip::no_device(),
        _ => cuda::no_device(),
    };
    if let Err(Failure { call, status }) = counted {
        let message = runtime.explain(status);
        if status != status::NO_DEVICE {
            problem.cause += &format!(" ({call}: {message}, status {status})");
        }
    }
    Err(backend.unavailable(problem.cause, problem.cure))
}

/// # Safety
/// `text` is null or a C string.
unsafe fn c_text(text: *const c_char) -> String {
    if text.is_null() {
        return "unknown".into();
    }
    // SAFETY: not null, so the caller vouches for it.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_string_lossy().into_owned()
}
