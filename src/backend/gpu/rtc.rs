//! hiprtc and NVRTC. No `hiprtc-sys` crate is published, so these bindings stand in for one.
//!
//! Neither compiler needs a GPU.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr::null;
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::api::{Status, call};
use super::library::{Call, Loaded, Problem, Search, candidates, function_table};
use super::{c_text, hip};
use crate::backend::{Backend, Raw};
use crate::{Error, Result};

type Strings = *const *const c_char;

function_table! {
    /// hiprtc's name, then NVRTC's.
    RtcApi {
        version: [hiprtcVersion, nvrtcVersion] (*mut c_int, *mut c_int) -> c_int;
        error_string: [hiprtcGetErrorString, nvrtcGetErrorString] (c_int) -> *const c_char;
        create: [hiprtcCreateProgram, nvrtcCreateProgram]
            (*mut Raw, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
        destroy: [hiprtcDestroyProgram, nvrtcDestroyProgram] (*mut Raw) -> c_int;
        compile: [hiprtcCompileProgram, nvrtcCompileProgram] (Raw, c_int, Strings) -> c_int;
        log_size: [hiprtcGetProgramLogSize, nvrtcGetProgramLogSize] (Raw, *mut usize) -> c_int;
        log: [hiprtcGetProgramLog, nvrtcGetProgramLog] (Raw, *mut u8) -> c_int;
        code_size: [hiprtcGetCodeSize, nvrtcGetCUBINSize] (Raw, *mut usize) -> c_int;
        code: [hiprtcGetCode, nvrtcGetCUBIN] (Raw, *mut u8) -> c_int;
    }
}

function_table! {
    /// The list of targets in AMD's code object manager, which hiprtc compiles through.
    Comgr {
        count: [amd_comgr_get_isa_count] (*mut usize) -> c_int;
        name: [amd_comgr_get_isa_name] (usize, *mut *const c_char) -> c_int;
    }
}

function_table! {
    /// NVRTC's list of targets.
    NvrtcTargets {
        count: [nvrtcGetNumSupportedArchs] (*mut c_int) -> c_int;
        list: [nvrtcGetSupportedArchs] (*mut c_int) -> c_int;
    }
}

/// A run-time compiler.
pub(crate) struct Rtc {
    api: RtcApi,
    version: String,
    archs: Vec<String>,
    /// LLVM's option parser is global state, so one program compiles at a time.
    busy: Mutex<()>,
}

impl Rtc {
    pub fn search(backend: Backend) -> &'static Search<Self> {
        static HIPRTC: LazyLock<Search<Rtc>> = LazyLock::new(search_hiprtc);
        static NVRTC: LazyLock<Search<Rtc>> = LazyLock::new(search_nvrtc);
        match backend {
            Backend::Hip => &HIPRTC,
            _ => &NVRTC,
        }
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// hiprtc 6.3 to 7.2 crash on an architecture that they do not know, so ask first.
    pub fn check_arch(&self, arch: &str) -> Result<()> {
        if self.archs.iter().any(|known| known == arch) {
            return Ok(());
        }
        Err(Error::UnknownArch {
            arch: arch.into(),
            known: self.archs.join(", "),
        })
    }

    /// Returns the code object, or the compiler's log.
    pub fn compile(
        &self,
        name: &CStr,
        source: &CStr,
        options: &[CString],
    ) -> Result<Vec<u8>, String> {
        let _busy = self.busy.lock();
        let api = &self.api;
        let explain = |failure: super::Failure| {
            // SAFETY: any code is accepted.
            let text = unsafe { (api.error_string.function)(failure.status) };
            // SAFETY: the result is null or a static C string.
            format!("{}: {}", failure.call, unsafe { c_text(text) })
        };
        let (mut program, source, name) = (Raw(0), source.as_ptr(), name.as_ptr());
        // SAFETY: both strings are C strings, there are no headers, and the call writes one handle.
        unsafe { call!(api.create, &mut program, source, name, 0, null(), null()) }
            .map_err(explain)?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the program is live, and the count is that of the C strings given.
        let outcome = unsafe {
            call!(
                api.compile,
                program,
                options.len() as c_int,
                options.as_ptr()
            )
        }
        .and_then(|()| output(program, api.code_size, api.code))
        .map_err(|failure| {
            let log = output(program, api.log_size, api.log).unwrap_or_default();
            let log = String::from_utf8_lossy(&log);
            format!(
                "{}\n{}",
                log.trim_end_matches(['\0', '\n']),
                explain(failure)
            )
        });
        // SAFETY: the program is live and not used again.
        unsafe { (api.destroy.function)(&mut program) };
        outcome
    }
}

/// Reads a live program's log or code, given the pair of calls for it.
fn output(
    program: Raw,
    size: Call<unsafe extern "C" fn(Raw, *mut usize) -> c_int>,
    read: Call<unsafe extern "C" fn(Raw, *mut u8) -> c_int>,
) -> Status<Vec<u8>> {
    let mut bytes = 0;
    // SAFETY: the program is live, and the call writes one size.
    unsafe { call!(size, program, &mut bytes) }?;
    let mut buffer = vec![0; bytes + 1];
    // SAFETY: the buffer has the size just reported, and room for a final zero.
    unsafe { call!(read, program, buffer.as_mut_ptr()) }?;
    buffer.truncate(bytes);
    Ok(buffer)
}

/// hiprtc comes from the same install as the runtime, whose version stands for both: hiprtc
/// reports a constant.
fn search_hiprtc() -> Search<Rtc> {
    let missing = |cause: &str| Problem {
        cause: cause.into(),
        cure: hip::INSTALL,
    };
    let Ok(runtime) = super::runtime(Backend::Hip).get() else {
        let problem = missing("hiprtc needs a usable libamdhip64");
        return Search::settled(Backend::Hip, Err(problem));
    };
    let nearby = |names: &[&str]| -> Vec<PathBuf> {
        let folder = runtime.folder.iter().filter(|folder| folder.is_absolute());
        let beside = folder.flat_map(|folder| names.iter().map(|name| folder.join(name)));
        let elsewhere = candidates(names, hip::ROOT_VARIABLES, hip::USUAL_ROOT);
        beside.chain(elsewhere).collect()
    };
    let versioned = format!("libhiprtc.so.{}", runtime.version / 10_000_000);
    let paths = nearby(&[&versioned, "libhiprtc.so"]);
    let not_found = missing("libhiprtc was not found");
    Search::new(Backend::Hip, paths, not_found, |library| {
        // Some builds link the code object manager, and others load it on first use.
        let managers = nearby(&["libamd_comgr.so.3", "libamd_comgr.so.2", "libamd_comgr.so"]);
        let comgr = std::iter::once(library.clone())
            .chain(
                managers
                    .into_iter()
                    .filter_map(|path| Loaded::open(path).ok()),
            )
            .find_map(|library| Comgr::load(&|name| library.address(name), 0).ok())
            .ok_or_else(|| missing("libamd_comgr, which hiprtc needs, was not found"))?;
        Ok(Rtc {
            api: RtcApi::load(&|name| library.address(name), 0)?,
            version: format!("hiprtc {}", runtime.version_text()),
            archs: amd_archs(&comgr).unwrap_or_default(),
            busy: Mutex::default(),
        })
    })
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

fn search_nvrtc() -> Search<Rtc> {
    let names = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];
    let paths = candidates(&names, &["CUDA_HOME", "CUDA_PATH"], "/usr/local/cuda");
    let missing = Problem {
        cause: "libnvrtc was not found".into(),
        cure: "install the CUDA toolkit and set CUDA_HOME, or put NVRTC's folder on LD_LIBRARY_PATH",
    };
    Search::new(Backend::Cuda, paths, missing, |library| {
        let lookup = |name: &str| library.address(name);
        let api = RtcApi::load(&lookup, 1)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the call writes two integers.
        unsafe { (api.version.function)(&mut major, &mut minor) };
        Ok(Rtc {
            api,
            version: format!("NVRTC {major}.{minor}"),
            archs: nvidia_archs(&NvrtcTargets::load(&lookup, 0)?).unwrap_or_default(),
            busy: Mutex::default(),
        })
    })
}

fn nvidia_archs(targets: &NvrtcTargets) -> Status<Vec<String>> {
    let mut count = 0;
    // SAFETY: the call writes one integer.
    unsafe { call!(targets.count, &mut count) }?;
    let mut numbers = vec![0; count.unsigned_abs() as usize];
    // SAFETY: the call writes `count` integers.
    unsafe { call!(targets.list, numbers.as_mut_ptr()) }?;
    Ok(numbers.iter().map(|sm| format!("sm_{sm}")).collect())
}
