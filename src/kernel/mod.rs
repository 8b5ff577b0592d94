//! Kernels: their source, run-time compilation and its cache, loaded modules, and launch checks.

mod builtin;
mod cache;
mod code;
mod compiler;
mod headers;
mod launchable;
mod memo;
mod module;
mod program;
mod signature;

pub(crate) use builtin::{Builtins, FILL_PATTERN_BYTES, Rows, WRITE_BYTES};
pub(crate) use cache::default_folder as default_cache_folder;
pub use code::CodeObject;
pub use compiler::Compiler;
pub use launchable::Kernel;
pub(crate) use launchable::LoadedCode;
pub use memo::Memo;
pub use module::Module;
pub use program::Program;
