//! GPUs: one [`Driver`] over a HIP or a CUDA function table, loaded at run time.

/// Asserts that a struct of ours is laid out as a vendor's is.
#[cfg(test)]
macro_rules! same_layout {
    ($ours:ty, $theirs:ty: $($($our:ident).+ = $($their:ident).+),*) => {
        assert_eq!(std::alloc::Layout::new::<$ours>(), std::alloc::Layout::new::<$theirs>());
        $(assert_eq!(
            std::mem::offset_of!($ours, $($our).+),
            std::mem::offset_of!($theirs, $($their).+)
        );)*
    };
}

mod api;
mod cuda;
mod device;
mod graph_reader;
mod hip;
mod hip_streams;
mod hiprtc;
mod library;
#[cfg(feature = "link-hip")]
mod linked;
mod loader;
pub(crate) mod metadata;
mod nvrtc;
mod pages;
mod rocr_pages;
pub(super) mod rtc;

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use api::{Api, Failure, Vendor, call};
use device::{Gpu, driver_error};
use graph_reader::Reader;
use library::{Lookup, Search};

use super::{Backend, DeviceInfo, Driver, status};
use crate::Result;

/// Held while a module is unloaded, and while the code of all loaded modules is read.
static UNLOADING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

/// A vendor's runtime library, with every function resolved.
pub(super) struct Runtime {
    backend: Backend,
    api: Api,
    vendor: AnyVendor,
    reader: Arc<dyn Reader>,
    version: c_int,
    /// The library's file, with links followed.
    file: Option<PathBuf>,
}

enum AnyVendor {
    Hip(hip::Hip),
    Cuda(cuda::Cuda),
}

/// See [`Backend::find_library`].
pub(super) fn find_library(backend: Backend, names: &[&str], symbol: &str) -> Option<PathBuf> {
    let runtime = runtime(backend).get().ok()?;
    let candidates = match backend {
        Backend::Hip => hiprtc::nearest_first(runtime, names),
        _ => nvrtc::CUDA.candidates(names),
    };
    candidates.iter().find_map(|path| {
        let loaded = library::Loaded::open(path).ok()?;
        let file_of = |name| library::file_of(&|name| loaded.address(name), name);
        let its_hip = file_of("hipMalloc");
        file_of(symbol).filter(|_| its_hip.is_none() || its_hip == runtime.file)
    })
}

impl Runtime {
    fn new(
        backend: Backend,
        api: Api,
        vendor: AnyVendor,
        reader: impl Reader + 'static,
        lookup: Lookup<'_>,
    ) -> Self {
        let mut version = 0;
        // SAFETY: the call writes one integer and needs no device. A failure leaves version 0.
        unsafe { (api.version.function)(&mut version) };
        Self {
            backend,
            file: library::file_of(lookup, api.version.name),
            api,
            vendor,
            reader: Arc::new(reader),
            version,
        }
    }

    fn major_version(&self) -> c_int {
        match self.backend {
            Backend::Hip => self.version / 10_000_000,
            _ => self.version / 1000,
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
    let runtime = runtime(backend).get()?;
    Ok(match &runtime.vendor {
        AnyVendor::Hip(hip) => Arc::new(Gpu::open(runtime, hip, ordinal)?),
        AnyVendor::Cuda(cuda) => Arc::new(Gpu::open(runtime, cuda, ordinal)?),
    })
}

/// A device as it is known before it is opened.
pub(super) struct Card {
    pub info: DeviceInfo,
    /// Whether it is part of the processor, and shares its memory.
    pub integrated: bool,
}

/// Describes each device. Unlike opening them, this makes no context and takes no device memory.
/// One that the driver cannot describe is left out, unless all are.
pub(super) fn cards(backend: Backend) -> Result<Vec<Card>> {
    let count = device_count(backend)?;
    let Runtime { api, vendor, .. } = runtime(backend).get()?;
    let describe = |ordinal| match vendor {
        AnyVendor::Hip(hip) => Card::describe(backend, api, hip, ordinal),
        AnyVendor::Cuda(cuda) => Card::describe(backend, api, cuda, ordinal),
    };
    let (cards, failures): (Vec<_>, Vec<_>) = (0..count).map(describe).partition(Result::is_ok);
    let kept = if cards.is_empty() { failures } else { cards };
    kept.into_iter().collect()
}

impl Card {
    fn describe<V: Vendor>(
        backend: Backend,
        api: &Api,
        vendor: &V,
        ordinal: usize,
    ) -> Result<Self> {
        let describe = || {
            let device = ordinal as c_int;
            let mut name = [0u8; 256];
            // SAFETY: the call writes at most 255 bytes, so the last stays zero.
            unsafe { call!(api.device_name, name.as_mut_ptr().cast(), 255, device) }?;
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
            let mut info = DeviceInfo {
                backend,
                ordinal,
                name: name.to_string_lossy().into_owned(),
                arch: String::new(),
                wave_size: 0,
                multiprocessors: 0,
                max_shared_bytes: 0,
                overlaps_launches: false,
            };
            vendor.describe(api, &mut info)?;
            if info.name.is_empty() {
                info.name.clone_from(&info.arch);
            }
            let integrated = api.device_attribute(V::ATTRIBUTE_INTEGRATED, device)? != 0;
            Ok(Self { info, integrated })
        };
        describe().map_err(|failure| driver_error(vendor, failure))
    }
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
