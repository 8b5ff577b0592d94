//! Code that is loaded on a device. It stays loaded while any kernel, graph or launch needs it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

use super::launchable::{KernelInner, LoadedCode};
use super::{CodeObject, Kernel, Program};
use crate::backend::cpu::Twin;
use crate::backend::{Driver, Function, Raw, status};
use crate::memory::Context;
use crate::sync::{Mutex, Rank};
use crate::{Error, Result};

/// The kernels of one program or code object, loaded on a device.
#[derive(Clone)]
pub struct Module(Arc<ModuleInner>);

struct ModuleInner {
    name: String,
    loaded: Arc<LoadedCode>,
    contents: Contents,
    overlap: bool,
    /// A name always gives the same kernel, so that `run` sees the same step.
    kernels: Mutex<BTreeMap<String, Arc<KernelInner>>>,
}

enum Contents {
    Gpu(Raw, CodeObject),
    Cpu(BTreeMap<String, Twin>),
}

/// Unloads a module when dropped.
struct OwnedModule(Arc<dyn Driver>, Raw);

impl Drop for OwnedModule {
    fn drop(&mut self) {
        let _ = self.0.module_unload(self.1);
    }
}

impl Module {
    /// Loads code that came from `program`, if it is known.
    ///
    /// # Safety
    /// `code` is whole.
    pub(crate) unsafe fn load(
        context: &Arc<Context>,
        code: CodeObject,
        program: Option<&Program>,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the code.
        let raw = unsafe { context.driver.module_load(code.terminated()) }?;
        let overlaps = context.driver.info().overlaps_launches;
        Ok(Self(Arc::new(ModuleInner {
            name: program.map_or("code object", Program::name).into(),
            loaded: LoadedCode::new(context, OwnedModule(context.driver.clone(), raw)),
            contents: Contents::Gpu(raw, code),
            overlap: overlaps && program.is_some_and(|program| program.overlap),
            kernels: Mutex::new(Rank::Module, BTreeMap::new()),
        })))
    }

    pub(crate) fn of_twins(context: &Arc<Context>, program: Program) -> Self {
        Self(Arc::new(ModuleInner {
            name: program.name,
            // What the twins own is then dropped by the host, and not by the stream's worker.
            loaded: LoadedCode::new(context, program.twins.clone()),
            contents: Contents::Cpu(program.twins),
            overlap: false,
            kernels: Mutex::new(Rank::Module, BTreeMap::new()),
        }))
    }

    /// Finds a kernel by name.
    ///
    /// # Errors
    /// [`Error::KernelNotFound`].
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let ModuleInner {
            loaded, overlap, ..
        } = &*self.0;
        let mut kernels = self.0.kernels.lock();
        if let Some(kernel) = kernels.get(name) {
            return Ok(Kernel(kernel.clone()));
        }
        let (function, argument_bytes) = self.find(name)?;
        let kernel = Kernel::new(loaded.clone(), name, function, argument_bytes, *overlap)?;
        kernels.insert(name.into(), kernel.0.clone());
        Ok(kernel)
    }

    fn find(&self, name: &str) -> Result<(Function, Option<Vec<usize>>)> {
        let missing = |cure| Error::KernelNotFound {
            program: self.0.name.clone(),
            name: name.into(),
            cure,
        };
        match &self.0.contents {
            Contents::Cpu(twins) => {
                let cure = "the CPU back end runs Rust twins, so give it one with `Program::cpu`";
                let twin = twins.get(name).ok_or_else(|| missing(cure))?;
                Ok((Function::Cpu(twin.clone()), None))
            }
            Contents::Gpu(module, code) => {
                let cure = "check the spelling, and declare it `extern \"C\" __global__`";
                let symbol = CString::new(name).map_err(|_| missing(cure))?;
                match self
                    .0
                    .loaded
                    .context
                    .driver
                    .module_function(*module, &symbol)
                {
                    Ok(raw) => Ok((Function::Gpu(raw), code.argument_bytes(name))),
                    Err(error) if error.is_status(status::NOT_FOUND) => Err(missing(cure)),
                    Err(error) => Err(error),
                }
            }
        }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.0.name).finish()
    }
}
