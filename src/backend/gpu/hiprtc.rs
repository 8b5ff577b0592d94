//! Finds the hiprtc that belongs with the HIP runtime.

use std::ffi::{c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::LazyLock;

use super::api::{Status, call};
use super::library::{Loaded, Problem, Search, file_of, function_table};
use super::rtc::{Rtc, RtcApi, Sdk};
use super::{Runtime, c_text, hip};
use crate::Backend;

function_table! {
    /// The list of targets in AMD's code object manager, which hiprtc compiles through.
    Comgr {
        count: [amd_comgr_get_isa_count] (*mut usize) -> c_int;
        name: [amd_comgr_get_isa_name] (usize, *mut *const c_char) -> c_int;
    }
}

pub static SEARCH: LazyLock<Search<Rtc>> = LazyLock::new(search);

fn search() -> Search<Rtc> {
    let problem = |cause: String| Problem {
        cause,
        cure: hip::INSTALL,
    };
    let Ok(runtime) = super::runtime(Backend::Hip).get() else {
        let problem = problem("hiprtc needs a usable libamdhip64".into());
        return Search::settled(Backend::Hip, Err(problem));
    };
    let versioned = format!("libhiprtc.so.{}", runtime.major_version());
    let candidates = nearest_first(runtime, &[&versioned, "libhiprtc.so"]);
    let missing = problem("libhiprtc was not found".into());
    Search::first(Backend::Hip, candidates, missing, |library| {
        let lookup = |name: &str| library.address(name);
        let api = RtcApi::load(&lookup, 0)?;
        let file = file_of(&lookup, api.compile.name).unwrap_or_default();
        let version = version_of(&file, runtime).ok_or_else(|| {
            let (file, runtime) = (file.display(), runtime.version_text());
            problem(format!("{file} is not part of HIP {runtime}"))
        })?;
        let comgr = find_comgr(library, runtime)
            .ok_or_else(|| problem("libamd_comgr, which hiprtc needs, was not found".into()))?;
        let archs = amd_archs(&comgr).unwrap_or_default();
        let sdk = Sdk::beside(&file, &["hip/amd_detail/amd_hip_bf16.h"]);
        Ok(Rtc::new(
            api,
            format!("hiprtc {version}"),
            archs,
            sdk,
            Some(Default::default()),
        ))
    })
}

/// Each of `names` where it would be if installed with the runtime, and then wherever ROCm may be.
pub(super) fn nearest_first(runtime: &Runtime, names: &[&str]) -> Vec<PathBuf> {
    let own = runtime.file.as_deref().and_then(Path::parent);
    let wheels = own.and_then(library_wheels).unwrap_or_default();
    let folders = own.into_iter().chain(wheels.iter().map(PathBuf::as_path));
    let near = folders.flat_map(|folder| names.iter().map(|name| folder.join(name)));
    near.chain(hip::ROCM.candidates(names)).collect()
}

/// pip puts the runtime in `_rocm_sdk_core/lib`, and RCCL and rocBLAS in `_rocm_sdk_libraries/lib`.
/// That name may end with a family of cards.
fn library_wheels(runtime_folder: &Path) -> Option<Vec<PathBuf>> {
    let packages = runtime_folder.ancestors().nth(2)?.read_dir().ok()?;
    let wheels = packages.flatten().filter(|package| {
        (package.file_name().to_string_lossy()).starts_with("_rocm_sdk_libraries")
    });
    let mut folders = Vec::from_iter(wheels.map(|wheel| wheel.path().join("lib")));
    folders.sort();
    Some(folders)
}

/// The version of the hiprtc in `file`, if it is of the runtime's major version.
///
/// hiprtc reports a constant, so only its file can tell. One installed with the runtime is in the
/// same folder, with the same numbers after `.so`. Any other must have its version in its name.
fn version_of(file: &Path, runtime: &Runtime) -> Option<String> {
    let numbers = after_so(file)?;
    let installed_together = (runtime.file.as_deref())
        .is_some_and(|other| other.parent() == file.parent() && after_so(other) == Some(numbers));
    if installed_together {
        return Some(runtime.version_text());
    }
    let same_major = numbers.starts_with(&format!(".{}.", runtime.major_version()));
    same_major.then(|| numbers[1..].to_owned())
}

/// `.6.4.3` for `libhiprtc.so.6.4.3`.
fn after_so(file: &Path) -> Option<&str> {
    Some(file.file_name()?.to_str()?.split_once(".so")?.1)
}

/// Some builds of hiprtc link the code object manager. Others ask the loader for it on first use,
/// and get the one that the runtime links or that is loaded here.
fn find_comgr(hiprtc: &Loaded, runtime: &Runtime) -> Option<Comgr> {
    let names = ["libamd_comgr.so.3", "libamd_comgr.so.2", "libamd_comgr.so"];
    let others = (runtime.file.iter().cloned()).chain(nearest_first(runtime, &names));
    std::iter::once(hiprtc.clone())
        .chain(others.filter_map(|path| Loaded::open(&path).ok()))
        .find_map(|library| Comgr::load(&|name| library.address(name), 0).ok())
}

fn amd_archs(comgr: &Comgr) -> Status<Vec<String>> {
    let mut count = 0;
    // SAFETY: the call writes one size.
    unsafe { call!(comgr.count, &mut count) }?;
    let mut archs = Vec::new();
    for index in 0..count {
        let mut name = null();
        // SAFETY: the index is below the count, and the call writes one pointer.
        unsafe { call!(comgr.name, index, &mut name) }?;
        // SAFETY: the result is a static C string, such as `amdgcn-amd-amdhsa--gfx942`.
        let name = unsafe { c_text(name) };
        // Generic targets need a code object version that hiprtc 6.x does not write.
        let arch = name.rsplit("--").next().filter(|arch| !arch.contains('-'));
        archs.extend(arch.map(str::to_owned));
    }
    Ok(archs)
}
