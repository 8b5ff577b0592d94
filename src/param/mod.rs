//! Values that change between replays: device parameters, which kernels read from memory, and
//! patched parameters, which are written into a graph's nodes.

mod device;
mod patched;
mod range;
mod table;

pub use device::{Param, ParamArray};
pub use patched::Patched;
pub(crate) use patched::{PatchedCell, PatchedValue};
pub(crate) use table::{ParamSlot, ParamTable};

/// Refuses to set a parameter inside a step.
#[inline]
fn settable() -> crate::Result<()> {
    let cure = "a replay would not repeat it, so set it before the step";
    crate::sync::thread::outside_step("set a parameter", cure)
}
