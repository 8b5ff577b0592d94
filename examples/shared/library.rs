//! Loads a vendor's library at run time, so that the examples build with no SDK.

use std::env;
use std::ffi::c_int;
use std::path::PathBuf;

use hipgraph::{Error, Result};

/// A library that stays loaded for the life of the process.
pub struct Library(&'static libloading::Library);

impl Library {
    /// The first of `names` that loads: from the loader's path, or else from ROCm's folder.
    pub fn open(names: &[&str]) -> Result<Self> {
        let rocm = PathBuf::from(env::var_os("ROCM_PATH").unwrap_or("/opt/rocm".into()));
        let in_rocm = names.iter().map(|name| rocm.join("lib").join(name));
        let mut paths = names.iter().map(PathBuf::from).chain(in_rocm);
        // SAFETY: these are the vendors' libraries, whose initialisers have no preconditions.
        let found = paths.find_map(|path| unsafe { libloading::Library::new(&path) }.ok());
        let library = found.ok_or_else(|| {
            Error::other(format!(
                "cannot load {}; install it, or add its folder to LD_LIBRARY_PATH",
                names.join(" or ")
            ))
        })?;
        Ok(Self(Box::leak(Box::new(library))))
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

/// Turns a status into a result. In all of these libraries, 0 is success.
pub fn check(call: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::other(format!("{call} failed with status {status}"))),
    }
}
