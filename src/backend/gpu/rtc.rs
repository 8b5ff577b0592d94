//! hiprtc and NVRTC. No `hiprtc-sys` crate is published, so these bindings stand in for one.
//!
//! Neither compiler needs a GPU. [`hiprtc`] and [`nvrtc`] find them.

use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};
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
        add_name: [hiprtcAddNameExpression, nvrtcAddNameExpression] (Raw, *const c_char) -> c_int;
        lowered_name: [hiprtcGetLoweredName, nvrtcGetLoweredName]
            (Raw, *const c_char, *mut *const c_char) -> c_int;
    }
}

/// All that goes into one compilation.
pub(crate) struct Unit {
    pub file_name: CString,
    pub source: CString,
    /// Each with its name first.
    pub headers: Vec<(CString, CString)>,
    pub options: Vec<CString>,
    pub name_expressions: Vec<CString>,
}

/// What comes out of it.
pub(crate) struct Compiled {
    pub code: Vec<u8>,
    /// The symbol of each name expression, in order.
    pub lowered_names: Vec<String>,
}

/// The headers that are installed with a compiler.
pub(crate) struct Sdk {
    pub folder: PathBuf,
    /// Those that the stand-ins in `kernels/include` take from it.
    pub files: &'static [&'static str],
}

impl Sdk {
    /// The `include` folder beside the `lib` that holds `library`, if it has all of `files`. Debian
    /// puts libraries one folder further down.
    pub(super) fn beside(library: &Path, files: &'static [&'static str]) -> Option<Self> {
        let roots = library.ancestors().skip(2).take(2);
        let folder = (roots.map(|root| root.join("include")))
            .find(|folder| files.iter().all(|file| folder.join(file).is_file()))?;
        Some(Self { folder, files })
    }
}

/// A run-time compiler.
pub(crate) struct Rtc {
    api: RtcApi,
    version: String,
    archs: Vec<String>,
    sdk: Option<Sdk>,
    /// For hiprtc. Its option parser is global state, so it compiles one program at a time.
    busy: Option<Mutex<()>>,
}

impl Rtc {
    pub(super) fn new(
        api: RtcApi,
        version: String,
        archs: Vec<String>,
        sdk: Option<Sdk>,
        busy: Option<Mutex<()>>,
    ) -> Self {
        Self {
            api,
            version,
            archs,
            sdk,
            busy,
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

    pub fn sdk(&self) -> Option<&Sdk> {
        self.sdk.as_ref()
    }

    pub(super) fn knows(&self, arch: &str) -> bool {
        self.archs.iter().any(|known| known == arch)
    }

    /// The error is the compiler's log.
    pub fn compile(&self, unit: &Unit) -> Result<Compiled, String> {
        let _busy = self.busy.as_ref().map(Mutex::lock);
        let api = &self.api;
        let explain = |failure: super::Failure| {
            // SAFETY: any code is accepted.
            let text = unsafe { (api.error_string.function)(failure.status) };
            // SAFETY: the result is null or a static C string.
            format!("{}: {}", failure.call, unsafe { c_text(text) })
        };
        let (mut program, source, name) = (Raw(0), unit.source.as_ptr(), unit.file_name.as_ptr());
        let (names, texts): (Vec<_>, Vec<_>) = (unit.headers.iter())
            .map(|(name, text)| (name.as_ptr(), text.as_ptr()))
            .unzip();
        let count = names.len() as c_int;
        let [names, texts] =
            [&names, &texts].map(|it| if count > 0 { it.as_ptr() } else { null() });
        // SAFETY: all strings are C strings, both lists have `count` of them, and the call writes one
        // handle.
        unsafe { call!(api.create, &mut program, source, name, count, texts, names) }
            .map_err(explain)?;
        let outcome = self.build(program, unit).map_err(|failure| {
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

    /// Compiles a live program that was made from `unit`.
    fn build(&self, program: Raw, unit: &Unit) -> Status<Compiled> {
        let api = &self.api;
        for expression in &unit.name_expressions {
            // SAFETY: the program is live, and the expression is a C string.
            unsafe { call!(api.add_name, program, expression.as_ptr()) }?;
        }
        let options: Vec<_> = unit.options.iter().map(|option| option.as_ptr()).collect();
        let count = options.len() as c_int;
        // SAFETY: the program is live, and the count is that of the C strings given.
        unsafe { call!(api.compile, program, count, options.as_ptr()) }?;
        let lower = |expression: &CString| {
            let mut symbol = null();
            // SAFETY: the program is live, the expression is a C string, and the call writes one
            // pointer.
            unsafe { call!(api.lowered_name, program, expression.as_ptr(), &mut symbol) }?;
            // SAFETY: the result is a C string that lives as long as the program.
            Ok(unsafe { c_text(symbol) })
        };
        Ok(Compiled {
            code: output(program, api.code_size, api.code)?,
            lowered_names: unit
                .name_expressions
                .iter()
                .map(lower)
                .collect::<Status<_>>()?,
        })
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
