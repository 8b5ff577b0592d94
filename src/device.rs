//! A device: the entry point that owns a driver, a memory pool and a compiler.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::cpu::{Cpu, Faults};
use crate::backend::{Driver, Function, Raw};
use crate::kernel::{Builtins, LoadedCode, default_cache_folder};
use crate::memory::{Block, Context, Loans, Origin, Owner, Span};
use crate::sync::thread::outside_capture;
use crate::sync::{Mutex, Rank};
use crate::{
    Backend, Buffer, CodeObject, Compiler, DeviceInfo, Error, Kernel, Memo, MemoryInfo, Module,
    Program, Result, WaitMode,
};

/// Settings for [`Device::open_with`]. Start from `default()` and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// How threads wait. `None`, the default, yields on a GPU and blocks on the CPU.
    pub wait_mode: Option<WaitMode>,
    /// The most memory that the pool keeps for reuse. The default is 1 GiB.
    pub max_idle_bytes: usize,
    /// The folder of compiled kernels, or `None` for no cache. The default is
    /// `HIPGRAPH_CACHE_DIR` if that is set, else `hipgraph` in the user's cache folder.
    pub kernel_cache: Option<PathBuf>,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            wait_mode: None,
            max_idle_bytes: 1 << 30,
            kernel_cache: default_cache_folder(),
        }
    }
}

/// A GPU, or the CPU standing in for one.
///
/// Clones share everything. Opening the same card twice gives two devices that share nothing, and
/// each refuses the other's buffers and kernels.
#[derive(Clone)]
pub struct Device(Arc<DeviceInner>);

struct DeviceInner {
    context: Arc<Context>,
    compiler: Option<Compiler>,
    kernel_cache: Option<PathBuf>,
    builtins: Mutex<Option<Builtins>>,
    loans: Loans,
}

impl Device {
    /// The [strongest](Backend::strongest_device) usable GPU, or else the CPU. A discrete GPU comes
    /// before an integrated one, and then HIP before CUDA. [`Backend::probe`] says why a back end
    /// was passed over.
    ///
    /// # Errors
    /// Only if a GPU is present and its driver fails.
    pub fn best() -> Result<Self> {
        match crate::backend::strongest_gpu()? {
            Some((backend, ordinal)) => Self::open(backend, ordinal),
            None => Ok(Self::cpu()),
        }
    }

    /// A new CPU device.
    pub fn cpu() -> Self {
        Self::new(Arc::new(Cpu::new()), None, &DeviceOptions::default())
    }

    /// Device number `ordinal` of a back end.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if its library, its compiler or that device is missing, and
    /// [`Error::UnknownArch`] if the compiler is older than the card.
    pub fn open(backend: Backend, ordinal: usize) -> Result<Self> {
        Self::open_with(backend, ordinal, &DeviceOptions::default())
    }

    /// As [`open`](Self::open), with settings.
    ///
    /// # Errors
    /// As for `open`.
    pub fn open_with(backend: Backend, ordinal: usize, options: &DeviceOptions) -> Result<Self> {
        let driver = backend.open(ordinal)?;
        let compiler = match backend {
            Backend::Cpu => None,
            _ => Some(Compiler::new(&driver.info().arch)?.with_cache(options.kernel_cache.clone())),
        };
        Ok(Self::new(driver, compiler, options))
    }

    fn new(driver: Arc<dyn Driver>, compiler: Option<Compiler>, options: &DeviceOptions) -> Self {
        let wait_mode = options.wait_mode.unwrap_or(match driver.info().backend {
            Backend::Cpu => WaitMode::Block,
            _ => WaitMode::Yield,
        });
        Self(Arc::new(DeviceInner {
            context: Context::new(driver, wait_mode, options.max_idle_bytes),
            compiler,
            kernel_cache: options.kernel_cache.clone(),
            builtins: Mutex::new(Rank::Builtins, None),
            loans: Loans::new(),
        }))
    }

    /// Its name and limits.
    pub fn info(&self) -> &DeviceInfo {
        self.0.context.driver.info()
    }

    /// The switches that make a CPU device misbehave. `None` on a GPU.
    pub fn faults(&self) -> Option<&Faults> {
        self.0.context.driver.faults()
    }

