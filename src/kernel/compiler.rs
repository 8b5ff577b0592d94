//! Turns a [`Program`] into code for one architecture, through the disk cache.

use std::ffi::CString;
use std::path::PathBuf;
use std::{env, fmt, fs, io};

use super::cache::{self, Storing};
use super::headers::{self, Headers, Libc};
use super::{Builtins, CodeObject, Program};
use crate::backend::{Compiled, Rtc, Unit};
use crate::{Backend, Error, Result};

const OVERLAP_MACROS: &str = include_str!("../../kernels/engine/overlap.hip");
/// The environment variables from which the compilers take more options.
const OPTION_VARIABLES: [&str; 4] = [
    "HIPRTC_COMPILE_OPTIONS_APPEND",
    "HIPRTC_LINK_OPTIONS_APPEND",
    "AMD_COMGR_DRIVER_OPTIONS_APPEND",
    "NVRTC_APPEND_FLAGS",
];

/// hiprtc or NVRTC, aimed at one architecture. It needs no GPU, so it can fill the kernel cache
/// on a build machine. [`Device::compile`](crate::Device::compile) uses one for you.
#[derive(Clone)]
pub struct Compiler {
    rtc: &'static Rtc,
    backend: Backend,
    arch: String,
    cache: Option<PathBuf>,
    storing: Storing,
}

/// A program's code, and why it is not in the cache if it is not.
type Built = (Compiled, io::Result<()>);

impl Compiler {
    /// Loads the compiler for an architecture such as `gfx942` or `sm_90`.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if it is not installed, and [`Error::UnknownArch`] if it does not
    /// know the name.
    pub fn new(arch: &str) -> Result<Self> {
        let backend = match arch {
            _ if arch.starts_with("sm_") => Backend::Cuda,
            _ if arch.starts_with("gfx") => Backend::Hip,
            _ => {
                return Err(Error::invalid(format!(
                    "`{arch}` is not an architecture; give one such as `gfx942` or `sm_90`"
                )));
            }
        };
        // Feature suffixes, as in `gfx942:xnack-`, are dropped: code without them runs in any mode.
        let arch = arch.split(':').next().unwrap_or(arch);
        Ok(Self {
            rtc: Rtc::find(backend, Some(arch))?,
            backend,
            arch: arch.into(),
            cache: cache::default_folder(),
            storing: Storing::Optional,
        })
    }

    /// Uses another cache folder, or none. The default is that of
    /// [`DeviceOptions::kernel_cache`](crate::DeviceOptions::kernel_cache).
    #[must_use]
    pub fn with_cache(mut self, folder: Option<PathBuf>) -> Self {
        self.cache = folder;
        self.storing = Storing::Optional;
        self
    }

    /// Uses this cache folder, and makes it an error if compiled code does not end up there. That is
    /// for filling a cache ahead of time.
    #[must_use]
    pub fn with_required_cache(mut self, folder: PathBuf) -> Self {
        self.cache = Some(folder);
        self.storing = Storing::Required;
        self
    }

    /// The architecture that it compiles for.
    pub fn arch(&self) -> &str {
        &self.arch
    }

    /// The lanes in a wave there, which programs see as `HIPGRAPH_WAVE_SIZE`.
    pub fn wave_size(&self) -> u32 {
        // Names from gfx1010 on are RDNA, which HIP runs with 32 lanes.
        let is_wide = self.backend == Backend::Hip && self.arch.len() < "gfx1010".len();
        if is_wide { 64 } else { 32 }
    }

    /// Compiles a program, or finds it in the cache. One that includes a header from a file, or has
    /// an option that names a file, is compiled every time.
    ///
    /// # Errors
    /// [`Error::Compile`], with the compiler's log. After
    /// [`with_required_cache`](Self::with_required_cache), also [`Error::NotCached`].
    pub fn compile(&self, program: impl Into<Program>) -> Result<CodeObject> {
        let program = &program.into();
        let (compiled, stored) = self.build(program).map_err(|log| Error::Compile {
            program: program.name.clone(),
            arch: self.arch.clone(),
            log,
        })?;
        if let (Storing::Required, Some(folder), Err(cause)) = (self.storing, &self.cache, stored) {
            return Err(Error::NotCached {
                program: program.name.clone(),
                folder: folder.clone(),
                cause,
            });
        }
        let mut code = CodeObject::new(compiled.code)?;
        let expressions = program.name_expressions.iter().cloned();
        code.lowered_names = expressions.zip(compiled.lowered_names).collect();
        Ok(code)
    }

    /// Compiles the fill and copy kernels that every stream needs, for a complete cache.
    ///
    /// # Errors
    /// As for [`compile`](Self::compile).
    pub fn compile_builtins(&self) -> Result<CodeObject> {
        self.compile(Builtins::program())
    }

    /// A digest of all that shapes a program's code. `None` if that code is never cached.
    pub(crate) fn identity(&self, program: &Program) -> Option<String> {
        let headers = headers::with_stand_ins(program, Libc::StandIns);
        let entry = self.cache_entry(program, &program.source, &self.options(program), &headers);
        entry.map(cache::Entry::into_name)
    }

    /// The error is the log.
    fn build(&self, program: &Program) -> Result<Built, String> {
        if program.overlap && !program.texts().any(|it| it.contains("hipgraph_wait")) {
            return Err("it asks for overlap, but never calls hipgraph_wait()".into());
        }
        if let Some(name) = (program.headers.keys()).find(|it| !headers::is_valid_name(it)) {
            return Err(format!(
                "a header cannot be named `{name}`; use a relative path with no `.` or `..`"
            ));
        }
        if (program.name_expressions.iter()).any(|it| it.trim().is_empty()) {
            return Err("a name expression is empty".into());
        }
        let options = self.options(program);
        let borrowed = Vec::from_iter(options.iter().map(String::as_str));
        if !cache::can_read_files([&*program.source], &borrowed, &|_| false) {
            return self.build_with(program, &options, &Headers::new());
        }
        // A program may declare the C library's names in its own way, or use more of the host's C++
        // library than the stand-ins have. Then it compiles only without them.
        let with =
            |libc| self.build_with(program, &options, &headers::with_stand_ins(program, libc));
        with(Libc::StandIns).or_else(|log| with(Libc::Host).map_err(|_| log))
    }

