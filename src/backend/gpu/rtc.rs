//! hiprtc and NVRTC. No `hiprtc-sys` crate is published, so these bindings stand in for one.
//!
//! Neither compiler needs a GPU. [`hiprtc`] and [`nvrtc`] find them.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null;

use parking_lot::Mutex;

use super::api::{Status, call};
use super::library::{Call, function_table};
use super::{c_text, hiprtc, nvrtc};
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

/// A run-time compiler.
pub(crate) struct Rtc {
    api: RtcApi,
    version: String,
    archs: Vec<String>,
    /// LLVM's option parser is global state, so one program compiles at a time.
    busy: Mutex<()>,
}

impl Rtc {
    pub(super) fn new(api: RtcApi, version: String, archs: Vec<String>) -> Self {
        Self {
            api,
            version,
            archs,
            busy: Mutex::default(),
        }
    }

    /// The installed compiler that suits `arch`, or with `None` the first. hiprtc 6.3 to 7.2 crash
    /// on an architecture that they do not know, so that is refused here.
    pub fn find(backend: Backend, arch: Option<&str>) -> Result<&'static Self> {
        let rtc = match backend {
            Backend::Hip => hiprtc::SEARCH.get()?,
            _ => nvrtc::choose(arch)?,
        };
        match arch {
            Some(arch) if !rtc.knows(arch) => Err(Error::UnknownArch {
                arch: arch.into(),
                known: rtc.archs.join(", "),
            }),
            _ => Ok(rtc),
        }
    }

    /// Each library that was tried, with the reason if it was passed over.
    pub fn tried(backend: Backend) -> &'static [(String, Option<String>)] {
        match backend {
            Backend::Hip => &hiprtc::SEARCH.tried,
            _ => &nvrtc::SEARCH.tried,
        }
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    pub(super) fn knows(&self, arch: &str) -> bool {
        self.archs.iter().any(|known| known == arch)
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