    /// Releases what the device has finished with, and reports its memory. It waits only where the
    /// driver's free does.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn memory(&self) -> Result<MemoryInfo> {
        self.0.context.memory()
    }

    /// Gives all idle memory back to the driver, waiting for that which is still in use by queued
    /// work. What buffers and graphs hold stays.
    ///
    /// # Errors
    /// If the driver fails, or a foreign call is being captured on this thread.
    pub fn trim(&self) -> Result<()> {
        outside_capture("trim the pool")?;
        self.0.context.trim()
    }

    /// Compiles a program, or finds it in the disk cache, and loads it.
    ///
    /// # Errors
    /// [`Error::Compile`], with the compiler's log.
    pub fn compile(&self, program: impl Into<Program>) -> Result<Module> {
        outside_capture("load a module")?;
        let (context, program) = (&self.0.context, program.into());
        let Some(compiler) = &self.0.compiler else {
            return Ok(Module::of_twins(context, program));
        };
        let code = compiler.compile(&program)?;
        // SAFETY: the code is the compiler's whole output, or a copy that matched its checksum.
        unsafe { Module::load(context, code, Some(&program)) }
    }

    /// Where to keep the answer to a `question` about `programs` on this card, such as whether they
    /// are right, or which is the faster. It lies in the [kernel cache](DeviceOptions::kernel_cache).
    ///
    /// Another model of card, driver, compiler, program or version of this crate has another memo.
    /// Put in `question` whatever else the answer depends on. Nothing is kept about a program that
    /// is [never cached](Compiler::compile).
    pub fn memo(&self, question: &str, programs: &[Program]) -> Memo {
        let (info, compiler) = (self.info(), self.0.compiler.as_ref());
        let card = (&info.name, &info.arch, info.multiprocessors);
        let versions = (env!("CARGO_PKG_VERSION"), info.backend.runtime_version());
        let about = format!("{card:?} {versions:?} {compiler:?} {question}");
        let identity = |program: &Program| match compiler {
            Some(compiler) => compiler.identity(program),
            None => Some(program.outline()),
        };
        let key = std::iter::once(Some(about)).chain(programs.iter().map(identity));
        Memo::new(self.0.kernel_cache.as_deref(), key.collect())
    }

    /// Loads code that was compiled ahead of time. Its kernels never overlap.
    ///
    /// # Safety
    /// The code is a compiler's whole output: the driver trusts the sizes and offsets inside it.
    ///
    /// # Errors
    /// If the driver refuses it, as it does code for another architecture, and on the CPU.
    pub unsafe fn load(&self, code: &CodeObject) -> Result<Module> {
        self.needs_gpu("load a code object")?;
        // SAFETY: the caller vouches for the code.
        unsafe { Module::load(&self.0.context, code.clone(), None) }
    }

    /// Wraps a `hipFunction_t` or `CUfunction` that another library loaded. `owner` is dropped once
    /// no kernel, graph or queued launch needs the function. HIP cannot check its arguments.
    ///
    /// # Safety
    /// `function` belongs to this device, and stays valid while `owner` lives.
    ///
    /// # Errors
    /// If the driver refuses the handle, and on the CPU.
    pub unsafe fn borrow_kernel(
        &self,
        name: &str,
        function: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Kernel> {
        self.needs_gpu("borrow a function handle")?;
        let code = LoadedCode::new(&self.0.context, owner);
        Kernel::new(
            code,
            name,
            Function::Gpu(Raw(function as usize)),
            None,
            false,
        )
    }

    /// Wraps memory that another library allocated. `owner` is dropped once no buffer, graph or
    /// queued work needs the memory.
    ///
    /// # Safety
    /// `pointer` addresses `len` elements that this device can read and write while `owner` lives,
    /// and other work on them is ordered with the engine's.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the pointer is null or misaligned, or the range wraps.
    pub unsafe fn borrow_buffer<T: Pod>(
        &self,
        pointer: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer<T>> {
        let (address, bytes) = (pointer as usize, Buffer::<T>::bytes_for(len));
        if pointer.is_null() || !pointer.is_aligned() || address.checked_add(bytes).is_none() {
            return Err(Error::invalid(format!(
                "{pointer:p} cannot address {len} elements; pass an aligned, non-null device pointer"
            )));
        }
        let origin = Origin::Borrowed(Some(Owner::new(Box::new(owner))));
        let block = Block::new(&self.0.context, address, bytes, origin);
        Ok(Buffer::new(Span::of(block, bytes)))
    }

    fn needs_gpu(&self, action: &'static str) -> Result<()> {
        if self.0.compiler.is_none() {
            return Err(Error::invalid(format!(
                "cannot {action} on the CPU back end; compile a program with Rust twins"
            )));
        }
        outside_capture(action)
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(crate) fn loans(&self) -> &Loans {
        &self.0.loans
    }

    pub(crate) fn builtins(&self) -> Result<Builtins> {
        let mut slot = self.0.builtins.lock();
        if let Some(builtins) = &*slot {
            return Ok(builtins.clone());
        }
        let builtins = Builtins::new(&self.compile(Builtins::program())?)?;
        Ok(slot.insert(builtins).clone())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(self.info()).finish()
    }
}
