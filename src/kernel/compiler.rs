//! Turns a [`Program`] into code for one architecture, through the disk cache.

use std::ffi::CString;
use std::path::PathBuf;
use std::{env, fmt};

use super::{Builtins, CodeObject, Program, cache};
use crate::backend::Rtc;
use crate::{Backend, Error, Result};

const OVERLAP_MACROS: &str = include_str!("../../kernels/overlap.hip");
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
}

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
        })
    }

    /// Uses another cache folder, or none. The default is that of
    /// [`DeviceOptions::kernel_cache`](crate::DeviceOptions::kernel_cache).
    #[must_use]
    pub fn with_cache(mut self, folder: Option<PathBuf>) -> Self {
        self.cache = folder;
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

    /// Compiles a program, or finds it in the cache. One that includes a header, or has an option
    /// that names a file, is compiled every time.
    ///
    /// # Errors
    /// [`Error::Compile`], with the compiler's log.
    pub fn compile(&self, program: impl Into<Program>) -> Result<CodeObject> {
        let program = &program.into();
        let failed = |log: String| Error::Compile {
            program: program.name.clone(),
            arch: self.arch.clone(),
            log,
        };
        if program.overlap && !program.source.contains("hipgraph_wait") {
            let log = "it asks for overlap, but never calls hipgraph_wait()";
            return Err(failed(log.into()));
        }
        let source = format!("{OVERLAP_MACROS}#line 1\n{}\n", program.source);
        let options = self.options(program);
        let entry = self.cache_entry(&source, &options);
        if let Some(code) = entry.as_ref().and_then(cache::Entry::load) {
            return CodeObject::new(code);
        }

        let text =
            |text: String| CString::new(text).map_err(|_| failed("it holds a zero byte".into()));
        let options: Vec<_> = options.into_iter().map(text).collect::<Result<_>>()?;
        // hiprtc writes a temporary file of this name.
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
        let stem: String = program.name.chars().take(64).map(plain).collect();
        let (file, source) = (text(format!("{stem}.hip"))?, text(source)?);
        let code = self.rtc.compile(&file, &source, &options).map_err(failed)?;
        tracing::debug!(program = program.name, arch = self.arch, "compiled");
        if let Some(Err(error)) = entry.map(|entry| entry.store(&code)) {
            tracing::warn!(%error, "cannot write the kernel cache");
        }
        CodeObject::new(code)
    }

    /// Compiles the fill and copy kernels that every stream needs, for a complete cache.
    ///
    /// # Errors
    /// As for [`compile`](Self::compile).
    pub fn compile_builtins(&self) -> Result<CodeObject> {
        self.compile(Builtins::program())
    }

    /// `None` if there is no cache, or if the code can depend on a file that no key would cover.
    fn cache_entry(&self, source: &str, options: &[String]) -> Option<cache::Entry<'_>> {
        let added = Vec::from_iter(OPTION_VARIABLES.iter().filter_map(|it| env::var(it).ok()));
        let added = added.iter().flat_map(|text| text.split_whitespace());
        let options = Vec::from_iter(options.iter().map(String::as_str).chain(added));
        let folder = self.cache.as_deref()?;
        let key = [self.rtc.version(), source].into_iter();
        (!cache::can_read_files(source, &options))
            .then(|| cache::Entry::new(folder, key.chain(options)))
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

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {}", self.rtc.version(), self.arch)
    }
}
