//! Two questions for the dynamic loader that `libloading` has no call for.

use std::ffi::c_void;
use std::path::PathBuf;

/// Whether the process holds a library that answers to `name`. Loads nothing.
#[cfg(all(target_os = "linux", not(feature = "link-hip")))]
pub fn is_loaded(name: &str) -> bool {
    use libloading::os::unix::{Library, RTLD_LAZY};
    const RTLD_NOLOAD: std::ffi::c_int = 4;
    // SAFETY: with this flag nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), RTLD_LAZY | RTLD_NOLOAD) }.is_ok()
}

/// The file of the library in which `address` lies.
#[cfg(target_os = "linux")]
pub fn file_holding(address: *const c_void) -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr, c_char, c_int};
    use std::os::unix::ffi::OsStrExt;
    unsafe extern "C" {
        /// `Dl_info` is four pointers, of which the first is the file's name.
        fn dladdr(address: *const c_void, info: &mut [*const c_char; 4]) -> c_int;
    }
    let mut info = [std::ptr::null(); 4];
    // SAFETY: the call accepts any address, and `info` has the layout that it fills.
    let found = unsafe { dladdr(address, &mut info) } != 0;
    // SAFETY: on success the name is a C string, which lasts as long as the library.
    let name = found.then(|| unsafe { CStr::from_ptr(info[0]) })?;
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

// Other systems have the CPU back end only.

#[cfg(not(target_os = "linux"))]
pub fn is_loaded(_: &str) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
pub fn file_holding(_: *const c_void) -> Option<PathBuf> {
    None
}
