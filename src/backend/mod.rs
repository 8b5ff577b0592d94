//! The three back ends behind one [`Driver`] trait. They translate and hold no policy.
#![allow(unsafe_code)]

pub mod cpu;
mod dim3;
mod driver;
mod gpu;
mod node;
mod pages;
mod probe;
mod strongest;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub use dim3::Dim3;
pub(crate) use driver::{Driver, EventUse, Function, Limits, Raw, RawLaunch, Rules, Space, status};
pub(crate) use gpu::metadata;
pub(crate) use gpu::rtc::{Compiled, Rtc, Unit};
pub(crate) use node::{FoundFunction, Node, Pitched};
pub(crate) use pages::{Behind, PAGE_BYTES, Pages};
pub use probe::Probe;
pub(crate) use strongest::strongest_gpu;

use crate::Result;
pub use crate::kinds::Backend;

impl Backend {
    /// Every back end, in the order that [`Device::best`](crate::Device::best) tries them.
    pub const ALL: &'static [Self] = &[Self::Hip, Self::Cuda, Self::Cpu];

    /// Counts this back end's devices.
    ///
    /// # Errors
    /// [`Error::Unavailable`](crate::Error::Unavailable) if there is no library or no device.
    pub fn device_count(self) -> Result<usize> {
        match self {
            Self::Cpu => Ok(1),
            _ => gpu::device_count(self),
        }
    }

    /// Loads the first of `names` that defines `symbol`, for a [`Foreign`](crate::Foreign) call, and
    /// returns its file. It looks where this back end's own libraries may be, and passes over one
    /// that is tied to another HIP runtime. Nothing that it loads is ever unloaded.
    ///
    /// # Safety
    /// Loading a library of one of these names, which runs its initialisers, is sound.
    pub unsafe fn find_library(self, names: &[&str], symbol: &str) -> Option<PathBuf> {
        match self {
            Self::Cpu => None,
            _ => gpu::find_library(self, names, symbol),
        }
    }

    pub(crate) fn open(self, ordinal: usize) -> Result<Arc<dyn Driver>> {
        let count = self.device_count()?;
        if ordinal >= count {
            return Err(self.unavailable(
                format!("it has {count} device(s), so there is no device {ordinal}"),
                format!("choose a number below {count}"),
            ));
        }
        Ok(match self {
            Self::Cpu => Arc::new(cpu::Cpu::new()),
            _ => gpu::open(self, ordinal)?,
        })
    }

    pub(crate) fn unavailable(
        self,
        cause: impl Into<String>,
        cure: impl Into<String>,
    ) -> crate::Error {
        crate::Error::Unavailable {
            backend: self,
            cause: cause.into(),
            cure: cure.into(),
        }
    }
}

/// Prints `hip`, `cuda` or `cpu`.
impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hip => "hip",
            Self::Cuda => "cuda",
            Self::Cpu => "cpu",
        })
    }
}

/// The fixed properties of a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The family it belongs to.
    pub backend: Backend,
    /// Its number within that family.
    pub ordinal: usize,
    /// The product name.
    pub name: String,
    /// The instruction set: `gfx942`, `sm_90` or `cpu`.
    pub arch: String,
    /// Lanes in a wave (a warp on NVIDIA); 1 on the CPU.
    pub wave_size: u32,
    /// Compute units, streaming multiprocessors or CPU threads.
    pub multiprocessors: u32,
    /// The most shared memory that one block can have.
    pub max_shared_bytes: u32,
    /// Whether [`Program::overlap`](crate::Program::overlap) has an effect here.
    pub overlaps_launches: bool,
}

/// The shape of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dims {
    pub grid: Dim3,
    pub block: Dim3,
    pub shared_bytes: u32,
}

impl fmt::Display for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "grid {}, block {}", self.grid, self.block)?;
        if self.shared_bytes > 0 {
            write!(f, ", {} shared bytes", self.shared_bytes)?;
        }
        Ok(())
    }
}