    fn build_with(
        &self,
        program: &Program,
        options: &[String],
        headers: &Headers<'_>,
    ) -> Result<Built, String> {
        let source = format!("{OVERLAP_MACROS}#line 1\n{}\n", program.source);
        let entry = self.cache_entry(program, &source, options, headers);
        let cached = entry.as_ref().and_then(cache::Entry::load);
        if let Some(compiled) = cached.and_then(|it| unpack(&it, program.name_expressions.len())) {
            return Ok((compiled, Ok(())));
        }

        // hiprtc writes a temporary file of this name.
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
        let stem: String = program.name.chars().take(64).map(plain).collect();
        let sdk = self.rtc.sdk().filter(|_| !headers.is_empty());
        let sdk = sdk.map(|sdk| format!("-I{}", sdk.folder.display()));
        let compiled = self.rtc.compile(&Unit {
            file_name: c_string(&format!("{stem}.hip"))?,
            source: c_string(&source)?,
            // hiprtc refuses a header that is empty.
            headers: (headers.iter())
                .map(|(name, text)| Ok((c_string(name)?, c_string(&format!("{text}\n"))?)))
                .collect::<Result<_, String>>()?,
            options: c_strings(options.iter().chain(&sdk))?,
            name_expressions: c_strings(&program.name_expressions)?,
        })?;
        tracing::debug!(program = program.name, arch = self.arch, "compiled");
        let stored = match entry {
            Some(entry) => (entry.store(&pack(&compiled), self.storing))
                .inspect_err(|error| tracing::warn!(%error, "cannot write the kernel cache")),
            None => Err(io::Error::other(format!(
                "its source, its options or one of {} names a file, and such code is never cached",
                OPTION_VARIABLES.join(", ")
            ))),
        };
        Ok((compiled, stored))
    }

    /// `None` if there is no cache, or if the code can depend on a file that no key would cover.
    fn cache_entry(
        &self,
        program: &Program,
        source: &str,
        options: &[String],
        headers: &Headers<'_>,
    ) -> Option<cache::Entry<'_>> {
        let folder = self.cache.as_deref()?;
        let added = Vec::from_iter(OPTION_VARIABLES.iter().filter_map(|it| env::var(it).ok()));
        let added = added.iter().flat_map(|text| text.split_whitespace());
        let options = Vec::from_iter(options.iter().map(String::as_str).chain(added));
        if cache::can_read_files(program.texts(), &options, &|it| headers.contains_key(it)) {
            return None;
        }
        // The only files that the stand-ins read.
        let mut sdk_texts = Vec::new();
        if let Some(sdk) = self.rtc.sdk().filter(|_| !headers.is_empty()) {
            for file in sdk.files {
                sdk_texts.push(fs::read_to_string(sdk.folder.join(file)).ok()?);
            }
        }
        // No option holds a zero byte, so these labels cannot be mistaken for one.
        let key = ([self.rtc.version(), source].into_iter().chain(options))
            .chain(
                headers
                    .iter()
                    .flat_map(|(name, text)| ["\0header", name, text]),
            )
            .chain(sdk_texts.iter().flat_map(|text| ["\0sdk", text]))
            .chain(
                program
                    .name_expressions
                    .iter()
                    .flat_map(|it| ["\0name", it]),
            );
        Some(cache::Entry::new(folder, key))
    }

    fn options(&self, program: &Program) -> Vec<String> {
        let arch = &self.arch;
        let (target, can_overlap) = match arch.strip_prefix("sm_") {
            Some(number) => (
                format!("--gpu-architecture={arch}"),
                number.parse().is_ok_and(|sm: u32| sm >= 90),
            ),
            None => (format!("--offload-arch={arch}"), false),
        };
        let overlap = u8::from(program.overlap && can_overlap);
        let fixed = [
            target,
            "-std=c++17".into(),
            format!("-DHIPGRAPH_WAVE_SIZE={}", self.wave_size()),
            format!("-DHIPGRAPH_OVERLAP={overlap}"),
        ];
        let defines = program.defines.iter();
        (fixed.into_iter())
            .chain(defines.map(|(name, value)| format!("-D{name}={value}")))
            .chain(program.options.iter().cloned())
            .collect()
    }
}

fn c_string(text: &str) -> Result<CString, String> {
    CString::new(text).map_err(|_| "it holds a zero byte".into())
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<Vec<CString>, String> {
    texts.into_iter().map(|text| c_string(text)).collect()
}

/// What the cache stores: each lowered name with a zero after it, and then the code.
fn pack(compiled: &Compiled) -> Vec<u8> {
    let names = compiled.lowered_names.iter().map(String::as_bytes);
    Vec::from_iter(names.chain([&compiled.code[..]])).join(&0)
}

fn unpack(packed: &[u8], names: usize) -> Option<Compiled> {
    let mut parts = packed.splitn(names + 1, |byte| *byte == 0);
    let text = |name| String::from_utf8_lossy(name).into_owned();
    Some(Compiled {
        lowered_names: parts.by_ref().take(names).map(text).collect(),
        code: parts.next()?.to_vec(),
    })
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {}", self.rtc.version(), self.arch)
    }
}
