//! Code that is loaded on a device. It stays loaded while any kernel, graph or launch needs it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::launchable::{KernelInner, LoadedCode};
use super::signature::{Signature, parameter_counts};
use super::{CodeObject, Kernel, Program};
use crate::backend::cpu::{Addresses, Globals, Twin};
use crate::backend::{Driver, Function, Raw, status};
use crate::memory::{Block, Context, Origin, Owner, Span};
use crate::sync::thread::outside_capture;
use crate::sync::{Mutex, Rank};
use crate::{Buffer, Error, Result};

/// The kernels and global variables of one program or code object, loaded on a device.
#[derive(Clone)]
pub struct Module(Arc<ModuleInner>);

struct ModuleInner {
    name: String,
    loaded: Arc<LoadedCode>,
    contents: Contents,
    overlap: bool,
    /// A name always gives the same kernel, so that `run` sees the same step.
    kernels: Mutex<BTreeMap<String, Arc<KernelInner>>>,
    /// A name always gives the same block, which knows the streams that have used it.
    globals: Mutex<BTreeMap<String, Span>>,
}

enum Contents {
    Gpu(Raw, CodeObject),
    Cpu {
        twins: BTreeMap<String, Twin>,
        parameter_counts: BTreeMap<String, usize>,
        globals: Addresses,
    },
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
            globals: Mutex::new(Rank::Module, BTreeMap::new()),
        })))
    }

    pub(crate) fn of_twins(context: &Arc<Context>, program: Program) -> Self {
        let parameter_counts = parameter_counts(&program);
        let globals = Globals::new(&program.cpu_globals);
        let twins = program.twins.into_iter();
        let twins = BTreeMap::from_iter(twins.map(|(name, twin)| (name, globals.show_to(twin))));
        Self(Arc::new(ModuleInner {
            name: program.name,
            contents: Contents::Cpu {
                twins: twins.clone(),
                parameter_counts,
                globals: globals.addresses.clone(),
            },
            // What the twins own is then dropped by the host, and not by the stream's worker.
            loaded: LoadedCode::new(context, (twins, globals)),
            overlap: false,
            kernels: Mutex::new(Rank::Module, BTreeMap::new()),
            globals: Mutex::new(Rank::Module, BTreeMap::new()),
        }))
    }

    /// Finds a kernel by its name or its [name expression](Program::name_expression).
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
        let (function, signature) = self.find_kernel(name)?;
        let kernel = Kernel::new(loaded.clone(), name, function, signature, *overlap)?;
        kernels.insert(name.into(), kernel.0.clone());
        Ok(kernel)
    }

    /// A `__device__` or `__constant__` variable, as a buffer to read, write or pass like any other.
    /// The buffer keeps the module loaded, as does a graph that names it.
    ///
    /// A variable in a namespace needs the [name expression](Program::name_expression) `&name`.
    ///
    /// # Errors
    /// [`Error::GlobalNotFound`], and [`Error::InvalidArgument`] if the variable is not aligned for
    /// `T`, or is not a whole number of `T`.
    pub fn global<T: Pod>(&self, name: &str) -> Result<Buffer<T>> {
        outside_capture("look up a global variable")?;
        let name = name.strip_prefix('&').unwrap_or(name);
        let mut globals = self.0.globals.lock();
        if !globals.contains_key(name) {
            let (address, bytes) = self.find_global(name)?;
            let owner = Owner::new(Box::new(self.0.loaded.clone()));
            let origin = Origin::Borrowed(Some(owner));
            let block = Block::new(&self.0.loaded.context, address, bytes, origin);
            globals.insert(name.into(), Span::of(block, bytes));
        }
        Buffer::<u8>::new(globals[name].clone())
            .labelled(name)
            .cast()
    }

    fn find_kernel(&self, name: &str) -> Result<(Function, Option<Signature>)> {
        let missing = |cure| Error::KernelNotFound {
            program: self.0.name.clone(),
            name: name.into(),
            cure,
        };
        match &self.0.contents {
            Contents::Cpu {
                twins,
                parameter_counts,
                ..
            } => {
                let cure = "the CPU back end runs Rust twins, so give it one with `Program::cpu`";
                let twin = twins.get(name).ok_or_else(|| missing(cure))?;
                let count = parameter_counts.get(name).copied();
                Ok((Function::Cpu(twin.clone()), count.map(Signature::Count)))
            }
            Contents::Gpu(module, code) => {
                let cure = "check the spelling, and declare it `extern \"C\" __global__` or give it \
                            to `Program::name_expression`";
                let symbol = code.lowered_name(name).unwrap_or(name);
                let found = self.look_up(symbol, |driver, it| driver.module_function(*module, it));
                let function = Function::Gpu(found?.ok_or_else(|| missing(cure))?);
                Ok((function, code.argument_bytes(symbol).map(Signature::Sizes)))
            }
        }
    }

    /// Its address and size.
    fn find_global(&self, name: &str) -> Result<(usize, usize)> {
        let (found, cure) = match &self.0.contents {
            Contents::Cpu { globals, .. } => (
                globals.get(name).map(|range| (range.start, range.len())),
                "the CPU back end compiles nothing, so declare it with `Program::cpu_global`",
            ),
            Contents::Gpu(module, code) => {
                let symbol = code.lowered_name(&format!("&{name}")).unwrap_or(name);
                (
                    self.look_up(symbol, |driver, it| driver.module_global(*module, it))?,
                    "check the spelling and that it is neither `static` nor `const`, or give \
                     `&name` to `Program::name_expression`",
                )
            }
        };
        found.ok_or_else(|| Error::GlobalNotFound {
            program: self.0.name.clone(),
            name: name.into(),
            cure,
        })
    }

    /// Asks the driver about a symbol. `None` if the module has no such symbol.
    fn look_up<T>(
        &self,
        symbol: &str,
        ask: impl FnOnce(&dyn Driver, &CStr) -> Result<T>,
    ) -> Result<Option<T>> {
        let Ok(symbol) = CString::new(symbol) else {
            return Ok(None);
        };
        match ask(&*self.0.loaded.context.driver, &symbol) {
            Err(error) if error.is_status(status::NOT_FOUND) => Ok(None),
            // That is CUDA's answer for a symbol of another kind.
            Err(error) if error.is_status(status::INVALID_VALUE) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.0.name).finish()
    }
}
