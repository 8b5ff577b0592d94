//! Loads a vendor's library at run time, so that the examples build with no SDK.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::{env, fs};

use hipgraph::{Error, Result};
use libloading::os::unix::{self, RTLD_LAZY};

/// Makes `dlopen` fail unless the library is loaded already.
const RTLD_NOLOAD: c_int = 4;

/// A library that stays loaded for the life of the process.
pub struct Library(&'static unix::Library);

impl Library {
    /// One of `names` that the process holds already, or else the first that loads. Open the
    /// device first: a library built on another HIP runtime than the device's is passed over,
    /// since it could not use that device's streams.
    pub fn open(names: &[&str]) -> Result<Self> {
        let hip = hip_runtime_file();
        let hip_init = |library: &Self| {
            // SAFETY: the symbol is read as an address, and not called.
            unsafe { library.function::<*const c_void>("hipInit") }.ok()
        };
        let ours = hip.as_deref().and_then(Self::loaded);
        let ours = ours.as_ref().and_then(hip_init);
        let shares_runtime = |it: &Self| hip_init(it).zip(ours).is_none_or(|(a, b)| a == b);

        let loaded = names.iter().filter_map(|name| Self::loaded(name.as_ref()));
        let on_disk = (folders(hip.as_deref()).into_iter())
            .flat_map(|folder| names.iter().map(move |name| folder.join(name)))
            .filter_map(|path| Self::load(&path, RTLD_LAZY));
        loaded.chain(on_disk).find(shares_runtime).ok_or_else(|| {
            Error::other(format!(
                "cannot load {}; install the release that goes with the GPU's runtime, or add its \
                 folder to LD_LIBRARY_PATH",
                names.join(" or ")
            ))
        })
    }

    fn loaded(name: &Path) -> Option<Self> {
        Self::load(name, RTLD_LAZY | RTLD_NOLOAD)
    }

    fn load(path: &Path, flags: c_int) -> Option<Self> {
        // SAFETY: these are the vendors' libraries, whose initialisers have no preconditions.
        let library = unsafe { unix::Library::open(Some(path), flags) }.ok()?;
        Some(Self(Box::leak(Box::new(library))))
    }

    /// Finds a function in this library or in one that it depends on.
    ///
    /// # Safety
    /// `F` is that function's pointer type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol
            .map(|function| *function)
            .map_err(|_| Error::other(format!("the library has no `{name}`; update it")))
    }
}

/// The file of the HIP runtime in this process, if there is one.
fn hip_runtime_file() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libamdhip64.so"))?;
    Some(line[line.find('/')?..].into())
}

/// Where to look, in order. The empty path stands for the loader's own.
fn folders(hip_runtime: Option<&Path>) -> Vec<PathBuf> {
    let beside_runtime = hip_runtime.and_then(Path::parent);
    // pip puts the runtime in `_rocm_sdk_core/lib`, and the rest in `_rocm_sdk_libraries*/lib`.
    let packages = beside_runtime.and_then(|folder| folder.ancestors().nth(2)?.read_dir().ok());
    let wheels = (packages.into_iter().flatten().flatten())
        .filter(|it| (it.file_name().to_string_lossy()).starts_with("_rocm_sdk_libraries"))
        .map(|wheel| wheel.path().join("lib"));
    let toolkits = (["ROCM_PATH", "CUDA_HOME"].iter().filter_map(env::var_os))
        .flat_map(|root| ["lib", "lib64"].map(|folder| Path::new(&root).join(folder)));
    (beside_runtime.map(Path::to_owned).into_iter())
        .chain(wheels)
        .chain([PathBuf::new()])
        .chain(toolkits)
        .chain(["/opt/rocm/lib".into()])
        .collect()
}

/// Turns a status into a result. In all of these libraries, 0 is success.
pub fn check(call: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::other(format!("{call} failed with status {status}"))),
    }
}
