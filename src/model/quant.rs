//! Number types, quantised blocks, and how a quantised matrix lies on a device.

pub(crate) mod blocks;
mod decode;
pub(crate) mod fp8;
pub(crate) mod grids;
pub(crate) mod number;
pub(crate) mod pack;
pub(crate) mod packing;
mod rows;
mod tensor;

pub(crate) use self::rows::{Arrangement, Rows};
pub(crate) use self::tensor::{DType, Format, Tensor};
