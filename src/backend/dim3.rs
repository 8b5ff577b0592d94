//! The extent of a grid or a block, and the numbers that convert into one.

use std::fmt;

/// The extent of a grid or a block. Converts from one number, from a pair or a triple of `u32`, and
/// from an array of two or three `usize`.
///
/// A number past `u32::MAX` becomes `u32::MAX`, and a negative one zero. A launch refuses both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Dim3 {
    /// The fastest-varying extent.
    pub x: u32,
    /// The middle extent.
    pub y: u32,
    /// The slowest-varying extent.
    pub z: u32,
}

impl Dim3 {
    pub(crate) fn axes(self) -> [u32; 3] {
        [self.x, self.y, self.z]
    }
}

impl From<u32> for Dim3 {
    #[inline]
    fn from(x: u32) -> Self {
        (x, 1, 1).into()
    }
}

impl From<usize> for Dim3 {
    #[inline]
    fn from(x: usize) -> Self {
        [x, 1, 1].into()
    }
}

/// A literal that could be a `u32` or a `usize` is an `i32`.
impl From<i32> for Dim3 {
    #[inline]
    fn from(x: i32) -> Self {
        u32::try_from(x).unwrap_or(0).into()
    }
}

// Tuples are of `u32` alone, so that the types in `(x as _, y.try_into()?)` can be inferred.

impl From<(u32, u32)> for Dim3 {
    #[inline]
    fn from((x, y): (u32, u32)) -> Self {
        (x, y, 1).into()
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    #[inline]
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self { x, y, z }
    }
}

impl From<[usize; 2]> for Dim3 {
    #[inline]
    fn from([x, y]: [usize; 2]) -> Self {
        [x, y, 1].into()
    }
}

impl From<[usize; 3]> for Dim3 {
    #[inline]
    fn from(axes: [usize; 3]) -> Self {
        let [x, y, z] = axes.map(|extent| u32::try_from(extent).unwrap_or(u32::MAX));
        Self { x, y, z }
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.x, self.y, self.z)
    }
}
