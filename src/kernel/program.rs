//! Kernel source, with what is needed to build it for any back end.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::cpu::{Call, Twin};

/// HIP source text to compile at run time, and the Rust twins that stand for it on the CPU.
///
/// Declare kernels `extern "C" __global__`, or give each a [name expression](Self::name_expression).
/// HIP's runtime, fp16 and bf16 headers and the usual C ones can be included, with or without an
/// SDK. The compiler defines `HIPGRAPH_WAVE_SIZE` as 32 or 64. A `&str` converts into a program.
#[derive(Clone)]
pub struct Program {
    pub(super) name: String,
    pub(super) source: String,
    pub(super) defines: BTreeMap<String, String>,
    pub(super) options: Vec<String>,
    pub(super) headers: BTreeMap<String, String>,
    pub(super) name_expressions: BTreeSet<String>,
    pub(super) overlap: bool,
    pub(super) twins: BTreeMap<String, Twin>,
    pub(super) cpu_globals: BTreeMap<String, Vec<u8>>,
}

impl Program {
    /// A program with no defines and no twins.
    pub fn new(source: impl Into<String>) -> Self {
        Self {
            name: "program".into(),
            source: source.into(),
            defines: BTreeMap::new(),
            options: Vec::new(),
            headers: BTreeMap::new(),
            name_expressions: BTreeSet::new(),
            overlap: false,
            twins: BTreeMap::new(),
            cpu_globals: BTreeMap::new(),
        }
    }

    /// The name that errors and the compiler's log use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sets that name.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Defines a preprocessor macro, replacing any earlier value.
    #[must_use]
    pub fn define(mut self, name: impl Into<String>, value: impl fmt::Display) -> Self {
        self.defines.insert(name.into(), value.to_string());
        self
    }

    /// Adds a compiler option. hiprtc takes clang's, and NVRTC its own.
    #[must_use]
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Gives the text that `#include` finds under `name`, a relative path such as `ops/reduce.h`.
    /// It replaces any other header of that name.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.headers.insert(name.into(), text.into());
        self
    }

    /// Names a kernel whose symbol C++ mangles, such as `scale<float, 4>` or `ops::add`, and
    /// instantiates it if it is a template. [`Module::kernel`](crate::Module::kernel) then takes the
    /// same text. A variable is named by its address, as in `&ops::table`.
    #[must_use]
    pub fn name_expression(mut self, expression: impl Into<String>) -> Self {
        self.name_expressions.insert(expression.into());
        self
    }

    /// Lets this program's kernels start while the kernel ahead still runs, if that one has opted
    /// in too. It has an effect on NVIDIA sm_90 and later, and none elsewhere.
    ///
    /// Every thread of every kernel must call `hipgraph_wait()` before it exits. Before that call
    /// it may write nothing, and read only memory that no queued work writes, such as weights. Do
    /// not mark other inputs `__restrict__`, which lets their loads move above the wait. Call
    /// `hipgraph_release()` early, to let the next kernel start.
    #[must_use]
    pub fn overlap(mut self) -> Self {
        self.overlap = true;
        self
    }

    /// Gives the kernel `name` the Rust function that runs in its place on the CPU back end.
    #[must_use]
    pub fn cpu(
        mut self,
        name: impl Into<String>,
        twin: impl Fn(&Call) + Send + Sync + 'static,
    ) -> Self {
        self.twins.insert(name.into(), Arc::new(twin));
        self
    }

    /// Gives the global variable `name` its size and first contents on the CPU back end. Twins reach
    /// it through [`Call::global`].
    #[must_use]
    pub fn cpu_global<T: Pod>(mut self, name: impl Into<String>, contents: &[T]) -> Self {
        let bytes = bytemuck::cast_slice(contents).to_vec();
        self.cpu_globals.insert(name.into(), bytes);
        self
    }

    /// What tells it from other programs where there is no compiler.
    pub(crate) fn outline(&self) -> String {
        let parts = (&self.source, &self.headers, &self.defines, &self.options);
        format!("{parts:?}")
    }

    /// The source, and each header that was given as text.
    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        let headers = self.headers.values().map(String::as_str);
        std::iter::once(&*self.source).chain(headers)
    }
}

impl From<&str> for Program {
    fn from(source: &str) -> Self {
        Self::new(source)
    }
}

impl From<&Self> for Program {
    fn from(program: &Self) -> Self {
        program.clone()
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program")
            .field("name", &self.name)
            .field("defines", &self.defines)
            .finish_non_exhaustive()
    }
}
