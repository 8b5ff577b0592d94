//! Stands for a library that calls the vendor's runtime itself, legally or not.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use hipgraph::{Backend, Buffer, Device, Error, Foreign, ForeignCall, Kernel, Result, cpu};

use super::Ops;

type Handle = *mut c_void;

/// Calls a function by its HIP or its CUDA name. Expands to an unsafe call.
macro_rules! call {
    ($library:expr, $hip:ident | $cuda:ident ($($arg:expr => $type:ty),*)) => {
        checked($library.function::<unsafe extern "C" fn($($type),*) -> c_int>(
            stringify!($hip),
            stringify!($cuda),
        )($($arg),*))
    };
}

mod driver;

fn checked(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::other(format!("a raw call returned {status}"))),
    }
}

/// On the CPU each call does what it would do on HIP. On CUDA, the device must be current.
#[derive(Clone)]
pub struct Library {
    device: Device,
    affine: Kernel,
}

impl Library {
    pub fn new(ops: &Ops) -> Self {
        let library = Self {
            device: ops.device().clone(),
            affine: ops.kernel("affine"),
        };
        if !library.is_cpu() {
            // Finding it probes the devices, which must not happen in a capture.
            library.runtime();
        }
        library
    }

    /// Queues a foreign call that adds `term` to a word, after calling `before`.
    pub fn add_with(
        &self,
        ops: &Ops,
        (word, term): (&Buffer<u32>, u32),
        mut before: impl FnMut(&ForeignCall) -> Result<()> + Send + 'static,
        configure: impl FnOnce(Foreign) -> Foreign,
    ) -> Result<()> {
        assert!(!word.is_empty());
        let library = self.clone();
        let call = Foreign::new("library add", move |call| {
            before(call)?;
            // SAFETY: the engine hands over a live stream, and pins the word that was declared.
            unsafe { library.raw_add(call.stream(), call.addresses()[0].cast(), term) }
        });
        // SAFETY: it queues one repeatable kernel, on the stream that it is handed, on `word`.
        unsafe { ops.foreign(configure(call), &[word]) }
    }

    /// Queues a foreign call, keyed by `term`, that adds it to a word.
    pub fn add(&self, ops: &Ops, word: &Buffer<u32>, term: u32) -> Result<()> {
        self.add_with(ops, (word, term), |_| Ok(()), |call| call.key(term))
    }

    /// # Safety
    /// `stream` is live, and `word` stays valid for as long as the launch can run.
    pub unsafe fn raw_add(&self, stream: Handle, word: *mut u32, term: u32) -> Result<()> {
        let address = word as usize;
        if self.is_cpu() {
            // SAFETY: the caller vouches for the word.
            return cpu::enqueue(stream, move || unsafe { *(address as *mut u32) += term });
        }
        let (word, one) = ((&raw const address).cast(), 1u32);
        let (one, term) = ((&raw const one).cast(), (&raw const term).cast());
        let args: [*const c_void; 5] = [word, word, one, one, term];
        // SAFETY: these are the arguments of `affine` for one word, which the caller vouches for.
        unsafe {
            call!(self, hipModuleLaunchKernel | cuLaunchKernel(
                self.affine.as_raw() => Handle,
                1 => c_uint, 1 => c_uint, 1 => c_uint,
                1 => c_uint, 1 => c_uint, 1 => c_uint,
                0 => c_uint, stream => Handle,
                args.as_ptr() => *const *const c_void, null_mut() => Handle
            ))
        }
    }

    /// Runs `work` on a host thread when the call's stream gets there. Not for use in a capture.
    pub fn on_host(&self, call: &ForeignCall, work: Arc<dyn Fn() + Send + Sync>) -> Result<()> {
        unsafe extern "C" fn enter(work: *mut c_void) {
            // SAFETY: this is the box that was leaked below, and the runtime calls this once.
            let work = unsafe { Box::<Arc<dyn Fn() + Send + Sync>>::from_raw(work.cast()) };
            work();
        }
        if self.is_cpu() {
            return cpu::enqueue(call.stream(), move || work());
        }
        // SAFETY: the stream is live, and `enter` is given the pointer that it expects.
        unsafe {
            call!(self, hipLaunchHostFunc | cuLaunchHostFunc(
                call.stream() => Handle,
                enter => unsafe extern "C" fn(*mut c_void),
                Box::into_raw(Box::new(work)).cast() => *mut c_void
            ))
        }
    }

    /// Waits for the call's stream and ignores the outcome. That invalidates a capture of it.
    pub fn synchronize(&self, call: &ForeignCall) {
        if let Some(faults) = self.device.faults() {
            return faults.invalidate_captures();
        }
        let _ = self.wait(call.stream());
    }

    /// Reads a word with a blocking copy and ignores the outcome. On HIP, that invalidates every
    /// capture in the process.
    ///
    /// # Safety
    /// `address` is that of a live word of device memory.
    pub unsafe fn blocking_copy(&self, address: usize) {
        if let Some(faults) = self.device.faults() {
            return faults.invalidate_captures();
        }
        let mut word = 0u32;
        // SAFETY: both sides hold four bytes.
        let _ = unsafe {
            call!(self, hipMemcpyDtoH | cuMemcpyDtoH_v2(
                &raw mut word => *mut u32, address => usize, 4 => usize
            ))
        };
    }

    /// Allocates and frees, as lazy set-up does. That invalidates a capture on this thread.
    pub fn set_up(&self) -> Result<()> {
        if self.is_cpu() {
            return self.device.pinned::<u8>(1).map(drop);
        }
        let address = self.allocate_now(256)?;
        // SAFETY: nothing has used the allocation.
        unsafe { self.free_now(address) }
    }

    /// Makes a new stream wait for the call's, adds zero to the call's first word there, and never
    /// joins it. The stream and its event are leaked, since a failed capture may still name them.
    pub fn fork_and_forget(&self, call: &ForeignCall) -> Result<()> {
        let mut side: Handle = null_mut();
        // SAFETY: the first call writes one handle, and adding zero changes nothing.
        unsafe {
            call!(self, hipStreamCreateWithFlags | cuStreamCreate(
                &raw mut side => *mut Handle, 1 => c_uint
            ))?;
            self.order_after(side, call.stream())?;
            self.raw_add(side, call.addresses()[0].cast(), 0)
        }
    }

    fn is_cpu(&self) -> bool {
        self.device.info().backend == Backend::Cpu
    }

    /// The copy of the runtime that the engine has loaded.
    fn runtime(&self) -> &'static libloading::Library {
        static RUNTIMES: [OnceLock<libloading::Library>; 2] = [const { OnceLock::new() }; 2];
        let backend = self.device.info().backend;
        RUNTIMES[usize::from(backend == Backend::Hip)].get_or_init(|| {
            let name = if backend == Backend::Hip {
                let version = backend.probe().runtime_version.expect("HIP is loaded");
                format!("libamdhip64.so.{}", version.split('.').next().unwrap())
            } else {
                "libcuda.so.1".into()
            };
            // SAFETY: it is loaded already, so no initialiser runs.
            unsafe { libloading::Library::new(name) }.expect("the engine has loaded it")
        })
    }

    /// # Safety
    /// `F` is the type of the function of either name.
    unsafe fn function<F: Copy>(&self, hip: &str, cuda: &str) -> F {
        let name = if self.device.info().backend == Backend::Hip {
            hip
        } else {
            cuda
        };
        // SAFETY: the caller vouches for the type.
        *unsafe { self.runtime().get::<F>(name) }.expect(name)
    }
}
