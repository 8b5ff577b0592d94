//! Models on a device, and the graphs of their steps. It knows launches and buffers, and no layer.

mod blas;
mod blas_timing;
mod drafting;
mod executor;
mod load;
mod model;
mod source;
mod state;
mod steps;
mod units;
mod weights;

pub(super) use self::executor::Begun;
pub(super) use self::executor::Executor;
pub use self::executor::Mode;
pub(super) use self::load::{Loader, programs};
pub(super) use self::model::Model;
pub use self::source::{Quantization, Source};
pub(super) use self::state::Pending;
pub(super) use self::units::Barred;

#[cfg(test)]
mod tests;
