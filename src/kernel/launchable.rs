//! A kernel, and the one validator that eager launches, captures and patches all pass through.
//! HIP skips some of these checks during a capture, and makes none on arguments.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::signature::Signature;
use crate::backend::{Dims, Function, Limits};
use crate::memory::{Context, Owner, Timeline, Users};
use crate::{Error, Result};

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK_Z: u32 = 64;
const MAX_ARGUMENT_BYTES: usize = 4096;

/// What keeps a kernel's code loaded, until the streams that ran it have finished.
pub(crate) struct LoadedCode {
    pub context: Arc<Context>,
    users: Users,
    /// `None` for code that a framework keeps loaded.
    owner: Option<Owner>,
}

impl LoadedCode {
    pub fn new(context: &Arc<Context>, owner: impl Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            users: Users::default(),
            owner: Some(Owner::new(Box::new(owner))),
        })
    }
}

impl Drop for LoadedCode {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            self.context.retired.add(self.users.marks(), owner);
        }
    }
}

/// A function that a [`Stream`](crate::Stream) can launch. It keeps its module loaded.
#[derive(Clone)]
pub struct Kernel(pub(super) Arc<KernelInner>);

pub(super) struct KernelInner {
    name: String,
    function: Function,
    overlap: bool,
    limits: Limits,
    signature: Option<Signature>,
    code: Arc<LoadedCode>,
}

impl Kernel {
    pub(crate) fn new(
        code: Arc<LoadedCode>,
        name: &str,
        function: Function,
        signature: Option<Signature>,
        overlap: bool,
    ) -> Result<Self> {
        let mut limits = code.context.driver.function_limits(&function)?;
        let signature = limits
            .argument_bytes
            .take()
            .map(Signature::Sizes)
            .or(signature);
        Ok(Self(Arc::new(KernelInner {
            name: name.into(),
            function,
            overlap,
            limits,
            signature,
            code,
        })))
    }

    /// A function from a framework's graph. The driver has accepted its launch, and the framework
    /// keeps it loaded.
    pub(crate) fn found(context: &Arc<Context>, name: String, function: Function) -> Self {
        let limits = Limits {
            max_threads: u32::MAX,
            max_dynamic_shared_bytes: u32::MAX,
            argument_bytes: None,
        };
        let code = Arc::new(LoadedCode {
            context: context.clone(),
            users: Users::default(),
            owner: None,
        });
        Self(Arc::new(KernelInner {
            name,
            function,
            overlap: false,
            limits,
            signature: None,
            code,
        }))
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its `hipFunction_t` or `CUfunction`, valid while this value lives. Null on the CPU.
    pub fn as_raw(&self) -> *mut c_void {
        match self.0.function {
            Function::Gpu(raw) => raw.0 as *mut c_void,
            _ => std::ptr::null_mut(),
        }
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// As `is`, but also true of one function that was [`found`](Self::found) twice. Closures from
    /// `cpu::enqueue` cannot be told apart.
    #[inline]
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.is(other)
            || match (&self.0.function, &other.0.function) {
                (Function::Found(a), Function::Found(b)) => a == b,
                _ => self.is_found() && other.is_found(),
            }
    }

    pub(crate) fn is_found(&self) -> bool {
        self.0.code.owner.is_none()
    }

    pub(crate) fn function(&self) -> &Function {
        &self.0.function
    }

    /// Whether it may overlap a neighbour that may too.
    pub(crate) fn may_overlap(&self) -> bool {
        self.0.overlap
    }

    /// Keeps the code loaded for a stream of the device that `context` belongs to.
    #[inline]
    pub(crate) fn use_on(&self, context: &Arc<Context>, timeline: &Arc<Timeline>) -> Result<()> {
        if !Arc::ptr_eq(&self.0.code.context, context) {
            let reason = "it was loaded on another `Device`; compile it on this stream's device";
            return Err(self.refuse(reason.into()));
        }
        self.0.code.users.add(timeline)
    }

    #[cold]
    fn refuse(&self, reason: String) -> Error {
        Error::InvalidLaunch {
            kernel: self.0.name.clone(),
            reason,
        }
    }

    #[inline]
    pub(crate) fn check_dims(&self, dims: Dims) -> Result<()> {
        let limits = &self.0.limits;
        let (grid, block) = (dims.grid.axes(), dims.block.axes());
        let threads = block.into_iter().fold(1, u32::saturating_mul);
        if threads == 0 || threads > limits.max_threads || dims.block.z > MAX_BLOCK_Z {
            return Err(self.refuse(format!(
                "its block is {}; use 1 to {} threads, at most {MAX_BLOCK_Z} along z",
                dims.block, limits.max_threads
            )));
        }
        let fits = |axis: usize| {
            (1..=MAX_GRID[axis]).contains(&grid[axis])
                && grid[axis].checked_mul(block[axis]).is_some()
        };
        if !(0..3).all(fits) {
            return Err(self.refuse(format!(
                "it has {dims}; each axis needs at least one block and fewer than 2^32 threads, \
                 with under 2^31 blocks along x and at most 65535 along y and z"
            )));
        }
        if dims.shared_bytes > limits.max_dynamic_shared_bytes {
            return Err(self.refuse(format!(
                "it asks for {} bytes of shared memory; use at most {}",
                dims.shared_bytes, limits.max_dynamic_shared_bytes
            )));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_arguments(
        &self,
        sizes: impl ExactSizeIterator<Item = usize>,
    ) -> Result<()> {
        let expected = self.0.signature.as_ref();
        if let Some(expected) = expected.filter(|expected| expected.count() != sizes.len()) {
            let (takes, got) = (expected.count(), sizes.len());
            return Err(self.refuse(format!("it takes {takes} arguments, and {got} were given")));
        }
        let mut total = 0;
        for (index, size) in sizes.enumerate() {
            if let Some(takes) = expected
                .and_then(|all| all.size(index))
                .filter(|takes| *takes != size)
            {
                return Err(self.refuse(format!(
                    "argument {index} has {size} bytes, but the kernel takes {takes}; check its \
                     type (a buffer or a device parameter is a pointer)"
                )));
            }
            total += size;
        }
        if total > MAX_ARGUMENT_BYTES {
            return Err(self.refuse(format!(
                "its arguments have {total} bytes; keep to {MAX_ARGUMENT_BYTES}, and put the rest in a buffer"
            )));
        }
        Ok(())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.0.name).finish()
    }
}
